"""Flat functions that move elements about or change their type."""

import operator
from collections.abc import Sequence

import jax

from tljax.ffi import table, values
from tljax.ffi.arguments import integers, sizes
from tljax.ffi.cell import cell_of
from tljax.ffi.failure import fallible
from tljax.ffi.handle import Handle, apply


@fallible
def tl_cuda_reshape(t: Handle | None, dims: Sequence[int] | None, num_dims: int) -> Handle:
    """The same elements in the shape of the first `num_dims` of `dims`, which may hold one -1."""
    return apply(table.RESHAPE, (t,), sizes(dims, num_dims))


@fallible
def tl_cuda_reshape_new(t: Handle | None, dims: Sequence[int] | None, num_dims: int) -> Handle:
    """The same as `tl_cuda_reshape`."""
    return apply(table.RESHAPE, (t,), sizes(dims, num_dims))


@fallible
def tl_cuda_reshape_dims(t: Handle | None, dims: Sequence[int] | None, num_dims: int) -> Handle:
    """The same as `tl_cuda_reshape`."""
    return apply(table.RESHAPE, (t,), sizes(dims, num_dims))


@fallible
def tl_cuda_transpose(t: Handle | None, dim0: int, dim1: int) -> Handle:
    """`t` with two axes swapped."""
    return apply(table.TRANSPOSE, (t,), *integers(dim0, dim1))


@fallible
def tl_cuda_contiguous(t: Handle | None) -> Handle:
    """A copy that stays on the tape."""
    return apply(table.CONTIGUOUS, (t,))


@fallible
def tl_cuda_narrow(t: Handle | None, dim: int, start: int, len: int) -> Handle:
    """`len` elements from `start` along an axis."""
    return apply(table.NARROW, (t,), *integers(dim, start, len))


@fallible
def tl_cuda_slice(t: Handle | None, dim: int, start: int, len: int) -> Handle:
    """The same as `tl_cuda_narrow`: it takes a length, where `tljax.slice` takes an end."""
    return apply(table.NARROW, (t,), *integers(dim, start, len))


@fallible
def tl_cuda_cat(a: Handle | None, b: Handle | None, dim: int) -> Handle:
    """`a` and `b` joined along an axis."""
    return apply(table.CAT, (a, b), operator.index(dim))


@fallible
def tl_cuda_cat_i64(a: Handle | None, b: Handle | None, dim: int) -> Handle:
    """The same as `tl_cuda_cat`."""
    return apply(table.CAT, (a, b), operator.index(dim))


@fallible
def tl_cuda_tril(t: Handle | None, diagonal: int) -> Handle:
    """`t` with zeros where `column > row + diagonal`."""
    return apply(table.TRIL, (t,), operator.index(diagonal))


@fallible
def tl_cuda_repeat_interleave(t: Handle | None, repeats: int, dim: int) -> Handle:
    """Each element `repeats` times in a row along an axis."""
    return apply(table.REPEAT, (t,), *integers(repeats, dim))


@fallible
def tl_cuda_to_f32(t: Handle | None) -> Handle:
    """`t` converted by value to f32."""
    return apply(table.TO_F32, (t,))


@fallible
def tl_cuda_to_i64(t: Handle | None) -> Handle:
    """`t` converted to i64, dropping fractions."""
    return apply(table.TO_I64, (t,))


@fallible
def tl_cuda_to_device(t: Handle | None, device_id: int) -> Handle:
    """A copy on `jax.local_devices()[device_id]`. While tracing it is a plain copy."""
    value, devices = cell_of(t).value, jax.local_devices()
    if not 0 <= operator.index(device_id) < len(devices):
        raise ValueError(f"there is no device {device_id}; the ids are 0 to {len(devices) - 1}")
    if values.is_traced(value):
        return apply(table.CONTIGUOUS, (t,))
    return apply(table.TO_DEVICE, (t,), devices[device_id])
