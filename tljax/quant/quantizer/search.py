"""The search for scales, shared by every block format: screen, refit, then round to what a block stores."""

from typing import NamedTuple

import numpy as np

from tljax.quant.quantizer.lines import Line, best_of, extreme, nearest_code, nonzero, power_of_two, refit
from tljax.quant.quantizer.packing import Blocks
from tljax.quant.quantizer.schemes import Scheme
from tljax.quant.quantizer.screening import screen

_F16_STEP = 2.0**-24  # the spacing of float16's subnormals


class _Stored(NamedTuple):
    """A number for each group, as a block's float16 unit times the group's integer."""

    unit: np.ndarray
    multipliers: np.ndarray

    def value(self) -> np.ndarray:
        return self.unit.astype(np.float32) * self.multipliers


def search(x: np.ndarray, scheme: Scheme) -> Blocks:
    """Scales and codes for the float32 weights `x` [group in block, position in group, block]."""
    if scheme.has_exponent:
        return _with_exponents(x, scheme)
    line = screen(x, scheme)
    if scheme.has_offset:
        line = refit(line, x, scheme.levels, offset_may_be_positive=scheme.multipliers is None)
    if scheme.multipliers is None:
        scales, mins = _as_halves(line, x, scheme)
    else:
        scales, mins = _as_multiples(line, x, scheme, scheme.multipliers)
    stored = Line(scales.value(), -mins.value() if scheme.has_offset else None)
    codes = nearest_code(stored.places(x), scheme.levels)
    fields = codes, scales.unit, mins.unit, scales.multipliers, mins.multipliers
    return Blocks(*(field.reshape(-1, x.shape[-1]) for field in fields))


def _with_exponents(x: np.ndarray, scheme: Scheme) -> Blocks:
    options = [power_of_two(extreme(x, 1) / end) for end in np.array(scheme.ends, np.float32)]
    d = np.choose(best_of(map(Line, options), x, scheme.levels), options)
    d = np.where(nonzero(d) == d, d, 0 * d)
    # A scale is stored only if its top level is finite.
    d, unused = (d + 0 * (d * scheme.levels[-1]))[0], np.zeros(0)
    return Blocks(nearest_code(Line(d).places(x[0]), scheme.levels), d, unused, unused, unused)


def _as_halves(line: Line, x: np.ndarray, scheme: Scheme) -> tuple[_Stored, _Stored]:
    """For blocks of one group, which store the line itself in float16."""
    d, ones = line.scale.astype(np.float16), np.ones(line.scale.shape, np.int8)
    dmin = np.zeros_like(d) if line.offset is None else (-line.offset).astype(np.float16)
    # Rounding a tiny scale moves the levels enough to undo the screening, so its neighbours compete.
    magnitudes = np.abs(line.scale[0, 0])
    tiny = np.flatnonzero((magnitudes > 0) & (magnitudes < 2 * len(scheme.levels) * _F16_STEP))
    if tiny.size:
        options = [d[..., tiny].astype(np.float32) + step * _F16_STEP for step in (0, -1, 1, -2, 2)]
        offset = None if line.offset is None else -dmin[..., tiny].astype(np.float32)
        best = best_of((Line(scale, offset) for scale in options), x.take(tiny, -1), scheme.levels)
        d[..., tiny] = np.choose(best, options)
    return _Stored(d, ones), _Stored(dmin, ones)


def _as_multiples(line: Line, x: np.ndarray, scheme: Scheme, allowed: range) -> tuple[_Stored, _Stored]:
    """For blocks of several groups: try the multiples on both sides of each scale and each offset."""
    d = unit_of(line.scale, allowed)
    scales = _either_side(line.scale, d, allowed)
    if line.offset is None:
        best = best_of((Line(scale.value()) for scale in scales), x, scheme.levels)
        return _chosen(best, scales), _Stored(np.zeros_like(d), np.zeros(best.shape, np.int8))
    dmin = unit_of(-line.offset, allowed)
    # A rounded scale turns the line about its middle level, rather than about its first.
    middle = scheme.levels[-1] / 2
    pairs = [
        (scale, minimum)
        for scale in scales
        for minimum in _either_side((scale.value() - line.scale) * middle - line.offset, dmin, allowed)
    ]
    best = best_of((Line(scale.value(), -minimum.value()) for scale, minimum in pairs), x, scheme.levels)
    return _chosen(best, [pair[0] for pair in pairs]), _chosen(best, [pair[1] for pair in pairs])


def unit_of(values: np.ndarray, allowed: range) -> np.ndarray:
    """The float16 whose allowed multiples reach all of a block's values."""
    unit = extreme(values, 0) / (allowed[0] or allowed[-1])
    # Subnormals are coarse, and rounding one down would put the largest value out of reach.
    return np.copysign(np.ceil(np.abs(unit) / _F16_STEP) * _F16_STEP, unit).astype(np.float16)


def _either_side(values: np.ndarray, unit: np.ndarray, allowed: range) -> list[_Stored]:
    below = np.floor(values / nonzero(unit.astype(np.float32)))
    return [_Stored(unit, side.clip(allowed[0], allowed[-1]).astype(np.int8)) for side in (below, below + 1)]


def _chosen(best: np.ndarray, options: list[_Stored]) -> _Stored:
    stacked = np.array([option.multipliers for option in options])
    return _Stored(options[0].unit, np.take_along_axis(stacked, best[None], 0)[0])
