"""How the errors in the rows of one attention head can cancel each other."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tljax.llm.compress.calibration.layerwise import Flow, Layerwise, hook
from tljax.llm.model.attention import Attention
from tljax.llm.model.block import Block
from tljax.llm.model.context import Context, Weights
from tljax.llm.model.forward import run_block

_PROBED_TOKENS = 2048
_ROW_DAMPING = 0.2
# Where each turn starts, as shares of a head's rows. The first rows count most, and cannot help each other.
_TURNS = (0, 0.04, 0.1, 0.2, 0.35, 0.6)
# A token counts by this power of its squared gradient, so that a few do not decide.
_TEMPERING = 0.3


def couplings(run: Layerwise, layer: int, weights: Weights, flows: Sequence[Flow]) -> dict[str, np.ndarray]:
    """By matrix, the curvature [heads, dim, dim] of attention's squared error in each head's rows.

    Attention sees a key only along the queries, which keep to a few directions, and likewise the reverse.
    """
    block = run.config.blocks[layer]
    if not isinstance(mixer := block.mixer, Attention):
        return {}
    # Keys that later layers read too are seen along other queries.
    wanted = ["attn_q"] if mixer.is_source else ["attn_q", "attn_k", "attn_qkv"]
    sites = {f"blk.{layer}.{stem}.weight": f"{stem}.out" for stem in wanted if f"{stem}.weight" in weights}
    found = []
    for batch in run.texts[:: max(run.ids.size // _PROBED_TOKENS, 1)]:
        probe = np.random.default_rng(batch).standard_normal(flows[batch].x.shape, np.float32)
        probe[run.batches[batch] < 0] = 0
        ctx = run.context(layer, weights, batch, [*sites.values(), "attn_out"])
        found.append(
            run.through(layer, ctx, flows[batch], functools.partial(_curvatures, probe, mixer.dim))[1]
        )
    return {name: np.sum([own[site] for own in found], 0) for name, site in sites.items()}


def turns(curvature: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Rows [heads, now] to round, rows [heads, later], and how the first's errors move the second's aims."""
    heads, dim, _ = curvature.shape
    curvature = np.where(np.isfinite(curvature).all((1, 2), keepdims=True), curvature, 0).astype(np.float64)
    diagonal = np.einsum("hii->hi", curvature)
    diagonal += _ROW_DAMPING * (diagonal + np.median(diagonal, 1, keepdims=True)) / 2
    diagonal += 1e-6 * diagonal.max(1, keepdims=True) + 1e-30
    order, head = np.argsort(-diagonal, 1, kind="stable"), np.arange(heads)[:, None]
    ordered, rows = curvature[head[..., None], order[..., None], order[:, None]], head * dim + order
    starts = sorted({int(share * dim) for share in _TURNS})
    for first, end in zip(starts, [*starts[1:], dim], strict=True):
        carry = -np.linalg.solve(ordered[:, end:, end:], ordered[:, end:, first:end])
        yield rows[:, first:end], rows[:, end:], carry.astype(np.float32)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _curvatures(probe: Array, dim: int, block: Block, ctx: Context, x: Array, state: Any) -> Any:
    """The gradients along a random `probe` have the curvature as their second moment."""

    def run(nudges: dict[str, Array]) -> dict[str, Array]:
        hooks = {site: hook(site, jnp.add, nudge) for site, nudge in nudges.items()}
        return run_block(block, replace(ctx, hooks=hooks), x, state)[2]

    nudges = {
        site: jnp.zeros_like(own) for site, own in jax.eval_shape(run, {}).items() if site != "attn_out"
    }
    found = {}
    for site, g in jax.grad(lambda nudges: jnp.vdot(run(nudges)["attn_out"], probe))(nudges).items():
        g = g.reshape(-1, g.shape[-1] // dim, dim)
        g *= (jnp.square(g).sum(-1, keepdims=True) + 1e-30) ** ((_TEMPERING - 1) / 2)
        found[site] = jnp.einsum("thi,thj->hij", g, g, precision="highest")
    return None, None, found
