"""`tl.attention` and its gradients on the device, against the formula in float64."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tljax as tl
from benchmarks.gpu import generated
from benchmarks.gpu.errors import HALF_TOLERANCES, error_of, on_cpu, verdict
from benchmarks.gpu.setting import Check, Setting
from tljax.ops.precision import precision_of

_FLOAT32_TOLERANCE = 1e-4
# What each vendor's kernel leaves in a lowered program.
_MARKS = {"__cudnn$fmha": "cuDNN", "tpu_custom_call": "splash attention"}


def checks(setting: Setting) -> Iterator[Check]:
    """The cases differ in which kernels can take them."""
    length, half = setting.checked_length, setting.activations
    cases: dict[str, tuple[str, int, dict[str, Any]]] = {
        "causal": (half, length, {}),
        "a window": (half, length, {"window": length // 4 + 1}),
        "a soft cap and sinks": (half, length, {"softcap": 2.0, "sinks": True}),
        "an odd length": (half, length - 9, {}),
        "a window and sinks": ("f32", length - 9, {"window": length // 4 + 1, "sinks": True}),
    }
    for title, (mode, seq, options) in cases.items():
        yield f"attention in {mode}, {title}", functools.partial(_check, setting, mode, seq, **options)


def _check(setting: Setting, mode: str, seq: int, sinks: bool = False, **options: Any) -> tuple[str, bool]:
    config, dtype = setting.checked_model, precision_of(mode).half or jnp.float32
    heads = (config.heads, config.heads, config.kv_heads, config.kv_heads)
    arrays = [
        generated.activations(2, seq, count, config.head_dim, seed=seed).astype(dtype)
        for seed, count in enumerate(heads)
    ]
    arrays += [generated.activations(config.heads)] if sinks else []

    def ours(q: Any, k: Any, v: Any, sinks: Any = None) -> jax.Array:
        return tl.attention(q, k, v, causal=True, sinks=sinks, **options)

    with jax.enable_x64(), on_cpu():
        exact = _both_passes(functools.partial(_formula, **options))
        expected = jax.device_get(exact(*(x.astype(np.float64) for x in arrays)))
    # As in jax.numpy, float32 products are exact only when that is asked for.
    with jax.default_matmul_precision("highest" if mode == "f32" else None):
        lowered = _both_passes(ours).lower(*arrays)
        errors = map(error_of, lowered.compile()(*arrays), expected)
    kernel = next((name for mark, name in _MARKS.items() if mark in lowered.as_text()), "XLA")
    result, passed = verdict(*errors, tolerance=HALF_TOLERANCES.get(mode, _FLOAT32_TOLERANCE))
    return f"{result}, on {kernel}", passed


def _both_passes(attention: Callable[..., jax.Array]) -> Any:
    def both(g: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        out, pull_back = jax.vjp(attention, *operands)
        return [out, *pull_back(g)]

    return jax.jit(both)


def _formula(q: Any, k: Any, v: Any, sinks: Any = None, window: int = 0, softcap: Any = None) -> jax.Array:
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    scores = scores if softcap is None else softcap * jnp.tanh(scores / softcap)
    back = jnp.arange(q.shape[1])[:, None] - jnp.arange(q.shape[1])[None]
    weights = jnp.where(((back >= 0) & (back < (window or np.inf)))[None, None], jnp.exp(scores), 0)
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else jnp.exp(sinks)[None, :, None, None])
    return jnp.einsum("bhqk,bkhd->bqhd", weights / total, v)
