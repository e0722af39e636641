"""Elementwise functions of one array, activations among them."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from tljax.ops._arrays import as_array, as_float, cast_like, widen
from tljax.ops._op import op
from tljax.ops._rule import apply_rule

# Past this, gelu's and silu's gates are exactly 0 or 1 even in float64. Holding x there keeps inf · 0 out.
_SATURATED = 1000.0

_Value = Callable[[Array], Array]
_Gradient = Callable[[Array, Array], Array]


def _saving_input(x: Array, value: _Value, gradient: _Gradient) -> Array:
    return apply_rule(lambda x: (value(x), x), lambda x, g: [gradient(widen(x), g)], x)


def _saving_output(x: Array, value: _Value, gradient: _Gradient) -> Array:
    return apply_rule(lambda x: (value(x),) * 2, lambda out, g: [gradient(widen(out), g)], x)


def _gated(x: Array, gate: _Value, slope: _Value) -> Array:
    """`x · gate(x)`, for a gate that runs from 0 to 1."""

    def held(x: Array) -> Array:
        return jnp.clip(x, -_SATURATED, _SATURATED)

    def value(x: Array) -> Array:
        return cast_like(jnp.maximum(widen(x), -_SATURATED) * gate(held(widen(x))), x)

    return _saving_input(x, value, lambda x, g: g * slope(held(x)))


@op()
def neg(x: ArrayLike) -> Array:
    """`-x`, with gradient `-g`."""
    return apply_rule(lambda x: (-x, None), lambda _, g: [-g], as_array(x))


@op()
def abs(x: ArrayLike) -> Array:
    """`|x|`, with gradient `g · sign(x)`, which is 0 at 0."""

    def value(x: Array) -> Array:
        return jnp.where(x == 0, jnp.zeros_like(x), jnp.abs(x))  # flat at 0 in higher derivatives too

    return _saving_input(as_array(x), value, lambda x, g: g * jnp.sign(x))


@op()
def exp(x: ArrayLike) -> Array:
    """`e^x`, with gradient `g · out`. Both are 0 at -inf."""
    return _saving_output(as_float(x), jnp.exp, lambda out, g: g * out)


@op()
def log(x: ArrayLike) -> Array:
    """`ln x`, with gradient `g / x`. It is -inf at 0 and NaN below."""
    return _saving_input(as_float(x), jnp.log, lambda x, g: g / x)


@op()
def sqrt(x: ArrayLike) -> Array:
    """`√x`, with gradient `g · 0.5 / (out + 1e-12)`. It is NaN below 0.

    At 0 the slope is finite: 5e11, or in float16 the largest value, 65504.
    """
    x = as_float(x)
    steepest = float(jnp.finfo(x.dtype).max)

    def value(x: Array) -> Array:
        # Higher derivatives differentiate this, and would meet an infinite slope at 0.
        return jnp.where(x == 0, x * 0, jnp.sqrt(jnp.where(x == 0, 1, x)))

    return _saving_output(x, value, lambda out, g: g * jnp.minimum(0.5 / (out + 1e-12), steepest))


@op()
def sin(x: ArrayLike) -> Array:
    """`sin x` in radians, with gradient `g · cos x`. It is NaN at ±inf."""
    return _saving_input(as_float(x), jnp.sin, lambda x, g: g * jnp.cos(x))


@op()
def cos(x: ArrayLike) -> Array:
    """`cos x` in radians, with gradient `-g · sin x`. It is NaN at ±inf."""
    return _saving_input(as_float(x), jnp.cos, lambda x, g: -g * jnp.sin(x))


@op()
def tan(x: ArrayLike) -> Array:
    """`tan x` in radians, with gradient `g · (1 + out²)`. It is NaN at ±inf."""
    return _saving_output(as_float(x), jnp.tan, lambda out, g: g * (1 + out * out))


@op()
def tanh(x: ArrayLike) -> Array:
    """`tanh x`, with gradient `g · (1 - out²)`. At ±inf they are ±1 and 0."""
    return _saving_output(as_float(x), jnp.tanh, lambda out, g: g * (1 - out * out))


@op()
def sigmoid(x: ArrayLike) -> Array:
    """`1 / (1 + e^-x)`, with gradient `g · out · (1 - out)`. It is 0 at -inf and 1 at inf, with slope 0."""
    return _saving_output(as_float(x), jax.nn.sigmoid, lambda out, g: g * out * (1 - out))


@op()
def relu(x: ArrayLike) -> Array:
    """`max(x, 0)`, with gradient `g` where x > 0 and 0 elsewhere, so 0 at 0. NaN stays NaN."""
    return _saving_output(
        as_array(x), lambda x: jnp.where(x <= 0, 0, x), lambda out, g: jnp.where(out > 0, g, 0)
    )


@op()
def silu(x: ArrayLike) -> Array:
    """`x · s` for `s = sigmoid(x)`, with gradient `g · s · (1 + x · (1 - s))`.

    Far below 0, -inf included, value and slope are 0. Far above they are x and 1.
    """

    def slope(x: Array) -> Array:
        gate = jax.nn.sigmoid(x)
        return gate * (1 + x * (1 - gate))

    return _gated(as_float(x), jax.nn.sigmoid, slope)


@op("exact_grad")
def gelu(x: ArrayLike, exact_grad: bool = True) -> Array:
    """`x · (1 + tanh(√(2/π) · (x + 0.044715 x³))) / 2`, which is PyTorch's `gelu(approximate="tanh")`.

    The gradient is the true derivative. `exact_grad=False` gives the rule that TL documents instead,
    `g · ((1 + tanh(x/√2))/2 + x · exp(-x²/2)/√π)`, which is off by up to 0.065 near ±0.88. Use it only to
    reproduce a TL program's numbers, as `ffi.tl_cuda_gelu` does.

    Far below 0, -inf included, value and slope are 0. Far above they are x and 1.

    >>> [round(jax.grad(tl.gelu)(0.88, exact).item(), 3) for exact in (True, False)]
    [1.049, 1.113]
    """
    scale, cubic = math.sqrt(2 / math.pi), 0.044715

    def gate(x: Array) -> Array:
        return 0.5 * (1 + jnp.tanh(scale * (x + cubic * x**3)))

    def true_slope(x: Array) -> Array:
        opened = gate(x)
        return opened + 2 * scale * x * opened * (1 - opened) * (1 + 3 * cubic * x * x)

    def documented_slope(x: Array) -> Array:
        return 0.5 * (1 + jnp.tanh(x / math.sqrt(2))) + x * jnp.exp(-0.5 * x * x) / math.sqrt(math.pi)

    return _gated(as_float(x), gate, true_slope if exact_grad else documented_slope)


@op()
def gelu_erf(x: ArrayLike) -> Array:
    """`x · Φ(x)` for the normal distribution's `Φ`, which is PyTorch's plain `gelu`, as BERT has it.

    The gradient is `g · (Φ(x) + x · exp(-x²/2)/√(2π))`. Far below 0, -inf included, value and slope are 0.
    Far above they are x and 1.
    """

    def gate(x: Array) -> Array:
        return 0.5 * (1 + jax.lax.erf(x * math.sqrt(0.5)))

    return _gated(as_float(x), gate, lambda x: gate(x) + x * jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi))
