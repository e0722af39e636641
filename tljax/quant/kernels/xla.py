"""The kernel for any device: decode a few tiles, multiply, repeat."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from tljax.quant import layout
from tljax.quant.qtensor import Spec

# Weights decoded at a time. The loop is what keeps XLA from holding every layer dense at once.
CHUNK_VALUES = 1 << 18


def round_to_int8(x: Array, spec: Spec) -> Array:
    """x [m, k] on a grid of 255 levels, with one scale for each of the weight's blocks."""
    if spec.format.is_float:
        return x
    blocks = x.reshape(len(x), spec.k // spec.format.block_size, spec.format.block_size)
    largest = jnp.max(jnp.abs(blocks), axis=-1, keepdims=True)
    codes = jnp.round(blocks * (127 / jnp.maximum(largest, 1e-35)))
    return (codes * (largest / 127)).reshape(x.shape)


def forward(
    x: Array,
    weights: Sequence[Array],
    specs: Sequence[Spec],
    int8: bool,
    chunk_values: int = CHUNK_VALUES,
    precision: Any = "highest",
) -> list[Array]:
    """x [m, k] @ w.T for each weight."""
    return [
        _forward(round_to_int8(x, spec) if int8 else x, tiles, spec, chunk_values, precision)
        for tiles, spec in zip(weights, specs, strict=True)
    ]


def backward(
    g: Array,
    tiles: Array,
    spec: Spec,
    rounded: bool = False,
    chunk_values: int = CHUNK_VALUES,
    precision: Any = "highest",
) -> Array:
    """g [m, n] @ w. Rounding would save nothing here, so it is left out."""
    step, chunks = _chunking(tiles, spec, chunk_values)
    rows = step * layout.TILE_ROWS
    g = jnp.pad(g, ((0, 0), (0, len(tiles) * layout.TILE_ROWS - spec.n)))

    def add_chunk(i: Array, total: Array) -> Array:
        first_row, dense = _decode_chunk(tiles, spec, i, step)
        unseen = first_row + jnp.arange(rows) >= i * rows
        part = jnp.where(unseen[None], lax.dynamic_slice_in_dim(g, first_row, rows, axis=1), 0)
        return total + jnp.dot(part, dense.astype(g.dtype), precision=precision)

    return lax.fori_loop(0, chunks, add_chunk, jnp.zeros((len(g), spec.k), g.dtype))


def _forward(x: Array, tiles: Array, spec: Spec, chunk_values: int, precision: Any) -> Array:
    step, chunks = _chunking(tiles, spec, chunk_values)

    def write_chunk(i: Array, out: Array) -> Array:
        first_row, dense = _decode_chunk(tiles, spec, i, step)
        part = jnp.einsum("mk,nk->mn", x, dense.astype(x.dtype), precision=precision)
        return lax.dynamic_update_slice_in_dim(out, part, first_row, axis=1)

    out = jnp.zeros((len(x), len(tiles) * layout.TILE_ROWS), x.dtype)
    return lax.fori_loop(0, chunks, write_chunk, out)[:, : spec.n]


def _chunking(tiles: Array, spec: Spec, chunk_values: int) -> tuple[int, int]:
    """Tiles in a chunk, and the number of chunks."""
    step = max(1, min(chunk_values // (layout.TILE_ROWS * spec.k), len(tiles) // 8))
    return step, -(-len(tiles) // step)


def _decode_chunk(tiles: Array, spec: Spec, i: Array, step: int) -> tuple[Array, Array]:
    """Chunk i's first row and its dense rows. A short last chunk overlaps the one before."""
    start = jnp.minimum(i * step, len(tiles) - step)
    words = layout.to_rows(lax.dynamic_slice_in_dim(tiles, start, step))
    return start * layout.TILE_ROWS, spec.decode_rows(words)
