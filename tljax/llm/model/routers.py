"""How each token's experts are chosen and weighted."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from tljax import ops
from tljax.llm.model.block import Router, Slot, Slots, matrices
from tljax.llm.model.config import Routing
from tljax.llm.model.context import Context
from tljax.ops._rows import sum_in_order


@dataclass(frozen=True)
class SoftmaxRouter(Router):
    """Each token takes the `used` experts with the largest logits, weighted by their softmax."""

    count: int
    used: int
    biased: bool = False  # the logits

    def __call__(self, ctx: Context, x: Array, stream: Array) -> tuple[Array, Array]:
        best, chosen = lax.top_k(_logits(ctx, x), self.used)
        odds = ops.exp(best - lax.stop_gradient(best[..., :1]))
        return chosen, odds / sum_in_order(odds, -1)[..., None]

    def slots(self, width: int) -> Slots:
        return matrices(self.biased, ffn_gate_inp=(self.count, width))


@dataclass(frozen=True)
class ScoreRouter(Router):
    """Every expert gets a score, which is its weight. A bias and groups sway only the choice."""

    count: int
    used: int
    how: Routing

    def __call__(self, ctx: Context, x: Array, stream: Array) -> tuple[Array, Array]:
        logits = _logits(ctx, x)
        scores = ops.sigmoid(logits) if self.how.sigmoid else ops.softmax(logits, -1)
        ranks = lax.stop_gradient(scores)
        if (bias := ctx.weights.get("exp_probs_b.bias")) is not None:
            ranks = ops.add(ranks, bias)
        chosen = lax.top_k(self._in_best_groups(ranks) if self.how.groups > 1 else ranks, self.used)[1]
        weights = jnp.take_along_axis(scores, chosen, -1, mode="promise_in_bounds")
        if self.how.normalized:
            weights /= sum_in_order(weights, -1)[..., None] + self.how.eps
        return chosen, weights * self.how.scale

    def _in_best_groups(self, ranks: Array) -> Array:
        grouped = ranks.reshape(*ranks.shape[:-1], self.how.groups, self.count // self.how.groups)
        best = lax.top_k(sum_in_order(lax.top_k(grouped, self.how.group_by)[0], -1), self.how.used_groups)[1]
        each = lax.broadcasted_iota(best.dtype, (*grouped.shape[:-1], 1), best.ndim - 1)
        kept = (each == best[..., None, :]).any(-1, keepdims=True)
        return jnp.where(kept, grouped, -jnp.inf).reshape(ranks.shape)

    def slots(self, width: int) -> Slots:
        bias = {"exp_probs_b.bias": Slot((self.count,), required=False)}
        return matrices(ffn_gate_inp=(self.count, width)) | bias


def _logits(ctx: Context, x: Array) -> Array:
    return ctx.site("router", ctx.linear(x, "ffn_gate_inp")[0])
