"""Mamba 2: a mixer whose state does not grow with the text."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from tljax import ops
from tljax.llm.model.block import Mixer, Slot, Slots, matrices
from tljax.llm.model.context import Context
from tljax.llm.model.recurrent import RecurrentState, history_after


@dataclass(frozen=True)
class Mamba2(Mixer):
    heads: int
    dim: int
    groups: int  # of heads that share b and c, and that are normed together
    state_size: int
    kernel_size: int

    sites = ("attn_heads",)
    rope = source = None
    kv_heads = 0

    def __call__(
        self, ctx: Context, x: Array, state: RecurrentState | None
    ) -> tuple[Array, RecurrentState | None]:
        weights, tokens, (history, memory) = ctx.weights, x.shape[:-1], state or (None, None)
        inner, by_head = self.heads * self.dim, (*tokens, self.heads, self.dim)
        gate, xbc, dt = jnp.split(ctx.linear(x, "ssm_in")[0], [inner, inner + self._channels], -1)
        convolved = ops.causal_conv1d(xbc, weights["ssm_conv1d.weight"], history)
        if (bias := weights.get("ssm_conv1d.bias")) is not None:
            convolved = ops.add(convolved, bias)
        x, *bc = map(ops.silu, jnp.split(convolved, [inner, inner + self.groups * self.state_size], -1))
        x, (b, c) = x.reshape(by_head), (own.reshape(*tokens, self.groups, self.state_size) for own in bc)
        dt = jax.nn.softplus(ops.add(dt, weights["ssm_dt.bias"]))
        if state is not None:  # Padding neither decays the state nor writes to it.
            dt = jnp.where(ctx.real[..., None], dt, 0)
        y, memory = ops.selective_scan(x, dt, weights["ssm_a"][:, 0], b, c, memory)
        y = (y + ops.mul(x, weights["ssm_d"])) * ops.silu(gate.reshape(by_head))
        y = ctx.norm(y.reshape(*tokens, self.groups, inner // self.groups), None)
        y = ctx.site("attn_heads", ops.mul(y, weights["ssm_norm.weight"]).reshape(by_head))
        (result,) = ctx.linear(lax.collapse(y, -2), "ssm_out")
        if state is None:
            return result, None
        return result, RecurrentState(history_after(state.history, xbc, ctx.counts), memory)

    def state_types(self, batch_shape: tuple[int, ...], capacity: int, dtype: DTypeLike) -> RecurrentState:
        shapes = (self.kernel_size - 1, self._channels), (self.heads, self.state_size, self.dim)
        return RecurrentState(
            *(jax.ShapeDtypeStruct((*batch_shape, *shape), jnp.float32) for shape in shapes)
        )

    def slots(self, width: int) -> Slots:
        inner = self.heads * self.dim
        return matrices(ssm_in=(inner + self._channels + self.heads, width), ssm_out=(width, inner)) | {
            "ssm_conv1d.weight": Slot((self._channels, self.kernel_size)),
            "ssm_conv1d.bias": Slot((self._channels,), required=False),
            "ssm_dt.bias": Slot((self.heads,)),
            "ssm_a": Slot((self.heads, 1)),
            "ssm_d": Slot((self.heads, 1)),
            "ssm_norm.weight": Slot((self.groups, inner // self.groups) if self.groups > 1 else (inner,)),
        }

    @property
    def _channels(self) -> int:
        return self.heads * self.dim + 2 * self.groups * self.state_size
