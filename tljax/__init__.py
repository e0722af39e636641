"""TL's tensor ops as pure JAX functions, and a fused matmul on GGML-quantized weights."""

from tljax import ops, quant
from tljax.ops import *  # noqa: F403
from tljax.quant import *  # noqa: F403

__all__ = [*ops.__all__, *quant.__all__]
