"""Trading arithmetic for memory in the backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tljax.ops._rule import match_varying
from tljax.quant.primitive import qmatmul_p


def recomputed(function: Callable[..., Array], x: Array, *others: Any, keep_products: bool) -> Array:
    """`function(x, *others)`, an array like `x`, which the backward pass computes again.

    The gradient keeps only the arguments and, with `keep_products`, the results of `qmatmul`.
    """
    checkpointed = jax.checkpoint(function, policy=lambda p, *_, **__: keep_products and p is qmatmul_p)
    leaves, structure = jax.tree.flatten((x, *others))
    return _in_order(checkpointed, *jax.tree.unflatten(structure, match_varying(*leaves)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_order(function: Callable[..., Array], *arguments: Any) -> Array:
    """`jax.checkpoint` alone saves nothing on a CPU: XLA drops its barriers and merges the two passes."""
    return function(*arguments)


def _backward(_: Callable[..., Array], pull_back: Any, g: Array) -> Any:
    lost = jnp.isnan(g[..., :1])

    def delayed(kept: Any) -> Any:
        """What was kept is unchanged wherever the gradient is a number, but cannot be known before g is."""
        if not jnp.issubdtype(kept.dtype, jnp.floating):
            return kept
        if kept.ndim == 1:  # XLA would broadcast every layer's norm weights to full size at the start.
            return jnp.where(lost.all(), jnp.nan, kept)
        return jnp.where(lost, jnp.nan, kept) if kept.shape[:-1] == g.shape[:-1] else kept

    return jax.tree.map(delayed, pull_back)(g)


_in_order.defvjp(jax.vjp, _backward)
