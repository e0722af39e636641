"""The linear primitive inside qmatmul over a stack of experts.

It takes x [..., k], the chosen experts [..., used] and one or more stacks, and gives [..., used, n] for each.
Transposed, it takes g [..., used, n] and one stack, and gives [..., k].
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from tljax.quant import kernels
from tljax.quant.kernels import grouped, native
from tljax.quant.primitive import register_lowerings
from tljax.quant.qtensor import Spec

experts_p = Primitive("qmatmul_experts")
experts_p.multiple_results = True


def pull_back(
    cotangents: Sequence[Array], operands: Sequence[Array], specs: Sequence[Spec], rounded: bool, kernel: str
) -> Array:
    """The sum of g @ w over the chosen experts of all stacks. `operands` are those that follow x."""
    chosen, *stacks = operands
    parts = [
        experts_p.bind(g, chosen, stack, specs=(spec,), transposed=True, rounded=rounded, kernel=kernel)[0]
        for g, stack, spec in zip(cotangents, stacks, specs, strict=True)
    ]
    return functools.reduce(jnp.add, parts)


def _shapes(chosen: Any, specs: Sequence[Spec], transposed: bool) -> list[tuple[int, ...]]:
    return [(*chosen.shape[:-1], spec.k) if transposed else (*chosen.shape, spec.n) for spec in specs]


@experts_p.def_impl
@functools.partial(jax.jit, static_argnames=("specs", "transposed", "rounded", "kernel"))
def _evaluate(*operands: Array, **params: Any) -> list[Array]:
    with jax.disable_jit(False):
        return experts_p.bind(*operands, **params)


@experts_p.def_abstract_eval
def _result_types(x: Any, chosen: Any, *_: Any, specs: Any, transposed: bool, **__: Any) -> list[Any]:
    sharding = x.sharding.update(spec=jax.P(*x.sharding.spec[: chosen.ndim - 1]))
    return [
        x.update(shape=shape, sharding=sharding, weak_type=False)
        for shape in _shapes(chosen, specs, transposed)
    ]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    tangent, unrounded = ad.instantiate_zeros(tangents[0]), params | {"rounded": False}
    return experts_p.bind(*primals, **params), experts_p.bind(tangent, *primals[1:], **unrounded)


def _transpose(
    cotangents: Sequence[Any],
    _: Any,
    *others: Array,
    specs: Any,
    transposed: bool,
    rounded: bool,
    kernel: str,
) -> list[Array | None]:
    dense = [ad.instantiate_zeros(g) for g in cotangents]
    if transposed:
        (result,) = experts_p.bind(
            *dense, *others, specs=specs, transposed=False, rounded=False, kernel=kernel
        )
    else:
        result = pull_back(dense, others, specs, False, kernel)
    return [result, *[None] * len(others)]


def _batch(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[Any, list[int]]:
    mapped = {i: jnp.moveaxis(operands[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}

    def apply(replaced: dict[int, Array]) -> list[Array]:
        return experts_p.bind(*(replaced.get(i, operand) for i, operand in enumerate(operands)), **params)

    # A batch of x or of choices is just more rows; a batch of stacks goes one by one.
    if max(mapped) > 1:
        results = lax.map(apply, mapped)
    else:
        size = len(mapped[min(mapped)])
        results = apply({i: lax.broadcast(operands[i], (size,)) for i in (0, 1)} | mapped)
    return results, [0] * len(results)


def _compute(
    platform: str,
    device: Any,
    x: Array,
    chosen: Array,
    *stacks: Array,
    specs: Sequence[Spec],
    transposed: bool,
    rounded: bool,
    kernel: str,
) -> list[Array]:
    shapes = _shapes(chosen, specs, transposed)
    if 0 in (x.size, chosen.size, len(stacks[0])) or not any(shape[-1] for shape in shapes):
        return [jnp.zeros(shape, x.dtype) for shape in shapes]
    module = kernels.for_platform(platform, "xla" if x.dtype == jnp.float64 else kernel, device)
    routed: Any = native if module is native else grouped.Grouped(module)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if transposed:
        each = routed.experts_backward(rows, chosen.ravel(), *stacks, *specs, rounded)
        return [each.reshape(*chosen.shape, -1).sum(-2)]
    results = routed.experts_forward(rows, chosen.reshape(len(rows), -1), stacks, specs, rounded)
    return [result.reshape(shape) for result, shape in zip(results, shapes, strict=True)]


ad.primitive_jvps[experts_p] = _jvp
ad.primitive_transposes[experts_p] = _transpose
batching.primitive_batchers[experts_p] = _batch
register_lowerings(experts_p, _compute)
