"""A model's sizes and settings, and the tensors that follow from them."""

import functools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

from tljax.llm.model.adapter import Targets
from tljax.llm.model.block import Block, Slots
from tljax.llm.model.ends import Ends
from tljax.llm.model.rope import LongRope, Rope, Yarn

T = TypeVar("T")


class Layers(Protocol):
    """What the model needs of its family."""

    def block(self, config: "Config", index: int) -> Block: ...

    def ends(self, config: "Config") -> Ends: ...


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


class Routing(NamedTuple):
    """How a router scores and chooses experts, where that is not a softmax over the best logits."""

    sigmoid: bool = False  # of each logit, in place of a softmax over all
    normalized: bool = True  # the chosen experts' scores are divided by their sum
    scale: float = 1.0  # of the weights
    groups: int = 1
    used_groups: int = 1  # a token chooses among the experts of its best groups
    group_by: int = 2  # a group is ranked by the sum of this many of its best scores
    eps: float = 1e-20  # added to the sum that normalizes


class Recurrence(NamedTuple):
    """Gated DeltaNet in place of attention."""

    layers: tuple[bool, ...]  # which ones are recurrent
    key_heads: int
    value_heads: int
    head_dim: int
    kernel_size: int


class Latent(NamedTuple):
    """Latent attention, in which the cache holds one vector a token for all heads."""

    rank: int  # the size of that vector, without the part that rope turns
    query_rank: int  # of a bottleneck before the queries, or 0 for none
    value_dim: int  # of a head; `head_dim` is that of its query and key


class Origin(NamedTuple):
    """What an exported PEFT adapter needs to know about the model as transformers loads it."""

    name: str = ""  # a hub id or a path
    has_vision_tower: bool | None = None  # None where the file does not say


@dataclass(frozen=True)
class Config:
    """A model's sizes and settings, which every method of `Model` honours."""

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
    rope_factors: tuple[float, ...] | None = field(default=None, repr=False)  # divide the frequencies
    yarn: Yarn | None = None
    long_rope: LongRope | None = None
    window: Window | None = None
    experts: Mixture | None = None
    routing: Routing | None = None
    dense_layers: int = 0  # the first layers have an MLP in place of experts
    recurrence: Recurrence | None = None
    latent: Latent | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    attention_scale: float | None = None  # if not 1 / √head_dim
    query_growth: tuple[float, int] | None = None  # (β, n): q is scaled by 1 + β ln(1 + position // n)
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    shared_kv_layers: int = 0  # the last layers reuse earlier keys and values
    per_layer_width: int = 0  # of each layer's own embedding
    pooling: str | None = None  # "mean", "cls" or "last", for a model that embeds texts
    causal: bool = True  # an encoder is not: its tokens see later ones, and it predicts none
    layer_kv_heads: tuple[int, ...] | None = None  # where layers differ, with 0 for no attention
    layer_ffn_widths: tuple[int, ...] | None = None  # likewise; `kv_heads` and `ffn_width` are the largest
    origin: Origin = field(default=Origin(), compare=False, repr=False)
    family: Layers = field(kw_only=True, repr=False)

    @property
    def embeds(self) -> bool:
        """Whether the model is made to embed texts."""
        return self.pooling is not None or not self.causal

    @functools.cached_property
    def blocks(self) -> tuple[Block, ...]:
        """What each layer is made of."""
        return tuple(self.family.block(self, index) for index in range(self.layers))

    @functools.cached_property
    def ends(self) -> Ends:
        """What comes before the first layer and after the last."""
        return self.family.ends(self)

    @functools.cached_property
    def sites(self) -> tuple[str, ...]:
        """The names of the activations that can be recorded or hooked, in the order of the forward pass."""
        inner = (f"blk.{i}.{site}" for i, block in enumerate(self.blocks) for site in block.sites)
        return ("embed", *inner, "final_norm")

    @functools.cached_property
    def ropes(self) -> tuple[Rope, ...]:
        """The different ones among the layers."""
        return tuple(rope for rope in dict.fromkeys(block.mixer.rope for block in self.blocks) if rope)


def stem_of(target: str) -> str:
    """A matrix's name within its layer, which may have dots of its own: "attn_q" for "blk.3.attn_q"."""
    return target.split(".", 2)[2] if target.startswith("blk.") else target


def by_layer(named: Mapping[str, T]) -> dict[int, dict[str, T]]:
    """The entries "blk.N.NAME", by N and then by NAME."""
    layers: dict[int, dict[str, T]] = {}
    for name, value in named.items():
        if match := re.fullmatch(r"blk\.(\d{1,9})\.(.+)", name):
            layers.setdefault(int(match[1]), {})[match[2]] = value
    return layers


def model_slots(config: Config, present: Collection[str]) -> Slots:
    """All tensors by their GGUF names. Which ones are `present` decides between fused and separate maps."""
    slots, layers = config.ends.slots(), by_layer(dict.fromkeys(present))
    for i, block in enumerate(config.blocks):
        own = block.slots(config.ends.stream_width, layers.get(i, ()))
        slots |= {f"blk.{i}.{name}": slot for name, slot in own.items()}
    return slots


def targets_among(config: Config, present: Collection[str]) -> Targets:
    """The matrices `present` that llama.cpp can adapt. An embedding that is also the head is none."""
    targets = {
        name.removesuffix(".weight"): slot.shape
        for name, slot in model_slots(config, present).items()
        if slot.is_matrix and slot.adaptable and name in present and not name.startswith("per_layer_")
    }
    vocab, width = targets.pop("token_embd")
    return targets | ({"token_embd": (width, vocab)} if "output.weight" in present else {})
