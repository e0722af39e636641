"""Finds the compiled library that suits this processor, and registers its handlers with XLA."""

import ctypes
import functools
import importlib.metadata
import math
import os
from pathlib import Path

import jax

MISSING = "tljax was installed without its native library: install a C++ compiler, then reinstall tljax"

# In rising order. Each is a separate library, so that no wide instruction leaks into a narrower one.
INSTRUCTION_SETS = ("portable", "avx2", "avx512", "avx512vnni")
_HANDLERS = (
    "qmatmul",
    "qmatmul_backward",
    "experts",
    "experts_backward",
    "attend",
    "attend_shared",
    "causal_conv1d",
    "delta_rule",
    "lazy_zeros",
)
_MOST_THREADS = 1024


def available() -> bool:
    return _load() is not None


def wanted() -> bool:
    """Whether ops should take their native lowering. Call it outside any jit cache."""
    return os.environ.get("TLJAX_KERNEL") != "xla" and available()


def describe() -> str:
    return f"native ({_load()}, {thread_count()} thread{'s' * (thread_count() > 1)})"


@functools.cache
def thread_count() -> int:
    """$TLJAX_THREADS, or else every core that the process's affinity and quota allow."""
    if setting := os.environ.get("TLJAX_THREADS"):
        if not setting.isdecimal() or not 1 <= int(setting) <= _MOST_THREADS:
            raise ValueError(f"TLJAX_THREADS must be a number from 1 to {_MOST_THREADS}, got {setting!r}")
        return int(setting)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return cores


def runnable_instruction_sets() -> list[str]:
    """Those that were built and that this processor has."""
    portable = _find("portable")
    if portable is None:
        return []
    widest = ctypes.CDLL(str(portable)).tljax_widest_instruction_set()
    return [name for name in INSTRUCTION_SETS[: widest + 1] if _find(name)]


@functools.cache
def _load() -> str | None:
    """Registers the best library, or the one that $TLJAX_ISA names, and returns its instruction set."""
    runnable = runnable_instruction_sets()
    if not runnable:
        return None
    name = os.environ.get("TLJAX_ISA") or runnable[-1]
    if name not in runnable:
        raise ValueError(f"TLJAX_ISA is {name!r}, but this machine runs only {', '.join(runnable)}")
    library = ctypes.CDLL(str(_find(name)))
    library.tljax_set_threads(thread_count())
    for handler in (f"tljax_{job}" for job in _HANDLERS):
        jax.ffi.register_ffi_target(handler, jax.ffi.pycapsule(getattr(library, handler)), platform="cpu")
    return name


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
