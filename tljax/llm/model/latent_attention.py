"""Multi-head latent attention, in which all heads make their keys and values from one short vector a token.

A head's key is `latent @ attn_k_b[head]` followed by a part that rope turns and all heads share. Its value is
`attn_v_b[head] @ latent`. The cache holds only the latent and that part, so against it the two matrices are
*absorbed*: the first multiplies the queries, and the second the weighted sum of the latents.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from tljax.llm.model.block import Mixer, Slots, matrices, norms
from tljax.llm.model.context import Context
from tljax.llm.model.rope import Rope
from tljax.llm.model.shards import dense
from tljax.ops import kv_cache
from tljax.ops.causal_attention import causal_attention
from tljax.ops.linear import linear
from tljax.ops.rotary import rotate


@dataclass(frozen=True)
class LatentAttention(Mixer):
    heads: int
    dim: int  # of a query, whose last `rope.dims` values are turned
    value_dim: int
    rank: int  # of the latent
    query_rank: int  # of a bottleneck before the queries, or 0 for none
    scale: float
    rope: Rope

    sites = ("attn_q", "attn_latent", "attn_pattern", "attn_heads")
    source, kv_heads = None, 0

    def __call__(self, ctx: Context, x: Array, state: Any) -> tuple[Array, Any]:
        q, latent = self._project(ctx, x)
        q, latent = ctx.site("attn_q", q), ctx.site("attn_latent", latent)
        # Calibration goes by the inputs and outputs that the two matrices have when absorbed.
        if ctx.capacity is None and not any(map(ctx.watches, ("attn_k_b.in", "attn_k_b.out", "attn_v_b.in"))):
            mixed = self._expanded(ctx, q, latent)
        else:
            mixed, state = self._absorbed(ctx, q, latent, state)
        return ctx.linear(lax.collapse(ctx.site("attn_heads", mixed), -2), "attn_output")[0], state

    def _project(self, ctx: Context, x: Array) -> tuple[Array, Array]:
        """After rope, the queries [..., seq, heads, dim], and the latent followed by the shared key."""
        q, both = ctx.linear(x, "attn_q_a" if self.query_rank else "attn_q", "attn_kv_a_mqa")
        if self.query_rank:
            (q,) = ctx.linear(ctx.norm(q, "attn_q_a_norm"), "attn_q_b")
        q, q_turned = jnp.split(q.reshape(*q.shape[:-1], self.heads, self.dim), [self._unturned], -1)
        latent, key = jnp.split(both, [self.rank], -1)
        assert ctx.rotation
        q_turned, key = (
            rotate(own, ctx.rotation, self.rope.interleaved) for own in (q_turned, key[..., None, :])
        )
        latent = ctx.norm(latent, "attn_kv_a_norm")
        return jnp.concatenate([q, q_turned], -1), jnp.concatenate([latent, key[..., 0, :]], -1)

    def _expanded(self, ctx: Context, q: Array, both: Array) -> Array:
        """Where no cache is kept, each head's own keys and values make shorter products than the latent."""
        latent, key = jnp.split(both, [self.rank], -1)
        k = linear(latent, lax.collapse(dense(ctx.weights["attn_k_b.weight"]).mT, 0, 2), ctx.half)
        key = jnp.broadcast_to(key[..., None, :], (*q.shape[:-1], self.rope.dims))
        k = jnp.concatenate([k.reshape(*q.shape[:-1], self._unturned), key], -1)
        (v,) = ctx.linear(latent, "attn_v_b", experts=_each_head(q))
        return causal_attention(q, k, v, real=ctx.real, **self._settings(ctx))

    def _absorbed(self, ctx: Context, q: Array, both: Array, state: Any) -> tuple[Array, Any]:
        def by_head(x: Array, stem: str) -> Array:
            return ctx.linear(x, stem, experts=_each_head(x)[..., None])[0][..., 0, :]

        q, q_turned = jnp.split(q, [self._unturned], -1)
        q, k = jnp.concatenate([by_head(q, "attn_k_b"), q_turned], -1), both[..., None, :]
        if ctx.capacity is None:
            mixed = causal_attention(q, k, k, real=ctx.real, **self._settings(ctx))
        else:
            unturned = (jnp.zeros((*ctx.positions.shape, 0), jnp.float32),) * 2
            how: dict[str, Any] = self._settings(ctx) | {"interleaved": False, "capacity": ctx.capacity}
            mixed, state = kv_cache.cached_attention(
                q, [k, k], state, unturned, ctx.starts, ctx.counts, **how
            )
        return by_head(mixed[..., : self.rank], "attn_v_b"), state

    def _settings(self, ctx: Context) -> dict[str, Any]:
        how: dict[str, Any] = {"scale": self.scale, "window": 0, "softcap": None, "half": ctx.half}
        if ctx.watches("attn_pattern"):  # With a cache, the pattern's keys are positions in that.
            axes = (-2, -1) if ctx.capacity is None else (-2,)
            how["watch"] = functools.partial(ctx.site, "attn_pattern", token_axes=axes)
        return how

    @property
    def _unturned(self) -> int:
        return self.dim - self.rope.dims

    def state_types(self, batch_shape: tuple[int, ...], capacity: int, dtype: DTypeLike) -> Any:
        return kv_cache.types(batch_shape, 1, self.rank + self.rope.dims, capacity, 0, dtype, tied=True)

    def overwrites(self, capacity: int) -> bool:
        return False

    def slots(self, width: int) -> Slots:
        """llama.cpp applies an adapter to none of the matrices but the last."""
        queries = self.heads * self.dim
        if self.query_rank:
            slots = matrices(attn_q_a=(self.query_rank, width), attn_q_b=(queries, self.query_rank))
            slots |= norms(self.query_rank, "attn_q_a_norm")
        else:
            slots = matrices(attn_q=(queries, width))
        slots |= norms(self.rank, "attn_kv_a_norm") | matrices(
            attn_kv_a_mqa=(self.rank + self.rope.dims, width),
            attn_k_b=(self.heads, self.rank, self._unturned),
            attn_v_b=(self.heads, self.value_dim, self.rank),
        )
        fixed = {name: slot._replace(adaptable=False) for name, slot in slots.items()}
        return fixed | matrices(attn_output=(width, self.heads * self.value_dim))


def _each_head(x: Array) -> Array:
    """The index [..., heads] of each head of x [..., heads, dim], which chooses its matrix from a stack."""
    return lax.broadcasted_iota(jnp.int32, x.shape[:-1], x.ndim - 2)
