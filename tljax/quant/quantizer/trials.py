"""The best scale for one group of columns, found by rounding the group under each candidate.

Arrays are [position in group, row], and candidates [candidate, row].
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from tljax.native import library, rounding
from tljax.quant.quantizer.lines import Levels, extreme, nearest_level, nonzero, power_of_two
from tljax.quant.quantizer.schemes import Scheme

_CANDIDATES = 12


class Units(NamedTuple):
    """The float16 values of a block of several groups, which each group's integers multiply."""

    scale: np.ndarray
    minimum: np.ndarray


class Rounded(NamedTuple):
    """Weights decode to `scale * levels - minimum`."""

    scale: np.ndarray
    minimum: np.ndarray
    levels: np.ndarray


class GroupCost:
    """The cost |factor @ error|² of a group's errors, for a lower triangular factor."""

    def __init__(self, factor: np.ndarray) -> None:
        self.factor, self.weights = factor, np.square(factor.diagonal())

    @functools.cached_property
    def carry(self) -> np.ndarray | None:
        """Row j gives where column j should be, from the misses before it and its own value."""
        factor = self.factor
        if np.count_nonzero(factor) <= len(factor):
            return None
        return 2 * np.eye(len(factor), dtype=np.float32) - np.linalg.inv(factor / factor.diagonal()[:, None])


def round_group(x: np.ndarray, cost: GroupCost, scheme: Scheme, units: Units | None) -> Rounded:
    """The best of many lines, and then of that one and those around its refit."""
    scales, minimums = _storable(*_candidates(x, scheme), scheme, units)
    first = _best(x, scales, minimums, cost, scheme.levels)
    scales, minimums = _around(*_refit(x, first, cost, scheme), scheme, units)
    scales, minimums = np.vstack([first.scale, scales]), np.vstack([first.minimum, minimums])
    return _best(x, scales, minimums, cost, scheme.levels)


@functools.cache
def _ends(scheme: Scheme) -> np.ndarray:
    if scheme.has_exponent:
        return np.array(scheme.ends, np.float32)[:, None]
    if scheme.has_offset:
        return np.array(scheme.ends, np.float32).T[..., None]
    # Plain rounding seldom gains from a coarser scale, but here one may suit the few columns that count most.
    farthest = max(scheme.ends, key=abs)  # type: ignore[arg-type]
    return np.linspace(0.82 * scheme.levels[0], -abs(farthest), _CANDIDATES, dtype=np.float32)[:, None]  # type: ignore[arg-type]


def _candidates(x: np.ndarray, scheme: Scheme) -> tuple[np.ndarray, np.ndarray]:
    if not scheme.has_offset:
        scales = extreme(x, 0) / _ends(scheme)
        return scales, np.zeros_like(scales)
    first, last = _ends(scheme)
    low = np.minimum(x.min(0), 0) if scheme.multipliers else x.min(0)
    scales = (x.max(0) - low) / (last - first)
    return scales, first * scales - low


def _storable(
    scales: np.ndarray, minimums: np.ndarray, scheme: Scheme, units: Units | None
) -> tuple[np.ndarray, np.ndarray]:
    """The nearest lines that a block can hold. A rounded scale turns its line about the middle level."""
    if scheme.has_exponent:
        return power_of_two(scales), minimums
    if units is None or scheme.multipliers is None:
        return _half(scales), _half(minimums)
    stored = _multiple(scales, units.scale, scheme.multipliers)
    if not scheme.has_offset:
        return stored, minimums
    turned = minimums + (stored - scales) * (scheme.levels[-1] / 2)
    return stored, _multiple(turned, units.minimum, scheme.multipliers)


def _half(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float16).astype(np.float32)


def _multiple(values: np.ndarray, unit: np.ndarray, allowed: range) -> np.ndarray:
    return nearest_level(values / nonzero(unit), allowed) * unit


def _around(
    scale: np.ndarray, minimum: np.ndarray, scheme: Scheme, units: Units | None
) -> tuple[np.ndarray, np.ndarray]:
    """The storable lines on each side of one."""
    if units is None:
        return _storable(scale[None], minimum[None], scheme, units)
    sides = np.array([[-0.5], [0.5]], np.float32)
    steps = np.broadcast_to(sides * units.scale, (2, len(scale)))
    if not scheme.has_offset:
        return _storable(scale + steps, minimum + 0 * steps, scheme, units)
    minimums = minimum + steps * (scheme.levels[-1] / 2)
    both = np.vstack([minimums + side * units.minimum for side in sides])
    return _storable(np.vstack([scale + steps] * 2), both, scheme, units)


def _refit(x: np.ndarray, found: Rounded, cost: GroupCost, scheme: Scheme) -> tuple[np.ndarray, np.ndarray]:
    """The least-squares line through the levels."""
    x, q = cost.factor @ x, cost.factor @ found.levels
    if not scheme.has_offset:
        return _slope(x, q, found.scale), found.minimum
    ones = cost.factor.sum(1)
    x_mean, q_mean = (ones @ values / (ones @ ones) for values in (x, q))
    scale = _slope(x - np.outer(ones, x_mean), q - np.outer(ones, q_mean), found.scale)
    minimum = scale * q_mean - x_mean
    if scheme.multipliers is None:
        return scale, minimum
    return np.where(minimum < 0, _slope(x, q, found.scale), scale), np.maximum(minimum, 0)


def _slope(x: np.ndarray, q: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    spread = np.einsum("pr,pr->r", q, q)
    return np.where(spread > 1e-6, np.einsum("pr,pr->r", q, x) / nonzero(spread), otherwise)


def _best(
    x: np.ndarray, scales: np.ndarray, minimums: np.ndarray, cost: GroupCost, levels: Levels
) -> Rounded:
    search = rounding.best_line if library.wanted() else _best_line
    found, index = search(x, nonzero(scales), minimums, cost.carry, cost.weights, levels)
    best = index * x.shape[1] + np.arange(x.shape[1])
    return Rounded(scales.take(best), minimums.take(best), found)


def _best_line(
    x: np.ndarray, divisors: np.ndarray, minimums: np.ndarray, carry: Any, weights: np.ndarray, levels: Levels
) -> tuple[np.ndarray, np.ndarray]:
    """As the native one: the levels under each row's cheapest line, and its index."""
    size, rows = x.shape
    places = (x[:, None] + minimums if minimums.any() else x[:, None]) * (1 / divisors)
    misses = places.reshape(size, -1)
    if carry is None:
        found = nearest_level(misses, levels)
        misses -= found
    else:
        found = np.empty_like(misses)
        for j in range(size):
            place = carry[j, : j + 1] @ misses[: j + 1]
            found[j] = nearest_level(place, levels)
            np.subtract(place, found[j], out=misses[j])
    costs = (weights @ np.square(misses, out=misses)).reshape(divisors.shape) * np.square(divisors)
    index = np.nan_to_num(costs, nan=np.inf).argmin(0)
    return found.take(index * rows + np.arange(rows), 1), index
