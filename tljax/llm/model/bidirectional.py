"""An encoder's attention, in which a token sees those after it too."""

from dataclasses import dataclass
from typing import Any

from jax import Array
from jax.typing import DTypeLike

from tljax.llm.model.attention import Attention
from tljax.llm.model.context import Context
from tljax.ops.causal_attention import bidirectional_attention


@dataclass(frozen=True)
class Bidirectional(Attention):
    """With a `window`, a query sees the keys that are fewer than so many places away on either side."""

    @classmethod
    def of(cls, causal: Attention) -> "Bidirectional":
        return cls(**{name: getattr(causal, name) for name in causal.__dataclass_fields__})

    def within_sequence(self, ctx: Context, q: Array, k: Array, v: Array) -> Array:
        return bidirectional_attention(q, k, v, lengths=ctx.counts, **self.settings(ctx))

    def state_types(self, batch_shape: tuple[int, ...], capacity: int, dtype: DTypeLike) -> Any:
        return None
