"""What a layer is made of. A family describes its layers in these terms, and forward.py runs them.

A part is a frozen dataclass with no arrays. It lists its own tensors, sites and state. The checks of a
file, the cache and an adapter's targets follow from those lists, and equal layers are compiled once.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array
from jax.typing import DTypeLike

from tljax.llm.model.context import Context, Fusions
from tljax.llm.model.rope import Rope


class Slot(NamedTuple):
    """The place of one tensor."""

    shape: tuple[int, ...]
    required: bool = True
    is_matrix: bool = False  # it may be packed; the rest are always dense
    adaptable: bool = True  # llama.cpp applies an adapter to it, if it is a matrix


Slots = dict[str, Slot]


def matrices(biased: bool = False, **shapes: tuple[int, ...]) -> Slots:
    slots = {f"{stem}.weight": Slot(shape, is_matrix=True) for stem, shape in shapes.items()}
    return slots | {f"{stem}.bias": Slot(shape[:-1], False) for stem, shape in shapes.items() if biased}


def norms(size: int, *stems: str) -> Slots:
    return {f"{stem}.weight": Slot((size,)) for stem in stems}


class Part:
    """What all parts of a layer declare."""

    sites: tuple[str, ...] = ()  # the names that it gives to `ctx.site`

    def slots(self, width: int) -> Slots:
        """Its tensors, in a model of this width."""
        raise NotImplementedError

    @property
    def fusions(self) -> Fusions:
        return {}


class Mixer(Part):
    """The part in which tokens meet: attention, or a recurrence."""

    rope: Rope | None  # whose tables it gets as `ctx.rotation`
    source: int | None  # the layer whose state it gets as `ctx.shared`
    kv_heads: int  # that a mesh may share out, along with their keys and values; 0 if it has none
    # Which axis after the batch runs over those heads in its cached state, or in each part of it. -1 is none.
    head_axes: Any = 0

    def __call__(self, ctx: Context, x: Array, state: Any) -> tuple[Array, Any]:
        """What to add to the residual stream, and the new state. Without a cache, `state` is None."""
        raise NotImplementedError

    def state_types(self, batch_shape: tuple[int, ...], capacity: int, dtype: DTypeLike) -> Any:
        """Its part of the cache, as a pytree of `jax.ShapeDtypeStruct`."""
        raise NotImplementedError

    def overwrites(self, capacity: int) -> bool:
        """Whether new tokens destroy what earlier ones left in the cache."""
        return True

    def most_at_once(self, capacity: int) -> int | None:
        """The most tokens that one call may add to the cache, if there is a limit."""
        return None


class FeedForward(Part):
    """A part that works on each token alone."""

    def __call__(self, ctx: Context, x: Array, stream: Array) -> Array:
        """`x` is the residual `stream` after the part's norm."""
        raise NotImplementedError


class Router(Part):
    """Chooses each token's experts."""

    def __call__(self, ctx: Context, x: Array, stream: Array) -> tuple[Array, Array]:
        """The chosen experts [..., used], and the weights of their results."""
        raise NotImplementedError


@dataclass(frozen=True)
class Block:
    """A mixer and a feed-forward part, whose results are added to the residual stream in turn.

    `run_block` norms each one's input. For any other layer, see `WiredBlock`.
    """

    mixer: Mixer
    ffn: FeedForward
    norms: tuple[str, str] | None = ("attn_norm", "ffn_norm")  # on their inputs
    post_norms: tuple[str, str] | None = None  # on their results
    residual_scale: float = 1.0
    last: FeedForward | None = None  # takes the stream after both, and gives the layer's output

    @property
    def sites(self) -> tuple[str, ...]:
        return ("attn_in", *self.mixer.sites, "attn_out", "ffn_in", *self.ffn.sites, "ffn_out", "out")

    @property
    def fusions(self) -> Fusions:
        return self.mixer.fusions | self.ffn.fusions

    def own_slots(self, width: int) -> Slots:
        """Its tensors with none fused, for a stream of this width."""
        slots = norms(width, *self.norms or ()) | self.mixer.slots(width) | self.ffn.slots(width)
        return slots | norms(width, *self.post_norms or ()) | (self.last.slots(width) if self.last else {})

    def slots(self, width: int, present: Collection[str] = ()) -> Slots:
        """Its tensors, with a fused matrix in place of its parts where that is the one `present`."""
        slots = self.own_slots(width)
        for fused, parts in self.fusions.items():
            first = next(iter(parts))
            if f"{fused}.weight" in present and f"{first}.weight" not in present:
                *stack, _, k = slots[f"{first}.weight"].shape
                whole = matrices(f"{first}.bias" in slots, **{fused: (*stack, sum(parts.values()), k)})
                slots = {name: slot for name, slot in slots.items() if name.split(".")[0] not in parts}
                slots |= whole
        return slots


class WiredBlock(Block):
    """A layer that connects its parts itself. It lists its `sites` and `own_slots` to match."""

    def __call__(self, ctx: Context, x: Array, state: Any) -> tuple[Array, Any]:
        """The stream after the layer, and the mixer's new state."""
        raise NotImplementedError
