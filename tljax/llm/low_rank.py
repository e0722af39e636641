"""The form in which the model takes a LoRA adapter."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array

from tljax import ops


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class LowRank:
    """The update `scale · b @ a` to a weight [out, in], with `a` [rank, in] and `b` [out, rank]."""

    a: Array
    b: Array
    scale: float = field(default=1.0, metadata={"static": True})

    def __call__(self, x: Array) -> Array:
        return ops.matmul(ops.matmul(x, self.a.T) * self.scale, self.b.T)


# Updates by the weight's name in the file, without ".weight": "blk.0.attn_q", "output" or "token_embd".
Adapter = Mapping[str, LowRank]
# The (out, in) of each weight that an adapter may update, by the same names.
Targets = dict[str, tuple[int, int]]


def targets_among(tensors: Mapping[str, Any]) -> Targets:
    """The targets among a model's tensors. An embedding that is also the head is not one, as in llama.cpp."""
    targets = {name.removesuffix(".weight"): t.shape for name, t in tensors.items() if len(t.shape) == 2}
    vocab, width = targets.pop("token_embd")
    return targets | ({"token_embd": (width, vocab)} if "output" in targets else {})


def check_adapter(adapter: Adapter, targets: Targets) -> None:
    for name, update in adapter.items():
        if name not in targets:
            raise ValueError(f"the adapter updates {name!r}, which is no matrix of this model")
        n, k = targets[name]
        if update.a.shape[1:] != (k,) or update.b.shape != (n, len(update.a)):
            raise ValueError(
                f"the adapter's {name} has a {update.a.shape} and b {update.b.shape}, "
                f"but this model needs (rank, {k}) and ({n}, rank)"
            )
