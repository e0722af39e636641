"""Reading and writing by index."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from tljax.ops._arrays import as_array, as_indices, as_scalar, check_int, is_packed, widen
from tljax.ops._op import op, saturated
from tljax.ops._rule import Gradients, apply_rule
from tljax.ops._sharding import Spec, names_in, sharded, spec_of

Index = ArrayLike | Sequence[ArrayLike]


def _coordinates(name: str, x: Any, index: Index) -> list[Any]:
    """The index as a list. Checking comes before `jit`, where Python integers still have values."""
    coordinates = list(index) if isinstance(index, Sequence) else [index]
    shape = getattr(x, "shape", None)
    if shape is not None:
        sizes = shape if isinstance(index, Sequence) else [x.size]
        if len(coordinates) != len(sizes):
            raise ValueError(f"{name}: expected a flat index or one for each axis of {shape}, got {index}")
        for i, size in zip(coordinates, sizes, strict=True):
            if size == 0 or (isinstance(i, Integral) and not -size <= int(i) < size):
                raise IndexError(f"{name}: index {index} is out of range for shape {shape}")
    return [saturated(i) for i in coordinates]


def _position(x: Array, coordinates: list[Any]) -> Array:
    """The element's index along each axis, or the axes' sizes if it lies outside. A scalar has one axis."""
    position, inside = jnp.int32(0), jnp.bool(True)
    for coordinate, size in zip(coordinates, x.shape if len(coordinates) != 1 else [x.size], strict=True):
        i = as_indices(as_scalar(coordinate, "an index"), "indices")
        inside &= (-size <= i) & (i < size)
        position = position * size + i % size
    shape = x.shape or (1,)
    return jnp.where(inside, jnp.stack(jnp.unravel_index(position, shape)), jnp.array(shape, jnp.int32))


def _read(x: Array, position: Array) -> Array:
    return jnp.atleast_1d(x).at[*position].get(mode="fill", fill_value=0)


def _write(x: Array, position: Array, value: ArrayLike) -> Array:
    return jnp.atleast_1d(x).at[*position].set(value, mode="drop").reshape(x.shape)


def get(x: ArrayLike, index: Index) -> Array:
    """One element, by row-major position or by a tuple of coordinates. Its gradient is `g`, the rest's 0.

    A negative index counts from the end. Out of range, a Python integer is an error, and an array reads 0.

    >>> x = jnp.array([[1, 2], [3, 4]])
    >>> tl.get(x, 2).item(), tl.get(x, (0, -1)).item()
    (3, 2)
    """
    return _get(x, _coordinates("get", x, index))


@op()
@sharded(lambda: ())
def _get(x: ArrayLike, coordinates: list[Any]) -> Array:
    x = as_array(x)
    shape = x.shape
    return apply_rule(
        lambda x, position: (_read(x, position), position),
        lambda position, g: (_write(jnp.zeros(shape, g.dtype), position, g), None),
        x,
        _position(x, coordinates),
    )


def set(x: ArrayLike, index: Index, value: ArrayLike) -> Array:
    """A copy of `x` with one element, indexed as in `get`, replaced by `value` in the dtype of `x`.

    That element's gradient goes to `value`, and the rest to `x`. Out of range, a Python integer is an
    error, and an array changes nothing.
    """
    return _set(x, _coordinates("set", x, index), value)


@op()
@sharded(lambda x: spec_of(x))
def _set(x: ArrayLike, coordinates: list[Any], value: ArrayLike) -> Array:
    x, value = as_array(x), as_scalar(value, "the value")
    return apply_rule(
        lambda x, position, value: (_write(x, position, value), position),
        lambda position, g: (_write(g, position, 0), None, _read(g, position)),
        x,
        _position(x, coordinates),
        value.astype(x.dtype),
    )


def _rows_spec(weight: Array, indices: Array) -> Spec:
    """Where the indices and the table's width are split over one mesh axis, the batch keeps it."""
    batch = spec_of(indices)
    return *batch, tuple(name for name in names_in(spec_of(weight)[1]) if name not in names_in(*batch))


@sharded(_rows_spec)
def _look_up(weight: Array, indices: Array) -> Array:
    return weight.at[indices].get(mode="fill", fill_value=0)


@op("padding_idx", "scale_grad_by_freq", indices=saturated)
def embedding(
    weight: Any, indices: ArrayLike, padding_idx: int | None = None, scale_grad_by_freq: bool = False
) -> Array:
    """`weight[indices]` for a `[rows, width]` table. A row's gradient is the sum of `g` over its uses.

    A negative or too large index gives a row of zeros and no gradient: it never wraps. The row
    `padding_idx` (None or negative for none) is read as usual and gets no gradient.
    `scale_grad_by_freq` divides each row's gradient by its number of uses in this call.
    A QTensor as `weight` gives float32 rows, decodes no others, and has no gradient.
    """
    weight, indices = weight if is_packed(weight) else as_array(weight), as_indices(indices, "indices")
    if len(weight.shape) != 2 or not weight.shape[0]:
        raise ValueError(f"weight must be [rows, width] with at least one row, got shape {weight.shape}")
    rows, width = weight.shape
    padding = -1 if padding_idx is None else check_int(padding_idx, "padding_idx")
    if padding >= rows:
        raise ValueError(f"padding_idx {padding} is past the last row of shape {weight.shape}")
    if is_packed(weight):
        return weight._take_rows(indices)

    def backward(indices: Array, g: Array) -> Gradients:
        g = widen(g)
        if padding >= 0:
            indices = jnp.where(indices == padding, rows, indices)
        total = jnp.zeros((rows, width), g.dtype).at[indices].add(g, mode="drop")
        if scale_grad_by_freq:
            total /= jnp.maximum(jnp.zeros((rows, 1), g.dtype).at[indices].add(1, mode="drop"), 1)
        return total, None

    return apply_rule(
        lambda w, i: (_look_up(w, i), i), backward, weight, jnp.where(indices < 0, rows, indices)
    )
