"""An adapter's updates, moved between fused matrices and their parts."""

from collections.abc import Mapping

import numpy as np

from tljax.llm.model.low_rank import Adapter, LowRank

# By a matrix's name, the maps that it holds, each with its count of rows.
Groups = Mapping[str, Mapping[str, int]]


def regrouped(adapter: Adapter, before: Groups, after: Groups) -> dict[str, LowRank]:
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
