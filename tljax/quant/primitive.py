"""The linear primitive inside qmatmul, with its rules for every transform and platform.

It takes x and one or more weights, and gives x @ w.T for each. Transposed, it takes one weight and
gives g @ w. Having real jvp and transpose rules is what lets `hessian` through an opaque kernel.
`rounded` takes x to int8, and allows a kernel to take g and w to int16.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tljax.ops._lowering import lower_locally
from tljax.quant import kernels
from tljax.quant.qtensor import Spec

qmatmul_p = Primitive("qmatmul")
qmatmul_p.multiple_results = True


def pull_back(
    cotangents: Sequence[Array], weights: Sequence[Array], specs: Sequence[Spec], rounded: bool, kernel: str
) -> Array:
    """The sum of g @ w over the weights."""
    parts = [
        qmatmul_p.bind(g, tiles, specs=(spec,), transposed=True, rounded=rounded, kernel=kernel)[0]
        for g, tiles, spec in zip(cotangents, weights, specs, strict=True)
    ]
    return functools.reduce(jnp.add, parts)


def _widths(specs: Sequence[Spec], transposed: bool) -> list[int]:
    return [spec.k if transposed else spec.n for spec in specs]


@qmatmul_p.def_impl
@functools.partial(jax.jit, static_argnames=("specs", "transposed", "rounded", "kernel"))
def _evaluate(*operands: Array, **params: Any) -> list[Array]:
    with jax.disable_jit(False):
        return qmatmul_p.bind(*operands, **params)


@qmatmul_p.def_abstract_eval
def _result_types(x: Any, *_: Any, specs: Sequence[Spec], transposed: bool, **__: Any) -> list[Any]:
    sharding = x.sharding.update(spec=jax.P(*x.sharding.spec[:-1], None))
    return [
        x.update(shape=(*x.shape[:-1], width), sharding=sharding, weak_type=False)
        for width in _widths(specs, transposed)
    ]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    # Rounding is straight-through: the tangent is never rounded.
    tangent = ad.instantiate_zeros(tangents[0])
    return qmatmul_p.bind(*primals, **params), qmatmul_p.bind(
        tangent, *primals[1:], **params | {"rounded": False}
    )


def _transpose(
    cotangents: Sequence[Any],
    _: Any,
    *weights: Array,
    specs: Any,
    transposed: bool,
    rounded: bool,
    kernel: str,
) -> list[Array | None]:
    dense = [ad.instantiate_zeros(g) for g in cotangents]
    if transposed:
        (result,) = qmatmul_p.bind(
            *dense, *weights, specs=specs, transposed=False, rounded=False, kernel=kernel
        )
    else:
        result = pull_back(dense, weights, specs, False, kernel)
    return [result, *[None] * len(weights)]


def _batch(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[Any, list[int]]:
    mapped = {i: jnp.moveaxis(operands[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}

    def apply(replaced: dict[int, Array]) -> list[Array]:
        return qmatmul_p.bind(*(replaced.get(i, operand) for i, operand in enumerate(operands)), **params)

    # A batch of x alone is just more rows; a batch of weights goes one by one.
    results = apply(mapped) if list(mapped) == [0] else lax.map(apply, mapped)
    return results, [0] * len(results)


def _compute(
    platform: str,
    device: Any,
    x: Array,
    *weights: Array,
    specs: Sequence[Spec],
    transposed: bool,
    rounded: bool,
    kernel: str,
) -> list[Array]:
    widths = _widths(specs, transposed)
    if x.size == 0 or not any(widths):
        return [jnp.zeros((*x.shape[:-1], width), x.dtype) for width in widths]
    module = kernels.for_platform(platform, "xla" if x.dtype == jnp.float64 else kernel, device)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    results = (
        [module.backward(rows, *weights, *specs, rounded)]
        if transposed
        else module.forward(rows, weights, specs, rounded)
    )
    return [result.reshape(*x.shape[:-1], width) for result, width in zip(results, widths, strict=True)]


def register_lowerings(primitive: Primitive, compute: Callable[..., list[Array]]) -> None:
    """`compute` takes the platform and the mesh's abstract device before the primitive's own arguments."""

    def lower(platform: str, ctx: Any, *operands: Any, **params: Any) -> Any:
        mesh = ctx.avals_in[0].sharding.mesh
        device = mesh.abstract_device or jax.sharding.get_abstract_mesh().abstract_device
        return lower_locally(functools.partial(compute, platform, device, **params), ctx, *operands)

    mlir.register_lowering(primitive, functools.partial(lower, "other"))
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform=platform)


ad.primitive_jvps[qmatmul_p] = _jvp
ad.primitive_transposes[qmatmul_p] = _transpose
batching.primitive_batchers[qmatmul_p] = _batch
register_lowerings(qmatmul_p, _compute)
