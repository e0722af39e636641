"""Finds the compiled library that suits this processor, and registers its handlers with XLA."""

import ctypes
import functools
import importlib.metadata
import os
import warnings
from pathlib import Path

import jax
import numpy as np

from tljax.native.cores import usable_cores

MISSING = "tljax was installed without its native library: install a C++ compiler, then reinstall tljax"

# In rising order. Each is a separate library, so that no wide instruction leaks into a narrower one.
INSTRUCTION_SETS = ("portable", "avx2", "avxvnni", "avx512", "avx512vnni", "neondot", "neoni8mm")
_HANDLERS = (
    "qmatmul",
    "qmatmul_backward",
    "experts",
    "experts_backward",
    "attend",
    "attend_shared",
    "attention",
    "attention_backward",
    "causal_conv1d",
    "delta_rule",
    "selective_scan",
    "unit_rows",
    "row_dots",
    "add_low_rank",
    "lazy_zeros",
)
_MOST_THREADS = 1024
_PROBE_WIDTH = 256
# Of a row's largest value. Gradients in 16 bits come within 0.003 of the portable build's.
_PROBE_TOLERANCE = 1e-2


def available() -> bool:
    return _load() is not None


def wanted() -> bool:
    """Whether ops should take their native lowering. Call it outside any jit cache."""
    return os.environ.get("TLJAX_KERNEL") != "xla" and available()


@functools.cache
def loaded() -> ctypes.CDLL:
    """The library in use, for its plain functions."""
    return ctypes.CDLL(str(_find(str(_load()))))


def describe() -> str:
    return f"native ({_load()}, {thread_count()} thread{'s' * (thread_count() > 1)})"


@functools.cache
def thread_count() -> int:
    """$TLJAX_THREADS, or else the performance cores that the process may use."""
    if setting := os.environ.get("TLJAX_THREADS"):
        if not setting.isdecimal() or not 1 <= int(setting) <= _MOST_THREADS:
            raise ValueError(f"TLJAX_THREADS must be a number from 1 to {_MOST_THREADS}, got {setting!r}")
        return int(setting)
    return usable_cores()


def runnable_instruction_sets() -> list[str]:
    """Those that were built and that this processor has."""
    portable = _find("portable")
    if portable is None:
        return []
    can_run = ctypes.CDLL(str(portable)).tljax_can_run
    can_run.restype = ctypes.c_bool
    return [name for name in INSTRUCTION_SETS if can_run(name.encode()) and _find(name)]


@functools.cache
def _load() -> str | None:
    """Registers the best library, or the one that $TLJAX_ISA names, and returns its instruction set."""
    runnable = runnable_instruction_sets()
    if not runnable:
        return None
    name = os.environ.get("TLJAX_ISA") or runnable[-1]
    if name not in runnable:
        raise ValueError(f"TLJAX_ISA is {name!r}, but this machine runs only {', '.join(runnable)}")
    name = _proved(runnable[: runnable.index(name) + 1])
    library = ctypes.CDLL(str(_find(name)))
    library.tljax_set_threads(thread_count())
    for handler in (f"tljax_{job}" for job in _HANDLERS):
        jax.ffi.register_ffi_target(handler, jax.ffi.pycapsule(getattr(library, handler)), platform="cpu")
    return name


def _proved(names: list[str]) -> str:
    """The last of these builds that agrees with the first, which is the portable one."""
    portable, *others = names
    expected = _probe(portable) if others else np.empty(0)
    for name in reversed(others):
        errors = np.abs(_probe(name) - expected).max(1)
        if (errors <= _PROBE_TOLERANCE * np.abs(expected).max(1)).all():
            return name
        warnings.warn(
            f"tljax's {name} kernel gives wrong products here, so a slower one is used: please report it",
            RuntimeWarning,
            stacklevel=1,
        )
    return portable


def _probe(name: str) -> np.ndarray:
    """A build's results for the small products of probe.h."""
    probe = ctypes.CDLL(str(_find(name))).tljax_probe
    results = np.full((probe(None), _PROBE_WIDTH), np.nan, np.float32)
    probe(results.ctypes.data_as(ctypes.c_void_p))
    return results


def _find(instruction_set: str) -> Path | None:
    folder = Path(os.environ.get("TLJAX_NATIVE_DIR") or Path(__file__).parent)
    return next(folder.glob(f"_{instruction_set}.*so"), None) or _find_installed(instruction_set)


def _find_installed(instruction_set: str) -> Path | None:
    """Python run from a checkout imports the source tree, whose libraries went to site-packages."""
    for installed in importlib.metadata.distributions(name="tljax"):
        folder = Path(str(installed.locate_file("tljax/native")))
        if found := next(folder.glob(f"_{instruction_set}.*so"), None):
            return found
    return None
