"""Rounding to the grid formats, in which a run of 4 or 8 weights is one point of a grid, with signs.

Every point is tried. Arrays are [position in group, row], and the errors of a run are fed to the later ones,
as in QuIP#'s BlockLDLQ (Tseng et al., 2024).
"""

import numpy as np

from tljax.native import library, rounding
from tljax.quant.quantizer.lines import nonzero
from tljax.quant.quantizer.packing import Blocks
from tljax.quant.quantizer.schemes import SIGNS, GridScheme
from tljax.quant.quantizer.trials import GroupCost, Rounded, Units

_LARGEST_MULTIPLIER = 31  # They are the odd numbers.
_LEAST_HALF = 2.0**-24
_ROWS = 256  # whose costs for all points stay in cache, without the native library


def search(x: np.ndarray, scheme: GridScheme) -> Blocks:
    """For weights [group in block, position in group, block] that all count alike."""
    units, cost = units_of(x, scheme), GroupCost(np.eye(scheme.group_size, dtype=np.float32))
    groups = [round_group(own, cost, scheme, units) for own in x]
    scales, _, levels = (np.vstack(field) for field in zip(*groups, strict=True))
    multipliers, d = (
        np.rint(scales / nonzero(units.scale)).astype(np.int8),
        units.scale[None].astype(np.float16),
    )
    return Blocks(scheme.codes(levels), d, np.zeros_like(d), multipliers, 0 * multipliers)


def units_of(x: np.ndarray, scheme: GridScheme) -> Units:
    """The float16 whose largest multiple suits the block's largest group."""
    unit = _likely_scales(x, scheme).max(0) / _LARGEST_MULTIPLIER
    # The grids have no zero, so weights far below float16's least step are better served by no scale.
    unit = np.where(unit < _LEAST_HALF / 32, 0, np.maximum(unit, _LEAST_HALF)).astype(np.float16)
    return Units(unit.astype(np.float32), np.zeros(unit.shape, np.float32))


def _likely_scales(x: np.ndarray, scheme: GridScheme) -> np.ndarray:
    return np.abs(x).max(-2) / np.float32(scheme.reach * scheme.points.max())


def round_group(x: np.ndarray, cost: GroupCost, scheme: GridScheme, units: Units) -> Rounded:
    """The scale is chosen for the weights as they are, and the points then with feedback."""
    spans = [slice(first, first + SIGNS) for first in range(0, len(x), SIGNS)]
    weights = [np.square(cost.factor[span, span]).sum(0) for span in spans]
    middle = np.rint(_likely_scales(x, scheme) / nonzero(2 * units.scale))
    lowest = (middle - rounding.SCALES // 2).clip(0, (_LARGEST_MULTIPLIER + 1) // 2 - rounding.SCALES)
    scales = (2 * (lowest + np.arange(rounding.SCALES, dtype=np.float32)[:, None]) + 1) * units.scale
    costs = sum(_least_costs(x[span], own, scales, scheme) for span, own in zip(spans, weights, strict=True))
    scale = np.take_along_axis(scales, (costs * scales).argmin(0)[None], 0)[0]

    aims, levels = x.copy(), np.empty_like(x)
    for span, own in zip(spans, weights, strict=True):
        if cost.carry is not None and span.start:
            done = slice(span.start)
            feedback = np.linalg.solve(cost.factor[span, span], cost.factor[span, done])
            aims[span] += feedback @ (x[done] - scale * levels[done])
        levels[span] = _nearest(aims[span], own, scale, scheme)
    return Rounded(scale, np.zeros_like(scale), levels)


def _least_costs(x: np.ndarray, weights: np.ndarray, scales: np.ndarray, scheme: GridScheme) -> np.ndarray:
    """The squared error of eight weights, less that of rounding them to zero, over each scale."""
    ways = _ways(x, weights, scales, scheme)
    return np.min([np.sum([costs for costs, _, _ in runs], 0) for runs in ways], 0)


def _nearest(x: np.ndarray, weights: np.ndarray, scale: np.ndarray, scheme: GridScheme) -> np.ndarray:
    """The signed points for eight weights."""
    best, least = x, None
    for runs in _ways(x, weights, scale[None], scheme):
        levels = np.concatenate([scheme.points[index].T for _, index, _ in runs])
        if scheme.has_parity:
            terms = (np.abs(x) * weights[:, None] * levels).reshape(len(runs), -1, len(scale))
            flips = np.array([flips for _, _, flips in runs])[:, None]
            flipped = (np.arange(terms.shape[1])[:, None] == terms.argmin(1, keepdims=True)) & flips
            levels = np.where(flipped.reshape(x.shape), -levels, levels)
        levels, cost = np.where(x < 0, -levels, levels), sum(costs[0] for costs, _, _ in runs)
        best, least = (levels if least is None else np.where(cost < least, levels, best)), cost
    return best


def _ways(
    x: np.ndarray, weights: np.ndarray, scales: np.ndarray, scheme: GridScheme
) -> list[list[tuple[np.ndarray, np.ndarray, np.ndarray]]]:
    """Each run's costs, best points and flips, for each choice of the run that makes the signs even."""
    points, pulls, none = scheme.points, 2 * weights[:, None] * np.abs(x), np.zeros(x.shape[1], bool)
    runs = [slice(first, first + points.shape[1]) for first in range(0, SIGNS, points.shape[1])]

    def tried(run: slice, flips: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        search = rounding.best_point if library.wanted() else _best_point
        return *search(points, np.square(points) @ weights[run], pulls[run], flips, scales), flips

    if not scheme.has_parity:
        return [[tried(run, none) for run in runs]]
    is_odd = np.logical_xor.reduce(x < 0)
    return [[tried(run, is_odd if run is odd else none) for run in runs] for odd in runs]


def _best_point(
    points: np.ndarray, norms: np.ndarray, pulls: np.ndarray, flips: np.ndarray, scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """As the native one: the least `scale * norm - point @ pulls`, whose least term `flips` negate."""
    costs, index = np.empty(scales.shape, np.float32), np.empty(len(flips), np.intp)
    for rows in (slice(first, first + _ROWS) for first in range(0, len(flips), _ROWS)):
        terms = pulls[:, rows, None] * points.T[:, None]
        agreement = terms.sum(0) - 2 * flips[rows, None] * terms.min(0)
        for least, scale in zip(costs, scales, strict=True):
            own = scale[rows, None] * norms - agreement
            least[rows], index[rows] = own.min(1), own.argmin(1)
    return costs, index
