"""How a weight lies in memory: uint32 [tiles, words, 16].

Each row is a run of 32-bit words, and a tile interleaves 16 rows word by word. One vector load then
brings the same word of 16 rows, a decoder is plain word arithmetic, and no sum crosses lanes.

A row's words are ggml's bytes with two changes. Where a scale breaks the alignment, the blocks whose
scales fill a word (two with f16 scales, four with bytes) form a set: [the scales][each block's rest].
And a word of fifth bits holds value 4i + b at bit 8b + i, so that one shift and mask yields four values'
bits, a byte each.

Every function takes NumPy or JAX arrays and returns the same kind.
"""

from typing import Any

import jax
import numpy as np

from tljax.quant.formats import Format

TILE_ROWS = 16

# (distance, mask) of the exchanges that take bit 4i + b to bit 8b + i.
_BIT_SWAPS = ((1, 0x22222222), (3, 0x0A0A0A0A), (6, 0x00CC00CC), (12, 0x0000F0F0))


def row_words(format: Format, k: int) -> int:
    return -(-format.row_bytes(k) // 4)


def tile_count(n: int) -> int:
    return -(-n // TILE_ROWS)


def to_tiles(raw: Any, format: Format) -> Any:
    """ggml's bytes [n, row_bytes] as tiles. For NumPy the result may be a strided view."""
    if format.lone_scale is not None or format.fifth_bits is not None:
        raw = _arrange_blocks(raw, format)
    words = _view(_pad(_pad(raw, 1, 4), 0, TILE_ROWS), np.uint32)
    return words.reshape(len(words) // TILE_ROWS, TILE_ROWS, words.shape[1]).swapaxes(1, 2)


def to_rows(tiles: Any) -> Any:
    """Tiles as one row of words for each weight row, padding included."""
    return tiles.swapaxes(1, 2).reshape(len(tiles) * TILE_ROWS, tiles.shape[1])


def to_blocks(words: Any, format: Format, k: int) -> Any:
    """Rows of words [n, words] as ggml's blocks, uint8 [n, blocks, block_bytes]."""
    xp = words.__array_namespace__()
    n, count, size = len(words), k // format.block_size, format.block_bytes
    raw = _view(words, np.uint8)
    if (at := format.lone_scale) is None:
        blocks = raw[:, : count * size].reshape(n, count, size)
    else:
        width, members = _lone_scales(format)
        sets = _pad(raw, 1, members * size).reshape(n, -(-count // members), members * size)
        scales = sets[..., :4].reshape(n, members * sets.shape[1], width)
        rest = sets[..., 4:].reshape(n, members * sets.shape[1], size - width)
        blocks = xp.concatenate([rest[..., :at], scales, rest[..., at:]], axis=-1)[:, :count]
    return _swap_fifth_bits(blocks, format, _BIT_SWAPS[::-1])


def _arrange_blocks(raw: Any, format: Format) -> Any:
    xp = raw.__array_namespace__()
    n, size = len(raw), format.block_bytes
    blocks = _swap_fifth_bits(raw.reshape(n, raw.shape[1] // size, size), format, _BIT_SWAPS)
    if (at := format.lone_scale) is None:
        return blocks.reshape(raw.shape)
    width, members = _lone_scales(format)
    count = -(-blocks.shape[1] // members)
    sets = _pad(blocks, 1, members).reshape(n, count, members, size)
    rest = sets[..., width:] if at == 0 else sets[..., :at]
    parts = [part[:, :, i] for part in (sets[..., at : at + width], rest) for i in range(members)]
    # A short last set keeps its whole word of scales, but not the absent blocks' bodies.
    return xp.concatenate(parts, axis=-1).reshape(n, count * members * size)[:, : -(-raw.shape[1] // 4) * 4]


def _lone_scales(format: Format) -> tuple[int, int]:
    """The bytes of a lone scale, and how many share a word."""
    width = format.block_bytes % 4
    return width, 4 // width


def _swap_fifth_bits(blocks: Any, format: Format, swaps: tuple[tuple[int, int], ...]) -> Any:
    if (at := format.fifth_bits) is None:
        return blocks
    word = _view(blocks[..., at : at + 4], np.uint32)
    for distance, mask in swaps:
        differing = (word ^ (word >> distance)) & mask
        word = word ^ differing ^ (differing << distance)
    parts = [blocks[..., :at], _view(word, np.uint8), blocks[..., at + 4 :]]
    return blocks.__array_namespace__().concatenate(parts, axis=-1)


def _pad(array: Any, axis: int, multiple: int) -> Any:
    missing = -array.shape[axis] % multiple
    widths = [(0, missing if i == axis else 0) for i in range(array.ndim)]
    return array.__array_namespace__().pad(array, widths) if missing else array


def _view(array: Any, dtype: type) -> Any:
    return (array if isinstance(array, jax.Array) else np.ascontiguousarray(array)).view(dtype)
