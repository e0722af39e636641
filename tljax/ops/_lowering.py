"""A function in plain JAX that has a faster lowering on the CPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tljax.ops._rule import match_varying

Function = Callable[..., Sequence[Array]]


def with_cpu_lowering(
    name: str, plain: Function, fast: Function, like: Sequence[int], native: bool = True
) -> Function:
    """`plain`, computed by `fast` on a CPU. Derivatives are those of `plain`.

    Both take arrays with the same leading axes, and static keywords. Result i has the type of operand
    `like[i]`. The compiler cannot split a `native` call and would gather its operands, so a program for
    several devices takes `plain` instead, except under `shard_map`.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *types, **_: [types[i] for i in like])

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
        return primitive.bind(*leading, settings=settings), [0] * len(like)

    def lower(function: Function, ctx: Any, *operands: Any, settings: Any) -> Any:
        return lower_locally(functools.partial(function, **dict(settings)), ctx, *operands)

    def lower_on_cpu(ctx: Any, *operands: Any, settings: Any) -> Any:
        return lower(plain if native and _is_partitioned(ctx) else fast, ctx, *operands, settings=settings)

    primitive.def_impl(evaluate)
    ad.primitive_jvps[primitive], batching.primitive_batchers[primitive] = jvp, batch
    mlir.register_lowering(primitive, functools.partial(lower, plain))
    mlir.register_lowering(primitive, lower_on_cpu, platform="cpu")
    return lambda *arrays, **settings: primitive.bind(
        *match_varying(*arrays), settings=tuple(settings.items())
    )


def _is_partitioned(ctx: Any) -> bool:
    """Whether the compiler will share this code out among devices, as it does outside `shard_map`."""
    context = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        return any(size > 1 and name not in context.manual_axes for name, size in context.mesh.shape.items())
    return getattr(context, "num_devices", 1) > 1


def lower_locally(function: Function, ctx: Any, *operands: Any) -> Any:
    """Kernels see plain arrays: under shard_map the local shards, elsewhere what the partitioner gathers."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        plain_in, plain_out = (
            [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]
            for avals in (ctx.avals_in, ctx.avals_out)
        )
        rule = mlir.lower_fun(function, multiple_results=True)
        return rule(ctx.replace(avals_in=plain_in, avals_out=plain_out), *operands)
