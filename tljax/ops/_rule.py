"""What every gradient rule shares: broadcasting, dtypes, `shard_map` and meshes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tljax.ops._arrays import is_float
from tljax.ops._sharding import explicit_mesh, partitioned

Gradients = Sequence[Array | None]


def match_varying(*arrays: Array) -> list[Array]:
    """Mark every array as varying over each `shard_map` axis that any of them varies over.

    A `custom_vjp` must return cotangents of its operands' own types. Casting before the call puts
    the sum over devices that a replicated operand needs outside the rule, where JAX adds it.
    """
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    union = frozenset().union(*varying)
    return [
        array if own == union else lax.pcast(array, tuple(sorted(union - own)), to="varying")
        for array, own in zip(arrays, varying, strict=True)
    ]


def apply_rule(
    forward: Callable[..., tuple[Any, Any]],
    backward: Callable[[Any, Any], Gradients],
    *operands: Array | None,
) -> Any:
    """Call `forward` as a `jax.custom_vjp` whose gradient is `backward`.

    `forward(*operands)` returns the result and what to save. `backward(saved, g)` returns a gradient
    for each operand, which is then summed to the operand's shape and given its dtype and sharding.
    Those of absent and integer operands are dropped. Both functions must be plain `jax.numpy`, since
    higher derivatives differentiate them, and may close over static values only.
    """
    leaves, structure = jax.tree.flatten(operands)
    operands = jax.tree.unflatten(structure, match_varying(*leaves))
    types = [jax.typeof(x) if x is not None and is_float(x) else None for x in operands]
    if all(kind is None for kind in types):
        return forward(*operands)[0]
    mesh = explicit_mesh(*leaves)
    specs = tuple(None if kind is None else kind.sharding.spec for kind in types)

    def fitted_backward(saved: Any, g: Any) -> Gradients:
        pairs = zip(backward(saved, g), types, strict=True)
        return tuple(None if kind is None else _fit(gradient, kind) for gradient, kind in pairs)

    rule = jax.custom_vjp(lambda *arrays: forward(*arrays)[0])
    rule.defvjp(forward, partitioned(fitted_backward, mesh, specs))
    return rule(*operands)


def _fit(gradient: Any, operand: Any) -> Array:
    added = gradient.ndim - operand.ndim
    stretched = [added + i for i, size in enumerate(operand.shape) if size != gradient.shape[added + i]]
    if added or stretched:
        gradient = jnp.sum(gradient, (*range(added), *stretched)).reshape(operand.shape)
    return gradient.astype(operand.dtype)
