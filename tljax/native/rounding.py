"""The quantizer's inner loops, for NumPy arrays. rounding*.h describe them. They let other threads run."""

import ctypes
from typing import Any

import numpy as np

from tljax.native import library


def best_line(
    x: np.ndarray, scales: np.ndarray, minimums: np.ndarray, carry: Any, weights: np.ndarray, levels: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The levels [size, rows] under each row's cheapest line, and that line's index."""
    found, index = np.empty(x.shape, np.float32), np.empty(x.shape[1], np.float32)
    lines = scales, np.broadcast_to(minimums, scales.shape), len(scales)
    _call("best_line", x, *x.shape, *lines, carry, weights, levels, len(levels), found, index)
    return found, index.astype(np.intp)


def best_points(
    x: np.ndarray, factor: np.ndarray, unit: np.ndarray, likely: np.ndarray, halves: Any, has_parity: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's scale, and the signed points [size, rows] under it."""
    scale, found, (patterns, pairs) = np.empty(len(unit), np.float32), np.empty(x.shape, np.float32), halves
    grid = patterns, *patterns.shape, pairs, len(pairs), has_parity
    _call("best_points", x, *x.shape, factor, unit, likely, *grid, scale, found)
    return scale, found


def _call(name: str, *arguments: Any) -> None:
    arrays = [
        own if isinstance(own, int | None) else np.ascontiguousarray(own, np.float32) for own in arguments
    ]
    function = getattr(library.loaded(), f"tljax_{name}")
    function.restype = ctypes.c_bool
    words = (
        ctypes.c_int64(own) if isinstance(own, int) else own if own is None else own.ctypes for own in arrays
    )
    if not function(*words):
        raise ValueError(f"tljax: {name} does not take arrays of these sizes")
