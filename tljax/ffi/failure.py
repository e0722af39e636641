"""How flat functions fail: the cause is logged and kept, and the result is None."""

import functools
import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
from jax.extend.core import find_top_trace

from tljax.ffi.state import thread

_log = logging.getLogger("tljax.ffi")
_FAILURES = (ValueError, TypeError, OverflowError, MemoryError, jax.errors.JaxRuntimeError)

P = ParamSpec("P")
R = TypeVar("R")


class HandleError(RuntimeError):
    """A handle was used after it was freed, or outside the trace that made it. This always raises."""


class NullHandle(ValueError):
    def __init__(self) -> None:
        cause = f"; the latest failure was {thread.error}" if thread.error else ""
        super().__init__(f"expected a handle, got None{cause}")


def fallible(function: Callable[P, R]) -> Callable[P, R | None]:
    """Gives a flat function the source's way of failing, except in strict mode and while tracing."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R | None:
        try:
            return function(*args, **kwargs)
        except _FAILURES as error:
            if error.__traceback__ is None or error.__traceback__.tb_next is None:
                raise  # The arguments did not fit the signature, which the source would not compile.
            news = thread.error is None or not isinstance(error, NullHandle)
            if news:
                cause = str(error).partition("\n")[0]
                thread.error = f"{function.__name__}: {cause}"
            if thread.strict or thread.scope is not None or _jax_is_tracing():
                raise
            if news:
                _log.error("%s", thread.error)
            return None

    return call


def _jax_is_tracing() -> bool:
    current = find_top_trace(())
    with jax.core.eval_context():
        return current is not find_top_trace(())
