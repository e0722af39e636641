"""Flash attention in plain XLA: a loop over blocks of queries, and in it one over the keys in their sight.

Inside, arrays are [..., groups, heads in a group, seq, dim], and keys and values have one head in a group.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from tljax.ops._arrays import widen, with_rank
from tljax.ops.attention_kernels.scores import (
    Settings,
    by_group,
    by_token,
    capped,
    finite,
    join_sinks,
    unpadded,
    visible,
)
from tljax.ops.half import narrowed

# The scores in a block of all heads, and its shortest side. A CPU wants them in its cache, and an
# accelerator wants enough work to hide the loop.
_CPU_BLOCK, _ACCELERATOR_BLOCK = (1 << 19, 128), (1 << 25, 256)
_LONGEST_SIDE, _TILE = 2048, 128


class Scaled(NamedTuple):
    """An operand of the products, which stands for `values * unit`."""

    values: Array
    unit: Any


# For a block's index: its keys, its values and their positions.
Read = Callable[[Any], tuple[Scaled, Scaled, Array]]
# For the positions of a block of queries: the first block of keys in sight, and the one after the last.
Sight = Callable[[Array], tuple[Any, Any]]


def narrow(x: Array, half: Any) -> Scaled:
    """In the type `half`, or else in at least float32. In float16, a group's heads share a power of two."""
    group: Any = (-3, -2, -1)
    values, unit = narrowed(x, half, group) if half else (widen(x), None)
    return Scaled(values, 1.0 if unit is None else unit)


def _gain(half: Any) -> float:
    """The bound on scaled values, and so the factor for weights between 0 and 1."""
    return 2.0**15 if half == jnp.float16 else 1.0


