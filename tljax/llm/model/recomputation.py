"""Trading arithmetic for memory in the backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from tljax.ops._rule import match_varying

_KEPT = "product"


def kept(product: Array) -> Array:
    """Marks what `recomputed` keeps under `keep_matmuls`."""
    return checkpoint_name(product, _KEPT)


def recomputed(
    function: Callable[..., Any], x: Array, *others: Any, keep_matmuls: bool, closes_over: bool
) -> Any:
    """`function(x, *others)`, whose first result is like `x`, and which the backward pass computes again.

    The gradient keeps only the arguments and, with `keep_matmuls`, what is marked as `kept`. `closes_over`
    says that the function may hold traced values of its own.
    """
    if closes_over:
        function, held = jax.closure_convert(function, x, *others)
        others = (*others, *held)
    policy = jax.checkpoint_policies.save_only_these_names(*[_KEPT] * keep_matmuls)
    checkpointed = jax.checkpoint(function, policy=policy)
    leaves, structure = jax.tree.flatten((x, *others))
    return _in_order(checkpointed, *jax.tree.unflatten(structure, match_varying(*leaves)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_order(function: Callable[..., Any], *arguments: Any) -> Any:
    """`jax.checkpoint` alone saves nothing on a CPU: XLA drops its barriers and merges the two passes.

    So what was kept is made to depend on the gradient. The tests check the memory that this saves.
    """
    return function(*arguments)


def _backward(_: Callable[..., Any], pull_back: Any, cotangents: Any) -> Any:
    lost = jnp.isnan(cotangents[0][..., 0])

    def delayed(saved: Any) -> Any:
        """What was kept is unchanged wherever the gradient is a number, but cannot be known before it is."""
        if not jnp.issubdtype(saved.dtype, jnp.floating):
            return saved
        if saved.ndim == 1:  # XLA would broadcast every layer's norm weights to full size at the start.
            return jnp.where(lost.all(), jnp.nan, saved)
        if saved.ndim > lost.ndim and saved.shape[: lost.ndim] == lost.shape:
            return jnp.where(jnp.expand_dims(lost, range(lost.ndim, saved.ndim)), jnp.nan, saved)
        return saved

    return jax.tree.map(delayed, pull_back)(cotangents)


_in_order.defvjp(jax.vjp, _backward)
