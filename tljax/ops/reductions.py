"""Reductions over one axis, several, or with `axis=None` all."""

import builtins
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from tljax.ops._arrays import Axes, as_array, check_axes, check_axis, widen
from tljax.ops._op import op
from tljax.ops._rule import Gradients, apply_rule

_Reduce = Callable[..., Array]


def _linear(reduce: _Reduce, x: Array, axes: tuple[int, ...], keepdims: bool, divisor: int) -> Array:
    shape = x.shape

    def backward(_: None, g: Array) -> Gradients:
        share = widen(g if keepdims else jnp.expand_dims(g, axes)) / float(divisor)
        return [jnp.broadcast_to(share, shape)]

    return apply_rule(lambda x: (reduce(x, axes, keepdims=keepdims), None), backward, x)


def _check_not_empty(x: Array, axis: Axes) -> None:
    if any(x.shape[i] == 0 for i in check_axes(axis, x.shape)):
        raise ValueError(f"nothing to choose from along axis {axis} of shape {x.shape}")


def _extreme(reduce: _Reduce, x: Array, axis: Axes, keepdims: bool) -> Array:
    _check_not_empty(x, axis)
    axes = check_axes(axis, x.shape)

    def forward(x: Array) -> tuple[Array, Array]:
        best = reduce(x, axes, keepdims=True)
        return best if keepdims else best.squeeze(axes), (x == best) | jnp.isnan(x)

    def backward(ties: Array, g: Array) -> Gradients:
        g = widen(g if keepdims else jnp.expand_dims(g, axes))
        return [jnp.where(ties, g / ties.sum(axes, g.dtype, keepdims=True), 0)]

    return apply_rule(forward, backward, x)


def _position(find: _Reduce, reduce: _Reduce, x: Array, axis: int | None, keepdims: bool) -> Array:
    _check_not_empty(x, axis)
    if axis is not None:
        return find(x, check_axis(axis, x.shape), keepdims=keepdims)
    # `find` would flatten x, which gathers it on a mesh.
    ties = (x == reduce(x)) | jnp.isnan(x)
    return jnp.where(ties, jnp.arange(x.size).reshape(x.shape), x.size).min(keepdims=keepdims)


@op("axis", "keepdims")
def sum(x: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Array:
    """`Σ x`. Every element's gradient is `g`. An empty sum is 0, and half precision adds in float32."""
    x = as_array(x)
    return _linear(jnp.sum, x, check_axes(axis, x.shape), keepdims, divisor=1)


@op("axis", "keepdims")
def mean(x: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Array:
    """`Σ x / n`. Every element's gradient is `g / n`. The mean of nothing is NaN."""
    x = as_array(x)
    axes = check_axes(axis, x.shape)
    return _linear(jnp.mean, x, axes, keepdims, divisor=builtins.max(math.prod(x.shape[i] for i in axes), 1))


@op("axis", "keepdims")
def max(x: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Array:
    """The largest element. Ties share the gradient equally. NaN wins, and an empty axis is an error.

    >>> jax.grad(tl.max)(jnp.array([3.0, 1.0, 3.0])).tolist()
    [0.5, 0.0, 0.5]
    """
    return _extreme(jnp.max, as_array(x), axis, keepdims)


@op("axis", "keepdims")
def min(x: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Array:
    """The smallest element. Ties share the gradient equally. NaN wins, and an empty axis is an error."""
    return _extreme(jnp.min, as_array(x), axis, keepdims)


@op("axis", "keepdims")
def argmax(x: ArrayLike, axis: int | None = None, keepdims: bool = False) -> Array:
    """The index of the largest element, the first on ties, flat if `axis` is None. It has no gradient."""
    return _position(jnp.argmax, jnp.max, as_array(x), axis, keepdims)


@op("axis", "keepdims")
def argmin(x: ArrayLike, axis: int | None = None, keepdims: bool = False) -> Array:
    """The index of the smallest element, the first on ties, flat if `axis` is None. It has no gradient."""
    return _position(jnp.argmin, jnp.min, as_array(x), axis, keepdims)
