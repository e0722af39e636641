"""Attention as a layer's mixer."""

import functools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from tljax import ops
from tljax.llm.model.block import Mixer, Slot, Slots, matrices, norms
from tljax.llm.model.context import Context, Fusions
from tljax.llm.model.mesh import is_shared_out, own_share
from tljax.llm.model.rope import Rope
from tljax.ops import kv_cache
from tljax.ops.causal_attention import causal_attention
from tljax.ops.rotary import rotate


@dataclass(frozen=True)
class Attention(Mixer):
    heads: int
    kv_heads: int
    dim: int
    scale: float
    rope: Rope | None = None
    window: int = 0  # how many positions a query sees, or 0 for all
    softcap: float | None = None  # on the scores
    head_norms: bool = False  # on q and k
    value_norm: bool = False  # with no weight; such a layer may also take its values from attn_k
    gated: bool = False  # attn_q holds a gate for each head after its query
    sinks: bool = False  # each head has a logit that joins its softmax's denominator
    query_growth: tuple[float, int] | None = None
    source: int | None = None  # the layer whose keys and values it reads, having none of its own
    is_source: bool = False

    @property
    def sites(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("attn_q", *["attn_k", "attn_v"] * (self.source is None), "attn_pattern", "attn_heads")

    def __call__(self, ctx: Context, x: Array, state: Any) -> tuple[Array, Any]:
        """Without a cache, the state of a source is its keys and values."""
        q, gate, new = self.project(ctx, x)
        if self.query_growth:
            rate, period = self.query_growth
            q *= 1 + rate * jnp.log1p((ctx.positions // period).astype(q.dtype))[..., None, None]
        mixed, state = self.attend(ctx, q, new, state)
        mixed = mixed if gate is None else mixed * ops.sigmoid(gate)
        mixed = self.head_site(ctx, "attn_heads", mixed)
        return ctx.linear(lax.collapse(mixed, -2), "attn_output")[0], state

    def project(self, ctx: Context, x: Array) -> tuple[Array, Array | None, list[Array]]:
        """The queries, any gate, and any new keys and values, each [..., seq, heads, dim] before rope."""
        has_values = ctx.has("attn_v") or ctx.has("attn_qkv")
        stems = ["attn_q", "attn_k", "attn_v"][: 1 if self.source is not None else 2 + has_values]
        q, *new = ctx.linear(x, *stems, fusions=self.fusions, shared_out=self._is_shared_out(ctx))
        q = _by_heads(q, self.dim * (1 + self.gated))
        q, gate = jnp.split(q, 2, -1) if self.gated else (q, None)
        q = ctx.norm(q, "attn_q_norm") if self.head_norms else q
        if not new:
            return q, gate, []
        k, v = _by_heads(new[0], self.dim), _by_heads(new[-1], self.dim)
        k = ctx.norm(k, "attn_k_norm") if self.head_norms else k
        return q, gate, [k, ctx.norm(v, None) if self.value_norm else v]

    def attend(self, ctx: Context, q: Array, new: list[Array], state: Any) -> tuple[Array, Any]:
        """Each head's output [..., seq, heads, dim], and the new state."""
        unturned = (jnp.zeros((*ctx.positions.shape, 0), jnp.float32),) * 2
        rotation, interleaved = ctx.rotation or unturned, bool(self.rope and self.rope.interleaved)
        # Attention against a cache applies rope itself, unless a site needs the result.
        if ctx.capacity is None or ctx.watches("attn_q") or ctx.watches("attn_k"):
            q, *turned = (rotate(own, rotation, interleaved) for own in (q, *new[:1]))
            new, rotation = [*turned, *new[1:]], unturned
        named = zip(("attn_q", "attn_k", "attn_v"), (q, *new), strict=False)
        q, *new = (self.head_site(ctx, name, own) for name, own in named)
        if ctx.capacity is None:
            k, v = new or ctx.shared
            return self.within_sequence(ctx, q, k, v), (k, v) if self.is_source else None
        how: dict[str, Any] = self.settings(ctx) | {"interleaved": interleaved, "capacity": ctx.capacity}
        return kv_cache.cached_attention(q, new, state or ctx.shared, rotation, ctx.starts, ctx.counts, **how)

    def within_sequence(self, ctx: Context, q: Array, k: Array, v: Array) -> Array:
        return causal_attention(q, k, v, real=ctx.real, **self.settings(ctx))

    def settings(self, ctx: Context) -> dict[str, Any]:
        """The arguments that attention takes with a cache and without one."""
        how = {"scale": self.scale, "window": self.window, "softcap": self.softcap, "half": ctx.half}
        shared_out = self._is_shared_out(ctx)
        if self.sinks:
            sinks = ctx.weights["attn_sinks.weight"]
            how["sinks"] = own_share(sinks, 0) if shared_out else sinks
        if ctx.watches("attn_pattern"):  # With a cache, the pattern's keys are positions in that.
            axes, heads = (-2, -1) if ctx.capacity is None else (-2,), -3 if shared_out else None
            how["watch"] = functools.partial(ctx.site, "attn_pattern", token_axes=axes, shared=heads)
        return how

    def head_site(self, ctx: Context, name: str, heads: Array) -> Array:
        return ctx.site(name, heads, shared=-2 if self._is_shared_out(ctx) else None)

    def _is_shared_out(self, ctx: Context) -> bool:
        return is_shared_out(ctx.mesh, self.kv_heads)

    def state_types(self, batch_shape: tuple[int, ...], capacity: int, dtype: DTypeLike) -> Any:
        if self.source is not None:
            return None
        return kv_cache.types(batch_shape, self.kv_heads, self.dim, capacity, self.window, dtype)

    def overwrites(self, capacity: int) -> bool:
        return self.most_at_once(capacity) is not None

    def most_at_once(self, capacity: int) -> int | None:
        return kv_cache.most_at_once(self.window, capacity)

    @property
    def fusions(self) -> Fusions:
        queries, keys = self.heads * self.dim * (1 + self.gated), self.kv_heads * self.dim
        return {"attn_qkv": {"attn_q": queries, "attn_k": keys, "attn_v": keys}}

    def slots(self, width: int) -> Slots:
        maps = {stem: (rows, width) for stem, rows in self.fusions["attn_qkv"].items()}
        slots = matrices(biased=True, **maps, attn_output=(width, self.heads * self.dim))
        slots |= norms(self.dim, "attn_q_norm", "attn_k_norm") if self.head_norms else {}
        slots |= norms(self.heads, "attn_sinks") if self.sinks else {}
        if self.value_norm:
            slots["attn_v.weight"] = Slot(maps["attn_v"], required=False, is_matrix=True)
        lacking = () if self.source is None else ("attn_k", "attn_v")
        return {name: slot for name, slot in slots.items() if not name.startswith(lacking)}


def _by_heads(x: Array, dim: int) -> Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // dim, dim)
