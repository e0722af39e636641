"""What every gradient rule shares, so that it holds under `shard_map` and on any mesh."""

import jax
from jax import Array, lax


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
