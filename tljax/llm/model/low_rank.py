"""The form in which the model takes a LoRA adapter."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array, lax

from tljax.llm.model.recomputation import kept
from tljax.llm.model.tensors import model_slots
from tljax.ops._rows import add_low_rank
from tljax.ops._rule import Gradients, apply_rule

if TYPE_CHECKING:
    from tljax.llm.model.config import Config

# As in decoding, where a pass over b would show.
_FEW_ROWS = 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class LowRank:
    """The update `scale · b @ a` to a weight [out, in], with `a` [rank, in] and `b` [out, rank].

    For a stack of experts, both have a leading axis with an entry for each.
    """

    a: Array
    b: Array
    scale: float = field(default=1.0, metadata={"static": True})

    def __call__(self, x: Array) -> Array:
        return self._added_to(jnp.zeros((*x.shape[:-1], self.b.shape[0]), x.dtype), x)

    def _added_to(self, y: Array, x: Array) -> Array:
        """`y + self(x)`."""
        if x.size <= _FEW_ROWS * x.shape[-1]:
            return y + _through(None, x, self.a, self.b) * self.scale
        # Scaled once, b serves both passes, so a gradient has fewer kernels to compile.
        return _through(y, x, self.a, self.b * self.scale)


def _through(y: Array | None, x: Array, a: Array, b: Array) -> Array:
    """`y + x @ a.T @ b.T`. The gradients transpose only what is narrow, sparing copies of x and g."""

    def forward(y: Array | None, x: Array, a: Array, b: Array) -> tuple[Array, tuple[Array, ...]]:
        narrow = kept(jnp.tensordot(x, a.T, 1))
        if y is None:
            return jnp.tensordot(narrow, b.T, 1), (x, a, b, narrow)
        return add_low_rank(y, narrow, b.T), (x, a, b, narrow)

    def backward(saved: tuple[Array, ...], g: Array) -> Gradients:
        x, a, b, narrow = saved
        back = jnp.tensordot(g, b, 1)
        # Without the barriers XLA folds the transposes into the products, and those take five times as long.
        turned = lax.optimization_barrier([jnp.moveaxis(u, -1, 0) for u in (back, narrow)])
        by_a, by_b = lax.optimization_barrier(
            [jnp.tensordot(u, v, x.ndim - 1) for u, v in zip(turned, (x, g), strict=True)]
        )
        return g, jnp.tensordot(back, a, 1), by_a, by_b.T

    return apply_rule(forward, backward, y, x, a, b)


# Updates by the weight's name in the file, without ".weight": "blk.0.attn_q", "output" or "token_embd".
Adapter = Mapping[str, LowRank]
# The (out, in) of each weight that an adapter may update, by the same names; for experts (count, out, in).
Targets = dict[str, tuple[int, ...]]


def targets_among(config: "Config", present: Collection[str]) -> Targets:
    """The matrices `present` that llama.cpp can adapt. An embedding that is also the head is none."""
    slots = model_slots(config, present)
    targets = {
        name.removesuffix(".weight"): slot.shape
        for name, slot in slots.items()
        if slot.is_matrix and name in present and not name.startswith("per_layer_")
    }
    vocab, width = targets.pop("token_embd")
    return targets | ({"token_embd": (width, vocab)} if "output" in targets else {})


def check_adapter(adapter: Adapter, targets: Targets) -> None:
    for name, update in adapter.items():
        if name not in targets:
            raise ValueError(f"the adapter updates {name!r}, which is no matrix of this model")
        *stack, n, k = targets[name]
        rank = update.b.shape[-1:]
        if update.a.shape != (*stack, *rank, k) or update.b.shape != (*stack, n, *rank):
            count = "".join(f"{size}, " for size in stack)
            raise ValueError(
                f"the adapter's {name} has a {update.a.shape} and b {update.b.shape}, "
                f"but this model needs ({count}rank, {k}) and ({count}{n}, rank)"
            )
