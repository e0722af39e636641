"""The parts that work on each token alone: one MLP, or a mixture of experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax import Array, lax

from tljax import ops
from tljax.llm.model.block import FeedForward, Router, Slot, Slots, matrices, norms
from tljax.llm.model.context import Context, Fusions
from tljax.llm.model.mesh import is_shared_out
from tljax.ops._rows import row_dots, skip_padding, sum_in_order


@dataclass(frozen=True)
class Activation:
    """Makes the hidden units: a function of the gate times `up`, or of `up` if there is no gate."""

    function: Callable[..., Array]
    gated: bool = True

    def __call__(self, *products: Array) -> Array:
        first = self.function(products[0])
        return first * products[1] if self.gated else first

    def stems(self, suffix: str = "") -> list[str]:
        """Of the matrices whose products it takes."""
        return [f"ffn_gate{suffix}"] * self.gated + [f"ffn_up{suffix}"]

    def slots(self, hidden: int, width: int, suffix: str = "", *stack: int, biased: bool = False) -> Slots:
        """Those matrices, and the one that leads back to the stream."""
        shapes: Any = dict.fromkeys(self.stems(suffix), (*stack, hidden, width))
        return matrices(biased, **shapes, **{f"ffn_down{suffix}": (*stack, width, hidden)})


SWIGLU, GEGLU = Activation(ops.silu), Activation(ops.gelu)


@dataclass(frozen=True)
class MLP(FeedForward):
    width: int
    activation: Activation = SWIGLU

    sites = ("ffn_hidden",)

    def __call__(self, ctx: Context, x: Array, stream: Array) -> Array:
        shared_out = is_shared_out(ctx.mesh, self.width)
        products = ctx.linear(x, *self.activation.stems(), fusions=self.fusions, shared_out=shared_out)
        hidden = ctx.site("ffn_hidden", self.activation(*products), shared=-1 if shared_out else None)
        if "ffn_up.bias" in ctx.weights:  # Without one, padding is zeros already.
            hidden = skip_padding(hidden, ctx.real)
        return ctx.linear(hidden, "ffn_down")[0]

    @property
    def fusions(self) -> Fusions:
        return {"ffn_up": dict.fromkeys(self.activation.stems(), self.width)} if self.activation.gated else {}

    def slots(self, width: int) -> Slots:
        return self.activation.slots(self.width, width, biased=True)


@dataclass(frozen=True)
class SharedExpert(FeedForward):
    """An MLP that every token passes through beside its chosen experts."""

    width: int
    activation: Activation = SWIGLU
    gated: bool = False  # its result is behind a sigmoid

    def __call__(self, ctx: Context, x: Array, stream: Array) -> Array:
        shared_out = is_shared_out(ctx.mesh, self.width)
        products = ctx.linear(
            x, *self.activation.stems("_shexp"), fusions=self.fusions, shared_out=shared_out
        )
        (y,) = ctx.linear(self.activation(*products), "ffn_down_shexp")
        return y * ops.sigmoid(row_dots(x, ctx.weights["ffn_gate_inp_shexp.weight"])) if self.gated else y

    @property
    def fusions(self) -> Fusions:
        parts = dict.fromkeys(self.activation.stems("_shexp"), self.width)
        return {"ffn_up_shexp": parts} if self.activation.gated else {}

    def slots(self, width: int) -> Slots:
        slots = self.activation.slots(self.width, width, "_shexp")
        return slots | norms(width, "ffn_gate_inp_shexp") if self.gated else slots


@dataclass(frozen=True)
class Experts(FeedForward):
    count: int
    width: int
    router: Router
    activation: Activation = SWIGLU
    shared: FeedForward | None = None
    biased: bool = False
    sites: tuple[str, ...] = ("router", "ffn_hidden")

    def __call__(self, ctx: Context, x: Array, stream: Array) -> Array:
        y = self.routed(ctx, x, *self.router(ctx, x, stream))
        return y + self.shared(ctx, x, stream) if self.shared else y

    def routed(self, ctx: Context, x: Array, chosen: Array, weights: Array) -> Array:
        """The weighted sum of what the `chosen` experts [..., used] make of x."""
        products = ctx.linear(x, *self.activation.stems("_exps"), fusions=self.fusions, experts=chosen)
        hidden = self.activation(*products)  # [..., used, width]
        if "ffn_hidden" in self.sites:
            hidden = ctx.site("ffn_hidden", lax.collapse(hidden, -2)).reshape(hidden.shape)
        (results,) = ctx.linear(hidden, "ffn_down_exps", experts=chosen[..., None])
        return sum_in_order(results[..., 0, :] * weights[..., None], -2)

    @property
    def fusions(self) -> Fusions:
        parts = dict.fromkeys(self.activation.stems("_exps"), self.width)
        own = {"ffn_gate_up_exps": parts} if self.activation.gated else {}
        return own | self.shared.fusions if self.shared else own

    def slots(self, width: int) -> Slots:
        slots = self.router.slots(width)
        slots |= self.activation.slots(self.width, width, "_exps", self.count, biased=self.biased)
        slots["ffn_down_exps.scale"] = Slot((self.count,), required=False)
        return slots | self.shared.slots(width) if self.shared else slots
