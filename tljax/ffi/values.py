"""What a handle holds: an f32 or u8 array, or i64 as pairs of words.

JAX narrows int64 at every jit boundary unless its 64-bit mode is on. Pairs of 32-bit words cross those
boundaries intact, so that the mode is needed only inside the ops that compute on i64.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

F32, I64, U8 = np.dtype(np.float32), np.dtype(np.int64), np.dtype(np.uint8)
MAX_ELEMENTS = 2**31 - 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Wide:
    """An i64 array as uint32 [..., 2], low word first."""

    words: Array
    dtype: ClassVar[np.dtype] = I64

    @property
    def shape(self) -> tuple[int, ...]:
        return self.words.shape[:-1]


Value = Array | Wide


def storage(value: Value) -> Array:
    return value.words if isinstance(value, Wide) else value


def is_traced(value: Value) -> bool:
    return isinstance(storage(value), jax.core.Tracer)


def without_gradient(value: Value) -> Value:
    """Keeps JAX's own differentiation, which `ffi.functional` invites, out of what the tape leaves out."""
    return lax.stop_gradient(value) if is_traced(value) else value


def check_size(shape: tuple[int, ...]) -> None:
    if max(math.prod(shape), *shape, 0) > MAX_ELEMENTS:
        raise ValueError(f"a handle holds at most {MAX_ELEMENTS:,} elements, got shape {list(shape)}")


def numbers(data: Any) -> np.ndarray | Array:
    """Any sequence, buffer or array as an array of real numbers. It may share memory with `data`."""
    try:
        array = data if isinstance(data, Array) else np.asarray(data)
    except jax.errors.TracerArrayConversionError:
        array = jnp.asarray(data)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        raise TypeError(f"a tensor is made of real numbers, got {type(data).__name__} of {array.dtype}")
    return array


def from_data(data: Any, dtype: np.dtype | None = None) -> Value:
    """A copy of `data`, converted by value. By default u8 stays, other integers are i64, the rest f32."""
    array = numbers(data)
    check_size(array.shape)
    if dtype is None:
        dtype = U8 if array.dtype == U8 else I64 if array.dtype.kind in "iu" else F32
    if isinstance(array, jax.core.Tracer):
        return widen(array) if dtype == I64 else lax.convert_element_type(array, dtype)
    if isinstance(array, Array) and array.dtype == dtype != I64 and not jax.typeof(array).weak_type:
        return array
    host = np.asarray(array)
    if dtype != F32 and host.size and host.dtype != dtype:
        limits = np.iinfo(dtype.name)
        if not limits.min <= host.min().item() <= host.max().item() <= limits.max:
            raise ValueError(f"values from {host.min()} to {host.max()} do not fit {dtype}")
    copy = host.astype(dtype, order="C")
    device = array.sharding if isinstance(array, Array) and array.committed else None
    if dtype == I64:
        return Wide(jax.device_put(copy.reshape(-1).view(np.uint32).reshape(*copy.shape, 2), device))
    return jax.device_put(copy, device)


def scalar(number: float) -> Array:
    """A float on the device. Loops repeat their scalars, and sending one costs half as much as an op."""
    return _device_scalar(number, math.copysign(1, number))


@functools.lru_cache(maxsize=256)
def _device_scalar(number: float, _sign_of_zero: float) -> Array:
    with jax.core.eval_context():
        return _to_device(number)


_to_device = jax.jit(lambda number: lax.convert_element_type(number, F32))


def to_numpy(value: Value) -> np.ndarray:
    """A read-only view."""
    if isinstance(value, Wide):
        return np.asarray(value.words).view(I64).reshape(value.shape)
    return np.asarray(value)


def to_jax(value: Value) -> Array:
    if not isinstance(value, Wide):
        return value
    with jax.enable_x64(True):
        return lax.bitcast_convert_type(value.words, I64)


def widen(array: Array) -> Wide:
    with jax.enable_x64(True):
        return Wide(lax.bitcast_convert_type(lax.convert_element_type(array, I64), jnp.uint32))


def as_f32(value: Value) -> Array:
    if not isinstance(value, Wide):
        return lax.convert_element_type(value, F32)
    with jax.enable_x64(True):
        return lax.convert_element_type(to_jax(value), F32)


def as_indices(value: Value) -> Array:
    """int32, where an index past its range saturates, so that it stays out of range and never wraps."""
    largest = np.int32(MAX_ELEMENTS)
    if not isinstance(value, Wide):
        return jnp.where(jnp.isnan(value), largest, lax.stop_gradient(value).astype(jnp.int32))
    words = lax.bitcast_convert_type(value.words, jnp.int32)
    low, high = words[..., 0], words[..., 1]
    return jnp.where(high == low >> 31, low, jnp.where(high < 0, -largest, largest))
