"""Products of float32 arrays whose operands are rounded to a 16-bit type. Sums and results stay float32.

float16 ends at 65,504 and loses digits below 6e-5, and activations and gradients pass both limits. So each
row is scaled by a power of two before it is narrowed, and the product is scaled back.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tljax.ops._lowering import lower_locally
from tljax.ops._rule import match_varying

# A row's largest value goes to [2 ** 14, 2 ** 15), which leaves the most room below it.
_TOP, _EXPONENT_BITS = 2.0**14, 0x7F800000


class Narrowed(NamedTuple):
    """`values * scales`. bfloat16 has float32's range, and needs no scales."""

    values: Array
    scales: Array | None = None

    def widened(self) -> Array:
        return self.rescaled(self.values.astype(jnp.float32))

    def rescaled(self, array: Array) -> Array:
        return array if self.scales is None else array * self.scales


def narrowed(x: Array, half: Any, axis: int = -1) -> Narrowed:
    """x in the type `half`, with one scale for each run along `axis`."""
    if half != jnp.float16:
        return Narrowed(x.astype(half))
    x = x.astype(jnp.float32)
    # Rounded before the maximum, since anything after it would be one more kernel.
    powers = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & _EXPONENT_BITS, x.dtype)
    scales = jnp.max(powers / _TOP, axis, keepdims=True, initial=jnp.finfo(x.dtype).tiny)
    return Narrowed((x / scales).astype(half), scales)


def rounded(x: Array, half: Any) -> Array:
    """x with the digits that `narrowed` keeps, for a kernel that computes in float32."""
    return x if half is None else lax.reduce_precision(x, 8, jnp.finfo(half).nmant)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def held(y: Array, half: Any, least: int = 1 << 26) -> Array:
    """A product's float32 result, kept in 16 bits until it is read. Derivatives ignore the rounding.

    A product writes bfloat16 as easily as float32. Finding float16's scales takes another pass, so that
    is only for results of at `least` so many values.
    """
    if half is None or (half == jnp.float16 and y.size < least):
        return y
    # Without the barrier XLA cancels the two conversions.
    return lax.optimization_barrier(narrowed(y, half)).widened()


held.defjvp(lambda half, least, primals, tangents: (held(primals[0], half, least), tangents[0]))


def dot(a: Array, b: Array, axes: tuple[int, int]) -> Array:
    """One 16-bit product of matrices [..., rows, columns], summed over one of the last two axes of each."""
    batch = tuple(range(a.ndim - 2))
    numbers = ((a.ndim + axes[0],), (b.ndim + axes[1],)), (batch, batch)
    return lax.dot_general(a, b, numbers, lax.Precision.DEFAULT, jnp.float32)


def half_linear(x: Array, w: Array, half: Any) -> Array:
    """`x @ w.mT` for x [..., k] and w [n, k], or x [groups, m, k] and w [groups, n, k].

    Every derivative is such a product too, and passes straight through the rounding. Weights lie within
    float16's range, so they are not scaled.
    """
    rows = x.reshape(-1, x.shape[-1]) if w.ndim == 2 else x
    operands = match_varying(rows.astype(jnp.float32), w.astype(jnp.float32))
    return _product_p.bind(*operands, form=_Form((-1, -1), half, True)).reshape(*x.shape[:-1], w.shape[-2])


class _Form(NamedTuple):
    """A product of matrices a and b."""

    axes: tuple[int, int]  # that are summed over: -1 or -2
    half: Any
    b_is_weight: bool


def _product(a: Array, b: Array, form: _Form) -> Array:
    axes, half, b_is_weight = form
    if b_is_weight:
        return _scaled_dot([narrowed(a, half, axes[0]), Narrowed(b.astype(half))], axes)
    # The larger operand is scaled row by row in any case, so that all its products share one narrow copy.
    order = -1 if a.size < b.size else 1
    (large, large_axis), (small, small_axis) = list(zip((a, b), axes, strict=True))[::order]
    first = narrowed(large, half)
    if large_axis == -2 and first.scales is not None:  # Its scales lie along the sum.
        small, first = small * (first.scales if small_axis == -2 else first.scales.mT), Narrowed(first.values)
    return _scaled_dot([first, narrowed(small, half, small_axis)][::order], axes)


def _scaled_dot(pair: Sequence[Narrowed], axes: tuple[int, int]) -> Array:
    result = dot(pair[0].values, pair[1].values, axes)
    for operand, axis, upright in zip(pair, axes, (-1, -2), strict=True):
        if operand.scales is not None:
            result *= operand.scales if axis == upright else operand.scales.mT
    return result


def _other(axis: int) -> int:
    return -3 - axis


def _result_type(a: Any, b: Any, form: _Form) -> Any:
    rows, columns = map(_other, form.axes)
    spec = jax.P(*a.sharding.spec[:-2], a.sharding.spec[rows], None)
    shape = (*a.shape[:-2], a.shape[rows], b.shape[columns])
    return a.update(shape=shape, sharding=a.sharding.update(spec=spec), weak_type=False)


def _gradient(index: int, g: Array, *operands: Any, form: _Form) -> Array:
    """With respect to one of the two operands."""
    pairs = [(g, -1 - index), (operands[1 - index], _other(form.axes[1 - index]))]
    arrays, axes = zip(*pairs[:: 1 if form.axes[index] == -1 else -1], strict=True)
    by_weight = form.b_is_weight and index == 0
    gradient = _product_p.bind(*arrays, form=_Form(axes, form.half, by_weight))
    gradient = held(gradient, form.half) if by_weight else gradient
    sharding = operands[index].aval.sharding
    return gradient if jax.typeof(gradient).sharding == sharding else jax.sharding.reshard(gradient, sharding)


def _batch(operands: Sequence[Array], mapped: Sequence[int | None], form: _Form) -> tuple[Array, int]:
    size = next(x.shape[axis] for x, axis in zip(operands, mapped, strict=True) if axis is not None)
    leading = (
        lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, mapped, strict=True)
    )
    return _product_p.bind(*leading, form=form), 0


_product_p = Primitive("half_product")
_product_p.def_impl(jax.jit(_product, static_argnames="form"))
_product_p.def_abstract_eval(_result_type)
ad.defbilinear(_product_p, functools.partial(_gradient, 0), functools.partial(_gradient, 1))
batching.primitive_batchers[_product_p] = _batch
mlir.register_lowering(
    _product_p,
    lambda ctx, *operands, form: lower_locally(lambda a, b: [_product(a, b, form)], ctx, *operands),
)
