"""Attention within a whole sequence, in memory that does not grow with the number of heads."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from tljax import ops

# Up to this many tokens, all heads attend at once.
SHORT = 512
_QUERY_BLOCKS = 4

Heads = tuple[Array, Array, Array]


def causal_attention(q: Array, k: Array, v: Array) -> Array:
    """`ops.attention(q, k, v, causal=True)`."""
    return ops.attention(q, k, v, causal=True) if q.shape[-3] <= SHORT else _long(q, k, v)


@jax.custom_vjp
def _long(q: Array, k: Array, v: Array) -> Array:
    return _forward(q, k, v)[0]


def _forward(q: Array, k: Array, v: Array) -> tuple[Array, Heads]:
    return _overwrite_groups(lambda *group: [_in_blocks(*group)], q, k, v)[0], (q, k, v)


def _backward(heads: Heads, g: Array) -> tuple[Array, ...]:
    def gradients(q: Array, k: Array, v: Array, g: Array) -> Heads:
        return jax.vjp(_in_blocks, q, k, v)[1](g)

    return _overwrite_groups(gradients, *heads, g)[:3]


_long.defvjp(_forward, _backward)


def _overwrite_groups(function: Callable[..., Sequence[Array]], *arrays: Array) -> tuple[Array, ...]:
    """Call `function` on the heads of each key head in turn, and write its results over its first arguments.

    `lax.map` would fill fresh buffers, and XLA allocates those of all layers when the program starts.
    """
    groups, axis = arrays[1].shape[-2], arrays[1].ndim - 2
    sizes = [x.shape[axis] // groups for x in arrays]

    def visit(group: Array, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
        parts = (lax.dynamic_slice_in_dim(x, group * n, n, axis) for x, n in zip(arrays, sizes, strict=True))
        results = zip(arrays, function(*parts), sizes, strict=False)
        written = [lax.dynamic_update_slice_in_dim(x, result, group * n, axis) for x, result, n in results]
        return (*written, *arrays[len(written) :])

    return lax.fori_loop(0, groups, visit, arrays)


def _in_blocks(q: Array, k: Array, v: Array) -> Array:
    """Each block of queries meets only the keys up to its end, which spares most of the masked scores."""
    seq, blocks = q.shape[-3], []
    for index in range(_QUERY_BLOCKS):
        start, end = seq * index // _QUERY_BLOCKS, seq * (index + 1) // _QUERY_BLOCKS
        visible = jnp.tri(end - start, end, start, dtype=bool)
        blocks.append(ops.attention(q[..., start:end, :, :], k[..., :end, :, :], v[..., :end, :, :], visible))
    return jnp.concatenate(blocks, -3)
