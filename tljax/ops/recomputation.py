"""Trading arithmetic for memory in the backward pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from tljax.ops._lowering import with_cpu_lowering
from tljax.ops._ordering import after
from tljax.ops._rule import match_varying
from tljax.ops.half import Narrowed, narrowed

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
    says that the function may hold traced values of its own, which then become arguments. Without
    `keep_matmuls`, the layer's input is kept in the 16-bit type `half`, if there is one.
    """
    if closes_over:
        function, held = jax.closure_convert(function, *arguments)
        arguments = (*arguments, *held)
    policy = jax.checkpoint_policies.save_only_these_names(_ALWAYS_KEPT, *[_KEPT] * keep_matmuls)
    leaves, structure = jax.tree.flatten(arguments)
    layer = jax.checkpoint(function, policy=policy)
    in_order = jax.custom_vjp(layer)
    in_order.defvjp(functools.partial(_forward, layer, None if keep_matmuls else half), _backward)
    return in_order, jax.tree.unflatten(structure, _gradients_together(match_varying(*leaves)))


@jax.custom_jvp
def _gradients_together(arrays: list[Array]) -> list[Array]:
    """The same arrays, whose gradients are all made before any is used.

    Otherwise a GPU's scheduler may put off the adapters' gradients, and keep all activations for them.
    """
    return arrays


@functools.partial(_gradients_together.defjvp, symbolic_zeros=True)
def _tangents_together(primals: tuple[list[Array]], tangents: tuple[list[Any]]) -> Any:
    moving = {i: tangent for i, tangent in enumerate(tangents[0]) if not isinstance(tangent, SymbolicZero)}
    moving = lax.optimization_barrier(moving)
    return primals[0], [moving.get(i, tangent) for i, tangent in enumerate(tangents[0])]


def _forward(function: Callable[..., Any], half: Any, *arguments: Any) -> Any:
    results, pull_back = jax.vjp(function, *arguments)
    if not half:
        return results, pull_back
    stream = results[0]

    def stored(saved: Any) -> Any:
        is_stream = (saved.shape, saved.dtype) == (stream.shape, jnp.float32)
        # The barrier keeps XLA from narrowing only where the copy is read.
        return lax.optimization_barrier(narrowed(saved, half)) if is_stream else saved

    return results, jax.tree.map(stored, pull_back)


def _backward(pull_back: Any, cotangents: Any) -> Any:
    lost = jnp.isnan(cotangents[0][..., 0])

    def delayed(saved: Any) -> Any:
        if isinstance(saved, Narrowed):
            return after(saved, cotangents[0]).widened()
        if not jnp.issubdtype(saved.dtype, jnp.floating):
            return saved
        if saved.ndim == 1:  # XLA would broadcast every layer's norm weights to full size at the start.
            return _after(saved, lost.all())[0]
        if saved.ndim > lost.ndim and saved.shape[: lost.ndim] == lost.shape:
            return _after(saved, lost)[0]
        return saved

    return jax.tree.map(delayed, pull_back, is_leaf=lambda saved: isinstance(saved, Narrowed))(cotangents)


def _after_on_cpu(saved: Array, lost: Array) -> Sequence[Array]:
    """`jax.checkpoint` alone saves nothing on a CPU: XLA drops its barriers and merges the two passes.

    So what was kept is made to depend on the gradient. It is unchanged wherever that is a number.
    """
    return [jnp.where(jnp.expand_dims(lost, range(lost.ndim, saved.ndim)), jnp.nan, saved)]


_after = with_cpu_lowering("after_gradient", lambda saved, _: [saved], _after_on_cpu, (0,), native=False)
