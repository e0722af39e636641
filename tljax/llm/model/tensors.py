"""The names and shapes of the tensors that a model may have."""

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tljax.llm.model.config import Config


class Slot(NamedTuple):
    shape: tuple[int, ...]
    required: bool = True
    is_matrix: bool = False  # it may be packed; the rest are always dense


Slots = dict[str, Slot]


def matrices(biased: bool = False, **shapes: tuple[int, ...]) -> Slots:
    slots = {f"{stem}.weight": Slot(shape, is_matrix=True) for stem, shape in shapes.items()}
    return slots | {f"{stem}.bias": Slot(shape[:1], False) for stem, shape in shapes.items() if biased}


def norms(size: int, *stems: str) -> Slots:
    return {f"{stem}.weight": Slot((size,)) for stem in stems}


def outer_slots(config: "Config") -> Slots:
    """The tensors that belong to no layer."""
    table = (config.vocab_size, config.width)
    slots = matrices(token_embd=table) | norms(config.width, "output_norm")
    slots["output.weight"] = Slot(table, required=False, is_matrix=True)
    if width := config.layers * config.per_layer_width:
        slots |= matrices(
            per_layer_token_embd=(config.vocab_size, width), per_layer_model_proj=(width, config.width)
        )
        slots |= norms(config.per_layer_width, "per_layer_proj_norm")
    return slots


def model_slots(config: "Config", present: Collection[str]) -> Slots:
    """All tensors by their GGUF names. Which ones are `present` decides between fused and separate maps."""
    by_layer: dict[str, set[str]] = {}
    for name in present:
        if name.startswith("blk.") and name.count(".") > 1:
            _, index, own = name.split(".", 2)
            by_layer.setdefault(index, set()).add(own)
    slots = outer_slots(config)
    for i, block in enumerate(config.blocks):
        slots |= {f"blk.{i}.{name}": slot for name, slot in block.slots(by_layer.get(str(i), ())).items()}
    return slots
