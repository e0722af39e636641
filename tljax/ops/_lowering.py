"""A function in plain JAX that has a faster lowering on some platforms."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tljax.ops._rule import match_varying

Function = Callable[..., Sequence[Array]]


class Target(NamedTuple):
    """What a program is being compiled for."""

    platform: str  # "cpu", "cuda", "tpu" or "other"
    device: Any  # the abstract device of the mesh, if there is one
    # Not where the compiler splits the operands, since it would gather them, nor in `jax.export`.
    takes_kernels: bool


def with_cpu_lowering(
    name: str, plain: Function, fast: Function, like: Sequence[int], native: bool = True
) -> Function:
    """`plain`, computed by `fast` on a CPU. Derivatives are those of `plain`.

    Both take arrays with the same leading axes, and static keywords. Result i has the type of operand
    `like[i]`. The compiler cannot split a `native` call and would gather its operands, so a program for
    several devices takes `plain` instead, except under `shard_map`.
    """

    def lowered(target: Target, *arrays: Array, **settings: Any) -> Sequence[Array]:
        suits = target.platform == "cpu" and (target.takes_kernels or not native)
        return (fast if suits else plain)(*arrays, **settings)

    return with_lowerings(name, plain, lowered, lambda *types: [types[i] for i in like])


def with_lowerings(
    name: str, plain: Function, lowered: Function, result_types: Callable[..., Sequence[Any]]
) -> Function:
    """`plain`, computed by `lowered`, which takes a `Target` first. Derivatives are those of `plain`."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *types, **_: result_types(*types))

    @functools.partial(jax.jit, static_argnames="settings")
    def evaluate(*arrays: Array, settings: Any) -> Sequence[Array]:
        with jax.disable_jit(False):
            return primitive.bind(*arrays, settings=settings)

    def jvp(primals: Sequence[Array], tangents: Sequence[Any], settings: Any) -> Any:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

        def of_moving(*values: Array) -> list[Array]:
            changed = dict(zip(moving, values, strict=True))
            return list(plain(*(changed.get(i, x) for i, x in enumerate(primals)), **dict(settings)))

        return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])

    def batch(arrays: Sequence[Array], axes: Sequence[int | None], settings: Any) -> Any:
        size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
        leading = (
            jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
            for x, axis in zip(arrays, axes, strict=True)
        )
        results = primitive.bind(*leading, settings=settings)
        return results, [0] * len(results)

    def lower(platform: str, ctx: Any, *operands: Any, settings: Any) -> Any:
        function = functools.partial(lowered, _target(platform, ctx), **dict(settings))
        return lower_locally(function, ctx, *operands)

    primitive.def_impl(evaluate)
    ad.primitive_jvps[primitive], batching.primitive_batchers[primitive] = jvp, batch
    mlir.register_lowering(primitive, functools.partial(lower, "other"))
    for platform in ("cpu", "cuda", "tpu"):
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform=platform)
    return lambda *arrays, **settings: primitive.bind(
        *match_varying(*arrays), settings=tuple(settings.items())
    )


def _target(platform: str, ctx: Any) -> Target:
    device = ctx.avals_in[0].sharding.mesh.abstract_device or jax.sharding.get_abstract_mesh().abstract_device
    axes = ctx.module_context.axis_context
    if hasattr(axes, "manual_axes"):  # inside shard_map
        partitioned = any(size > 1 for axis, size in axes.mesh.shape.items() if axis not in axes.manual_axes)
    else:
        partitioned = getattr(axes, "num_devices", 1) > 1
    return Target(platform, device, not (partitioned or ctx.module_context.lowering_parameters.for_export))


def lower_locally(function: Function, ctx: Any, *operands: Any) -> Any:
    """Kernels see plain arrays: under shard_map the local shards, elsewhere what the partitioner gathers."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        plain_in, plain_out = (
            [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]
            for avals in (ctx.avals_in, ctx.avals_out)
        )
        rule = mlir.lower_fun(function, multiple_results=True)
        return rule(ctx.replace(avals_in=plain_in, avals_out=plain_out), *operands)
