"""The library's handlers as JAX calls. Operands are float32, with any leading axes."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

# Positions in a page of the KV cache, whose layout attention.h describes.
PAGE = 32


def _like(*arrays: Array) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]


def lazy_zeros(types: Sequence[jax.ShapeDtypeStruct]) -> list[Array]:
    """Arrays of zeros that take memory only as they are written."""
    return list(jax.ffi.ffi_call("tljax_lazy_zeros", types)())


def _score_settings(scale: float, window: int, softcap: float | None) -> dict[str, np.generic]:
    return {"scale": np.float32(scale), "window": np.int64(window), "softcap": np.float32(softcap or 0)}


def attend(
    *operands: Array, interleaved: bool, scale: float, window: int, softcap: float | None
) -> Sequence[Array]:
    """Takes q, cos, sin, starts, counts, keys and values; any k and v to write in place; any sinks."""
    q, _, _, _, _, keys, values, *rest = operands
    if len(rest) >= 2:
        call = jax.ffi.ffi_call("tljax_attend", _like(q, keys, values), input_output_aliases={5: 1, 6: 2})
    else:
        call = jax.ffi.ffi_call("tljax_attend_shared", _like(q))
    return call(*operands, interleaved=interleaved, **_score_settings(scale, window, softcap))


def attention(
    q: Array,
    k: Array,
    v: Array,
    sinks: Array,
    *,
    causal: bool,
    scale: float,
    window: int,
    softcap: float | None,
) -> Sequence[Array]:
    """Flash attention's result, and the log-sum-exp [..., heads, queries] of each query's scores and sink.

    `sinks` [..., heads] are logits that join the softmax's denominator, or -inf. A query that sees no key
    gives zeros, and its log-sum-exp is its sink.
    """
    *batch, queries, heads, _ = q.shape
    shapes = (*batch, queries, heads, v.shape[-1]), (*batch, heads, queries)
    call = jax.ffi.ffi_call("tljax_attention", [jax.ShapeDtypeStruct(shape, q.dtype) for shape in shapes])
    return call(q, k, v, sinks, causal=bool(causal), **_score_settings(scale, window, softcap))


def attention_backward(
    *operands: Array, causal: bool, scale: float, window: int, softcap: float | None
) -> Sequence[Array]:
    """Takes q, k, v, both results of `attention` and the first one's gradient. Gives those of q, k and v."""
    call = jax.ffi.ffi_call("tljax_attention_backward", _like(*operands[:3]))
    return call(*operands, causal=bool(causal), **_score_settings(scale, window, softcap))


def delta_rule(q: Array, k: Array, v: Array, log_decay: Array, beta: Array, state: Array) -> Sequence[Array]:
    call = jax.ffi.ffi_call("tljax_delta_rule", _like(v, state), input_output_aliases={5: 1})
    return call(q, k, v, log_decay, beta, state)


def causal_conv1d(x: Array, weight: Array, history: Array) -> Sequence[Array]:
    return jax.ffi.ffi_call("tljax_causal_conv1d", _like(x))(x, weight, history)


def unit_rows(x: Array, eps: Array) -> Sequence[Array]:
    return jax.ffi.ffi_call("tljax_unit_rows", _like(x))(x, eps)


def row_dots(a: Array, b: Array, like_result: Array) -> Sequence[Array]:
    return jax.ffi.ffi_call("tljax_row_dots", _like(like_result))(a, b)


def add_low_rank(y: Array, narrow: Array, wide: Array) -> Sequence[Array]:
    return jax.ffi.ffi_call("tljax_add_low_rank", _like(y), input_output_aliases={0: 0})(y, narrow, wide)
