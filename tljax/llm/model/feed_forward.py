"""The parts that work on each token alone: one gated MLP, or a mixture of experts with its router."""

from dataclasses import dataclass

from jax import Array, lax

from tljax import ops
from tljax.llm.model.block import FeedForward, Router, Slot, Slots, matrices, norms
from tljax.llm.model.context import Context, Fusions
from tljax.llm.model.mesh import is_shared_out
from tljax.ops._rows import row_dots, sum_in_order


def _gated(activation: str, gate: Array, up: Array) -> Array:
    return getattr(ops, activation)(gate) * up


@dataclass(frozen=True)
class MLP(FeedForward):
    width: int
    activation: str = "silu"  # the name of an op

    sites = ("ffn_hidden",)

    def __call__(self, ctx: Context, x: Array, stream: Array) -> Array:
        shared_out = is_shared_out(ctx.mesh, self.width)
        gate, up = ctx.linear(x, "ffn_gate", "ffn_up", fusions=self.fusions, shared_out=shared_out)
        hidden = ctx.site("ffn_hidden", _gated(self.activation, gate, up), shared=-1 if shared_out else None)
        return ctx.linear(hidden, "ffn_down")[0]

    @property
    def fusions(self) -> Fusions:
        return {"ffn_up": {"ffn_gate": self.width, "ffn_up": self.width}}

    def slots(self, width: int) -> Slots:
        wide = (self.width, width)
        return matrices(biased=True, ffn_gate=wide, ffn_up=wide, ffn_down=wide[::-1])


@dataclass(frozen=True)
class SoftmaxRouter(Router):
    """Each token takes the `used` experts with the largest logits, weighted by their softmax."""

    count: int
    used: int

    def __call__(self, ctx: Context, x: Array, stream: Array) -> tuple[Array, Array]:
        best, chosen = lax.top_k(ctx.site("router", ctx.linear(x, "ffn_gate_inp")[0]), self.used)
        odds = ops.exp(best - lax.stop_gradient(best[..., :1]))
        return chosen, odds / sum_in_order(odds, -1)[..., None]

    def slots(self, width: int) -> Slots:
        return matrices(ffn_gate_inp=(self.count, width))


@dataclass(frozen=True)
class SharedExpert(FeedForward):
    """An MLP that every token passes through beside its chosen experts."""

    width: int
    gated: bool = False  # its result is behind a sigmoid

    def __call__(self, ctx: Context, x: Array, stream: Array) -> Array:
        shared_out = is_shared_out(ctx.mesh, self.width)
        gate, up = ctx.linear(x, "ffn_gate_shexp", "ffn_up_shexp", shared_out=shared_out)
        (y,) = ctx.linear(_gated("silu", gate, up), "ffn_down_shexp")
        return y * ops.sigmoid(row_dots(x, ctx.weights["ffn_gate_inp_shexp.weight"])) if self.gated else y

    def slots(self, width: int) -> Slots:
        wide = (self.width, width)
        slots = matrices(ffn_gate_shexp=wide, ffn_up_shexp=wide, ffn_down_shexp=wide[::-1])
        return slots | norms(width, "ffn_gate_inp_shexp") if self.gated else slots


@dataclass(frozen=True)
class Experts(FeedForward):
    count: int
    width: int
    router: Router
    activation: str = "silu"
    shared: FeedForward | None = None
    sites: tuple[str, ...] = ("router", "ffn_hidden")

    def __call__(self, ctx: Context, x: Array, stream: Array) -> Array:
        chosen, weights = self.router(ctx, x, stream)
        gate, up = ctx.linear(x, "ffn_gate_exps", "ffn_up_exps", fusions=self.fusions, experts=chosen)
        hidden = _gated(self.activation, gate, up)  # [..., used, width]
        if "ffn_hidden" in self.sites:
            hidden = ctx.site("ffn_hidden", lax.collapse(hidden, -2)).reshape(hidden.shape)
        (results,) = ctx.linear(hidden, "ffn_down_exps", experts=chosen[..., None])
        y = sum_in_order(results[..., 0, :] * weights[..., None], -2)
        return y + self.shared(ctx, x, stream) if self.shared else y

    @property
    def fusions(self) -> Fusions:
        return {"ffn_gate_up_exps": {"ffn_gate_exps": self.width, "ffn_up_exps": self.width}}

    def slots(self, width: int) -> Slots:
        wide, narrow = (self.count, self.width, width), (self.count, width, self.width)
        slots = self.router.slots(width) | matrices(
            ffn_gate_exps=wide, ffn_up_exps=wide, ffn_down_exps=narrow
        )
        slots["ffn_down_exps.scale"] = Slot((self.count,), required=False)
        return slots | self.shared.slots(width) if self.shared else slots
