"""Meshes with Explicit axes, on which the sharding of every result is part of its type."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

Function = TypeVar("Function", bound=Callable[..., Any])
# For each axis of an array, the mesh axis or axes that it is split over, or None.
Spec = tuple[Any, ...]

RESHARD = "split the operands alike with jax.sharding.reshard"


def explicit_mesh(*values: Any) -> AbstractMesh | None:
    """The mesh of the first array that is split along an Explicit axis, if there is one."""
    shardings = (jax.typeof(x).sharding for x in jax.tree.leaves(values) if isinstance(x, Array))
    return next((s.mesh for s in shardings if any(axis is not None for axis in s.spec)), None)


def spec_of(x: Any) -> Spec:
    """How `x` is split over Explicit axes. An absent operand has no axes."""
    return tuple(jax.typeof(x).sharding.spec) if isinstance(x, Array) else (None,) * np.ndim(x)


def may_be_split(x: Array) -> bool:
    """Whether `x` is on a mesh whose Auto axes let the compiler split it, as they do under `sharded`."""
    mesh = jax.typeof(x).sharding.mesh
    return any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def whole_along(x: Array, axes: Sequence[int]) -> Array:
    """Keep the compiler from splitting `x`, and its gradient, along some axes."""
    if not may_be_split(x):
        return x
    spec = PartitionSpec(*(None if axis in axes else PartitionSpec.UNCONSTRAINED for axis in range(x.ndim)))
    return jax.lax.with_sharding_constraint(x, NamedSharding(jax.typeof(x).sharding.mesh, spec))


def partitioned(function: Callable[..., Any], mesh: AbstractMesh | None, specs: Any) -> Callable[..., Any]:
    """Let the compiler partition `function`, and shard its results as `specs` says."""
    if mesh is None:
        return function
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)


def sharded(rule: Callable[..., Spec | list[Spec]]) -> Callable[[Function], Function]:
    """State the sharding of a function's result, where JAX cannot infer it. This goes under `op`.

    `rule` takes any of the function's arguments by name, and `result` for the result's shape and dtype. It
    returns the result's spec, or a list of specs for several results. An axis whose size does not divide
    among its devices is left whole.
    """

    def decorate(function: Function) -> Function:
        signature, wanted = inspect.signature(function), inspect.signature(rule).parameters

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            mesh = explicit_mesh(args, kwargs)
            if mesh is None:
                return function(*args, **kwargs)
            leaves, structure = jax.tree.flatten((args, kwargs))
            arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, Array)}

            def of_arrays(arrays: dict[int, Array]) -> Any:
                args, kwargs = jax.tree.unflatten(structure, [arrays.get(i, x) for i, x in enumerate(leaves)])
                return function(*args, **kwargs)

            # This checks the arguments too, so that a rule sees only valid ones.
            unsplit = {i: jax.ShapeDtypeStruct(x.shape, x.dtype) for i, x in arrays.items()}
            result = jax.eval_shape(of_arrays, unsplit)
            given = signature.bind(*args, **kwargs)
            given.apply_defaults()
            specs = rule(**{name: result if name == "result" else given.arguments[name] for name in wanted})
            types, results = jax.tree.flatten(result)
            pairs = zip(specs if isinstance(specs, list) else [specs], types, strict=True)
            fitted = jax.tree.unflatten(results, [_fitted(spec, kind.shape, mesh) for spec, kind in pairs])
            return partitioned(of_arrays, mesh, fitted)(arrays)

        return cast(Function, call)

    return decorate


def merged(*specs: Spec) -> Spec:
    """One spec with every split of these, which line up from the right as shapes do in broadcasting."""
    axes = []
    for entries in itertools.zip_longest(*map(reversed, specs)):
        splits = {names_in(entry) for entry in entries if entry is not None}
        if len(splits) > 1:
            listed = " and ".join(map(str, sorted(splits)))
            raise ValueError(f"the operands split one axis over different mesh axes, {listed}; {RESHARD}")
        axes.append(splits.pop() if splits else None)
    return tuple(reversed(axes))


def reshaped(x: Array, shape: Sequence[int]) -> Spec:
    """The spec of `x` in another shape. Each split goes to the axis that covers its row-major place."""
    sizes = jax.typeof(x).sharding.mesh.shape
    axes: list[tuple[Any, ...]] = [()] * len(shape)
    for axis, entry in enumerate(spec_of(x)):
        outer = math.prod(x.shape[:axis])
        for name in names_in(entry):
            covering = next((i for i in range(len(shape)) if math.prod(shape[: i + 1]) > outer), None)
            if covering is not None:
                axes[covering] += (name,)
            outer *= sizes[name]
    return tuple(names or None for names in axes)


def names_in(*entries: Any) -> tuple[Any, ...]:
    """The mesh axes in some entries of a spec."""
    return tuple(jax.tree.leaves(entries))


def _fitted(spec: Spec, shape: Sequence[int], mesh: AbstractMesh) -> PartitionSpec:
    axes = []
    for entry, size in zip(spec, shape, strict=True):
        names = names_in(entry)
        while size % math.prod(mesh.shape[name] for name in names):
            names = names[:-1]
        axes.append(names or None)
    used = names_in(*axes)
    for name in used:
        if used.count(name) > 1:
            raise ValueError(f"the mesh axis {name!r} would split two axes of the result; {RESHARD}")
    return PartitionSpec(*axes)
