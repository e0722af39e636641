"""The form in which the model takes a LoRA adapter."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import jax
from jax import Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class LowRank:
    """The update `scale · b @ a` to a weight [out, in], with `a` [rank, in] and `b` [out, rank].

    For a stack of experts, both have a leading axis with an entry for each.
    """

    a: Array
    b: Array
    scale: float = field(default=1.0, metadata={"static": True})


# Updates by the weight's name in the file, without ".weight": "blk.0.attn_q", "output" or "token_embd".
Adapter = Mapping[str, LowRank]
# The (out, in) of each weight that an adapter may update, by the same names; for experts (count, out, in).
Targets = dict[str, tuple[int, ...]]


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
