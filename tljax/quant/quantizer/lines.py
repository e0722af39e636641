"""Lines from a format's levels to weights, and how well they fit.

Weights are held as [group in block, position in group, block], so that every NumPy loop runs along the
blocks. What is kept for each group or block has the same three axes, with length 1 where it does not vary.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

Levels = range | tuple[int, ...]

# Stands in for a divisor of zero: far below any float16, yet safe to divide by.
_TINY = 1e-10


class Line(NamedTuple):
    """Each group's weights decode to `scale * level + offset`."""

    scale: np.ndarray
    offset: np.ndarray | None = None

    def places(self, x: np.ndarray) -> np.ndarray:
        """Where the weights fall, counted in levels."""
        return (x if self.offset is None else x - self.offset) * (1 / nonzero(self.scale))


def nonzero(divisor: np.ndarray) -> np.ndarray:
    return np.where(np.abs(divisor) < _TINY, _TINY, divisor)


def extreme(values: np.ndarray, axis: int) -> np.ndarray:
    """The value of greatest magnitude, with its sign."""
    low, high = values.min(axis, keepdims=True), values.max(axis, keepdims=True)
    return np.where(high > -low, high, low)


def power_of_two(values: np.ndarray) -> np.ndarray:
    """The nearest to each magnitude, by their logarithms."""
    return np.exp2(np.rint(np.log2(np.abs(values))))


def nearest_level(places: np.ndarray, levels: Levels) -> np.ndarray:
    if isinstance(levels, range):
        inside = places.clip(levels[0], levels[-1])
        return np.rint(inside, out=inside)
    return np.array(levels, np.float32).take(nearest_code(places, levels))


def nearest_code(places: np.ndarray, levels: Levels) -> np.ndarray:
    """The index of the nearest level, as uint8."""
    if isinstance(levels, range):
        return nearest_level(places, levels).astype(np.int8).view(np.uint8) + np.uint8(-levels[0])
    half_steps = (places.clip(levels[0], levels[-1]) - levels[0]) * 2
    return _codes_by_half_step(levels).take(half_steps.astype(np.intp), mode="clip")


@functools.cache
def _codes_by_half_step(levels: tuple[int, ...]) -> np.ndarray:
    """Midpoints between integers are multiples of a half, so each half step has one nearest level."""
    midpoints = np.add(levels[:-1], levels[1:]) / 2
    return np.searchsorted(midpoints, np.arange(levels[0] + 0.25, levels[-1] + 0.5, 0.5)).astype(np.uint8)


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("gpb,gpb->gb", a, b)[:, None]


def best_of(lines: Iterable[Line], x: np.ndarray, levels: Levels) -> np.ndarray:
    """For each group, the index of the line with the least squared error."""
    errors = []
    for line in lines:
        misses = line.places(x)
        misses -= nearest_level(misses, levels)
        errors.append(_dot(misses, misses) * np.square(nonzero(line.scale)))
    return np.argmin(errors, axis=0)


def refit(line: Line, x: np.ndarray, levels: Levels, offset_may_be_positive: bool) -> Line:
    """The least-squares line through the levels that `line` gives the weights."""
    q, size = nearest_level(line.places(x), levels), x.shape[1]
    qx, qq, q_sum, x_mean = _dot(q, x), _dot(q, q), q.sum(1, keepdims=True), x.mean(1, keepdims=True)
    spread = qq - q_sum * q_sum / size
    scale = np.where(spread > 0, (qx - q_sum * x_mean) / nonzero(spread), line.scale)
    offset = x_mean - scale * q_sum / size
    if offset_may_be_positive:
        return Line(scale, offset)
    return Line(np.where(offset > 0, qx / nonzero(qq), scale), np.minimum(offset, 0))
