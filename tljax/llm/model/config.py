"""A model's sizes and settings. The table of architectures turns them into layers."""

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from tljax.llm.model.architectures import ARCHITECTURES
from tljax.llm.model.block import Block
from tljax.llm.model.rope import LongRope, Yarn

if TYPE_CHECKING:
    from tljax.llm.files import ModelFile


class Window(NamedTuple):
    """Sliding-window attention. A zero stands for the value that the other layers have."""

    size: int
    layers: tuple[bool, ...]  # which ones slide
    rope_base: float = 0.0  # where it is given, these layers' rope is not scaled either
    head_dim: int = 0


class Mixture(NamedTuple):
    """A mixture of experts."""

    count: int  # type: ignore[assignment]
    used: int  # by each token
    width: int
    shared_width: int = 0  # of an expert that every token uses


class Recurrence(NamedTuple):
    """Gated DeltaNet in place of attention."""

    layers: tuple[bool, ...]  # which ones are recurrent
    key_heads: int
    value_heads: int
    head_dim: int
    kernel_size: int


class Origin(NamedTuple):
    """What an exported PEFT adapter needs to know about the model as transformers loads it."""

    name: str = ""  # a hub id or a path
    has_vision_tower: bool | None = None  # None where the file does not say


@dataclass(frozen=True)
class Config:
    architecture: str
    vocab_size: int
    width: int
    ffn_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context_length: int
    norm_eps: float = 1e-5
    rope_base: float = 10000.0
    rope_scale: float = 1.0  # positions are multiplied by it
    rope_interleaved: bool = True  # rope pairs 2i with 2i + 1, rather than i with i + head_dim / 2
    rope_dims: int | None = None  # how much of a head rope turns, if not all
    rope_magnitude: float = 1.0  # multiplies the turned part of q and k
    yarn: Yarn | None = None
    long_rope: LongRope | None = None
    window: Window | None = None
    experts: Mixture | None = None
    recurrence: Recurrence | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    attention_scale: float | None = None  # if not 1 / √head_dim
    query_growth: tuple[float, int] | None = None  # (β, n): q is scaled by 1 + β ln(1 + position // n)
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    shared_kv_layers: int = 0  # the last layers reuse earlier keys and values
    per_layer_width: int = 0  # of each layer's own embedding
    layer_kv_heads: tuple[int, ...] | None = None  # where layers differ; `kv_heads` is then the largest
    layer_ffn_widths: tuple[int, ...] | None = None  # likewise for `ffn_width`
    origin: Origin = field(default=Origin(), compare=False, repr=False)

    @functools.cached_property
    def blocks(self) -> tuple[Block, ...]:
        """What each layer is made of."""
        return tuple(ARCHITECTURES[self.architecture].block(self, index) for index in range(self.layers))

    @classmethod
    def from_file(cls, file: "ModelFile") -> "Config":
        """Read the settings, and refuse any setting or tensor that the model would not honour."""
        from tljax.llm.files.settings import read_config

        return read_config(file)
