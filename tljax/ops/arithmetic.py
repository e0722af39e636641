"""Elementwise ops on several operands. They broadcast, and each gradient is summed to its operand's shape."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from tljax.ops._arrays import aligned, as_array, widen
from tljax.ops._op import op
from tljax.ops._rule import Gradients, apply_rule


def _operands(*values: ArrayLike) -> list[Array]:
    return aligned(*map(as_array, values))


@op()
def add(a: ArrayLike, b: ArrayLike) -> Array:
    """`a + b`, with gradients `g` and `g`.

    >>> tl.add(jnp.ones((2, 2)), jnp.array([1.0, 2.0])).tolist()
    [[2.0, 3.0], [2.0, 3.0]]
    """
    return apply_rule(lambda a, b: (a + b, None), lambda _, g: (g, g), *_operands(a, b))


@op()
def sub(a: ArrayLike, b: ArrayLike) -> Array:
    """`a - b`, with gradients `g` and `-g`."""
    return apply_rule(lambda a, b: (a - b, None), lambda _, g: (g, -g), *_operands(a, b))


@op()
def mul(a: ArrayLike, b: ArrayLike) -> Array:
    """`a · b`, with gradients `g · b` and `g · a`."""

    def backward(saved: tuple[Array, Array], g: Array) -> Gradients:
        a, b = saved
        return g * b, g * a

    return apply_rule(lambda a, b: (a * b, (a, b)), backward, *_operands(a, b))


@op()
def div(a: ArrayLike, b: ArrayLike) -> Array:
    """`a / b`, with gradients `g / b` and `-g · a / b²`.

    Integers give floats. Dividing by 0 gives ±inf, and 0 / 0 gives NaN.
    """

    def backward(saved: tuple[Array, Array], g: Array) -> Gradients:
        a, b = map(widen, saved)
        return g / b, -(g / b) * (a / b)  # b² would overflow long before the gradient does

    return apply_rule(lambda a, b: (a / b, (a, b)), backward, *_operands(a, b))


def _unless_zero_to_zero(base: Array, exponent: Array) -> Array:
    """The base, but 1 at 0⁰: the power is the same, and its slope is 0 instead of 0 · inf."""
    return jnp.where((base == 0) & (exponent == 0), jnp.ones_like(base), base)


def _power(base: Array, exponent: Array) -> Array:
    return jnp.power(_unless_zero_to_zero(base, exponent), exponent)


@op()
def pow(a: ArrayLike, b: ArrayLike) -> Array:
    """`a^b`, with gradients `g · b · a^(b-1)` (0 where b is 0) and `g · a^b · ln a` (0 where a is 0).

    0⁰ is 1. A negative base needs a whole exponent. The base's gradient is then finite, and the
    exponent's, which does not exist, is NaN.
    """

    def backward(saved: tuple[Array, Array], g: Array) -> Gradients:
        a, b = (x.astype(widen(g).dtype) for x in saved)
        nonzero = jnp.where(a == 0, 1, a)
        return g * (b * _power(_unless_zero_to_zero(a, b), b - 1)), g * (nonzero**b * jnp.log(nonzero))

    return apply_rule(lambda a, b: (_power(a, b), (a, b)), backward, *_operands(a, b))


@op()
def rem(a: ArrayLike, b: ArrayLike) -> Array:
    """`a - b · trunc(a / b)`, with gradients `g` and `-g · trunc(a / b)`.

    This is C's fmod, so the result has the sign of `a`. A float divisor of 0 gives NaN.

    >>> tl.rem(-7.0, 3.0).item()
    -1.0
    """

    def backward(saved: tuple[Array, Array], g: Array) -> Gradients:
        a, b = map(widen, saved)
        # a / b can round up to a whole number that the remainder did not take away.
        return g, -g * jnp.round((a - jnp.fmod(a, b)) / b)

    return apply_rule(lambda a, b: (jnp.fmod(a, b), (a, b)), backward, *_operands(a, b))


@op()
def where(condition: ArrayLike, a: ArrayLike, b: ArrayLike) -> Array:
    """`a` where the condition is nonzero and `b` elsewhere. The gradient goes to the one chosen.

    An inf or NaN in the operand that is not chosen does not reach the result.
    """
    condition, a, b = _operands(condition, a, b)

    def backward(chosen: Array, g: Array) -> Gradients:
        return None, jnp.where(chosen, g, 0), jnp.where(chosen, 0, g)

    return apply_rule(lambda c, a, b: (jnp.where(c, a, b), c), backward, condition.astype(bool), a, b)


@op()
def clamp(x: ArrayLike, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Array:
    """`x` held within `[min, max]`. Either bound may be absent or an array.

    The gradient goes to whichever of the three is the result, and to `x` on a bound. If `min`
    exceeds `max` the result is `max`. NaN in any of the three gives NaN.
    """
    x = _operands(x, *(bound for bound in (min, max) if bound is not None))[0]
    for bound, beyond in ((min, jnp.less), (max, jnp.greater)):
        if bound is not None:
            x, bound = _operands(x, bound)
            x = where(beyond(x, bound) | jnp.isnan(bound), bound, x)
    return x


@op()
def eq(a: ArrayLike, b: ArrayLike) -> Array:
    """`a == b` exactly, as booleans with no gradient. NaN equals nothing."""
    return jnp.equal(*_operands(a, b))


@op()
def neq(a: ArrayLike, b: ArrayLike) -> Array:
    """`a != b` exactly, as booleans with no gradient. NaN differs from everything."""
    return jnp.not_equal(*_operands(a, b))


@op()
def lt(a: ArrayLike, b: ArrayLike) -> Array:
    """`a < b`, as booleans with no gradient. False beside NaN."""
    return jnp.less(*_operands(a, b))


@op()
def le(a: ArrayLike, b: ArrayLike) -> Array:
    """`a <= b`, as booleans with no gradient. False beside NaN."""
    return jnp.less_equal(*_operands(a, b))


@op()
def gt(a: ArrayLike, b: ArrayLike) -> Array:
    """`a > b`, as booleans with no gradient. False beside NaN."""
    return jnp.greater(*_operands(a, b))


@op()
def ge(a: ArrayLike, b: ArrayLike) -> Array:
    """`a >= b`, as booleans with no gradient. False beside NaN."""
    return jnp.greater_equal(*_operands(a, b))
