"""Decoders from ggml's block bytes, uint8 [..., block_bytes], to float32 [..., block_size].

Each multiplies in ggml's order, so that even the sign of a zero agrees.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tljax.quant.grids import grid

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Twice the magnitudes of a four-bit float.
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12)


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


def _levels(codes: Array, levels: Sequence[int] | np.ndarray) -> Array:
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
    halves = _floats(_runs(block[..., :4], 2), jnp.float16)  # On a GPU each bitcast is a kernel.
    return halves[..., 0, :] * scales, halves[..., 1, :] * mins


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


def mxfp4(block: Array) -> Array:
    """level * 2 ** (exponent - 128), put together as bits because XLA flushes subnormal products to zero."""
    exponent, codes = block[..., :1].astype(jnp.int32), _fields(block[..., 1:], 4, 16)
    levels = _levels(codes & 7, FP4_LEVELS).astype(jnp.int32)
    unscaled = lax.bitcast_convert_type(levels.astype(jnp.float32), jnp.int32)
    biased = (unscaled >> 23) + exponent - 128
    bits = jnp.where(biased > 0, biased << 23 | unscaled & 0x7FFFFF, levels << 21 + exponent)
    bits = jnp.where(biased > 254, 0x7F800000, bits) | codes >> 3 << 31
    return lax.bitcast_convert_type(jnp.where(levels == 0, 0, bits), jnp.float32)


# The remaining formats store, for each run of four or eight values, the index of a point in a grid.


def _runs(raw: Array, length: int) -> Array:
    return raw.reshape(*raw.shape[:-1], raw.shape[-1] // length, length)


def _joined(runs: Array) -> Array:
    return runs.reshape(*runs.shape[:-2], runs.shape[-2] * runs.shape[-1])


def _integers(raw: Array, dtype: type) -> Array:
    return lax.bitcast_convert_type(_runs(raw, np.dtype(dtype).itemsize), dtype).astype(jnp.int32)


def _four_fields(integers: Array, bits: int) -> Array:
    """The four lowest bit fields of each integer."""
    return _joined(jnp.stack([integers >> bits * i & 2**bits - 1 for i in range(4)], -1))


def _points(name: str, indices: Array) -> Array:
    return _joined(_levels(indices.astype(jnp.int32), grid(name)))


def _with_parity(signs: Array) -> Array:
    """Seven sign bits, and the eighth that makes the number of negative values even."""
    return signs | (lax.population_count(signs) & 1) << 7


def _signed_points(name: str, indices: Array, signs: Array, d: Array, scales: Array) -> Array:
    return _scaled(_points(name, indices) * (1 - 2 * _fields(signs, 1, 1)), d * (2 * scales + 1))


def _shifted_points(indices: Array, down: Array, d: Array, scales: Array) -> Array:
    """Points of the IQ1 grid, with each equal part of the block moved up or down by an eighth."""
    eighths = 8 * _runs(_points("IQ1_S", indices), 256 // down.shape[-1]) + (1 - 2 * down[..., None])
    return _scaled(_joined(eighths), d / 8 * (2 * scales + 1))


def iq3_s(block: Array) -> Array:
    indices = block[..., 2:66] | _fields(block[..., 66:74], 1, 1) << 8
    scales = _fields(block[..., 106:], 4, 1)
    return _signed_points("IQ3_S", indices, block[..., 74:106], _half(block, 0), scales)


def iq3_xxs(block: Array) -> Array:
    words = _integers(block[..., 66:], jnp.int32)
    signs = _with_parity(_four_fields(words, 7))
    return _signed_points("IQ3_XXS", block[..., 2:66], signs, _half(block, 0) / 4, words >> 28 & 15)


def iq2_s(block: Array) -> Array:
    indices = block[..., 2:34] | _fields(block[..., 66:74], 2, 1) << 8
    scales = _fields(block[..., 74:], 4, 1)
    return _signed_points("IQ2_S", indices, block[..., 34:66], _half(block, 0) / 8, scales)


def iq2_xs(block: Array) -> Array:
    shorts, scales = _integers(block[..., 2:66], jnp.uint16), _fields(block[..., 66:], 4, 1)
    return _signed_points("IQ2_XS", shorts & 511, _with_parity(shorts >> 9), _half(block, 0) / 8, scales)


def iq2_xxs(block: Array) -> Array:
    groups = _runs(block[..., 2:], 8)
    indices, words = _joined(groups[..., :4]), _integers(_joined(groups[..., 4:]), jnp.int32)
    signs = _with_parity(_four_fields(words, 7))
    return _signed_points("IQ2_XXS", indices, signs, _half(block, 0) / 8, words >> 28 & 15)


def iq1_s(block: Array) -> Array:
    shorts = _integers(block[..., 34:], jnp.uint16)
    indices = block[..., 2:34] | _four_fields(shorts, 3) << 8
    return _shifted_points(indices, shorts >> 15, _half(block, 0), shorts >> 12 & 7)


def iq1_m(block: Array) -> Array:
    nibbles, shorts = _fields(block[..., 32:48], 4, 1), _integers(block[..., 48:], jnp.uint16)
    # The float16 scale is spread over the top nibbles of the four shorts.
    d = _half(block[..., 49::4] >> 4 | block[..., 51::4] & 0xF0, 0)
    return _shifted_points(block[..., :32] | (nibbles & 7) << 8, nibbles >> 3, d, _four_fields(shorts, 3))
