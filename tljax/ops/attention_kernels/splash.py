"""JAX's splash attention for TPUs, on bfloat16 arrays [batch, seq, heads, dim], with q already scaled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array, lax

from tljax.ops.attention_kernels.scores import Settings

_BLOCK = 512


@dataclass(frozen=True)
class Splash:
    how: Settings
    interpret: bool = False

    name = "splash attention"

    def applies(self, dim: int, width: int, device: Any) -> bool:
        """Mosaic has no 64-bit indices."""
        narrow_indices = jax.dtypes.canonicalize_dtype(int).itemsize == 4
        return narrow_indices and all(size in (64, 128, 192, 256) for size in (dim, width))

    def forward(self, q: Array, k: Array, v: Array) -> Sequence[Array]:
        with jax.default_matmul_precision("default"):
            out, (lse,) = self._kernel(q)(*map(_by_head, (q, k, v)))
        return _by_token(out, len(q)), lse.reshape(len(q), -1, lse.shape[-1])

    def backward(self, q: Array, k: Array, v: Array, out: Array, lse: Array, g: Array) -> Sequence[Array]:
        """The public gradient would run the forward pass again, and without the sinks."""
        from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash

        kernel, heads = self._kernel(q), map(_by_head, (q, k, v))
        saved: Any = (*heads, None, None, _by_head(out), lax.collapse(lse, 0, 2))
        saved += kernel.dq_mask_info, kernel.dkv_mask_info
        with jax.default_matmul_precision("default"):
            gradients: Any = splash._splash_attention_bwd(**kernel.kwargs, res=saved, do=_by_head(g))
        return [_by_token(x, len(q)) for x in gradients[3:6]]

    def _kernel(self, q: Array) -> Any:
        from jax.experimental.pallas.ops.tpu import splash_attention as splash

        (batch, seq, heads, _), how = q.shape, self.how
        reach = how.window - 1 if how.window else None
        mask: Any = splash.FullMask((seq, seq))
        if how.causal or how.window:
            mask = splash.LocalMask((seq, seq), (reach, 0 if how.causal else reach), 0)
        sides = "q", "kv", "q_dkv", "kv_dkv", "q_dq", "kv_dq"
        blocks: Any = {f"block_{side}": math.gcd(seq, _BLOCK) for side in sides}
        return splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * (batch * heads)),
            block_sizes=splash.BlockSizes(**blocks),
            save_residuals=True,
            attn_logits_soft_cap=how.softcap,
            interpret=self.interpret,
        )


def _by_head(x: Array) -> Array:
    """The sequences of a batch are just more heads."""
    return lax.collapse(x.swapaxes(1, 2), 0, 2)


def _by_token(x: Array, batch: int) -> Array:
    return x.reshape(batch, -1, *x.shape[1:]).swapaxes(1, 2)
