"""TL's tensor ops as pure JAX functions, and a fused matmul on GGML-quantized weights."""

from tljax.ops import *  # noqa: F403
