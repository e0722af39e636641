"""Meshes with Explicit axes, on which the sharding of every result is part of its type."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec


def explicit_mesh(*values: Any) -> AbstractMesh | None:
    """The mesh of the first array that is split along an Explicit axis, if there is one."""
    shardings = (jax.typeof(x).sharding for x in jax.tree.leaves(values) if isinstance(x, Array))
    return next((s.mesh for s in shardings if any(axis is not None for axis in s.spec)), None)


def spec_of(x: Array) -> tuple[Any, ...]:
    """For each axis of `x`, the Explicit mesh axes that it is split along, or None."""
    return tuple(jax.typeof(x).sharding.spec)


def partitioned(function: Callable[..., Any], mesh: AbstractMesh | None, specs: Any) -> Callable[..., Any]:
    """Let the compiler partition `function`, and shard its results as `specs` says."""
    if mesh is None:
        return function
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)


def replicate(values: Any, mesh: AbstractMesh) -> Any:
    """Gather every array in a pytree onto all devices of the mesh."""
    whole = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(lambda x: jax.sharding.reshard(x, whole) if isinstance(x, Array) else x, values)
