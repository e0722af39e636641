"""Normalization. Half precision computes in float32, and the result has the dtype of `x`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from tljax.ops._arrays import along, as_float, as_scalar, cast_like, check_vector, widen
from tljax.ops._op import op, within
from tljax.ops._rows import is_native, unit_rows
from tljax.ops._rule import Gradients, apply_rule


def _parameters(x: Array, axis: int, **vectors: ArrayLike | None) -> list[Any]:
    """Each vector laid along an axis of `x`, or None where it is absent."""
    checked = (check_vector(vector, name, x.shape, axis) for name, vector in vectors.items())
    return [None if vector is None else along(vector, axis, x.ndim) for vector in checked]


def _affine(x: Array, weight: Array | None, bias: Array | None = None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _normalize(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    axes: tuple[int, ...],
    eps: Array,
    center: bool,
    native: bool = False,
) -> tuple[Array, Array | None, Array]:
    """The result, and the mean and variance over `axes`, whose cotangents are ignored."""
    count = max(math.prod(x.shape[axis] for axis in axes), 1)

    def average(x: Array) -> Array:
        return x.sum(axes, keepdims=True) / count

    def centered(x: Array, mean: Array | None) -> Array:
        return widen(x) if mean is None else x - mean

    def forward(x: Array, weight: Array | None, bias: Array | None, eps: Array) -> tuple[Any, Any]:
        mean = average(widen(x)) if center else None
        variance = average(jnp.square(centered(x, mean)))
        scale = lax.rsqrt(variance + eps)
        unit = unit_rows(x, eps, center) if native else centered(x, mean) * scale
        out = cast_like(_affine(unit, weight, bias), x)
        return (out, mean, variance), (x, mean, scale, weight)

    def backward(saved: Any, cotangents: Any) -> Gradients:
        x, mean, scale, weight = saved
        g, unit = widen(cotangents[0]), centered(x, mean) * scale
        weighted = _affine(g, weight)
        overlap = average(weighted * unit)
        change = weighted - unit * overlap
        x_gradient = scale * (change - average(weighted) if center else change)
        return x_gradient, g * unit, g, -0.5 * count * overlap * scale * scale

    return apply_rule(forward, backward, x, weight, bias, eps)


def _over_last_axis(
    x: Any, weight: Any, bias: Any, eps: ArrayLike, center: bool, native: bool = False
) -> Array:
    x = as_float(x)
    if x.ndim == 0:
        raise ValueError("expected at least one axis, got shape ()")
    weight, bias = _parameters(x, -1, weight=weight, bias=bias)
    return _normalize(x, weight, bias, (x.ndim - 1,), as_scalar(eps, "eps"), center, native)[0]


@op(eps=within(0))
def layer_norm(
    x: ArrayLike, weight: ArrayLike | None = None, bias: ArrayLike | None = None, eps: ArrayLike = 1e-5
) -> Array:
    """`u · weight + bias` for `u = (x - mean) / s` and `s = √(variance + eps)`, over the last axis.

    The variance is biased. With `h = g · weight`, the gradients are `(h - mean(h) - u · mean(h · u)) / s`,
    `Σ g · u` and `Σ g`. A constant row gives `bias`, with finite gradients.
    """
    return _over_last_axis(x, weight, bias, eps, center=True)


@op(eps=within(0))
def rms_norm(x: ArrayLike, weight: ArrayLike | None = None, eps: ArrayLike = 1e-5) -> Array:
    """`u · weight` for `u = x / s` and `s = √(mean(x²) + eps)`, over the last axis.

    With `h = g · weight`, the gradients are `(h - u · mean(h · u)) / s` and `Σ g · u`. A row of zeros
    gives zeros, with finite gradients.
    """
    return _over_last_axis(x, weight, None, eps, center=False)


def rms_norm_by_row(x: Array, weight: Array | None, eps: float) -> Array:
    """`rms_norm`, where on a CPU a row's result does not depend on the number of rows."""
    return _native_norm(x, weight, None, eps, False) if is_native(x) else rms_norm(x, weight, eps)


def layer_norm_by_row(x: Array, weight: Array, bias: Array, eps: float) -> Array:
    """The same for `layer_norm`."""
    return _native_norm(x, weight, bias, eps, True) if is_native(x) else layer_norm(x, weight, bias, eps)


@functools.partial(jax.jit, static_argnums=4)
def _native_norm(x: Array, weight: Array | None, bias: Array | None, eps: ArrayLike, center: bool) -> Array:
    return _over_last_axis(x, weight, bias, eps, center, native=True)


def _normalize_with(x: Array, mean: Array, variance: Array, weight: Any, bias: Any, eps: Array) -> Array:
    def forward(
        x: Array, mean: Array, variance: Array, weight: Any, bias: Any, eps: Array
    ) -> tuple[Array, Any]:
        scale = lax.rsqrt(widen(variance) + eps)
        return cast_like(_affine((widen(x) - mean) * scale, weight, bias), x), (x, mean, scale, weight)

    def backward(saved: Any, g: Array) -> Gradients:
        x, mean, scale, weight = saved
        unit, x_gradient = (widen(x) - mean) * scale, _affine(widen(g), weight) * scale
        variance_gradient = -0.5 * x_gradient * unit * scale
        return x_gradient, -x_gradient, variance_gradient, g * unit, widen(g), variance_gradient

    return apply_rule(forward, backward, x, mean, variance, weight, bias, eps)


@op("training", momentum=within(0, 1), eps=within(0))
def batch_norm(
    x: ArrayLike,
    running_mean: ArrayLike,
    running_var: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    training: bool = False,
    momentum: ArrayLike = 0.1,
    eps: ArrayLike = 1e-5,
) -> Any:
    """`(x - mean) / √(variance + eps) · weight + bias` for each channel of `[batch, channels, ...]`.

    Outside training it uses the running statistics and returns one array. The gradient of `x` is then
    `g · weight / √(variance + eps)`, and the other four operands get their true gradients too.

    In training it uses the batch's mean and biased variance, with the gradients of `layer_norm` taken over
    all axes but the channels. It returns `(out, running_mean, running_var)`, the last two moved by
    `momentum` towards the batch's mean and unbiased variance. They are state and carry no gradient.
    A constant channel gives `bias`. A channel needs at least two values.
    """
    x = as_float(x)
    if x.ndim < 2:
        raise ValueError(f"expected [batch, channels, ...], got shape {x.shape}")
    eps, momentum = as_scalar(eps, "eps"), as_scalar(momentum, "momentum")
    if running_mean is None or running_var is None:
        raise TypeError("running_mean and running_var are required, got None; start with zeros and ones")
    old_mean, old_variance, weight, bias = _parameters(
        x, 1, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias
    )
    if not training:
        return _normalize_with(x, old_mean, old_variance, weight, bias, eps)

    axes = (0, *range(2, x.ndim))
    count = math.prod(x.shape[axis] for axis in axes)
    if count < 2:
        raise ValueError(f"training needs at least two values in each channel, got shape {x.shape}")
    out, mean, variance = _normalize(x, weight, bias, axes, eps, center=True)

    def moved(old: Array, new: Any) -> Array:
        return lax.stop_gradient(cast_like((1 - momentum) * widen(old) + momentum * new, old).squeeze(axes))

    return out, moved(old_mean, mean), moved(old_variance, variance * (count / (count - 1)))
