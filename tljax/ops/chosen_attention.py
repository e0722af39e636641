"""Attention in which each query sees only the keys that were chosen for it, and how an indexer chooses."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from tljax.ops._arrays import as_float, as_indices, check_number, widen, with_rank
from tljax.ops._lowering import with_cpu_lowering
from tljax.ops._op import op, saturated
from tljax.ops._rule import Gradients, apply_rule
from tljax.ops._sharding import Spec, merged, sharded, spec_of
from tljax.ops.attention_kernels import blocked, dense
from tljax.ops.attention_kernels.blocked import Scaled
from tljax.ops.attention_kernels.dense import Watch
from tljax.ops.attention_kernels.scores import Settings, by_group
from tljax.ops.dot_attention import attention, each_sink
from tljax.ops.recomputation import always_kept

# Queries go in pieces whose gathered keys, or whose indexer's scores, are about this many numbers.
_PIECE = 1 << 22


def _result_spec(q: Array, k: Array, v: Array, indices: Array) -> Spec:
    batch = merged(*(spec_of(x)[:-3] for x in (q, k, v)), spec_of(indices)[:-2])
    return (*batch, *spec_of(q)[-3:-1], None)


@op("scale", indices=saturated)
@sharded(_result_spec)
def sparse_attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, indices: ArrayLike, scale: float | None = None
) -> Array:
    """`attention` in which query i sees the keys `indices[..., i, :]`, in all its heads.

    An index that is negative or past the last key stands for none, and a query with none gives zeros. A
    repeated key counts each time. Both passes take time and memory linear in the number of queries.

    The gradients are those of `attention` on each query's own keys, and a key sums those of all its uses.
    """
    q, k, v, indices = as_float(q), as_float(k), as_float(v), as_indices(indices, "indices")
    jax.eval_shape(attention, q, k, v)  # It checks their shapes.
    if indices.shape[:-1] != q.shape[:-2]:
        raise ValueError(f"indices must be [..., queries, any] to match q {q.shape}, got {indices.shape}")
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else check_number(scale, "scale")
    how = Settings(scale, causal=False, precision=jax.default_matmul_precision.value)
    return _attend(q, k, v, indices, how).astype(jnp.result_type(q, k, v))


def attend_to(
    q: Array, k: Array, v: Array, indices: Array, scale: float, watch: Watch, cached: Array | None
) -> Array:
    """`sparse_attention` on `chosen_keys`, in float32. A watched pattern has a column for every key.

    If k and v are a cache, `cached` has the queries' positions in it.
    """
    how = Settings(scale, causal=False, precision="highest")
    if not watch and cached is not None and q.size:
        return _in_cache(q, k, v, indices, cached, how=how)[0]
    if not watch:
        return _attend(q, k, v, indices, how)
    unseen = jnp.zeros((*indices.shape[:-1], k.shape[-3] + 1), bool)
    seen = jnp.put_along_axis(unseen, indices % unseen.shape[-1], True, -1, inplace=False)
    return dense.forward(q, k, v, each_sink(None, q), seen[..., None, :, :-1], how=how, watch=watch)[0]


def _attend(q: Array, k: Array, v: Array, indices: Array, how: Settings) -> Array:
    if not (q.size and v.size and indices.size):
        return jnp.zeros((*q.shape[:-1], v.shape[-1]), widen(q).dtype)
    batch_axes = q.ndim - 3
    each_query = math.prod(q.shape[:-3]) * indices.shape[-1] * max(math.prod(k.shape[-2:]), q.shape[-2])

    def gathered(
        q: Array, k: Array, v: Array, indices: Array
    ) -> tuple[tuple[Array, Array, Array, Array], Array]:
        """Each query as a sequence of its own, with its keys, values and sinks, and then its mask."""
        q, seen = q[:, None], (indices >= 0) & (indices < len(k))
        k, v = (x.at[indices].get(mode="clip") for x in (k, v))
        return (q, k, v, each_sink(None, q)), seen[:, None, None, :]

    def mix(q: Array, k: Array, v: Array, indices: Array) -> Array:
        def piece(_: None, q: Array, indices: Array) -> tuple[None, Array]:
            operands, mask = gathered(q, k, v, indices)
            return None, dense.forward(*operands, mask, how=how)[0][:, 0]

        return _in_pieces(piece, None, each_query, q, indices)[1]

    def gradients(q: Array, k: Array, v: Array, indices: Array, g: Array) -> tuple[Array, ...]:
        def piece(sums: list[Array], q: Array, indices: Array, g: Array) -> tuple[list[Array], Array]:
            operands, mask = gathered(q, k, v, indices)
            dq, *own, _ = dense.backward(*operands, g[:, None], mask, how=how)
            pairs = zip(sums, own, strict=True)
            return [x.at[indices].add(d.astype(x.dtype), mode="drop") for x, d in pairs], dq[:, 0]

        (dk, dv), dq = _in_pieces(
            piece, [jnp.zeros_like(widen(x)) for x in (k, v)], each_query, q, indices, g
        )
        return dq, dk, dv

    def backward(saved: Any, g: Array) -> Gradients:
        return *_over_batch(gradients, batch_axes)(*saved, g), None

    return apply_rule(
        lambda *saved: (_over_batch(mix, batch_axes)(*saved), saved), backward, q, k, v, indices
    )


def _plain_in_cache(q: Array, k: Array, v: Array, indices: Array, _: Array, how: Settings) -> list[Array]:
    return [_attend(q, k, v, indices, how)]


def _in_cache_on_cpu(q: Array, k: Array, v: Array, indices: Array, positions: Array, how: Settings) -> Any:
    """While a text is short enough for every key to be chosen, reading them in order is much faster."""
    slots, side = k.shape[-3], blocked.block_side(q, 0, "cpu")
    size = min(side, slots)

    def read(block: Any) -> tuple[Scaled, Scaled, Array]:
        first = jnp.minimum(block * size, slots - size)  # The last block overlaps the one before it.
        parts = (lax.dynamic_slice_in_dim(x, first, size, -3) for x in (k, v))
        keys, values = (blocked.narrow(by_group(x, k.shape[-2]), None) for x in parts)
        held = first + _counting(size, positions.ndim)
        return keys, values, jnp.where(held >= block * size, held, -1)

    def sight(places: Array) -> tuple[int, Any]:
        return 0, places.max() // size + 1

    def in_order() -> list[Array]:
        sinks, causal = each_sink(None, q), how._replace(causal=True)
        return [blocked.attend(q, positions, sinks, v.shape[-2:], read, sight, causal, side)[0]]

    gathering = functools.partial(_plain_in_cache, q, k, v, indices, positions, how)
    return lax.cond(positions.max() < indices.shape[-1], in_order, gathering)


_in_cache = with_cpu_lowering("sparse_attention", _plain_in_cache, _in_cache_on_cpu, (0,), native=False)


def chosen_keys(queries: Array, blocks: Array, positions: Array, size: int, budget: int) -> Array:
    """The indices [..., seq, any] of the keys that the tokens at `positions` [..., seq] see. -1 is none.

    Each run of `size` keys is a block, for which the indexer has one key in `blocks` [..., count, dim]. Its
    score is `Σ relu(query · key)` over the heads of `queries` [..., seq, heads, dim]. A token sees the best
    whole blocks up to itself, of `budget` keys in all, and the keys after the last whole block.
    """
    queries, blocks = lax.stop_gradient((queries, blocks))
    count, whole = min(budget // size, blocks.shape[-2]), (positions + 1) // size

    def best(queries: Array, blocks: Array, whole: Array) -> Array:
        def piece(_: None, queries: Array, whole: Array) -> tuple[None, Array]:
            scores = jnp.maximum(jnp.einsum("qhd,bd->qhb", queries, blocks, precision="highest"), 0).sum(1)
            return None, lax.top_k(jnp.where(_counting(len(blocks), 2) < whole[:, None], scores, -1), count)[
                1
            ]

        return _in_pieces(piece, None, each_query, queries, whole)[1]

    rank, each_query = (
        positions.ndim + 1,
        math.prod(positions.shape[:-1]) * queries.shape[-2] * blocks.shape[-2],
    )
    tail = whole[..., None] * size + _counting(size - 1, rank)
    tail = jnp.where(tail <= positions[..., None], tail, -1)
    if not (count and queries.size):
        return tail
    chosen = always_kept(_over_batch(best, positions.ndim - 1)(queries, blocks, whole))[..., None]
    keys = jnp.where(chosen < whole[..., None, None], chosen * size + _counting(size, rank + 1), -1)
    return jnp.concatenate([lax.collapse(keys, -2), tail], -1)


def written(cache: Array, new: Array, positions: Array) -> Array:
    """`cache` [..., slots, ...] with the rows of `new` at `positions` [..., seq]. -1 writes nothing."""

    def write(cache: Array, new: Array, positions: Array) -> Array:
        return cache.at[jnp.where(positions < 0, len(cache), positions)].set(new, mode="drop")

    return _over_batch(write, positions.ndim - 1)(cache, new.astype(cache.dtype), positions)


def _counting(size: int, rank: int) -> Array:
    return with_rank(jnp.arange(size, dtype=jnp.int32), rank)


def _over_batch(function: Callable[..., Any], axes: int) -> Callable[..., Any]:
    return functools.reduce(lambda inner, _: jax.vmap(inner), range(axes), function)


def _in_pieces(step: Callable[..., Any], carry: Any, each_query: int, *arrays: Array) -> tuple[Any, Array]:
    """A scan over pieces of the arrays' first axis. The last piece is filled with zeros."""
    length = len(arrays[0])
    if (pieces := min(-(-length * each_query // _PIECE), length)) <= 1:
        return step(carry, *arrays)
    size = -(-length // pieces)
    padded = (jnp.pad(x, [(0, -length % size)] + [(0, 0)] * (x.ndim - 1)) for x in arrays)
    stacked = [x.reshape(-1, size, *x.shape[1:]) for x in padded]
    carry, results = lax.scan(lambda carry, own: step(carry, *own), carry, stacked)
    return carry, lax.collapse(results, 0, 2)[:length]
