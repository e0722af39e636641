"""The fused kernel's first product in each format, beside the XLA kernel's."""

import functools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array

from tljax.ops.precision import MODES
from tljax.quant.kernels import xla
from tljax.quant.qtensor import Spec, make_spec

Product = Callable[[Array, Array, Spec], Array]

# More than one tile and one step. One row of x and several take different loops.
_SHAPE, _ROWS = (48, 2304), (1, 3)
_TOLERANCE = 1e-4
# No float16 scale has the top bit of its exponent, so all are finite.
_FINITE = 0xBFFFBFFF


@functools.cache
def passes(product: Product, type: str, device: Any) -> bool:
    """If not, it warns."""
    # The caller is lowering a program. Another thread is outside its traces, mesh and settings.
    with ThreadPoolExecutor(1) as thread:
        try:
            error = thread.submit(_error, product, make_spec(type, _SHAPE), device).result()
            fault = None if error < _TOLERANCE else f"a product was wrong by {error:.1g} of its size"
        except Exception as refusal:  # Whatever keeps the kernel from running, XLA's may still.
            fault = " ".join(str(refusal).split())[:300]
    if fault is not None:
        message = f"{type} is on the slow XLA kernel, because the GPU kernel failed its check: {fault}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return fault is None


def _error(product: Product, spec: Spec, device: Any) -> float:
    random = np.random.default_rng(0)
    tiles = random.integers(0, 1 << 32, spec.tiles_shape, np.uint32) & np.uint32(_FINITE)

    @jax.jit
    def error(x: Array, tiles: Array) -> Array:
        (expected,) = xla.Decoding().forward(x, [tiles], [spec], MODES["f32"])
        return abs(product(x, tiles, spec) - expected).max() / abs(expected).max()

    inputs = (random.standard_normal((rows, spec.k), np.float32) for rows in _ROWS)
    return float(np.max([error(*jax.device_put((x, tiles), device)) for x in inputs]))
