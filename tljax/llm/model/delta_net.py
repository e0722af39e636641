"""Gated DeltaNet: a mixer whose state does not grow with the text."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from tljax import ops
from tljax.llm.model.block import Mixer, Slot, Slots, matrices, norms
from tljax.llm.model.context import Context, Fusions
from tljax.llm.model.recurrent import RecurrentState, history_after
from tljax.ops.norms import rms_norm_by_row


@dataclass(frozen=True)
class DeltaNet(Mixer):
    key_heads: int
    value_heads: int
    dim: int
    kernel_size: int
    gate: Callable[[Array], Array] = ops.silu  # of the output

    sites = ("attn_heads",)
    rope = source = None
    kv_heads = 0

    def __call__(
        self, ctx: Context, x: Array, state: RecurrentState | None
    ) -> tuple[Array, RecurrentState | None]:
        weights, dim, (history, memory) = ctx.weights, self.dim, state or (None, None)
        qkv, gate, beta, alpha = self.project(ctx, x)
        heads = ops.silu(ops.causal_conv1d(qkv, weights["ssm_conv1d.weight"], history))
        heads = heads.reshape(*x.shape[:-1], 2 * self.key_heads + self.value_heads, dim)
        qk, v = jnp.split(heads, [2 * self.key_heads], -2)
        q, k = jnp.split(rms_norm_by_row(qk, None, ctx.eps / dim), 2, -2)
        # Both get unit length, and q the usual scale.
        q, k = self.by_value_head(q / dim), self.by_value_head(k * dim**-0.5)
        log_decay = ops.mul(jax.nn.softplus(ops.add(alpha, weights["ssm_dt.bias"])), weights["ssm_a"])
        beta = ops.sigmoid(beta)
        if state is not None:  # Padding neither decays the state nor writes to it.
            log_decay, beta = (jnp.where(ctx.real[..., None], own, 0) for own in (log_decay, beta))
        mixed, memory = ops.gated_delta_rule(q, k, v, log_decay, beta, memory)
        mixed = ctx.site("attn_heads", ctx.norm(mixed, "ssm_norm") * self.gate(gate.reshape(v.shape)))
        (result,) = ctx.linear(lax.collapse(mixed, -2), "ssm_out")
        if state is None:
            return result, None
        return result, RecurrentState(history_after(state.history, qkv, ctx.counts), memory)

    def project(self, ctx: Context, x: Array) -> list[Array]:
        """The convolution's input, the output's gate, and each value head's beta and alpha."""
        return ctx.linear(x, "attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha", fusions=self.fusions)

    def by_value_head(self, key_heads: Array) -> Array:
        """Value head h meets key head h % key_heads."""
        return jnp.tile(key_heads, (self.value_heads // self.key_heads, 1))

    def state_types(self, batch_shape: tuple[int, ...], capacity: int, dtype: DTypeLike) -> RecurrentState:
        shapes = (self.kernel_size - 1, self._channels), (self.value_heads, self.dim, self.dim)
        return RecurrentState(
            *(jax.ShapeDtypeStruct((*batch_shape, *shape), jnp.float32) for shape in shapes)
        )

    @property
    def fusions(self) -> Fusions:
        return {
            "attn_qkv_gate": {"attn_qkv": self._channels, "attn_gate": self.value_heads * self.dim},
            "ssm_beta_alpha": {"ssm_beta": self.value_heads, "ssm_alpha": self.value_heads},
        }

    def slots(self, width: int) -> Slots:
        maps = {stem: (rows, width) for parts in self.fusions.values() for stem, rows in parts.items()}
        slots = matrices(False, **maps, ssm_out=(width, self.value_heads * self.dim))
        slots |= norms(self.dim, "ssm_norm")
        for_each_head = dict.fromkeys(("ssm_dt.bias", "ssm_a"), Slot((self.value_heads,)))
        return slots | for_each_head | {"ssm_conv1d.weight": Slot((self._channels, self.kernel_size))}

    @property
    def _channels(self) -> int:
        return (2 * self.key_heads + self.value_heads) * self.dim
