"""The form in which the model takes a LoRA adapter."""

import functools
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array
from jax.tree_util import GetAttrKey

_SCALE = "scale="


@dataclass(frozen=True, eq=False)
class LowRank:
    """The update `scale · b @ a` to a weight [out, in], with `a` [rank, in] and `b` [out, rank].

    For a stack of experts, both have a leading axis with an entry for each. The scale is no leaf, so no
    optimizer or weight decay changes it.
    """

    a: Array
    b: Array
    scale: float = 1.0

    _empty = ()  # The scale's node. Orbax hangs its own notes there while it works.

    def __post_init__(self) -> None:
        if "flax.serialization" in sys.modules:  # Importing flax is slow, and left to its users.
            _register_with_flax()


def _with_keys(update: LowRank) -> tuple[Any, float]:
    """Orbax stores only leaves and their keys, so the scale is the key of an empty node."""
    keys = map(GetAttrKey, ("a", "b", f"{_SCALE}{float(update.scale)!r}"))
    return tuple(zip(keys, (update.a, update.b, update._empty), strict=True)), update.scale


def _unflatten(scale: float, children: Any) -> LowRank:
    a, b, note = children
    update = LowRank(a, b, scale)
    if note is not LowRank._empty and jax.tree.leaves(note):
        object.__setattr__(update, "_empty", note)
    return update


jax.tree_util.register_pytree_with_keys(
    LowRank, _with_keys, _unflatten, lambda update: ((update.a, update.b, update._empty), update.scale)
)


def restored(stored: Any) -> Any:
    """What orbax or flax restored without a target, with each `LowRank` rebuilt under its stored scale."""
    if isinstance(stored, list):
        return list(map(restored, stored))
    if not isinstance(stored, Mapping):
        return stored
    scales = [key.removeprefix(_SCALE) for key in map(str, stored) if key.startswith(_SCALE)]
    if scales and stored.keys() >= {"a", "b"}:
        return LowRank(stored["a"], stored["b"], float(scales[0]))
    return {key: restored(value) for key, value in stored.items()}


@functools.cache
def _register_with_flax() -> None:
    from flax import serialization

    def to_state(update: LowRank) -> dict[str, Any]:
        return {key.name: serialization.to_state_dict(child) for key, child in _with_keys(update)[0]}

    serialization.register_serialization_state(LowRank, to_state, lambda _, state: restored(state), True)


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
