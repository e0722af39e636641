"""TL's tensor ops as pure JAX functions, and a fused matmul on GGML-quantized weights."""

from tljax import _interrupt, ops, quant  # noqa: F401
from tljax.ops import *  # noqa: F403
from tljax.quant import *  # noqa: F403

__all__ = [*ops.__all__, *quant.__all__]
