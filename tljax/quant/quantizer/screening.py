"""The first stage of the search: try all of a format's candidate lines on every group.

The candidates are fixed relative to a group's extremes. Once the weights are normalised by those extremes,
one row of a table gives a weight's error under every candidate, so a look-up replaces the arithmetic.
"""

import functools
from typing import NamedTuple

import numpy as np

from tljax.quant.quantizer.lines import Line, extreme, nearest_level
from tljax.quant.quantizer.schemes import Scheme

_BINS_PER_LEVEL = 32


class _Table(NamedTuple):
    """For weights normalised to [0, 1] in a format with offsets, and to [-1, 1] in the others."""

    errors: np.ndarray  # uint16 [bin, candidate]
    scales: np.ndarray  # [candidate]
    offsets: np.ndarray  # [candidate]


@functools.cache
def _table(scheme: Scheme) -> _Table:
    ends = np.array(scheme.ends, np.float32).T
    first, last = ends if scheme.has_offset else (0 * ends, ends)
    bins = np.linspace(0 if scheme.has_offset else -1, 1, len(scheme.levels) * _BINS_PER_LEVEL + 1)
    places = first + bins[:, None] * (last - first)
    errors = np.square((places - nearest_level(places, scheme.levels)) / (last - first))
    errors *= (0xFFFF // scheme.group_size) / errors.max()  # so that a group's total fits 16 bits
    return _Table(np.rint(errors).astype(np.uint16), 1 / (last - first), -first / (last - first))


def screen(x: np.ndarray, scheme: Scheme) -> Line:
    """The candidate with the least squared error, for each group."""
    errors, scales, offsets = _table(scheme)
    if scheme.has_offset:
        low = x.min(1, keepdims=True)
        if scheme.multipliers:  # these formats can only subtract their offset
            low = np.minimum(low, 0)
        span, zero_bin = x.max(1, keepdims=True) - low, 0
    else:
        low, span, zero_bin = None, extreme(x, 1), len(errors) // 2
    bins = Line(span / (len(errors) - 1 - zero_bin), low).places(x)
    bins += zero_bin + 0.5
    totals = np.zeros((len(x), x.shape[2], len(scales)), np.uint16)
    for position in bins.astype(np.intp).swapaxes(0, 1):
        totals += errors.take(position, axis=0, mode="clip")
    if low is not None and scheme.multipliers and (low + span * offsets.max() > 0).any():
        cannot_be_stored = low[:, 0, :, None] + span[:, 0, :, None] * offsets > 0
        totals[cannot_be_stored] = 0xFFFF
    best = totals.argmin(-1)[:, None]
    return Line(span * scales[best], None if low is None else low + span * offsets[best])
