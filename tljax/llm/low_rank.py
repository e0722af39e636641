"""The form in which the model takes a LoRA adapter."""

from collections.abc import Mapping
from dataclasses import dataclass, field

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
