"""Flat functions that make tensors. They copy their data."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tljax.ffi import state, table, tape, values
from tljax.ffi.arguments import integers, prefix, sizes
from tljax.ffi.failure import fallible
from tljax.ffi.handle import Constant, Handle, compute, wrap
from tljax.ffi.values import F32, I64, U8


@fallible
def tl_cuda_new(data: Any, rank: int, shape: Sequence[int] | None) -> Handle:
    """An f32 tensor from a sequence or buffer, in row-major order."""
    return _from_buffer(data, sizes(shape, rank), F32)


@fallible
def tl_cuda_new_i64(data: Any, rank: int, shape: Sequence[int] | None) -> Handle:
    """An i64 tensor from a sequence or buffer, in row-major order."""
    return _from_buffer(data, sizes(shape, rank), I64)


@fallible
def tl_cuda_zeros(rank: int, shape: Sequence[int] | None, req_grad: bool) -> Handle:
    """An f32 tensor of zeros."""
    return _leaf(compute(table.ZEROS, (), sizes(shape, rank)), req_grad)


@fallible
def tl_cuda_ones(rank: int, shape: Sequence[int] | None, req_grad: bool) -> Handle:
    """An f32 tensor of ones."""
    return _leaf(compute(table.ONES, (), sizes(shape, rank)), req_grad)


@fallible
def tl_cuda_randn(rank: int, shape: Sequence[int] | None, req_grad: bool) -> Handle:
    """Draws from the standard normal distribution; see `ffi.seed`."""
    return _leaf(compute(table.RANDN, [Constant(state.next_key())], sizes(shape, rank)), req_grad)


@fallible
def tl_cuda_randn_debug(rank: int, shape: Sequence[int] | None, seed: int, req_grad: bool) -> Handle:
    """Normal draws that depend on `seed` alone."""
    return _leaf(compute(table.RANDN, [Constant(state.seeded(seed).take())], sizes(shape, rank)), req_grad)


@fallible
def tl_cuda_from_i64(data: Any, len: int) -> Handle:
    """An i64 vector."""
    return _from_buffer(data, integers(len), I64)


@fallible
def tl_cuda_from_i64_array(data: Any, len: int) -> Handle:
    """The same as `tl_cuda_from_i64`."""
    return _from_buffer(data, integers(len), I64)


@fallible
def tl_cuda_from_u8(data: Any, len: int) -> Handle:
    """A u8 vector, such as the bytes of a quantized weight."""
    return _from_buffer(data, integers(len), U8)


@fallible
def tl_cuda_from_vec_u8(data: Any, len: int) -> Handle:
    """The same as `tl_cuda_from_u8`."""
    return _from_buffer(data, integers(len), U8)


@fallible
def tl_cuda_from_u8_labels(data: Any, len: int) -> Handle:
    """An i64 vector from bytes."""
    return wrap(compute(table.TO_I64, [Constant(_read(data, integers(len), U8))]))


@fallible
def make_tensor(t: Any) -> Handle:
    """A new handle with the values of an array, a nested sequence or another handle, and no grad state."""
    return Handle(t)


def _leaf(value: values.Value, req_grad: bool) -> Handle:
    return wrap(value, tape.Leaf() if req_grad else None)


def _from_buffer(data: Any, shape: tuple[int, ...], dtype: np.dtype) -> Handle:
    return wrap(_read(data, shape, dtype))


def _read(data: Any, shape: tuple[int, ...], dtype: np.dtype) -> values.Value:
    if min(shape, default=0) < 0:
        raise ValueError(f"a shape has no negative sizes, got {list(shape)}")
    values.check_size(shape)
    return values.from_data(prefix(data, math.prod(shape), dtype, "data").reshape(shape), dtype)
