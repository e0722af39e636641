"""Lay chosen scales and codes out as ggml's blocks: a function a format, returning its fields in order."""

from typing import NamedTuple

import numpy as np


class Blocks(NamedTuple):
    """A weight decodes to `d * scales * level(code) - dmin * mins`. Every field has one column a block."""

    codes: np.ndarray  # uint8, counted from the lowest level
    d: np.ndarray  # float16
    dmin: np.ndarray  # float16
    scales: np.ndarray  # int8, one row a group
    mins: np.ndarray  # int8, one row a group


def write_fields(fields: list[np.ndarray], out: np.ndarray) -> None:
    """Fill the bytes `out` [blocks, bytes a block]."""
    start = 0
    for field in fields:
        width = len(field) * field.itemsize
        out[:, start : start + width].view(field.dtype)[:] = field.T
        start += width


def _fold(values: np.ndarray, bits: int, stride: int, skip: int = 0) -> np.ndarray:
    """Fill bytes with `bits` bits, above the lowest `skip`, of values that lie `stride` apart."""
    blocks = values.shape[1]
    fields = ((values.view(np.uint8) >> skip) & (2**bits - 1)).reshape(-1, 8 // bits, stride, blocks)
    fields *= np.uint8(2 ** np.arange(0, 8, bits)).reshape(-1, 1, 1)
    return fields.sum(1, np.uint8).reshape(-1, blocks)


def _six_bit_pairs(b: Blocks) -> list[np.ndarray]:
    """Eight scales and eight mins in twelve bytes; the last four of each are split in two."""
    scales, mins = b.scales.view(np.uint8), b.mins.view(np.uint8)
    first_halves = [v[:4] | (v[4:] >> 4 << 6) for v in (scales, mins)]
    return [*first_halves, (scales[4:] & 15) | (mins[4:] << 4)]


def q4_0(b: Blocks) -> list[np.ndarray]:
    return [b.d, _fold(b.codes, 4, 16)]


def q4_1(b: Blocks) -> list[np.ndarray]:
    return [b.d, -b.dmin, _fold(b.codes, 4, 16)]


def q5_0(b: Blocks) -> list[np.ndarray]:
    return [b.d, _fold(b.codes, 1, 1, skip=4), _fold(b.codes, 4, 16)]


def q5_1(b: Blocks) -> list[np.ndarray]:
    return [b.d, -b.dmin, _fold(b.codes, 1, 1, skip=4), _fold(b.codes, 4, 16)]


def q8_0(b: Blocks) -> list[np.ndarray]:
    return [b.d, b.codes - np.uint8(127)]


def q2_k(b: Blocks) -> list[np.ndarray]:
    return [b.scales | (b.mins << 4), _fold(b.codes, 2, 32), b.d, b.dmin]


def q3_k(b: Blocks) -> list[np.ndarray]:
    scales = b.scales + 32
    codes = [_fold(b.codes, 1, 32, skip=2), _fold(b.codes, 2, 32)]
    return [*codes, _fold(scales, 4, 8), _fold(scales, 2, 4, skip=4), b.d]


def q4_k(b: Blocks) -> list[np.ndarray]:
    return [b.d, b.dmin, *_six_bit_pairs(b), _fold(b.codes, 4, 32)]


def q5_k(b: Blocks) -> list[np.ndarray]:
    return [b.d, b.dmin, *_six_bit_pairs(b), _fold(b.codes, 1, 32, skip=4), _fold(b.codes, 4, 32)]


def q6_k(b: Blocks) -> list[np.ndarray]:
    return [_fold(b.codes, 4, 64), _fold(b.codes, 2, 32, skip=4), b.scales, b.d]


def iq4_xs(b: Blocks) -> list[np.ndarray]:
    scales = b.scales + 32
    return [b.d, _fold(scales, 2, 1, skip=4), _fold(scales, 4, 1), _fold(b.codes, 4, 16)]
