"""Conversions between dense matrices and QTensors."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from tljax.quant import layout
from tljax.quant.qtensor import QTensor
from tljax.quant.quantizer import encode


def quantize(w: ArrayLike, type: str) -> QTensor:
    """Pack a float matrix [n, k], or a stack, in a ggml format such as "Q4_K". Call it outside `jit`."""
    shape = jnp.shape(w)
    rows = w.reshape(shape[0] * shape[1], shape[2]) if len(shape) == 3 else w  # type: ignore[union-attr]
    return QTensor.from_bytes(encode(rows, type), type, shape)


def dequantize(q: QTensor, dtype: DTypeLike = jnp.float32) -> Array:
    """The dense matrix [..., n, k]. In float32 it equals ggml's bit for bit."""
    if not isinstance(q, QTensor):
        raise TypeError(f"dequantize takes a QTensor, got {type(q).__name__}")
    return _dequantize(q).astype(dtype)


@jax.jit
def _dequantize(q: QTensor) -> Array:
    spec, (*stack, tiles, words, lanes) = q.spec, q.tiles.shape
    rows = layout.to_rows(q.tiles.reshape(math.prod(stack) * tiles, words, lanes))
    return spec.decode_rows(rows).reshape(*stack, tiles * lanes, spec.k)[..., : spec.n, :]


@jax.jit
def take_rows(q: QTensor, indices: Array) -> Array:
    """Rows of the dense matrix, decoding no others. As in `embedding`, a bad index gives zeros."""
    return q._take_rows(indices)
