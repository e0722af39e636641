"""A device's peak rate for dense 16-bit products that are summed in float32."""

import re
from typing import Any

import jax

from benchmarks.timing import race

# Rated TFLOP/s of one JAX device, without sparsity. The first pattern that its kind matches counts.
# A TPU v2 or v3 is left out, since JAX counts each of its two cores as a device.
_RATED = {
    r"\bT4\b": 65,
    r"\bL4\b": 121,
    r"\bL40S\b": 362,
    r"\bRTX 4090$": 165,
    r"\bA100\b": 312,
    r"\bH100 PCIe\b": 756,
    r"\bH[12]00 NVL\b": 835,
    r"\bH[12]00\b": 989,
    r"^TPU v4$": 275,
    r"^TPU v5(e| lite)$": 197,
    r"^TPU v5p?$": 459,
    r"^TPU v6(e| lite)$": 918,
}


def rated(kind: str) -> float | None:
    """In operations a second. A MIG instance is an unknown part of its card."""
    matches = (rate * 1e12 for pattern, rate in _RATED.items() if re.search(pattern, kind))
    return None if "MIG" in kind else next(matches, None)


def measured(side: int, dtype: Any) -> float:
    """The rate of one square product."""
    a, b = (jax.random.normal(jax.random.key(seed), (side, side), dtype) for seed in range(2))
    product = jax.jit(lambda a, b: a @ b)
    return 2 * side**3 / race(lambda: product(a, b), rounds=5, repeats=10)[0]
