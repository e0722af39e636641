"""How far a result is from its reference, and how far it may be."""

import contextlib
from typing import Any

import jax
import numpy as np

TOLERANCE = 1e-5
# Four times the spacing of each type's numbers just below 1.
HALF_TOLERANCES = {"bf16": 4 * 2.0**-8, "f16": 4 * 2.0**-11}


def on_cpu() -> contextlib.AbstractContextManager[Any]:
    return jax.default_device(jax.devices("cpu")[0])


def error_of(got: Any, expected: Any) -> float:
    """The largest error, as a share of the largest value."""
    return float(np.abs(np.asarray(got, np.float64) - expected).max() / np.abs(expected).max())


def verdict(*errors: float, tolerance: float = TOLERANCE) -> tuple[str, bool]:
    worst = np.max(errors)
    return f"error {worst:.1e}", bool(worst < tolerance)
