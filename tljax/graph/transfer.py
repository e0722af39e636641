"""Data on its way into and out of a graph."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tljax.graph.nodes import Tensor
from tljax.quant import QTensor

# Data converts within its kind, or to a later one.
_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def to_input(tensor: Tensor, data: Any) -> Any:
    """`data` checked against the tensor and converted to its type, sharing no mutable memory."""
    return _packed(tensor, data) if isinstance(tensor._abstract, QTensor) else _dense(tensor, data)


def to_host(value: Any) -> Any:
    """A NumPy copy. Packed weights and random keys have no NumPy form, and are immutable anyway."""
    return value if isinstance(value, QTensor) or _kind(value.dtype) is None else np.array(value)


def _packed(tensor: Tensor, data: Any) -> QTensor:
    if not isinstance(data, QTensor):
        return QTensor.from_bytes(data, tensor.dtype, tensor.shape)
    if (data.type, data.shape) != (tensor.dtype, tensor.shape):
        raise ValueError(f"cannot set {tensor} from a QTensor of another type or shape, {data!r}")
    return data


def _dense(tensor: Tensor, data: Any) -> Any:
    if isinstance(data, QTensor):
        raise TypeError(f"cannot set {tensor} from a QTensor; describe it as tensor(shape, {data.type!r})")
    array = data if isinstance(data, jax.Array) else np.asarray(data)
    if array.shape != tensor.shape:
        raise ValueError(f"cannot set {tensor} from data of shape {array.shape}; it has shape {tensor.shape}")
    if isinstance(array, jax.Array) and array.dtype == tensor.dtype and not jax.typeof(array).weak_type:
        return array
    rank, allowed = _kind(array.dtype), _kind(tensor.dtype)
    if rank is None or allowed is None or rank > allowed:
        raise TypeError(f"cannot set {tensor} from data of type {array.dtype}")
    converted = np.asarray(array).astype(tensor.dtype)
    if _KINDS[allowed] is jnp.integer and not np.array_equal(converted, array):
        raise ValueError(f"cannot set {tensor}: some of the values do not fit {tensor.dtype}")
    return converted


def _kind(dtype: Any) -> int | None:
    return next((rank for rank, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), None)
