"""Decoders from ggml's block bytes, uint8 [..., block_bytes], to float32 [..., block_size].

Each multiplies in ggml's order, so that even the sign of a zero agrees.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _floats(raw: Array, dtype: type) -> Array:
    """All of the last axis as one little-endian number, kept as an axis of length 1."""
    return lax.bitcast_convert_type(raw, dtype).astype(jnp.float32)[..., None]


def _half(block: Array, offset: int) -> Array:
    return _floats(block[..., offset : offset + 2], jnp.float16)


def _fields(raw: Array, bits: int, run: int) -> Array:
    """Bit fields in ggml's order: for each run of bytes, every byte's lowest field, then the next."""
    runs = raw.reshape(*raw.shape[:-1], raw.shape[-1] // run, 1, run).astype(jnp.int32)
    shifts = lax.broadcasted_iota(jnp.int32, (1,) * (runs.ndim - 2) + (8 // bits, 1), runs.ndim - 2) * bits
    return ((runs >> shifts) & (2**bits - 1)).reshape(*raw.shape[:-1], raw.shape[-1] * 8 // bits)


def _signed(raw: Array) -> Array:
    return lax.bitcast_convert_type(raw, jnp.int8)


def _levels(codes: Array, levels: Sequence[int]) -> Array:
    return jnp.asarray(levels, jnp.int8).at[codes].get(mode="promise_in_bounds")


def _scaled(codes: Array, scales: Array, mins: Array | None = None) -> Array:
    """scale * code - min, with one scale and min for each equal part of the block."""
    parts = codes.reshape(*scales.shape, codes.shape[-1] // scales.shape[-1]).astype(jnp.float32)
    values = scales[..., None] * parts
    return (values if mins is None else values - mins[..., None]).reshape(codes.shape)


def _six_bit_scales(block: Array) -> tuple[Array, Array]:
    """The eight scales and mins of a Q4_K or Q5_K block."""
    low_scales, low_mins, rest = block[..., 4:8], block[..., 8:12], block[..., 12:16]
    scales = jnp.concatenate([low_scales & 63, (rest & 15) | (low_scales >> 6 << 4)], -1)
    mins = jnp.concatenate([low_mins & 63, (rest >> 4) | (low_mins >> 6 << 4)], -1)
    return _half(block, 0) * scales, _half(block, 2) * mins


def f32(block: Array) -> Array:
    return _floats(block, jnp.float32)


def f16(block: Array) -> Array:
    return _half(block, 0)


def bf16(block: Array) -> Array:
    return _floats(block, jnp.bfloat16)


def q4_0(block: Array) -> Array:
    return _scaled(_fields(block[..., 2:], 4, 16) - 8, _half(block, 0))


def q4_1(block: Array) -> Array:
    return _scaled(_fields(block[..., 4:], 4, 16), _half(block, 0)) + _half(block, 2)


def q5_0(block: Array) -> Array:
    codes = _fields(block[..., 6:], 4, 16) | _fields(block[..., 2:6], 1, 1) << 4
    return _scaled(codes - 16, _half(block, 0))


def q5_1(block: Array) -> Array:
    codes = _fields(block[..., 8:], 4, 16) | _fields(block[..., 4:8], 1, 1) << 4
    return _scaled(codes, _half(block, 0)) + _half(block, 2)


def q8_0(block: Array) -> Array:
    return _scaled(_signed(block[..., 2:]), _half(block, 0))


def q2_k(block: Array) -> Array:
    scales, mins = _half(block, 80) * (block[..., :16] & 15), _half(block, 82) * (block[..., :16] >> 4)
    return _scaled(_fields(block[..., 16:80], 2, 32), scales, mins)


def q3_k(block: Array) -> Array:
    scales = _fields(block[..., 96:104], 4, 8) | _fields(block[..., 104:108], 2, 4) << 4
    codes = _fields(block[..., 32:96], 2, 32) | _fields(block[..., :32], 1, 32) << 2
    return _scaled(codes - 4, _half(block, 108) * (scales - 32))


def q4_k(block: Array) -> Array:
    return _scaled(_fields(block[..., 16:], 4, 32), *_six_bit_scales(block))


def q5_k(block: Array) -> Array:
    codes = _fields(block[..., 48:], 4, 32) | _fields(block[..., 16:48], 1, 32) << 4
    return _scaled(codes, *_six_bit_scales(block))


def q6_k(block: Array) -> Array:
    codes = _fields(block[..., :128], 4, 64) | _fields(block[..., 128:192], 2, 32) << 4
    return _scaled(codes - 32, _half(block, 208) * _signed(block[..., 192:208]))


def iq4_nl(block: Array) -> Array:
    return _scaled(_levels(_fields(block[..., 2:], 4, 16), IQ4_LEVELS), _half(block, 0))


def iq4_xs(block: Array) -> Array:
    scales = _fields(block[..., 4:8], 4, 1) | _fields(block[..., 2:4], 2, 1) << 4
    return _scaled(_levels(_fields(block[..., 8:], 4, 16), IQ4_LEVELS), _half(block, 0) * (scales - 32))
