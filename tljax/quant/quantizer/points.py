"""Rounding to the grid formats, in which a run of 4 or 8 weights is one point of a grid, with signs.

Arrays are [position in group, row], and the errors of a run are fed to the later ones, as in QuIP#'s
BlockLDLQ (Tseng et al., 2024). The NumPy form searches as the native one does.
"""

from collections.abc import Iterator

import numpy as np

from tljax.native import library, rounding
from tljax.quant.quantizer.lines import nonzero
from tljax.quant.quantizer.packing import Blocks
from tljax.quant.quantizer.schemes import SIGNS, GridScheme
from tljax.quant.quantizer.trials import GroupCost, Rounded, Units

_LARGEST_MULTIPLIER = 31  # They are the odd numbers.
_LEAST_HALF = 2.0**-24
# Points of like norms rank alike under every scale, so only the best of each band is tried under all.
_BANDS, _BINS = 16, 512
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
    if library.wanted():
        grid = _likely_scales(x, scheme), scheme.halves, scheme.has_parity
        scale, levels = rounding.best_points(x, cost.factor, units.scale, *grid)
    else:
        scale = _best_scale(x, cost.factor, units.scale, scheme)
        levels = _best_points(x, cost.factor, scale, scheme)
    return Rounded(scale, np.zeros_like(scale), levels)


def _spans(factor: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Each eight columns, and what their squared errors cost."""
    for first in range(0, len(factor), SIGNS):
        span = slice(first, first + SIGNS)
        yield span, np.square(factor[span, span]).sum(0)


def _best_scale(x: np.ndarray, factor: np.ndarray, unit: np.ndarray, scheme: GridScheme) -> np.ndarray:
    """An odd sign is put right where the pull is least."""
    scales = np.arange(1, _LARGEST_MULTIPLIER + 1, 2, dtype=np.float32)[:, None] * unit
    likely, totals = np.minimum(_likely_scales(x, scheme), scales[-1]), np.zeros_like(scales)
    for span, weights in _spans(factor):
        pulls, is_odd = 2 * weights[:, None] * np.abs(x[span]), _is_odd(x[span], scheme)
        pulls[pulls.argmin(0), np.arange(len(unit))] *= np.where(is_odd, -1, 1)
        for run in _runs(scheme):
            norms, costs = _best_of_bands(scheme, weights[run], pulls[run], likely)
            totals += ((scales - likely)[..., None] * norms + costs).min(-1)
    return np.take_along_axis(scales, (totals * scales).argmin(0)[None], 0)[0]


def _best_of_bands(
    scheme: GridScheme, weights: np.ndarray, pulls: np.ndarray, scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The norms and the costs [row, band] of the best points."""
    norms, most = np.square(scheme.points) @ weights, np.square(scheme.halves[0]) @ weights.reshape(2, -1).T
    order = np.argsort(np.floor(norms * ((_BINS - 1) / (2 * most.max()))), kind="stable")
    points, norms, found = scheme.points[order], norms[order].reshape(_BANDS, -1), []
    for rows in _few_rows(len(scale)):
        costs = scale[rows, None, None] * norms - (pulls[:, rows].T @ points.T).reshape(-1, *norms.shape)
        found.append((norms[np.arange(_BANDS), costs.argmin(-1)], costs.min(-1)))
    return np.vstack([norms for norms, _ in found]), np.vstack([costs for _, costs in found])


def _runs(scheme: GridScheme) -> list[slice]:
    length = scheme.points.shape[1]
    return [slice(first, first + length) for first in range(0, SIGNS, length)]


def _few_rows(count: int) -> list[slice]:
    return [slice(first, first + _ROWS) for first in range(0, count, _ROWS)]


def _is_odd(x: np.ndarray, scheme: GridScheme) -> np.ndarray:
    return np.logical_xor.reduce(x < 0) & scheme.has_parity


def _best_points(x: np.ndarray, factor: np.ndarray, scale: np.ndarray, scheme: GridScheme) -> np.ndarray:
    levels = np.zeros_like(x)
    for span, weights in _spans(factor):
        done = slice(span.start)
        feedback = np.linalg.solve(factor[span, span], factor[span, done])
        levels[span] = _nearest(x[span] + feedback @ (x[done] - scale * levels[done]), weights, scale, scheme)
    return levels


def _nearest(x: np.ndarray, weights: np.ndarray, scale: np.ndarray, scheme: GridScheme) -> np.ndarray:
    """The signed points for eight weights. Any one run may be the one that makes the signs even."""
    runs, pulls = _runs(scheme), 2 * weights[:, None] * np.abs(x)
    is_odd, ways = _is_odd(x, scheme), []
    for odd in runs if scheme.has_parity else runs[:1]:
        found = [
            _best_point(scheme.points, weights[run], pulls[run], is_odd & (run is odd), scale) for run in runs
        ]
        ways.append(np.concatenate(found) * np.where(x < 0, -1, 1))
    return np.choose(np.argmin([weights @ np.square(x - scale * levels) for levels in ways], 0), ways)


def _best_point(
    points: np.ndarray, weights: np.ndarray, pulls: np.ndarray, flips: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """The one with the least `scale * norm - point @ pulls`. `flips` negate the term that counts least."""
    found, norms = np.empty_like(pulls), np.square(points) @ weights
    for rows in _few_rows(len(flips)):
        terms = pulls[:, rows, None] * points.T[:, None]
        agreement = terms.sum(0) - 2 * flips[rows, None] * terms.min(0)
        found[:, rows] = points[(scale[rows, None] * norms - agreement).argmin(1)].T
    return np.where((np.arange(len(pulls))[:, None] == (pulls * found).argmin(0)) & flips, -found, found)
