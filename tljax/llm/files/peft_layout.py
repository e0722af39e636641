"""Where transformers keeps the matrices that adapters update, how it fuses them, and its order of rows."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tljax.llm.families.family import Family
from tljax.llm.model.adapter import Adapter, LowRank, Targets
from tljax.llm.model.config import Config, stem_of

# By a matrix's name, the maps that it holds, each with its count of rows.
Groups = Mapping[str, Mapping[str, int]]


def is_unused(name: str, config: Config) -> bool:
    """Whether a GGUF name is of the keys or values in a layer that shares an earlier layer's."""
    match = re.match(r"blk\.(\d{1,9})\.attn_(k|v|k_norm)\b", name)
    if match is None or (layer := int(match[1])) >= config.layers:
        return False
    return config.blocks[layer].mixer.source is not None


class PeftLayout:
    """`targets` are the model's matrices as transformers fuses them, but under GGUF's names."""

    def __init__(self, config: Config, targets: Targets) -> None:
        assert isinstance(config.family, Family)
        self._config, self._family = config, config.family
        self._ours = {name: self._parts(name, targets) for name in targets}
        shapes = {
            part: (*targets[name][:-2], rows, targets[name][-1])
            for name, parts in self._ours.items()
            for part, rows in parts.items()
        }
        theirs = {part: {part: shape[-2]} for part, shape in shapes.items()}
        fused = self._family.fused_modules
        for name in (f"blk.{layer}.{stem}" for layer in range(config.layers) for stem in fused):
            if (parts := self._fusion(name)) and parts.keys() <= theirs.keys():
                theirs = {other: own for other, own in theirs.items() if other not in parts} | {name: parts}
        self._theirs: Groups = theirs
        self.targets: Targets = {}
        for name, parts in theirs.items():
            *stack, _, k = shapes[next(iter(parts))]
            self.targets[name] = (*stack, sum(parts.values()), k)
        self.split = self._family.split_targets(targets, config)
        self.targets |= self.split
        self._apart = {part: {part: shape[-2]} for part, shape in shapes.items()}

    def exported(self, adapter: Adapter) -> dict[str, LowRank]:
        return self._moved(adapter, self._ours, self._theirs, undo=True)

    def imported(self, adapter: Adapter) -> dict[str, LowRank]:
        found = {name: update for name, update in adapter.items() if name not in self.split}
        for name in adapter.keys() & self.split.keys():
            found |= self._family.split_update(name, adapter[name], self._config)
        return self._moved(found, self._theirs, self._ours, undo=False)

    def module(self, name: str, prefix: str) -> str:
        """The path of a target's module. For experts, that of their parameter."""
        if not name.startswith("blk."):
            return "lm_head" if name == "output" else prefix + self._family.module_of(name)
        _, layer, stem = name.split(".", 2)
        return f"{prefix}{self._family.layer_list}.{layer}.{self._family.module_of(stem)}"

    def _fusion(self, name: str) -> dict[str, int]:
        if not name.startswith("blk."):
            return {}
        _, layer, stem = name.split(".", 2)
        parts = self._config.blocks[int(layer)].fusions.get(stem, {})
        return {f"blk.{layer}.{part}": rows for part, rows in parts.items()}

    def _parts(self, name: str, targets: Targets) -> dict[str, int]:
        parts = self._fusion(name)
        return parts if parts and next(iter(parts)) not in targets else {name: targets[name][-2]}

    def _moved(self, adapter: Adapter, before: Groups, after: Groups, undo: bool) -> dict[str, LowRank]:
        parts = _regrouped(self._interleaved(adapter, undo=True), before, self._apart)
        parts = {name: self._reordered(name, part, undo) for name, part in parts.items()}
        return self._interleaved(_regrouped(parts, self._apart, after), undo=False)

    def _interleaved(self, adapter: Adapter, undo: bool) -> dict[str, LowRank]:
        def moved(name: str, update: LowRank) -> LowRank:
            if (order := self._family.interleaving(stem_of(name), self._config)) is None:
                return update
            return replace(update, b=update.b[..., order if undo else np.argsort(order), :])

        return {name: moved(name, update) for name, update in adapter.items()}

    def _reordered(self, name: str, update: LowRank, undo: bool) -> LowRank:
        stem, shape = stem_of(name), (update.b.shape[-2], update.a.shape[-1])
        if (found := self._family.reordering(stem, shape, self._config)) is None:
            return update
        order = np.argsort(found[1]) if undo else found[1]
        return replace(update, a=update.a[:, order]) if found[0] else replace(update, b=update.b[order])


def _regrouped(adapter: Adapter, before: Groups, after: Groups) -> dict[str, LowRank]:
    """The same change to each map, where `before` and `after` are two ways of storing the maps."""
    parts: dict[str, LowRank] = {}
    for name, update in adapter.items():
        blocks = np.split(np.asarray(update.b), np.cumsum(list(before[name].values()))[:-1], -2)
        parts |= {
            part: _update(update.a, b, update.scale) for part, b in zip(before[name], blocks, strict=True)
        }
    return {name: _joined(parts, rows) for name, rows in after.items() if rows.keys() & parts.keys()}


def _joined(parts: Adapter, rows: Mapping[str, int]) -> LowRank:
    """Parts that share their `a` keep their rank. Otherwise ranks add up, and `b` is block-diagonal."""
    distinct: list[LowRank] = []
    for update in (parts[name] for name in rows if name in parts):
        distinct += [] if any(_share_a(update, other) for other in distinct) else [update]
    scale = distinct[0].scale or 1.0

    def block(name: str, column: LowRank) -> np.ndarray:
        if name in parts and _share_a(parts[name], column):
            return np.asarray(parts[name].b) * np.float32(parts[name].scale / scale)
        return np.zeros((*column.b.shape[:-2], rows[name], column.b.shape[-1]), np.float32)

    b = np.block([[block(name, column) for column in distinct] for name in rows])
    return _update(np.concatenate([update.a for update in distinct], -2), b, scale)


def _share_a(one: LowRank, other: LowRank) -> bool:
    return np.array_equal(one.a, other.a)


def _update(a: object, b: object, scale: float) -> LowRank:
    return LowRank(np.asarray(a, np.float32), np.asarray(b, np.float32), scale)  # type: ignore[arg-type]
