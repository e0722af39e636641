"""Ops that move elements about. Each gradient moves `g` back to where the elements came from."""

import builtins
import itertools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tljax.ops._arrays import Axes, Shape, as_array, check_axes, check_axis, check_int, check_ints, with_rank
from tljax.ops._op import op
from tljax.ops._rule import Gradients, apply_rule
from tljax.ops._sharding import merged, reshaped, sharded, spec_of


def _moved(x: Array, there: Callable[[Array], Array], back: Callable[[Array], Array]) -> Array:
    return apply_rule(lambda x: (there(x), None), lambda _, g: [back(g)], x)


def unslice(part: Array, axis: int, start: int, step: int, size: int) -> Array:
    """Zeros of length `size` along an axis, with `part` put at `start`, `start + step` and so on."""

    def padded(x: Array, axis: int, low: int, high: int) -> Array:
        edges = [(low, high, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
        return lax.pad(x, np.zeros((), x.dtype), edges)

    # Along a split axis, XLA gets interior padding wrong and aborts on negative padding.
    if step > 1 and part.shape[axis] > 1:
        part = lax.collapse(padded(jnp.expand_dims(part, axis + 1), axis + 1, 0, step - 1), axis, axis + 2)
    whole = padded(part, axis, max(start, 0), max(size - start - part.shape[axis], 0))
    return lax.slice_in_dim(whole, max(-start, 0), max(-start, 0) + size, axis=axis)


def _taken(x: Array, axis: int, positions: range) -> Array:
    size, backwards = x.shape[axis], positions.step < 0
    rising = (positions[::-1] if backwards else positions) or range(0)
    start, stop, step = rising.start, min(rising.stop, size), rising.step

    def ordered(part: Array) -> Array:
        return jnp.flip(part, axis) if backwards else part

    return _moved(
        x,
        lambda x: ordered(lax.slice_in_dim(x, start, stop, step, axis)),
        lambda g: unslice(ordered(g), axis, start, step, size),
    )


@op("shape")
@sharded(lambda x, result: reshaped(x, result.shape))
def reshape(x: ArrayLike, shape: Shape) -> Array:
    """The same elements in row-major order, in a shape that may hold one -1. The gradient undoes it."""
    x = as_array(x)
    old, new = x.shape, check_ints(shape, "a size", least=-1)
    known = math.prod(size for size in new if size != -1)
    if new.count(-1) == 1 and known:
        new = tuple(x.size // known if size == -1 else size for size in new)
    if -1 in new or math.prod(new) != x.size:
        raise ValueError(f"cannot arrange the {x.size} elements of shape {old} as {shape}")
    return _moved(x, lambda x: x.reshape(new), lambda g: g.reshape(old))


@op("axes", "other")
def transpose(x: ArrayLike, axes: Axes = None, other: int | None = None) -> Array:
    """Reorder axes. The gradient is `g` with the order undone.

    `transpose(x, i, j)` swaps two axes, as in TL. As in `jax.numpy`, `transpose(x, order)` takes a whole
    permutation and `transpose(x)` reverses the axes.
    """
    x = as_array(x)
    order = list(range(x.ndim))
    if other is not None:
        first, second = check_axis(axes, x.shape), check_axis(other, x.shape)
        order[first], order[second] = second, first
    else:
        order = order[::-1] if axes is None else list(check_axes(axes, x.shape))
    if len(order) != x.ndim:
        raise ValueError(f"expected two axes to swap or an order for all axes of shape {x.shape}, got {axes}")
    return _moved(x, lambda x: x.transpose(order), lambda g: g.transpose(np.argsort(order).tolist()))


@op("axis")
def squeeze(x: ArrayLike, axis: Axes = None) -> Array:
    """Drop the given axes, which must have size 1, or else all such axes. The gradient puts them back."""
    x = as_array(x)
    units = tuple(i for i, size in enumerate(x.shape) if size == 1)
    axes = units if axis is None else check_axes(axis, x.shape)
    if not set(axes) <= set(units):
        raise ValueError(f"only an axis of size 1 can be dropped, got axis {axis} of shape {x.shape}")
    return _moved(x, lambda x: x.squeeze(axes), lambda g: jnp.expand_dims(g, axes))


@op("axis")
def unsqueeze(x: ArrayLike, axis: int | Sequence[int]) -> Array:
    """Insert axes of size 1 at the given positions of the result. The gradient drops them."""
    x = as_array(x)
    axes = check_axes(axis, x.shape, added=len(check_ints(axis, "axis")))
    return _moved(x, lambda x: jnp.expand_dims(x, axes), lambda g: g.squeeze(axes))


@op()
def contiguous(x: ArrayLike) -> Array:
    """`x` itself, with gradient `g`: a JAX array has no strides to tidy."""
    return _moved(as_array(x), lambda x: x, lambda g: g)


@op("axis", "start", "stop", "step")
@sharded(lambda x: spec_of(x))
def slice(x: ArrayLike, axis: int, start: int | None, stop: int | None, step: int = 1) -> Array:
    """`x[start:stop:step]` along an axis. The gradient is `g` at those positions and 0 elsewhere.

    As in Python, the bounds may be None or negative and are cut to fit, and the step may be negative.

    >>> tl.slice(jnp.arange(6), 0, 1, None, 2).tolist()
    [1, 3, 5]
    """
    x = as_array(x)
    axis = check_axis(axis, x.shape)
    if check_int(step, "step") == 0:
        raise ValueError("step must not be 0")
    start, stop = (None if bound is None else check_int(bound, "a bound") for bound in (start, stop))
    return _taken(x, axis, range(x.shape[axis])[builtins.slice(start, stop, step)])


@op("axis", "start", "length")
@sharded(lambda x: spec_of(x))
def narrow(x: ArrayLike, axis: int, start: int, length: int) -> Array:
    """`length` elements from `start` along an axis. The gradient is `g` there and 0 elsewhere.

    A negative start counts from the end. Unlike in `slice`, a range that does not fit is an error.
    """
    x = as_array(x)
    axis = check_axis(axis, x.shape)
    first = start + x.shape[axis] if check_int(start, "start") < 0 else start
    if not 0 <= first <= x.shape[axis] - check_int(length, "length", least=0):
        raise ValueError(f"{length} elements from {start} do not fit in axis {axis} of shape {x.shape}")
    return _taken(x, axis, range(first, first + length))


@op("axis")
@sharded(lambda arrays: merged(*map(spec_of, arrays)))
def cat(arrays: Sequence[ArrayLike], axis: int = 0) -> Array:
    """Join arrays, which may be empty, along an axis. Each one's gradient is its own stretch of `g`."""
    if not isinstance(arrays, Sequence):
        raise TypeError("expected a list of arrays, got a single value; call it as cat([a, b], axis)")
    if not arrays:
        raise ValueError("expected at least one array, got none")
    parts = [as_array(x) for x in arrays]
    shapes = [x.shape for x in parts]
    axis = check_axis(axis, shapes[0])
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"shapes may differ along axis {axis} only, got {shapes}")
    cuts = list(itertools.accumulate(shape[axis] for shape in shapes[:-1]))
    return apply_rule(
        lambda *parts: (jnp.concatenate(parts, axis), None), lambda _, g: jnp.split(g, cuts, axis), *parts
    )


@op("repeats", "axis")
@sharded(lambda x, axis: reshaped(x, [x.size]) if axis is None else spec_of(x))
def repeat_interleave(x: ArrayLike, repeats: int, axis: int | None = None) -> Array:
    """Each element `repeats` times in a row, along an axis or else flattened.

    An element's gradient is the sum of `g` over its copies, which is 0 if `repeats` is 0.
    """
    x = as_array(x)
    repeats, shape = check_int(repeats, "repeats", least=0), x.shape
    axis = None if axis is None else check_axis(axis, shape)
    copies = x.ndim if axis is None else axis + 1

    def backward(_: None, g: Array) -> Gradients:
        return [g.reshape(*shape[:copies], repeats, *shape[copies:]).sum(copies)]

    return apply_rule(lambda x: (jnp.repeat(x, repeats, axis), None), backward, x)


@op("diagonal")
def tril(x: ArrayLike, diagonal: int = 0) -> Array:
    """Zero the elements of the last two axes where `column > row + diagonal`, inf and NaN too.

    The gradient is `tril(g, diagonal)`.
    """
    x = as_array(x)
    if x.ndim < 2:
        raise ValueError(f"expected at least two axes, got shape {x.shape}")
    rows, columns = x.shape[-2:]
    diagonal = max(-rows, min(check_int(diagonal, "diagonal"), columns))

    def lower(x: Array) -> Array:
        return jnp.where(with_rank(jnp.tri(rows, columns, diagonal, bool), x.ndim), x, jnp.zeros_like(x))

    return _moved(x, lower, lower)
