"""Ctrl-C while the command is still importing JAX, which takes a second and would end in a traceback."""

import os
import signal
import sys
from typing import NoReturn


def _leave(*_: object) -> NoReturn:
    os.write(2, b"\ntljax: interrupted\n")
    os._exit(130)


def _is_the_command() -> bool:
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is still looking for the module, whose name comes before its arguments.
        return sys.orig_argv[-len(sys.argv)] in ("tljax", "-mtljax")
    return os.path.basename(program) == "tljax"


def release() -> None:
    if signal.getsignal(signal.SIGINT) is _leave:
        signal.signal(signal.SIGINT, signal.default_int_handler)


if _is_the_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _leave)
