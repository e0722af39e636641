"""Attention in blocks and in kernels, against the same formula in plain JAX and in PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tljax as tl
from tests.ops.case import quick_jit
from tljax.ops.causal_attention import causal_attention


def operands(queries=300, keys=300, heads=4, groups=2, dim=8, width=8, batch=(2,)):
    """q, k, v, sinks and a cotangent."""
    random = np.random.default_rng(0)
    shapes = (queries, heads, dim), (keys, groups, dim), (keys, groups, width), (queries, heads, width)
    q, k, v, g = (random.standard_normal((*batch, *shape), np.float32) for shape in shapes)
    return q, k, v, random.standard_normal(heads, np.float32) + 2, g


def formula(q, k, v, sinks=None, causal=False, scale=None, window=0, softcap=None):
    """For JAX to differentiate by itself."""
    k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = jnp.einsum("...qhd,...khd->...hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    scores = jnp.tanh(scores / softcap) * softcap if softcap else scores
    back = np.subtract(*np.indices(scores.shape[-2:]))
    seen = (back >= 0 if causal else True) & (abs(back) < (window or np.inf))
    sinks = jnp.full(q.shape[-2], -1e4) if sinks is None else sinks
    column = jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))
    scores = jnp.concatenate([jnp.where(np.broadcast_to(seen, scores.shape), scores, -jnp.inf), column], -1)
    return jnp.einsum("...hqk,...khd->...qhd", jax.nn.softmax(scores)[..., :-1], v)


def both_passes(attend, **settings):
    def results(q, k, v, sinks, g):
        out, pull_back = jax.vjp(
            lambda q, k, v, sinks: attend(q, k, v, sinks=sinks, **settings), q, k, v, sinks
        )
        return jax.tree.leaves([out, pull_back(g.astype(out.dtype))])

    return results


def errors(actual, expected):
    """Of each result, as a share of its largest value."""
    pairs = zip(actual, expected, strict=True)
    return np.array([abs(np.float64(a) - np.float64(b)).max() / abs(np.float64(b)).max() for a, b in pairs])


VARIANTS = {
    "causal": ({}, {"causal": True}, False),
    "everything": ({"width": 12}, {"causal": True, "window": 100, "softcap": 0.7, "scale": 0.4}, True),
    "two-sided window, and queries that see nothing": ({"queries": 420, "keys": 270}, {"window": 130}, False),
    "few queries": ({"queries": 3, "groups": 1, "batch": ()}, {}, True),
    "few keys": ({"keys": 5, "groups": 4}, {"causal": True}, False),
}


@pytest.fixture(params=["xla", "native"])
def kernel(request, monkeypatch):
    """With blocks of 128, so that small arrays have several. Ops read the variable when they are traced."""
    monkeypatch.setenv("TLJAX_KERNEL", request.param)
    monkeypatch.setattr(tl.ops.attention_kernels.blocked, "_CPU_BLOCK", (1, 128))
    jax.clear_caches()


@pytest.mark.parametrize("variant", VARIANTS)
def test_both_passes_follow_the_formula(variant, kernel):
    sizes, settings, has_sinks = VARIANTS[variant]
    q, k, v, sinks, g = operands(**sizes)
    arrays = q, k, v, sinks if has_sinks else None, g
    actual, expected = (quick_jit(both_passes(f, **settings))(*arrays) for f in (tl.attention, formula))
    assert errors(actual, expected).max() < 1e-5


@pytest.mark.parametrize(("half", "limit"), [(jnp.bfloat16, 2e-2), (jnp.float16, 2e-3)])
def test_products_in_16_bits_lose_neither_large_heads_nor_tiny_gradients(half, limit):
    q, k, v, sinks, g = operands()
    arrays, settings = (q * 1e-7, k * 1e7, v * 1e9, sinks, g * 1e-25), {"scale": 0.4, "window": 200}
    actual = quick_jit(both_passes(causal_attention, half=half, **settings))(*arrays)
    found = errors(actual, quick_jit(both_passes(formula, causal=True, **settings))(*arrays))
    assert limit / 100 < found.min() and found.max() < limit, found
