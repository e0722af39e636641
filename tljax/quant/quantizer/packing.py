"""Lay chosen scales and codes out as ggml's blocks: a function a format, returning its fields in order."""

from typing import NamedTuple

import numpy as np

from tljax.quant.grids import indices_of


class Blocks(NamedTuple):
    """A weight decodes to `d * scales * level(code) - dmin * mins`. Every field has one column a block."""

    codes: np.ndarray  # uint8, counted from the lowest level; for a grid, the signed coordinates as int8
    d: np.ndarray  # float16, or float32 where it is a power of two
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


def mxfp4(b: Blocks) -> list[np.ndarray]:
    exponents = np.frexp(b.d)[1] + 127  # The levels are twice the values.
    codes = np.where(b.codes < 7, 15 - b.codes, b.codes - 7)
    return [exponents.astype(np.uint8), _fold(np.where(b.d == 0, np.uint8(0), codes), 4, 16)]


def _grid_fields(b: Blocks, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each point's index, a byte of signs for each eight weights, and each group's scale in four bits."""
    return indices_of(name, np.abs(b.codes)), _fold(b.codes < 0, 1, 1), b.scales.view(np.uint8) >> 1


def _bytes(indices: np.ndarray, skip: int = 0) -> np.ndarray:
    return (indices >> skip).astype(np.uint8)


def _words(signs: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """For each group, four times seven signs and then the scale."""
    fields = (signs & 127).astype(np.uint32).reshape(len(scales), 4, -1)
    return (fields << np.arange(0, 28, 7, dtype=np.uint32)[:, None]).sum(1, np.uint32) | scales.astype(
        np.uint32
    ) << 28


def iq3_s(b: Blocks) -> list[np.ndarray]:
    indices, signs, scales = _grid_fields(b, "IQ3_S")
    return [b.d, _bytes(indices), _fold(_bytes(indices, 8), 1, 1), signs, _fold(scales, 4, 1)]


def iq3_xxs(b: Blocks) -> list[np.ndarray]:
    indices, signs, scales = _grid_fields(b, "IQ3_XXS")
    return [b.d, _bytes(indices), _words(signs, scales)]


def iq2_s(b: Blocks) -> list[np.ndarray]:
    indices, signs, scales = _grid_fields(b, "IQ2_S")
    return [b.d, _bytes(indices), signs, _fold(_bytes(indices, 8), 2, 1), _fold(scales, 4, 1)]


def iq2_xs(b: Blocks) -> list[np.ndarray]:
    indices, signs, scales = _grid_fields(b, "IQ2_XS")
    return [b.d, indices | signs.astype(np.uint16) << 9, _fold(scales, 4, 1)]


def iq2_xxs(b: Blocks) -> list[np.ndarray]:
    indices, signs, scales = _grid_fields(b, "IQ2_XXS")
    groups = zip(np.split(_bytes(indices), 8), np.split(_words(signs, scales), 8), strict=True)
    return [b.d, *(field for group in groups for field in group)]
