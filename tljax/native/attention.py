"""The attention handlers as JAX calls. Operands are float32, with any leading axes."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from tljax.native.calls import like

# Positions in a page of the KV cache, whose layout attention.h describes.
PAGE = 32


def _score_settings(scale: float, window: int, softcap: float | None) -> dict[str, np.generic]:
    return {"scale": np.float32(scale), "window": np.int64(window), "softcap": np.float32(softcap or 0)}


def attend(
    *operands: Array, interleaved: bool, scale: float, window: int, softcap: float | None
) -> Sequence[Array]:
    """Takes q, cos, sin, starts, counts, keys and values; any k and v to write in place; any sinks."""
    q, _, _, _, _, keys, values, *rest = operands
    if len(rest) >= 2:
        call = jax.ffi.ffi_call("tljax_attend", like(q, keys, values), input_output_aliases={5: 1, 6: 2})
    else:
        call = jax.ffi.ffi_call("tljax_attend_shared", like(q))
    return call(*operands, interleaved=interleaved, **_score_settings(scale, window, softcap))


def attention(
    q: Array,
    k: Array,
    v: Array,
    sinks: Array,
    *lengths: Array,
    causal: bool,
    scale: float,
    window: int,
    softcap: float | None,
) -> Sequence[Array]:
    """Flash attention's result, and the log-sum-exp [..., heads, queries] of each query's scores and sink.

    `sinks` [..., heads] are logits that join the softmax's denominator, or -inf. A query that sees no key
    gives zeros, and its log-sum-exp is its sink. Past any int32 `lengths` [...] lies padding.
    """
    *batch, queries, heads, _ = q.shape
    shapes = (*batch, queries, heads, v.shape[-1]), (*batch, heads, queries)
    call = jax.ffi.ffi_call("tljax_attention", [jax.ShapeDtypeStruct(shape, q.dtype) for shape in shapes])
    return call(q, k, v, sinks, *lengths, causal=bool(causal), **_score_settings(scale, window, softcap))


def attention_backward(
    *operands: Array, causal: bool, scale: float, window: int, softcap: float | None
) -> Sequence[Array]:
    """The gradients of q, k and v, from those, `attention`'s results, the first's gradient, any lengths."""
    call = jax.ffi.ffi_call("tljax_attention_backward", like(*operands[:3]))
    return call(*operands, causal=bool(causal), **_score_settings(scale, window, softcap))
