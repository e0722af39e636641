"""cuDNN's flash attention, on bfloat16 arrays [batch, seq, heads, dim].

`jax.nn.dot_product_attention` rounds the log-sum-exp to 16 bits and takes none for its backward pass, so this
binds the two primitives beneath it.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from tljax.ops.attention_kernels.scores import Settings


@dataclass(frozen=True)
class CuDNN:
    how: Settings

    name = "cuDNN"

    def applies(self, dim: int, width: int, device: Any) -> bool:
        """XLA asks the card for cuDNN's plan, so it cannot compile this for one that is not here."""
        if device is None or self.how.softcap or (self.how.window and not self.how.causal):
            return False
        generation = int(device.compute_capability.partition(".")[0])
        return generation >= 8 and dim == width and dim % 8 == 0 and dim <= (256 if generation == 9 else 128)

    def forward(self, q: Array, k: Array, v: Array) -> Sequence[Array]:
        return self._bind("fwd", (q, k, v), is_training=True)

    def backward(self, q: Array, k: Array, v: Array, out: Array, lse: Array, g: Array) -> Sequence[Array]:
        return self._bind("bwd", (q, k, v), lse, out, g)

    def _bind(self, which: str, heads: Sequence[Array], *others: Array, **params: Any) -> Sequence[Array]:
        from jax._src.cudnn import fused_attention_stablehlo as fused

        if "score_mod" in inspect.signature(fused.dot_product_attention).parameters:  # in later releases
            params |= {"score_mod_name": None, "score_mod_jaxpr": None}
        absent = [jnp.zeros(0, jnp.bfloat16)] * 7  # a bias, and two each of lengths, offsets and page tables
        return getattr(fused, f"_dot_product_attention_{which}_p").bind(
            *heads,
            *absent,
            *others,
            scale=self.how.scale,
            seed=0,
            dropout_rate=0.0,
            variadic_args=(False, False),
            mask_type=fused.MaskType.CAUSAL if self.how.causal else fused.MaskType.NO_MASK,
            layout=fused.AttentionLayout.BTNH.value,
            sliding_window_length=self.how.window or None,
            **params,
        )
