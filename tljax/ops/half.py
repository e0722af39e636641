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
_TOP_EXPONENT = 14
_BIAS, _MANTISSA_BITS = 127, 23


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
    largest = lax.bitcast_convert_type(jnp.max(jnp.abs(x), axis, keepdims=True, initial=0), jnp.int32)
    exponent = lax.max((largest >> _MANTISSA_BITS) - _TOP_EXPONENT, jnp.int32(1))
    scales, inverses = (
        lax.bitcast_convert_type(biased << _MANTISSA_BITS, jnp.float32)
        for biased in (exponent, 2 * _BIAS - exponent)
    )
    return Narrowed((x * inverses).astype(half), scales)


def rounded(x: Array, half: Any) -> Array:
    """x with the digits that `narrowed` keeps, for a kernel that computes in float32."""
    return x if half is None else lax.reduce_precision(x, 8, jnp.finfo(half).nmant)


def dot(a: Array, b: Array, axes: tuple[int, int]) -> Array:
    """One 16-bit product of matrices [..., rows, columns], summed over one of the last two axes of each."""
    batch = tuple(range(a.ndim - 2))
    numbers = ((a.ndim + axes[0],), (b.ndim + axes[1],)), (batch, batch)
    return lax.dot_general(a, b, numbers, lax.Precision.DEFAULT, jnp.float32)


def half_linear(x: Array, w: Array, half: Any) -> Array:
    """`x @ w.mT` for x [..., k] and w [n, k], or x [groups, m, k] and w [groups, n, k].

    Every derivative is such a product too, and passes straight through the rounding.
    """
    rows = x.reshape(-1, x.shape[-1]) if w.ndim == 2 else x
    operands = match_varying(rows.astype(jnp.float32), w.astype(jnp.float32))
    return _product_p.bind(*operands, axes=(-1, -1), half=half).reshape(*x.shape[:-1], w.shape[-2])


def _product(a: Array, b: Array, axes: tuple[int, int], half: Any) -> list[Array]:
    """The larger operand is always scaled row by row, so that all its products share one narrow copy."""
    swapped = a.size < b.size
    (large, large_axis), (small, small_axis) = list(zip((a, b), axes, strict=True))[:: -1 if swapped else 1]
    first = narrowed(large, half)
    if large_axis == -2 and first.scales is not None:  # Its scales lie along the sum.
        small, first = small * (first.scales if small_axis == -2 else first.scales.mT), Narrowed(first.values)
    pair = [first, narrowed(small, half, small_axis)][:: -1 if swapped else 1]
    result = dot(pair[0].values, pair[1].values, axes)
    for operand, axis, upright in zip(pair, axes, (-1, -2), strict=True):
        if operand.scales is not None:
            result *= operand.scales if axis == upright else operand.scales.mT
    return [result]


def _other(axis: int) -> int:
    return -3 - axis


def _result_type(a: Any, b: Any, axes: tuple[int, int], half: Any) -> Any:
    rows, columns = map(_other, axes)
    spec = jax.P(*a.sharding.spec[:-2], a.sharding.spec[rows], None)
    shape = (*a.shape[:-2], a.shape[rows], b.shape[columns])
    return a.update(shape=shape, sharding=a.sharding.update(spec=spec), weak_type=False)


def _gradient(
    g: Array, g_axis: int, own: Any, own_axis: int, other: Array, other_axis: int, half: Any
) -> Array:
    pairs = [(g, g_axis), (other, _other(other_axis))][:: 1 if own_axis == -1 else -1]
    arrays, axes = zip(*pairs, strict=True)
    gradient = _product_p.bind(*arrays, axes=axes, half=half)
    sharding = own.aval.sharding
    return gradient if jax.typeof(gradient).sharding == sharding else jax.sharding.reshard(gradient, sharding)


def _batch(operands: Sequence[Array], mapped: Sequence[int | None], **params: Any) -> tuple[Array, int]:
    size = next(x.shape[axis] for x, axis in zip(operands, mapped, strict=True) if axis is not None)
    leading = (
        lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, mapped, strict=True)
    )
    return _product_p.bind(*leading, **params), 0


_product_p = Primitive("half_product")
_product_p.def_impl(jax.jit(lambda a, b, axes, half: _product(a, b, axes, half)[0], static_argnums=(2, 3)))
_product_p.def_abstract_eval(_result_type)
ad.defbilinear(
    _product_p,
    lambda g, a, b, axes, half: _gradient(g, -1, a, axes[0], b, axes[1], half),
    lambda g, a, b, axes, half: _gradient(g, -2, b, axes[1], a, axes[0], half),
)
batching.primitive_batchers[_product_p] = _batch
mlir.register_lowering(
    _product_p, lambda ctx, a, b, **params: lower_locally(functools.partial(_product, **params), ctx, a, b)
)
