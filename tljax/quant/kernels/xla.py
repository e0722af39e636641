"""The kernel for any device: decode a matrix, or a slab of its rows at a time, for an ordinary product."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tljax.ops._ordering import after
from tljax.ops.groups import sort_into_groups
from tljax.ops.half import Narrowed, dot, narrowed
from tljax.ops.precision import Precision
from tljax.quant import layout
from tljax.quant.qtensor import Spec

# Weights decoded to 16 bits at a time, in 256 MiB: any matrix of an 8B model but its head.
HALF_SLAB = 1 << 27
# A TPU multiplies 128 rows at once.
_TILES_AT_ONCE = 128 // layout.TILE_ROWS


def round_to_int8(x: Array, spec: Spec) -> Array:
    """x [m, k] on a grid of 255 levels, with one scale for each of the weight's blocks."""
    if spec.format.is_float:
        return x
    blocks = x.reshape(len(x), spec.k // spec.format.block_size, spec.format.block_size)
    largest = jnp.max(jnp.abs(blocks), axis=-1, keepdims=True)
    codes = jnp.round(blocks * (127 / jnp.maximum(largest, 1e-35)))
    return (codes * (largest / 127)).reshape(x.shape)


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """`slab` and `half_slab` are the weights decoded at a time, to float32 and to 16 bits.

    The defaults suit an accelerator, which smaller slabs would leave waiting for launches.
    """

    slab: int = 1 << 23
    half_slab: int = HALF_SLAB

    def describe(self) -> str:
        return "xla"

    def forward(
        self, x: Array, weights: Sequence[Array], specs: Sequence[Spec], precision: Precision
    ) -> list[Array]:
        """x [m, k] @ w.T for each weight."""
        return [self._forward(x, tiles, spec, precision) for tiles, spec in zip(weights, specs, strict=True)]

    def backward(self, g: Array, tiles: Array, spec: Spec, precision: Precision) -> Array:
        """g [m, n] @ w. Rounding to integers would save nothing here, so it is left out."""
        step, slabs = self._slabs(spec, precision)
        rows, narrow = step * layout.TILE_ROWS, _operand(g, precision)
        if slabs == 1:
            return narrow.rescaled(self._dot(narrow.values, _decode(tiles, spec, g)[: spec.n], -2, precision))
        padded = jnp.pad(narrow.values, ((0, 0), (0, len(tiles) * layout.TILE_ROWS - spec.n)))

        def add_slab(i: Array, total: Array) -> Array:
            first_row, dense = _decode_slab(tiles, spec, i, step)
            unseen = first_row + jnp.arange(rows) >= i * rows
            part = jnp.where(unseen[None], lax.dynamic_slice_in_dim(padded, first_row, rows, axis=1), 0)
            return total + self._dot(part, dense, -2, precision)

        return narrow.rescaled(lax.fori_loop(0, slabs, add_slab, jnp.zeros((len(g), spec.k), g.dtype)))

    def experts_forward(
        self, x: Array, chosen: Array, stacks: Sequence[Array], specs: Sequence[Spec], precision: Precision
    ) -> list[Array]:
        """x [m, k] and chosen [m, used] give [m · used, n] for each stack."""
        return [
            self._by_expert(self._forward, x, chosen, stack, spec, spec.n, precision)
            for stack, spec in zip(stacks, specs, strict=True)
        ]

    def experts_backward(
        self, g: Array, chosen: Array, stack: Array, spec: Spec, precision: Precision
    ) -> Array:
        """g [choices, n] and chosen [choices] give [choices, k]."""
        return self._by_expert(self.backward, g, chosen[:, None], stack, spec, spec.k, precision)

    def _forward(self, x: Array, tiles: Array, spec: Spec, precision: Precision) -> Array:
        step, slabs = self._slabs(spec, precision)
        narrow = _operand(round_to_int8(x, spec) if precision.int8 else x, precision)

        def write_slab(i: Array, out: Array) -> Array:
            first_row, dense = _decode_slab(tiles, spec, i, step)
            part = self._dot(narrow.values, dense, -1, precision)
            return lax.dynamic_update_slice_in_dim(out, part, first_row, axis=1)

        if slabs == 1:
            out = self._dot(narrow.values, _decode(tiles, spec, x), -1, precision)
        else:
            out = lax.fori_loop(
                0, slabs, write_slab, jnp.zeros((len(x), len(tiles) * layout.TILE_ROWS), x.dtype)
            )
        return narrow.rescaled(out[:, : spec.n])

    def _by_expert(
        self,
        product: Callable[..., Array],
        x: Array,
        chosen: Array,
        stack: Array,
        spec: Spec,
        width: int,
        precision: Precision,
    ) -> Array:
        """Batched products on as many groups at a time as make a slab. The spare groups are skipped."""
        groups = sort_into_groups(chosen.ravel(), len(stack))
        count, rows = groups.choices.shape
        # Fewer groups at a time leave fewer spare ones in the last batch, and most of the stack packed.
        most = count if rows == 1 else -(-len(stack) // (4 if precision.half else 8))
        step = max(1, min(self._slab(precision) // (spec.n * spec.k), most))
        batched = jax.vmap(functools.partial(product, spec=spec, precision=precision))

        def multiply(choices: Array, experts: Array) -> Array:
            return batched(x[choices // chosen.shape[1]], stack[experts])

        def write_groups(i: Array, out: Array) -> Array:
            # Like the slice, the update backs up at the end.
            own = (lax.dynamic_slice_in_dim(a, i * step, step) for a in (groups.choices, groups.experts))
            return lax.dynamic_update_slice_in_dim(out, multiply(*own), i * step, 0)

        if step >= count:
            return groups.by_choice(multiply(groups.choices, groups.experts))
        out = jnp.zeros((count, rows, width), x.dtype)
        return groups.by_choice(lax.fori_loop(0, -(-groups.filled // step), write_groups, out))

    def _dot(self, x: Array, dense: Array, axis: int, precision: Precision) -> Array:
        if precision.half:
            return dot(x, dense.astype(x.dtype), (-1, axis))
        numbers = ((1,), (2 + axis,)), ((), ())
        return lax.dot_general(x, dense.astype(x.dtype), numbers, self._float32_algorithm(len(x)))

    def _float32_algorithm(self, rows: int) -> Any:
        return "highest"

    def _slab(self, precision: Precision) -> int:
        return self.half_slab if precision.half else self.slab

    def _slabs(self, spec: Spec, precision: Precision) -> tuple[int, int]:
        """Tiles in a slab, and the number of slabs."""
        tiles = layout.tile_count(spec.n)
        most = max(1, self._slab(precision) // (layout.TILE_ROWS * spec.k))
        if tiles <= most:
            return tiles, 1
        unit = _TILES_AT_ONCE if most >= _TILES_AT_ONCE else 1
        slabs = -(-tiles // (most - most % unit))
        return -(-tiles // (slabs * unit)) * unit, slabs


# A CPU decodes to float32 what its cache holds.
ON_CPU = Decoding(slab=1 << 18)


def _operand(x: Array, precision: Precision) -> Narrowed:
    return narrowed(x, precision.half) if precision.half else Narrowed(x)


def _decode(tiles: Array, spec: Spec, x: Array) -> Array:
    """The dense rows, padding included, made no sooner than the x that they are for."""
    return spec.decode_rows(layout.to_rows(after(tiles, x)))


def _decode_slab(tiles: Array, spec: Spec, i: Array, step: int) -> tuple[Array, Array]:
    """Slab i's first row and its dense rows. A short last slab overlaps the one before."""
    start = jnp.minimum(i * step, len(tiles) - step)
    return start * layout.TILE_ROWS, _decode(lax.dynamic_slice_in_dim(tiles, start, step), spec, i)
