"""Flat functions that read sizes and elements, and set elements.

While tracing, an element is read as a traced scalar, which `ffi.jit` returns as a Python number.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tljax.ffi import table, values
from tljax.ffi.arguments import Scalar, sizes
from tljax.ffi.cell import cell_of
from tljax.ffi.failure import fallible
from tljax.ffi.handle import Constant, Handle, compute, wrap
from tljax.ffi.values import F32, I64


def tl_cuda_dim(t: Handle | None, dim: int) -> int:
    """The size of an axis."""
    shape = cell_of(t).value.shape
    return shape[_in_range(dim, len(shape), shape, "axis")]


def tl_cuda_shape(t: Handle | None, dim: int) -> int:
    """The same as `tl_cuda_dim`."""
    return tl_cuda_dim(t, dim)


def tl_cuda_len(t: Handle | None) -> int:
    """The number of elements."""
    return math.prod(cell_of(t).value.shape)


@fallible
def tl_cuda_get_shape(t: Handle | None) -> Handle:
    """The shape as an f32 vector."""
    return wrap(values.from_data(cell_of(t).value.shape, F32))


def tl_cuda_device_id(t: Handle | None) -> int:
    """The position of the tensor's device in `jax.local_devices()`, or 0 while tracing."""
    value, devices = cell_of(t).value, jax.local_devices()
    held = set() if values.is_traced(value) else values.storage(value).devices()
    return next((position for position, device in enumerate(devices) if device in held), 0)


def tl_cuda_get_f32(t: Handle | None, idx: int) -> float:
    """The element at a row-major position, as f32."""
    value = cell_of(t).value
    position = _position(value, idx)
    if values.is_traced(value):
        return _traced_element(values.as_f32(value), position)
    element = values.to_numpy(value).item(position)
    return element if type(element) is float else float(np.float32(element))


def tl_cuda_get_i64(t: Handle | None, idx: int) -> int:
    """The element at a row-major position, as i64. As in Rust, a float saturates and NaN gives 0."""
    value = cell_of(t).value
    position = _position(value, idx)
    if values.is_traced(value):
        return _traced_element(compute(table.TO_I64, (t,)), position)
    element, limits = values.to_numpy(value).item(position), np.iinfo(I64)
    return 0 if math.isnan(element) else int(min(max(element, limits.min), limits.max))


def tl_cuda_get(t: Handle | None, idx: int) -> float:
    """The same as `tl_cuda_get_f32`."""
    return tl_cuda_get_f32(t, idx)


def tl_cuda_item(t: Handle | None) -> float:
    """Element 0, as f32."""
    return tl_cuda_get_f32(t, 0)


def tl_cuda_item_i64(t: Handle | None) -> int:
    """Element 0, as i64."""
    return tl_cuda_get_i64(t, 0)


def tl_cuda_get_f32_md(t: Handle | None, idx0: int, idx1: int) -> float:
    """The element at a row and column of a matrix, as f32."""
    return tl_cuda_get_f32(t, _row_and_column(t, idx0, idx1))


def tl_cuda_get_i64_md(t: Handle | None, idx0: int, idx1: int) -> int:
    """The element at a row and column of a matrix, as i64."""
    return tl_cuda_get_i64(t, _row_and_column(t, idx0, idx1))


@fallible
def tl_cuda_set_f32(t: Handle | None, idx: int, val: Scalar) -> None:
    """Set the element at a row-major position, erasing the tensor's grad state. Its type stays."""
    cell = cell_of(t)
    cell.assign(_with_element(cell.value, _position(cell.value, idx), val))


@fallible
def tl_cuda_set_f32_md(t: Handle | None, indices: Sequence[int] | None, rank: int, value: Scalar) -> Handle:
    """An untracked copy with the element at `indices`, one for each axis, set to `value`."""
    old = cell_of(t).value
    coordinates = sizes(indices, rank, "indices")
    if len(coordinates) != len(old.shape):
        raise ValueError(f"expected an index for each axis of shape {old.shape}, got {list(coordinates)}")
    position = 0
    for index, size in zip(coordinates, old.shape, strict=True):
        position = position * size + _in_range(index, size, old.shape)
    return wrap(_with_element(old, position, value))


def _in_range(index: int, size: int, shape: tuple[int, ...], what: str = "index") -> int:
    if not 0 <= operator.index(index) < size:
        raise IndexError(f"{what} {index} is out of range for shape {shape}; it must be in [0, {size})")
    return operator.index(index)


def _position(value: values.Value, index: int) -> int:
    return _in_range(index, math.prod(value.shape), value.shape)


def _row_and_column(t: Handle | None, row: int, column: int) -> int:
    """As in the source, a row is `shape[1]` elements long whatever the rank."""
    shape, columns = cell_of(t).value.shape, tl_cuda_dim(t, 1)
    rows = math.prod(shape) // max(columns, 1)
    return _in_range(row, rows, shape) * columns + _in_range(column, columns, shape)


def _traced_element(value: values.Value, position: int) -> Any:
    coordinates = tuple(map(int, np.unravel_index(position, value.shape)))
    return values.to_jax(jax.tree.map(lambda array: array[coordinates], value))


def _with_element(old: values.Value, position: int, element: Scalar) -> values.Value:
    new = values.from_data(element.jax() if isinstance(element, Handle) else element, old.dtype)
    return compute(table.SET, [Constant(old), Constant(new), Constant(np.int32(position))])
