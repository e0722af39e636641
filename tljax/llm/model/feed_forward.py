"""The part of a block that works on each token alone: one gated MLP, or a choice among many."""

import functools
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from tljax import ops
from tljax.llm.model.scope import Fusions, Scope
from tljax.llm.model.tensors import Slot, Slots, matrices, norms
from tljax.ops._rows import row_dots
from tljax.ops.norms import rms_norm_by_row

_ACTIVATIONS = {"silu": ops.silu, "gelu": functools.partial(ops.gelu, exact_grad=True)}


def _gated(activation: str, gate: Array, up: Array) -> Array:
    return _ACTIVATIONS[activation](gate) * up  # type: ignore[operator]


@dataclass(frozen=True)
class FeedForward:
    width: int
    activation: str = "silu"

    sites = ("ffn_hidden",)

    def __call__(self, scope: Scope, x: Array, residual: Array) -> Array:
        hidden = _gated(self.activation, *scope.project(x, "ffn_gate", "ffn_up"))
        return scope.project(scope.site("ffn_hidden", hidden), "ffn_down")[0]

    @property
    def fusions(self) -> Fusions:
        return {"ffn_up": {"ffn_gate": self.width, "ffn_up": self.width}}

    def slots(self, width: int) -> Slots:
        wide = (self.width, width)
        return matrices(biased=True, ffn_gate=wide, ffn_up=wide, ffn_down=wide[::-1])


@dataclass(frozen=True)
class Experts:
    """Each token takes the `used` experts with the largest logits, weighted by their softmax."""

    count: int
    used: int
    width: int
    shared_width: int = 0
    activation: str = "silu"
    gates_shared: bool = False  # the shared expert is behind a sigmoid

    sites = ("router", "ffn_hidden")

    def __call__(self, scope: Scope, x: Array, residual: Array) -> Array:
        result = self.routed(scope, x, x, "ffn_hidden")
        if not self.shared_width:
            return result
        hidden = _gated(self.activation, *scope.project(x, "ffn_gate_shexp", "ffn_up_shexp"))
        (shared,) = scope.project(hidden, "ffn_down_shexp")
        if self.gates_shared:
            shared *= ops.sigmoid(row_dots(x, scope.weights["ffn_gate_inp_shexp.weight"]))
        return result + shared

    def routed(self, scope: Scope, x: Array, router_input: Array, hidden_site: str = "") -> Array:
        logits = scope.site("router", scope.project(router_input, "ffn_gate_inp")[0])
        best, chosen = lax.top_k(logits, self.used)
        chosen = scope.without_padding(chosen, -1)
        hidden = _gated(self.activation, *scope.project(x, "ffn_gate_exps", "ffn_up_exps", experts=chosen))
        hidden = scope.site(hidden_site, lax.collapse(hidden, -2)).reshape(hidden.shape)
        (results,) = scope.project(hidden, "ffn_down_exps", experts=chosen[..., None])
        # Summed term by term: XLA turns a reduction into a batched matmul, which is many times slower, and
        # chooses its order by the number of tokens.
        odds = jnp.split(ops.exp(best - lax.stop_gradient(best[..., :1])), self.used, -1)
        terms = zip(jnp.unstack(results[..., 0, :], axis=-2), odds, strict=True)
        return functools.reduce(jnp.add, (y * own for y, own in terms)) / functools.reduce(jnp.add, odds)

    @property
    def fusions(self) -> Fusions:
        return {"ffn_gate_up_exps": {"ffn_gate_exps": self.width, "ffn_up_exps": self.width}}

    def slots(self, width: int) -> Slots:
        wide, narrow = (self.count, self.width, width), (self.count, width, self.width)
        slots = matrices(
            ffn_gate_inp=(self.count, width), ffn_gate_exps=wide, ffn_up_exps=wide, ffn_down_exps=narrow
        )
        slots["ffn_down_exps.scale"] = Slot((self.count,), required=False)
        if self.shared_width:
            shared = (self.shared_width, width)
            slots |= matrices(ffn_gate_shexp=shared, ffn_up_shexp=shared, ffn_down_shexp=shared[::-1])
            slots |= norms(width, "ffn_gate_inp_shexp") if self.gates_shared else {}
        return slots


@dataclass(frozen=True)
class DenseBesideExperts:
    """Gemma 4's: the dense MLP, the router and the experts each norm the residual stream for themselves."""

    dense: FeedForward
    experts: Experts

    sites = ("router", "ffn_hidden")

    def __call__(self, scope: Scope, x: Array, residual: Array) -> Array:
        router_input = (
            rms_norm_by_row(residual, scope.weights["ffn_gate_inp.scale"], scope.eps) * x.shape[-1] ** -0.5
        )
        routed = self.experts.routed(scope, scope.norm(residual, "pre_ffw_norm_2"), router_input)
        return scope.norm(self.dense(scope, x, residual), "post_ffw_norm_1") + scope.norm(
            routed, "post_ffw_norm_2"
        )

    @property
    def fusions(self) -> Fusions:
        return self.dense.fusions | self.experts.fusions

    def slots(self, width: int) -> Slots:
        own = norms(width, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
        return (
            self.dense.slots(width) | self.experts.slots(width) | own | {"ffn_gate_inp.scale": Slot((width,))}
        )
