"""How much of an update is left after rounding, and the smallest type that leaves enough."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tljax.llm.files import Tensor
from tljax.llm.files.values import decoded, stored_rows
from tljax.llm.model.low_rank import LowRank
from tljax.quant.formats import FORMATS
from tljax.quant.quantizer import WRITABLE, encode

ENOUGH = 0.9
# Rounding error, as a share of the weights, is about this over 2 ** bits a weight.
_USUAL_ERROR = 1.6
# New error does no harm at this share of the error that the weights have already, or of the weights.
_HARMLESS_BESIDE_ERROR, _HARMLESS_BESIDE_WEIGHTS = 0.4, 0.01
# The types that are fine enough to bear noise: the weights that share a scale, and the largest code.
_DITHERED = {"Q6_K": (16, 32), "Q8_0": (32, 127)}
_FINER_TYPES = ("Q4_K", "Q5_K", "Q6_K", "Q8_0", "F16", "F32")
_SAMPLED_WEIGHTS = 1 << 16


@dataclass
class Survival:
    """Sums over weights, by which the change that was stored is compared with the update."""

    update: float = 0.0  # its squares
    along: float = 0.0  # its products with the stored change

    def add(self, update: np.ndarray, stored_change: np.ndarray) -> None:
        self.update += _dot(update, update)
        self.along += _dot(update, stored_change)

    @property
    def share(self) -> float:
        """The stored change's component along the update. Rounding back to the old codes gives 0."""
        return min(max(self.along / self.update, 0.0), 1.0) if self.update else 1.0


def update_rows(updates: Sequence[LowRank], matrix: int, rows: slice | np.ndarray) -> np.ndarray:
    """Rows of the sum of the updates to a matrix, or to one of a stack."""
    total = np.float32(0)
    for update in updates:
        a, b = (np.asarray(x).reshape(-1, *x.shape[-2:])[matrix] for x in (update.a, update.b))
        total = total + (b[rows] * np.float32(update.scale)) @ a
    return np.asarray(total)


def summed(weights: np.ndarray, update: np.ndarray, source: str, type: str) -> np.ndarray:
    """The values to round to `type`, for weights that were stored in the type `source`.

    Quantized weights lie on a grid, to which rounding pulls a small update back. Noise of half a step either
    way (dither) makes each weight round up as often as its update asks, so the update is kept on average.
    """
    values = weights + update
    if type not in _DITHERED or FORMATS[source].is_float or not update.any():
        return values
    group, top = _DITHERED[type]
    steps = np.abs(values).reshape(len(values), -1, group).max(-1).repeat(group, -1) / top
    noise = np.random.default_rng(zlib.crc32(update[0].tobytes())).random(values.shape, np.float32) - 0.5
    return values + np.where(update != 0, noise * steps, 0)


def smallest_type(tensor: Tensor, updates: Sequence[LowRank]) -> str:
    """The tensor's own type or a finer one: the first that keeps the update, and does not bury it in error.

    The file's header names every type before any weight is written, so this goes by a sample of rows.
    """
    stored = stored_rows(tensor)
    matrices, count, k = *stored.shape[:2], tensor.shape[-1]
    # An embedding or a stack of experts may be updated in only a few places.
    touched = sum(np.abs(update.b).sum(-1).reshape(matrices, count) for update in updates) > 0
    places = np.argwhere(touched)
    places = places[:: max(len(places) * k // _SAMPLED_WEIGHTS, 1)]
    weights = decoded(stored[places[:, 0], places[:, 1]], tensor.type)
    update = np.concatenate(
        [
            update_rows(updates, matrix, places[places[:, 0] == matrix, 1])
            for matrix in np.unique(places[:, 0])
        ]
    )
    harmless = max(_HARMLESS_BESIDE_ERROR * _USUAL_ERROR / 2 ** _bits(tensor.type), _HARMLESS_BESIDE_WEIGHTS)
    most_error = max(_dot(update, update), harmless**2 * _dot(weights, weights))
    fitting = (name for name in _FINER_TYPES if k % FORMATS[name].block_size == 0)
    own = [tensor.type] if tensor.type in WRITABLE else []
    *trials, last = dict.fromkeys([*own, *(name for name in fitting if _bits(name) >= _bits(tensor.type))])
    for type in trials:
        change = decoded(encode(summed(weights, update, tensor.type, type), type), type) - weights
        survival = Survival()
        survival.add(update, change)
        if survival.share >= ENOUGH and _dot(change - update, change - update) <= most_error:
            return type
    return last


def _bits(type: str) -> float:
    return 8 * FORMATS[type].block_bytes / FORMATS[type].block_size


def _dot(x: np.ndarray, y: np.ndarray) -> float:
    return float(np.einsum("ij,ij", x, y, dtype=np.float64))
