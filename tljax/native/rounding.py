"""The quantizer's inner loops, for NumPy arrays. rounding.h describes them. They let other threads run."""

import ctypes
from typing import Any

import numpy as np

from tljax.native import library

SCALES = 12  # that `best_point` tries at once, if not one


def best_line(
    x: np.ndarray, scales: np.ndarray, minimums: np.ndarray, carry: Any, weights: np.ndarray, levels: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The levels [size, rows] under each row's cheapest line, and that line's index."""
    found, index = np.empty(x.shape, np.float32), np.empty(x.shape[1], np.float32)
    lines = scales, np.broadcast_to(minimums, scales.shape), len(scales)
    _call("best_line", x, *x.shape, *lines, carry, weights, levels, len(levels), found, index)
    return found, index.astype(np.intp)


def best_point(
    points: np.ndarray, norms: np.ndarray, pulls: np.ndarray, flips: np.ndarray, scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The least cost [scales, rows], and with one scale the index of the point that has it."""
    costs, index = np.empty(scales.shape, np.float32), np.zeros(len(flips), np.float32)
    _call(
        "best_point",
        points,
        norms,
        *points.shape,
        pulls,
        flips,
        len(flips),
        scales,
        len(scales),
        costs,
        index,
    )
    return costs, index.astype(np.intp)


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
