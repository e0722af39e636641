"""The attention half of a block."""

import functools
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from tljax import ops
from tljax.llm.model import kv_cache
from tljax.llm.model.rope import Rope, Rotation, rotate
from tljax.llm.model.scope import Fusions, Scope
from tljax.llm.model.sequence_attention import causal_attention
from tljax.llm.model.tensors import Slot, Slots, matrices, norms
from tljax.ops.norms import rms_norm_by_row


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    dim: int
    rope: Rope | None
    scale: float
    window: int = 0  # how many positions a query sees, or 0 for all
    head_norms: bool = False  # on q and k
    value_norm: bool = False  # with no weight; such a layer may also take its values from attn_k
    gated: bool = False  # attn_q holds a gate for each head after its query
    query_growth: tuple[float, int] | None = None
    source: int | None = None  # the layer whose keys and values it reads, having none of its own
    is_source: bool = False

    sites = ("attn_pattern", "attn_heads")

    def __call__(self, scope: Scope, x: Array, cache: kv_cache.KVCache | None) -> tuple[Array, Any]:
        """The result, and the updated cache. With no cache, a source gives its keys and values instead."""
        q, gate, new = self._project(scope, x)
        no_rotation: Rotation = (jnp.zeros((*scope.span.positions.shape, 0), jnp.float32),) * 2
        rotation, interleaved = (
            scope.inputs.rotation or no_rotation,
            bool(self.rope and self.rope.interleaved),
        )
        watch = functools.partial(scope.site, "attn_pattern") if scope.watches("attn_pattern") else None
        if scope.span.starts is None:
            k, v = (rotate(new[0], rotation, interleaved), new[1]) if new else scope.inputs.shared
            mixed = causal_attention(rotate(q, rotation, interleaved), k, v, self.scale, self.window, watch)
            state: Any = (k, v) if self.is_source else None
        else:
            how = kv_cache.Settings(interleaved, self.scale, self.window)
            mixed, state = kv_cache.attend(scope, how, q, new, rotation, cache or scope.inputs.shared, watch)
        mixed = mixed if gate is None else mixed * ops.sigmoid(gate)
        mixed = lax.collapse(scope.site("attn_heads", mixed), -2)
        if scope.span.starts is None:  # Attention against a cache gives zeros for padding by itself.
            mixed = scope.without_padding(mixed)
        return scope.project(mixed, "attn_output")[0], state

    def _project(self, scope: Scope, x: Array) -> tuple[Array, Array | None, tuple[Array, ...]]:
        """The queries, their gate, and any new keys and values, each [..., seq, heads, dim]."""
        stems = ["attn_q", "attn_k", "attn_v"][: 1 if self.source is not None else 2 + scope.has("attn_v")]
        q, *new = scope.project(x, *stems)
        q = q.reshape(*x.shape[:-1], self.heads, self.dim * (1 + self.gated))
        q, gate = jnp.split(q, 2, -1) if self.gated else (q, None)
        q = scope.norm(q, "attn_q_norm") if self.head_norms else q
        if self.query_growth:
            rate, period = self.query_growth
            q *= 1 + rate * jnp.log1p((scope.span.positions // period).astype(q.dtype))[..., None, None]
        if not new:
            return q, gate, ()
        k, v = (heads.reshape(*x.shape[:-1], self.kv_heads, self.dim) for heads in (new[0], new[-1]))
        k = scope.norm(k, "attn_k_norm") if self.head_norms else k
        return q, gate, (k, rms_norm_by_row(v, None, scope.eps) if self.value_norm else v)

    def state_types(self, batch_shape: tuple[int, ...], capacity: int, dtype: DTypeLike) -> Any:
        if self.source is not None:
            return None
        return kv_cache.types(batch_shape, self.kv_heads, self.dim, capacity, self.window, dtype)

    @property
    def fusions(self) -> Fusions:
        queries, keys = self.heads * self.dim * (1 + self.gated), self.kv_heads * self.dim
        return {"attn_qkv": {"attn_q": queries, "attn_k": keys, "attn_v": keys}}

    def slots(self, width: int) -> Slots:
        maps = {stem: (rows, width) for stem, rows in self.fusions["attn_qkv"].items()}
        slots = matrices(biased=True, **maps, attn_output=(width, self.heads * self.dim))
        slots |= norms(self.dim, "attn_q_norm", "attn_k_norm") if self.head_norms else {}
        if self.value_norm:
            slots["attn_v.weight"] = Slot(maps["attn_v"], required=False, is_matrix=True)
        own_keys = self.source is None
        return {
            name: slot
            for name, slot in slots.items()
            if own_keys or not name.startswith(("attn_k", "attn_v"))
        }
