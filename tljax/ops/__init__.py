"""Pure functions on arrays, each differentiable one a `jax.custom_vjp` with its gradient written out."""

from tljax.ops.arithmetic import add, clamp, div, eq, ge, gt, le, lt, mul, neq, pow, rem, sub, where
from tljax.ops.causal_convolution import causal_conv1d
from tljax.ops.chosen_attention import sparse_attention
from tljax.ops.clamped_swiglu import clamped_swiglu
from tljax.ops.convolution import conv2d
from tljax.ops.creation import cast, causal_mask, detach, new, ones, randn, zeros
from tljax.ops.dot_attention import attention
from tljax.ops.forward_mode import jacfwd, jvp
from tljax.ops.indexing import embedding, get, set
from tljax.ops.norms import batch_norm, layer_norm, rms_norm
from tljax.ops.pooling import avg_pool2d, max_pool2d
from tljax.ops.probabilities import cross_entropy, log_softmax, softmax
from tljax.ops.products import matmul
from tljax.ops.recurrence import gated_delta_rule
from tljax.ops.reductions import argmax, argmin, max, mean, min, sum
from tljax.ops.rotary import rope, rope_tables
from tljax.ops.shapes import (
    cat,
    contiguous,
    narrow,
    repeat_interleave,
    reshape,
    slice,
    squeeze,
    transpose,
    tril,
    unsqueeze,
)
from tljax.ops.state_space import selective_scan
from tljax.ops.stochastic import dropout, sample
from tljax.ops.unary import abs, cos, exp, gelu, gelu_erf, log, neg, relu, sigmoid, silu, sin, sqrt, tan, tanh

__all__ = [
    "abs",
    "add",
    "argmax",
    "argmin",
    "attention",
    "avg_pool2d",
    "batch_norm",
    "cast",
    "cat",
    "causal_conv1d",
    "causal_mask",
    "clamp",
    "clamped_swiglu",
    "contiguous",
    "conv2d",
    "cos",
    "cross_entropy",
    "detach",
    "div",
    "dropout",
    "embedding",
    "eq",
    "exp",
    "gated_delta_rule",
    "ge",
    "gelu",
    "gelu_erf",
    "get",
    "gt",
    "jacfwd",
    "jvp",
    "layer_norm",
    "le",
    "log",
    "log_softmax",
    "lt",
    "matmul",
    "max",
    "max_pool2d",
    "mean",
    "min",
    "mul",
    "narrow",
    "neg",
    "neq",
    "new",
    "ones",
    "pow",
    "randn",
    "relu",
    "rem",
    "repeat_interleave",
    "reshape",
    "rms_norm",
    "rope",
    "rope_tables",
    "sample",
    "selective_scan",
    "set",
    "sigmoid",
    "silu",
    "sin",
    "slice",
    "softmax",
    "sparse_attention",
    "sqrt",
    "squeeze",
    "sub",
    "sum",
    "tan",
    "tanh",
    "transpose",
    "tril",
    "unsqueeze",
    "where",
    "zeros",
]