def block_side(q: Array, window: int, platform: str) -> int:
    scores, least = _CPU_BLOCK if platform == "cpu" else _ACCELERATOR_BLOCK
    side = min(math.isqrt(scores // math.prod((*q.shape[:-3], q.shape[-2]))), window or _LONGEST_SIDE)
    return 1 << min(max(side, least), _LONGEST_SIDE).bit_length() - 1


def block_length(length: int, side: int) -> int:
    """Blocks of whole tiles that cover a length with little padding."""
    blocks = -(-length // side)
    return length if blocks == 1 else -(-length // (blocks * _TILE)) * _TILE


class Blocked(NamedTuple):
    how: Settings
    side: int
    lengths: Array | None = None  # [...], past which queries and keys are padding

    def forward(self, q: Array, k: Array, v: Array, sinks: Array) -> tuple[Array, Array]:
        positions = jnp.arange(q.shape[-3], dtype=jnp.int32)
        out, lse = attend(q, positions, sinks, v.shape[-2:], *_sequence(k, v, *self), self.how, self.side)
        if self.lengths is None:
            return out, lse
        real = unpadded(self.lengths, q.shape[-3])
        return jnp.where(real[..., None, None], out, 0), jnp.where(real[..., None, :], lse, sinks[..., None])

    def backward(self, q: Array, k: Array, v: Array, out: Array, lse: Array, g: Array) -> tuple[Array, ...]:
        if self.lengths is not None:
            g = jnp.where(unpadded(self.lengths, q.shape[-3])[..., None, None], g, 0)
        return _gradients(q, k, v, out, lse, g, *self)


def attend(
    q: Array,
    positions: Array,
    sinks: Array,
    value_shape: tuple[int, ...],
    read: Read,
    sight: Sight,
    how: Settings,
    side: int,
) -> tuple[Array, Array]:
    """The online softmax, over keys wherever they lie. `value_shape` is the groups and a value's size."""
    (groups, width), length = value_shape, q.shape[-3]
    size = block_length(length, side)
    queries, positions = _operand(q, groups, size, how), padded(positions, size, -1, -1)

    def query_block(i: Any, results: tuple[Array, Array]) -> tuple[Array, Array]:
        own, places = _part(queries, i, size), _block(positions, i, size, -1)

        def key_block(j: Any, state: tuple[Array, ...]) -> tuple[Array, ...]:
            (old_peak, total, mixed), (k, v, held) = state, read(j)
            scores, _ = _scores(own, k, places, held, how)
            peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - finite(peak)), jnp.exp(old_peak - finite(peak))
            added = _mix(weights * _gain(how.half), v.values, how) * (v.unit / _gain(how.half))
            return peak, total * decay + weights.sum(-1, keepdims=True), mixed * decay + added

        column = _zeros(own.values, size, 1)
        start = column - jnp.inf, column, _zeros(own.values, size, width)
        peak, total, mixed = _loop(*sight(places), key_block, start)
        out, lse = mixed / jnp.where(total == 0, 1, total), peak + jnp.log(total)
        return _put(results[0], out, i), _put(results[1], lse, i)

    rows = positions.shape[-1]
    start = _zeros(queries.values, rows, width), _zeros(queries.values, rows, 1)
    out, lse = (x[..., :length, :] for x in _loop(0, rows // size, query_block, start))
    return join_sinks(by_token(out), lax.collapse(lse[..., 0], -3, -1), sinks)


def _gradients(
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    g: Array,
    how: Settings,
    side: int,
    lengths: Array | None,
) -> tuple[Array, Array, Array]:
    """The gradients of q, k and v. Each block's weights are recomputed from the log-sum-exp."""
    (length, _, dim), (keys, groups, width) = q.shape[-3:], v.shape[-3:]
    size, key_size = block_length(length, side), block_length(keys, side)
    read, sight = _sequence(k, v, how, side, lengths)
    key_unit, value_unit = (x.unit for x in read(0)[:2])
    queries, cotangents = _operand(q, groups, size, how), _operand(g, groups, size, how)
    out, lse = (padded(by_group(x, groups), size) for x in (out, finite(lse).swapaxes(-1, -2)[..., None]))
    # The scores' gradients are counted in the units of g and v, where they lie below 2 * width * gain².
    expected = (widen(cotangents.values) * (out / value_unit)).sum(-1, keepdims=True)
    shrink = 1 / (2 * width * _gain(how.half)) if how.half == jnp.float16 else 1.0
    positions = padded(jnp.arange(length, dtype=jnp.int32), size, -1, -1)

    def query_block(i: Any, gradients: tuple[Array, ...]) -> tuple[Array, ...]:
        own, places = _part(queries, i, size), _block(positions, i, size, -1)
        own_g, own_lse, own_expected = (_block(x, i, size) for x in (cotangents.values, lse, expected))

        def key_block(j: Any, sums: tuple[Array, ...]) -> tuple[Array, ...]:
            (dq, dk, dv), (k, v, held) = sums, read(j)
            scores, slopes = _scores(own, k, places, held, how)
            # A huge score that rounds otherwise than in the forward pass must not overflow.
            weights = jnp.exp(jnp.minimum(scores - own_lse, 0))
            d = weights * (_products(own_g, v.values, how) - own_expected) * (slopes * shrink)
            dk = _put(dk, _block(dk, j, key_size) + _gather(d, own.values, how), j)
            dv = _put(dv, _block(dv, j, key_size) + _gather(weights * _gain(how.half), own_g, how), j)
            return dq + _mix(d, k.values, how), dk, dv

        dq, *others = _loop(*sight(places), key_block, (_zeros(own_g, size, dim), *gradients[1:]))
        return _put(gradients[0], dq, i), *others

    rows, first_head = positions.shape[-1], cotangents.values[..., :1, :, :]
    start = [_zeros(first_head, -(-keys // key_size) * key_size, columns) for columns in (dim, width)]
    dq, dk, dv = _loop(0, rows // size, query_block, (_zeros(cotangents.values, rows, dim), *start))
    unit = value_unit * (how.scale / shrink)
    dq, dk, dv = dq * (unit * key_unit), dk * (unit * queries.unit), dv / _gain(how.half)
    ends = zip((dq, dk, dv), (length, keys, keys), strict=True)
    dq, dk, dv = (by_token(x[..., :end, :] * cotangents.unit) for x, end in ends)
    return dq, dk, dv


def _sequence(k: Array, v: Array, how: Settings, side: int, lengths: Array | None) -> tuple[Read, Sight]:
    """For keys that lie in order from position 0."""
    length, groups = k.shape[-3:-1]
    size = block_length(length, side)
    keys, values = _operand(k, groups, size, how), _operand(v, groups, size, how)
    positions = padded(jnp.arange(length, dtype=jnp.int32), size, -1, -1)
    blocks = len(positions) // size
    if lengths is not None:
        real = unpadded(lengths, len(positions))
        positions = jnp.where(real, with_rank(positions, real.ndim), -1)

    def read(j: Any) -> tuple[Scaled, Scaled, Array]:
        return _part(keys, j, size), _part(values, j, size), _block(positions, j, size, -1)

    def sight(places: Array) -> tuple[Any, Any]:
        if blocks == 1 or not (how.causal or how.window):
            return 0, blocks
        first = jnp.maximum(places[0] - how.window + 1, 0) // size if how.window else 0
        last = places.max() + (0 if how.causal else how.window - 1)
        return first, jnp.minimum(last // size + 1, blocks)

    return read, sight


def _scores(q: Scaled, k: Scaled, places: Array, held: Array, how: Settings) -> tuple[Array, Array | float]:
    scores, slopes = capped(_products(q.values, k.values, how) * (q.unit * k.unit * how.scale), how)
    seen = with_rank(visible(places, held, how)[..., None, None, :, :], scores.ndim)
    return jnp.where(seen, scores, -jnp.inf), slopes


def _products(q: Array, k: Array, how: Settings) -> Array:
    return _dot("...rqd,...kd->...rqk", q, k[..., 0, :, :], how)


def _mix(weights: Array, v: Array, how: Settings) -> Array:
    return _dot("...rqk,...kd->...rqd", weights, v[..., 0, :, :], how)


def _gather(weights: Array, q: Array, how: Settings) -> Array:
    return _dot("...rqk,...rqd->...kd", weights, q, how)[..., None, :, :]


def _dot(formula: str, a: Array, b: Array, how: Settings) -> Array:
    """In the type of b, with sums in at least float32."""
    precision, wide = "default" if how.half else how.precision, _wide(b)
    return jnp.einsum(formula, a.astype(b.dtype), b, precision=precision, preferred_element_type=wide)


def _wide(x: Array) -> Any:
    return jnp.float64 if x.dtype == jnp.float64 else jnp.float32


def _operand(x: Array, groups: int, size: int, how: Settings) -> Scaled:
    return narrow(padded(by_group(x, groups), size), how.half)


def padded(x: Array, size: int, axis: int = -2, fill: int = 0) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % size)
    return jnp.pad(x, widths, constant_values=fill)


def _block(x: Array, index: Any, size: int, axis: int = -2) -> Array:
    return lax.dynamic_slice_in_dim(x, index * size, size, x.ndim + axis, allow_negative_indices=False)


def _part(x: Scaled, index: Any, size: int) -> Scaled:
    return x._replace(values=_block(x.values, index, size))


def _put(x: Array, block: Array, index: Any) -> Array:
    start = index * block.shape[-2]
    return lax.dynamic_update_slice_in_dim(x, block, start, x.ndim - 2, allow_negative_indices=False)


def _zeros(after: Array, rows: int, columns: int) -> Array:
    """Zeros that depend on an operand. XLA would allocate plain ones for all layers at the start."""
    never = after[..., :1, :1] > jnp.inf
    return jnp.broadcast_to(never.astype(_wide(after)), (*after.shape[:-2], rows, columns))


def _loop(first: Any, end: Any, body: Callable[[Any, Any], Any], state: Any) -> Any:
    if isinstance(first, int) and isinstance(end, int) and end == first + 1:
        return body(first, state)
    return lax.fori_loop(jnp.int32(first), jnp.int32(end), body, state)
