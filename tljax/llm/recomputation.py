"""Trading arithmetic for memory in the backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tljax import ops
from tljax.ops._rule import match_varying

# Up to this many tokens, all heads attend at once.
_SHORT = 512
_QUERY_BLOCKS = 4


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def recomputed(function: Callable[..., Array], x: Array, *others: Any) -> Array:
    """`function(x, *others)`, an array like `x`. The gradient keeps only the arguments and calls it again.

    `jax.checkpoint` saves nothing on a CPU, where XLA drops its barriers and merges the two calls.
    """
    return function(x, *others)


def _forward(function: Callable[..., Array], *arguments: Any) -> tuple[Array, Any]:
    return function(*arguments), arguments


def _backward(function: Callable[..., Array], arguments: Any, g: Array) -> Any:
    # This is x wherever the gradient is a number, but it cannot be known before g is.
    x = jnp.where(jnp.isnan(g), jnp.nan, arguments[0])
    return jax.vjp(function, x, *arguments[1:])[1](g)


recomputed.defvjp(_forward, _backward)


def causal_attention(q: Array, k: Array, v: Array) -> Array:
    """`ops.attention(causal=True)`, whose gradient keeps no scores. Long sequences go head by head."""
    q, k, v = match_varying(q, k, v)
    if q.shape[-3] <= _SHORT:
        return recomputed(functools.partial(ops.attention, causal=True), q, k, v)
    groups = k.shape[-2]
    by_group = [jnp.moveaxis(x.reshape(*x.shape[:-2], groups, -1, x.shape[-1]), -3, 0) for x in (q, k, v)]
    mixed = lax.map(lambda group: recomputed(_attend_in_blocks, *group), by_group)
    return jnp.moveaxis(mixed, 0, -3).reshape(q.shape)


def _attend_in_blocks(q: Array, k: Array, v: Array) -> Array:
    """Each block of queries meets only the keys up to its end, which spares most of the masked scores."""
    seq, blocks = q.shape[-3], []
    for index in range(_QUERY_BLOCKS):
        start, end = seq * index // _QUERY_BLOCKS, seq * (index + 1) // _QUERY_BLOCKS
        visible = jnp.tri(end - start, end, start, dtype=bool)
        blocks.append(ops.attention(q[..., start:end, :, :], k[..., :end, :, :], v[..., :end, :, :], visible))
    return jnp.concatenate(blocks, -3)
