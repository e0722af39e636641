"""What lies outside the layers: the embedding before them, and the final norm and the head after them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax import Array

from tljax.llm.model.block import Slot, Slots, matrices, norms
from tljax.llm.model.context import Context


@dataclass(frozen=True)
class Ends:
    """A table of embeddings, an RMS norm, and a head that may be that table. A family may subclass it."""

    vocab_size: int
    width: int
    embedding_scale: float = 1.0

    embeds_each_layer = False  # whether it has `layer_embeddings`

    @property
    def stream_width(self) -> int:
        """Of the residual stream between layers."""
        return self.width

    def embed(self, ctx: Context, ids: Array) -> Array:
        """The first layer's input [..., seq, stream_width]. Padding may lie anywhere among the ids."""
        x = ctx.look_up(ids, "token_embd")
        return x if self.embedding_scale == 1 else x * self.embedding_scale

    def layer_embeddings(self, ctx: Context, x: Array, ids: Array) -> tuple[Any, ...]:
        """Each layer's `ctx.embedding`, from the first layer's input, its ids and what is `remembered`."""
        raise NotImplementedError

    def remembered(self, states: Sequence[Any]) -> tuple[Array, ...]:
        """What else `layer_embeddings` takes where there is a cache, from the layers' states."""
        return ()

    def final_norm(self, ctx: Context, x: Array) -> Array:
        """The features that the head reads, from the last layer's output."""
        return ctx.norm(x, "output_norm")

    def slots(self) -> Slots:
        table = (self.vocab_size, self.width)
        head = {"output.weight": Slot(table, required=False, is_matrix=True)}
        return matrices(token_embd=table) | norms(self.width, "output_norm") | head
