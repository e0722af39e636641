"""Trading arithmetic for memory in the backward pass."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from tljax.ops._lowering import with_cpu_lowering
from tljax.ops._rule import match_varying

_KEPT, _ALWAYS_KEPT = "matmul output", "always kept"


def kept(product: Array) -> Array:
    """Marks a matmul's output, which is costly to recompute."""
    return checkpoint_name(product, _KEPT)


def always_kept(result: Array) -> Array:
    """Marks what is so costly to recompute that it is kept even without `keep_matmuls`."""
    return checkpoint_name(result, _ALWAYS_KEPT)


def checkpoint(
    function: Callable[..., Any], *arguments: Any, keep_matmuls: bool, closes_over: bool, half: Any = None
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """`jax.checkpoint` for a layer, whose first result is [..., seq, width]. Gives it with its arguments.

    A gradient keeps only the arguments and, with `keep_matmuls`, what is marked as `kept`. `closes_over`
    says that the function may hold traced values of its own, which then become arguments.
    """
    if closes_over:
        function, held = jax.closure_convert(function, *arguments)
        arguments = (*arguments, *held)
    policy = jax.checkpoint_policies.save_only_these_names(_ALWAYS_KEPT, *[_KEPT] * keep_matmuls)
    leaves, structure = jax.tree.flatten(arguments)
    arguments = jax.tree.unflatten(structure, match_varying(*leaves))
    return _in_order, (jax.checkpoint(function, policy=policy), *arguments)


def _backward(_: Callable[..., Any], pull_back: Any, cotangents: Any) -> Any:
    lost = jnp.isnan(cotangents[0][..., 0])

    def delayed(saved: Any) -> Any:
        if not jnp.issubdtype(saved.dtype, jnp.floating):
            return saved
        if saved.ndim == 1:  # XLA would broadcast every layer's norm weights to full size at the start.
            return _after(saved, lost.all())[0]
        if saved.ndim > lost.ndim and saved.shape[: lost.ndim] == lost.shape:
            return _after(saved, lost)[0]
        return saved

    return jax.tree.map(delayed, pull_back)(cotangents)


def _after_on_cpu(saved: Array, lost: Array) -> Sequence[Array]:
    """`jax.checkpoint` alone saves nothing on a CPU: XLA drops its barriers and merges the two passes.

    So what was kept is made to depend on the gradient. It is unchanged wherever that is a number.
    """
    return [jnp.where(jnp.expand_dims(lost, range(lost.ndim, saved.ndim)), jnp.nan, saved)]


_after = with_cpu_lowering("after_gradient", lambda saved, _: [saved], _after_on_cpu, (0,), native=False)
_in_order: Any = jax.custom_vjp(operator.call, nondiff_argnums=(0,))
_in_order.defvjp(jax.vjp, _backward)
