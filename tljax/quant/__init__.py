"""Weights in ggml's block formats, and a fused matmul on them."""

from tljax.quant.dense import dequantize, quantize
from tljax.quant.kernels import kernel_name
from tljax.quant.matmul import qmatmul
from tljax.quant.qtensor import QTensor

__all__ = ["QTensor", "dequantize", "kernel_name", "qmatmul", "quantize"]
