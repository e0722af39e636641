"""The kernels behind qmatmul, and the choice between them.

A kernel is a module with `forward(x, weights, specs, int8)` and `backward(g, tiles, spec)`.
"""

import functools
import os
import warnings
from typing import Any

import jax

from tljax.quant.kernels import native, xla

_CHOICES = ("auto", "native", "pallas", "xla")


def resolve(kernel: str | None) -> str:
    """The caller's choice, or else $TLJAX_KERNEL, checked. Call it outside any jit cache."""
    kernel = kernel or os.environ.get("TLJAX_KERNEL") or "auto"
    if kernel not in _CHOICES:
        raise ValueError(f"unknown kernel {kernel!r} (from kernel= or TLJAX_KERNEL); choose from {_CHOICES}")
    if kernel == "native" and not native.available():
        raise ValueError(f"kernel 'native' was asked for, but {native.MISSING}")
    return kernel


def for_platform(platform: str, kernel: str) -> Any:
    """The module that runs on `platform`. A kernel named for another platform means auto on this one."""
    if kernel == "xla":
        return xla
    if platform == "cpu":
        if native.available():
            return native
        _warn_slow_path()
    return xla


def kernel_name() -> str:
    """The kernel that `qmatmul` uses on the default device, such as "native (avx2, 8 threads)"."""
    module = for_platform(jax.default_backend(), resolve(None))
    return "xla" if module is xla else module.describe()


@functools.cache
def _warn_slow_path() -> None:
    warnings.warn(f"qmatmul is on the slow XLA kernel, because {native.MISSING}", RuntimeWarning, stacklevel=2)
