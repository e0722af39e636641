"""One transformer layer. Architectures differ only in which tensors are present, and in the rope pairing."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from tljax import ops
from tljax.llm.model import cache
from tljax.llm.model.causal_attention import causal_attention
from tljax.llm.model.config import Config
from tljax.llm.model.low_rank import Adapter
from tljax.llm.model.recomputation import recomputed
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


@functools.partial(jax.jit, static_argnums=0, static_argnames="remat")
def layer(
    settings: Settings, weights: Weights, updates: Adapter, x: Array, rotation: Rotation, remat: bool = False
) -> Array:
    """The residual stream [..., seq, width] after this layer, with nothing before the first token.

    A gradient keeps x and the packed products, which are the costly part. With `remat` it keeps only x.
    """

    def compute(x: Array, weights: Weights, updates: Adapter, rotation: Rotation) -> Array:
        q, k, v = _queries_keys_values(settings, weights, updates, x)
        q, k = (ops.rope(heads, *rotation, interleaved=settings.config.rope_interleaved) for heads in (q, k))
        return _after_attention(settings, weights, updates, x, causal_attention(q, k, v))

    return recomputed(compute, x, weights, updates, rotation, keep_products=not remat)


@functools.partial(jax.jit, static_argnums=0, donate_argnames="past")
def cached_layer(
    settings: Settings,
    weights: Weights,
    updates: Adapter,
    x: Array,
    rotation: Rotation,
    past: cache.LayerCache,
    places: cache.Places,
    real: Array | None = None,
) -> tuple[Array, cache.LayerCache]:
    """The same for tokens that follow those in `past`, which is updated in place.

    Where `real` is false a token is padding. It stays zero, and the int8 kernel skips it.
    """
    heads = _queries_keys_values(settings, weights, updates, x)
    mixed, past = cache.attend(heads, rotation, settings.config.rope_interleaved, places, past)
    if real is not None:
        mixed = ops.where(real[..., None, None], mixed, 0)
    return _after_attention(settings, weights, updates, x, mixed), past


def _queries_keys_values(
    settings: Settings, weights: Weights, updates: Adapter, x: Array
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
    return q, k, v


def _after_attention(settings: Settings, weights: Weights, updates: Adapter, x: Array, mixed: Array) -> Array:
    through = functools.partial(project, settings, weights, updates)
    x += through(jax.lax.collapse(mixed, -2), "attn_output")[0]
    normed = ops.rms_norm(x, weights["ffn_norm.weight"], settings.config.norm_eps)
    gate, up = through(normed, "ffn_gate", "ffn_up")
    return x + through(ops.silu(gate) * up, "ffn_down")[0]
