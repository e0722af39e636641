"""The linear primitive inside qmatmul, with its rules for every transform and platform.

Its operands are x [..., k], optionally the chosen experts [..., used], and one weight for each of `specs`.
For each weight it gives x @ w.T, as [..., n], or as [..., used, n] when the weights are stacks of experts.
Transposed, it takes such a result g and one weight, and gives g @ w [..., k], summed over the experts.

Having real jvp and transpose rules is what lets `hessian` through an opaque kernel.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tljax.ops._lowering import lower_locally
from tljax.ops.half import held
from tljax.ops.precision import Precision
from tljax.quant import kernels
from tljax.quant.kernels.pallas import MOST_ROWS
from tljax.quant.qtensor import Spec

qmatmul_p = Primitive("qmatmul")
qmatmul_p.multiple_results = True


def pull_back(
    cotangents: Sequence[Array],
    others: Sequence[Array],
    specs: Sequence[Spec],
    precision: Precision,
    kernel: str,
) -> Array:
    """The sum of g @ w over the weights. `others` are the operands that follow x."""
    chosen, weights = _split(others, specs)
    parts = [
        qmatmul_p.bind(g, *chosen, tiles, specs=(spec,), transposed=True, precision=precision, kernel=kernel)[
            0
        ]
        for g, tiles, spec in zip(cotangents, weights, specs, strict=True)
    ]
    return functools.reduce(jnp.add, parts)


def _split(others: Sequence[Any], specs: Sequence[Spec]) -> tuple[Sequence[Any], Sequence[Any]]:
    """The operands that follow x, as the chosen experts (one array or none) and the weights."""
    first_weight = len(others) - len(specs)
    return others[:first_weight], others[first_weight:]


def _shapes(x: Any, chosen: Sequence[Any], specs: Sequence[Spec], transposed: bool) -> list[tuple[int, ...]]:
    rows, used = (chosen[0].shape[:-1], chosen[0].shape[-1:]) if chosen else (x.shape[:-1], ())
    return [(*rows, spec.k) if transposed else (*rows, *used, spec.n) for spec in specs]


@qmatmul_p.def_impl
@functools.partial(jax.jit, static_argnames=("specs", "transposed", "precision", "kernel"))
def _evaluate(*operands: Array, **params: Any) -> list[Array]:
    with jax.disable_jit(False):
        return qmatmul_p.bind(*operands, **params)


@qmatmul_p.def_abstract_eval
def _result_types(x: Any, *others: Any, specs: Sequence[Spec], transposed: bool, **_: Any) -> list[Any]:
    chosen = _split(others, specs)[0]
    row_axes = (chosen[0] if chosen else x).ndim - 1
    sharding = x.sharding.update(spec=jax.P(*x.sharding.spec[:row_axes], None))
    return [
        x.update(shape=shape, sharding=sharding, weak_type=False)
        for shape in _shapes(x, chosen, specs, transposed)
    ]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    tangent = ad.instantiate_zeros(tangents[0])
    linear = params | {"precision": params["precision"].of_derivatives}
    return qmatmul_p.bind(*primals, **params), qmatmul_p.bind(tangent, *primals[1:], **linear)


def _transpose(
    cotangents: Sequence[Any],
    _: Any,
    *others: Array,
    specs: Any,
    transposed: bool,
    precision: Precision,
    kernel: str,
) -> list[Array | None]:
    dense, precision = [ad.instantiate_zeros(g) for g in cotangents], precision.of_derivatives
    if transposed:
        (result,) = qmatmul_p.bind(
            *dense, *others, specs=specs, transposed=False, precision=precision, kernel=kernel
        )
    else:
        result = pull_back(dense, others, specs, precision, kernel)
    return [result, *[None] * len(others)]


def _batch(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[Any, list[int]]:
    mapped = {i: jnp.moveaxis(operands[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}
    first_weight = len(operands) - len(params["specs"])

    def apply(replaced: dict[int, Array]) -> list[Array]:
        return qmatmul_p.bind(*(replaced.get(i, operand) for i, operand in enumerate(operands)), **params)

    # A batch of weights goes one by one; a batch of x or of chosen experts is just more rows.
    if max(mapped) >= first_weight:
        results = lax.map(apply, mapped)
    else:
        size = len(mapped[min(mapped)])
        shared = {i: lax.broadcast(operands[i], (size,)) for i in range(first_weight) if i not in mapped}
        results = apply(mapped | shared)
    return results, [0] * len(results)


def _compute(
    platform: str,
    device: Any,
    x: Array,
    *others: Array,
    specs: Sequence[Spec],
    transposed: bool,
    precision: Precision,
    kernel: str,
) -> list[Array]:
    chosen, weights = _split(others, specs)
    shapes = _shapes(x, chosen, specs, transposed)
    if x.size == 0 or not any(map(math.prod, shapes)) or (chosen and len(weights[0]) == 0):
        return [jnp.zeros(shape, x.dtype) for shape in shapes]
    # Rounded before the reshape, x is the same array as an adapter's, and XLA writes it only once.
    rows = x.astype(jnp.bfloat16) if precision.half == jnp.bfloat16 else x
    rows = rows.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if precision.half:
        rows = rows.astype(jnp.float32)
    # With many rows a CPU takes the accelerators' route, so what is checked on one holds for the others.
    many = len(rows) > MOST_ROWS * (chosen[0].shape[-1] if chosen and transposed else 1)
    portable = rows.dtype == jnp.float64 or (platform == "cpu" and precision.half and many)
    module = kernels.for_platform(platform, "xla" if portable else kernel, device)
    if chosen and transposed:
        each = module.experts_backward(rows, chosen[0].ravel(), *weights, *specs, precision)
        results = [each.reshape(*chosen[0].shape, -1).sum(-2)]
    elif chosen:
        results = module.experts_forward(rows, chosen[0].reshape(len(rows), -1), weights, specs, precision)
    elif transposed:
        results = [held(module.backward(rows, *weights, *specs, precision), precision.half)]
    else:
        results = module.forward(rows, weights, specs, precision)
    return [result.reshape(shape).astype(x.dtype) for result, shape in zip(results, shapes, strict=True)]


def _lower(platform: str, ctx: Any, *operands: Any, **params: Any) -> Any:
    mesh = ctx.avals_in[0].sharding.mesh
    device = mesh.abstract_device or jax.sharding.get_abstract_mesh().abstract_device
    return lower_locally(functools.partial(_compute, platform, device, **params), ctx, *operands)


ad.primitive_jvps[qmatmul_p] = _jvp
ad.primitive_transposes[qmatmul_p] = _transpose
batching.primitive_batchers[qmatmul_p] = _batch
mlir.register_lowering(qmatmul_p, functools.partial(_lower, "other"))
mlir.register_lowering(qmatmul_p, functools.partial(_lower, "cpu"), platform="cpu")
mlir.register_lowering(qmatmul_p, functools.partial(_lower, "cuda"), platform="cuda")
