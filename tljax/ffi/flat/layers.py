"""Flat functions for the layers of neural networks."""

import operator
from typing import Any

from tljax.ffi import state, table, values
from tljax.ffi.arguments import fixed, integers, optional
from tljax.ffi.cell import cell_of
from tljax.ffi.failure import fallible
from tljax.ffi.handle import Constant, Handle, apply, compute
from tljax.ffi.values import U8
from tljax.quant import kernels


@fallible
def tl_cuda_conv2d(
    input: Handle | None,
    weight: Handle | None,
    bias: Handle | None,
    stride: int,
    padding: int,
    dilation: int,
    groups: int,
) -> Handle:
    """Cross-correlation of NCHW input with an OIHW weight. `bias` may be None."""
    return apply(table.CONV2D, (input, weight, optional(bias)), *integers(stride, padding, dilation, groups))


@fallible
def tl_cuda_batch_norm(
    input: Handle | None,
    running_mean: Handle | None,
    running_var: Handle | None,
    weight: Handle | None,
    bias: Handle | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Handle:
    """Normalize each channel of axis 1. Training also updates `running_mean` and `running_var` in place."""
    operands = (input, running_mean, running_var, optional(weight), optional(bias))
    settings = (bool(training), fixed(momentum, "momentum"), fixed(eps, "eps"))
    result = apply(table.BATCH_NORM, operands, *settings)
    if training:
        mean, variance = (compute(op, operands, *settings) for op in (table.RUNNING_MEAN, table.RUNNING_VAR))
        cell_of(running_mean).assign(mean)
        cell_of(running_var).assign(variance)
    return result


@fallible
def tl_cuda_layer_norm(
    input: Handle | None, weight: Handle | None, bias: Handle | None, eps: float
) -> Handle:
    """Normalize the last axis. `weight` and `bias` may be None."""
    return apply(table.LAYER_NORM, (input, optional(weight), optional(bias)), fixed(eps, "eps"))


@fallible
def tl_cuda_rms_norm(input: Handle | None, weight: Handle | None, eps: float) -> Handle:
    """Divide by the root mean square of the last axis. `weight` may be None."""
    return apply(table.RMS_NORM, (input, optional(weight)), fixed(eps, "eps"))


@fallible
def tl_cuda_max_pool2d(input: Handle | None, kernel_size: int, stride: int, padding: int) -> Handle:
    """The maximum of each window of NCHW input."""
    return apply(table.MAX_POOL2D, (input,), *integers(kernel_size, stride, padding))


@fallible
def tl_cuda_avg_pool2d(input: Handle | None, kernel_size: int, stride: int, padding: int) -> Handle:
    """The mean of each window of NCHW input."""
    return apply(table.AVG_POOL2D, (input,), *integers(kernel_size, stride, padding))


@fallible
def tl_cuda_dropout(input: Handle | None, p: float, training: bool) -> Handle:
    """In training, zero each element with probability `p`, by a new mask, and divide the rest by `1 - p`."""
    rate = fixed(p, "p")
    return apply(table.DROPOUT, (input, Constant(state.next_key() if training and rate else None)), rate)


@fallible
def tl_cuda_embedding(
    weight: Handle | None, indices: Handle | None, padding_idx: int, scale_grad_by_freq: bool, sparse: bool
) -> Handle:
    """The rows `weight[indices]`. A negative `padding_idx` means none, and `sparse` changes nothing."""
    return apply(table.EMBEDDING, (weight, indices), operator.index(padding_idx), bool(scale_grad_by_freq))


@fallible
def tl_cuda_cross_entropy(logits: Handle | None, labels: Handle | None) -> Handle:
    """The mean loss over the labels that are not negative, with shape [1]. Classes are the last axis."""
    return apply(table.CROSS_ENTROPY, (logits, labels))


@fallible
def tl_cuda_rope_new_cos(dim: int, seq_len: int, freq_base: float) -> Handle:
    """The table [seq_len, dim / 2] of `cos(position · freq_base^(-2i/dim))`."""
    return apply(table.ROPE_COS, (), *_table_settings(dim, seq_len, freq_base))


@fallible
def tl_cuda_rope_new_sin(dim: int, seq_len: int, freq_base: float) -> Handle:
    """The table [seq_len, dim / 2] of `sin(position · freq_base^(-2i/dim))`."""
    return apply(table.ROPE_SIN, (), *_table_settings(dim, seq_len, freq_base))


@fallible
def tl_cuda_new_causal_mask(size: int) -> Handle:
    """[size, size], with 0 on and below the diagonal and -inf above."""
    return apply(table.CAUSAL_MASK, (), operator.index(size))


@fallible
def tl_cuda_mul_mv_q4_k(input: Handle | None, w_raw: Handle | None, n: int, k: int) -> Handle:
    """`input[..., k] @ w.T`, where `w_raw` holds ggml's Q4_K bytes of w [n, k]. They are repacked once."""
    return _quantized_product(input, w_raw, "Q4_K", n, k)


@fallible
def tl_cuda_mul_mv_q6_k(input: Handle | None, w_raw: Handle | None, n: int, k: int) -> Handle:
    """`input[..., k] @ w.T`, where `w_raw` holds ggml's Q6_K bytes of w [n, k]. They are repacked once."""
    return _quantized_product(input, w_raw, "Q6_K", n, k)


def _table_settings(dim: int, seq_len: int, freq_base: float) -> tuple[Any, ...]:
    rows, columns = integers(seq_len, dim)
    values.check_size((rows, columns // 2))
    return rows, columns, fixed(freq_base, "freq_base")


def _quantized_product(input: Handle | None, w_raw: Handle | None, type: str, n: int, k: int) -> Handle:
    cell = cell_of(w_raw)
    if cell.value.dtype != U8:
        raise TypeError(f"w_raw must hold bytes, got {cell.value.dtype}; make it with tl_cuda_from_u8")
    weight = cell.packed(type, (operator.index(n), operator.index(k)))
    return apply(table.QMATMUL, (input, Constant(weight)), kernels.resolve(None))
