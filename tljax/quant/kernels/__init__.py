"""The kernels behind qmatmul, and the choice between them.

A kernel is anything with the public methods of `xla.Decoding`.
"""

import functools
import os
import warnings
from typing import Any

import jax

from tljax.quant.kernels import native, pallas, xla
from tljax.quant.kernels.pallas import cards

_CHOICES = ("auto", "native", "pallas", "xla")


def resolve(kernel: str | None) -> str:
    """The caller's choice, or else $TLJAX_KERNEL, checked. Call it outside any jit cache."""
    kernel = kernel or os.environ.get("TLJAX_KERNEL") or "auto"
    if kernel not in _CHOICES:
        raise ValueError(f"unknown kernel {kernel!r} (from kernel= or TLJAX_KERNEL); choose from {_CHOICES}")
    if kernel == "native" and not native.available():
        raise ValueError(f"kernel 'native' was asked for, but {native.MISSING}")
    return kernel


def for_platform(platform: str, kernel: str, device: Any = None) -> Any:
    """The kernel that runs on `platform`, or on a mesh's abstract `device` there.

    A kernel named for another platform means auto on this one.
    """
    if platform == "cuda":
        return xla.Decoding() if kernel == "xla" else _for_card(cards.target(device), kernel == "pallas")
    if platform == "cpu" and kernel != "xla":
        if native.available():
            return native
        _warn_slow_path(native.MISSING)
    return xla.ON_CPU if platform == "cpu" else xla.Decoding()


def kernel_name() -> str:
    """The kernel that `qmatmul` uses on the default device, such as "native (avx2, 8 threads)"."""
    platform = jax.default_backend()
    if platform == "gpu" and cards.target() is not cards.ANY_CARD:
        platform = "cuda"
    return for_platform(platform, resolve(None)).describe()


def _for_card(card: cards.Card, insist: bool) -> xla.Decoding:
    if reason := cards.obstacle(card, insist):
        _warn_slow_path(reason)
        return xla.Decoding()
    return _fused(card)


# One for each card, so that it proves each format once.
_fused = functools.cache(pallas.Fused)


@functools.cache
def _warn_slow_path(reason: str) -> None:
    warnings.warn(f"qmatmul is on the slow XLA kernel, because {reason}", RuntimeWarning, stacklevel=2)
