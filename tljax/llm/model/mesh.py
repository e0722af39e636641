"""A model's mesh: its axes, how a batch is split over them, and moving activations between devices."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

DATA, FSDP, TENSOR = AXES = ("data", "fsdp", "tensor")


def check_mesh(mesh: Mesh) -> None:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"`mesh` should come from jax.make_mesh, got {type(mesh).__name__}")
    if unknown := [name for name in mesh.axis_names if name not in AXES]:
        raise ValueError(f"`mesh` has an axis {unknown[0]!r}, but the axes are data, fsdp and tensor")


def size_of(mesh: Any, axis: str) -> int:
    return 1 if mesh is None else mesh.shape.get(axis, 1)


def batch_spec(mesh: Any, batch_shape: tuple[int, ...]) -> jax.P:
    """Each axis of the mesh but `tensor` splits the first batch axis that it divides, or else copies it."""
    left, chosen = list(batch_shape), {}
    for name, size in sorted(mesh.shape.items(), key=lambda axis: -axis[1]):
        fitting = [i for i, rows in enumerate(left) if rows and rows % size == 0]
        if name != TENSOR and size > 1 and fitting:
            chosen[name] = fitting[0]
            left[fitting[0]] //= size
    return jax.P(*(tuple(n for n in mesh.axis_names if chosen.get(n) == i) or None for i in range(len(left))))


def locally(function: Callable[..., Any], mesh: Any, in_specs: Any, out_specs: Any, *arguments: Any) -> Any:
    """`shard_map` for arguments that are split in any way.

    It goes unchecked, since what the devices of `tensor` compute alike is not alike by its type.
    """
    arguments = jax.tree.map(lambda spec, part: typed(part, mesh, spec), in_specs, arguments)
    mapped = jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    return mapped(*arguments)


def typed(values: Any, mesh: Any, spec: jax.P) -> Any:
    """Arrays that are split as `spec` says along the Explicit axes. Auto axes are the compiler's."""
    if mesh is None or not mesh.explicit_axes:
        return values
    named = (() if own is None else (own,) if isinstance(own, str) else own for own in spec)
    explicit = jax.P(
        *(tuple(name for name in names if name in mesh.explicit_axes) or None for names in named)
    )
    return jax.sharding.reshard(values, NamedSharding(mesh, explicit))


def split_like(values: Any, given: Any, batch_axes: int) -> Any:
    """On Explicit axes, results are split as the inputs were `given`, so one device's code still works."""
    spec = jax.P(*jax.typeof(given).sharding.spec[:batch_axes])

    def split(x: Any) -> Array:
        # Outside `jax.set_mesh`, only a mesh with devices will do.
        sharding = jax.typeof(x).sharding
        is_concrete = sharding.mesh.explicit_axes and not isinstance(x, jax.core.Tracer)
        return typed(x, (x.sharding if is_concrete else sharding).mesh, spec)

    return jax.tree.map(split, values)


def replicated(x: Any, mesh: Any) -> Any:
    """All of x on every device, where every process can read it."""
    if mesh is None:
        return x
    x = typed(x, mesh, jax.P())
    return lax.with_sharding_constraint(x, NamedSharding(mesh, jax.P())) if mesh.auto_axes else x


def is_shared_out(mesh: Any, count: int) -> bool:
    """Whether the devices of `tensor` each take some of this many heads or hidden units."""
    return size_of(mesh, TENSOR) > 1 and count > 0 and count % size_of(mesh, TENSOR) == 0


def own_share(x: Array, axis: int) -> Array:
    """Inside `locally`, this device's part of an axis that `tensor` shares out."""
    size = x.shape[axis] // lax.axis_size(TENSOR)
    return lax.dynamic_slice_in_dim(x, lax.axis_index(TENSOR) * size, size, axis)


def all_shares(x: Array, axis: int) -> Array:
    """The reverse of `own_share`."""
    return lax.all_gather(x, TENSOR, axis=axis % x.ndim, tiled=True)
