"""The command as a process: its streams, its signals and its compile cache."""

import gc
import os
import re
import signal
import sys
from pathlib import Path
from typing import NoReturn

import jax

from tljax import _interrupt

_UNREADABLE_ENTRY = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")


class Terminated(BaseException):
    """A signal that asks the process to end. As an exception, it lets unfinished files be removed."""

    def __init__(self, number: int) -> None:
        self.number = number


def prepare() -> None:
    for name in ("stdin", "stdout", "stderr"):  # Python leaves one that the caller closed as None.
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r" if name == "stdin" else "w"))  # noqa: SIM115
    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _terminate)
    # Walking the objects that the imports made, and those of tracing, takes a tenth of a short run.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    _interrupt.release()


def _terminate(number: int, _: object) -> NoReturn:
    raise Terminated(number)


def missing_platform() -> str | None:
    """Why JAX has no device, if it has none."""
    try:
        jax.devices()
    except (RuntimeError, AssertionError):
        wanted = os.environ.get("JAX_PLATFORMS")
        advice = (
            f"JAX_PLATFORMS is {wanted}: unset it, or set it to cpu" if wanted else "set JAX_PLATFORMS=cpu"
        )
        return f"JAX found no such device, or lacks the plugin for it. {advice}"
    return None


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tljax", "compiled")


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache, unless the user has set it up or there is nowhere to write."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    try:
        (folder := _cache_folder()).mkdir(parents=True, exist_ok=True)
    except OSError:
        return
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def healed_cache(warning: str) -> bool:
    """JAX never replaces an entry that it cannot read. On a warning of one, remove its program's."""
    folder = jax.config.values["jax_compilation_cache_dir"]
    if not (match := _UNREADABLE_ENTRY.match(warning)) or not folder or not os.access(folder, os.W_OK):
        return False
    for entry in Path(folder).glob(f"{match[1]}-*-cache"):
        entry.unlink(missing_ok=True)
    return True
