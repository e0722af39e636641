"""One transformer layer. Architectures differ only in which tensors are present, and in the rope pairing."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from tljax import ops
from tljax.llm import cache
from tljax.llm.config import Config
from tljax.llm.low_rank import Adapter
from tljax.llm.recomputation import causal_attention, recomputed
from tljax.ops._rule import match_varying
from tljax.quant.matmul import qmatmul_each

# Tensors by their names within the layer: "attn_q.weight", "attn_q.bias", "ffn_norm.weight".
Weights = Mapping[str, Any]
Rotation = tuple[Array, Array]


@dataclass(frozen=True)
class Settings:
    """All that a compiled layer depends on, apart from arrays."""

    config: Config
    activations: str
    kernel: str


def project(settings: Settings, weights: Weights, updates: Adapter, x: Array, *stems: str) -> list[Array]:
    """x through each of the named linear maps, in one kernel call."""
    matrices = [weights[f"{stem}.weight"] for stem in stems]
    results = qmatmul_each(x, matrices, settings.activations, settings.kernel)
    for i, stem in enumerate(stems):
        if stem in updates:
            results[i] += updates[stem](x)
        if f"{stem}.bias" in weights:
            results[i] = ops.add(results[i], weights[f"{stem}.bias"])
    return results


@functools.partial(jax.jit, static_argnums=0)
def layer(settings: Settings, weights: Weights, updates: Adapter, x: Array, rotation: Rotation) -> Array:
    """The residual stream [..., seq, width] after this layer, with nothing before the first token."""
    q, k, v = _queries_keys_values(settings, weights, updates, x, rotation)
    return _after_attention(settings, weights, updates, x, causal_attention(q, k, v))


@functools.partial(jax.jit, static_argnums=0)
def recomputed_layer(
    settings: Settings, weights: Weights, updates: Adapter, x: Array, rotation: Rotation
) -> Array:
    """`layer`, whose gradient keeps no activation but x."""
    x = match_varying(x, *jax.tree.leaves((weights, updates)))[0]
    return recomputed(lambda x, w, u, r: layer(settings, w, u, x, r), x, weights, updates, rotation)


@functools.partial(jax.jit, static_argnums=0, donate_argnames="past")
def cached_layer(
    settings: Settings,
    weights: Weights,
    updates: Adapter,
    x: Array,
    rotation: Rotation,
    past: cache.LayerCache,
    places: cache.Places,
) -> tuple[Array, cache.LayerCache]:
    """The same for tokens that follow those in `past`, which is updated in place."""
    mixed, past = cache.attend(*_queries_keys_values(settings, weights, updates, x, rotation), past, places)
    return _after_attention(settings, weights, updates, x, mixed), past


def _queries_keys_values(
    settings: Settings, weights: Weights, updates: Adapter, x: Array, rotation: Rotation
) -> tuple[Array, Array, Array]:
    config = settings.config
    x = ops.rms_norm(x, weights["attn_norm.weight"], config.norm_eps)
    q, k, v = (
        heads.reshape(*x.shape[:-1], heads.shape[-1] // config.head_dim, config.head_dim)
        for heads in project(settings, weights, updates, x, "attn_q", "attn_k", "attn_v")
    )
    if "attn_q_norm.weight" in weights:
        q = ops.rms_norm(q, weights["attn_q_norm.weight"], config.norm_eps)
        k = ops.rms_norm(k, weights["attn_k_norm.weight"], config.norm_eps)
    q, k = (ops.rope(heads, *rotation, interleaved=config.rope_interleaved) for heads in (q, k))
    return q, k, v


def _after_attention(settings: Settings, weights: Weights, updates: Adapter, x: Array, mixed: Array) -> Array:
    through = functools.partial(project, settings, weights, updates)
    x += through(jax.lax.collapse(mixed, -2), "attn_output")[0]
    normed = ops.rms_norm(x, weights["ffn_norm.weight"], settings.config.norm_eps)
    gate, up = through(normed, "ffn_gate", "ffn_up")
    return x + through(recomputed(_gated, *match_varying(gate, up)), "ffn_down")[0]


def _gated(gate: Array, up: Array) -> Array:
    return ops.silu(gate) * up
