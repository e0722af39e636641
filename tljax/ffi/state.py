"""State outside the handles: each thread's modes, error and random stream, and the shared counters."""

import contextlib
import operator
import threading
from collections.abc import Iterator
from typing import Any, TypedDict

import numpy as np


class Stream:
    """Random keys as two words: a hash of the seed, with a count of the draws added to the second."""

    def __init__(self, seed: int | None) -> None:
        self._high, self._low = map(int, np.random.SeedSequence(seed).generate_state(2))
        self._lock = threading.Lock()

    def take(self, draws: int = 1) -> np.ndarray:
        """The first of the next `draws` keys."""
        with self._lock:
            low, self._low = self._low, (self._low + draws) % 2**32
        return np.array([self._high, low], np.uint32)


class _Thread(threading.local):
    """The class attributes are what a thread sees until it sets its own."""

    strict = False
    tracking = True
    error: str | None = None
    scope: Any = None  # the `cell.Scope` that is being traced
    stream = Stream(None)


thread = _Thread()


@contextlib.contextmanager
def setting(**modes: Any) -> Iterator[None]:
    before = {name: getattr(thread, name) for name in modes}
    vars(thread).update(modes)
    try:
        yield
    finally:
        vars(thread).update(before)


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """Within this block, this thread's failed calls raise instead of returning None."""
    with setting(strict=True):
        yield


@contextlib.contextmanager
def no_grad() -> Iterator[None]:
    """Within this block, this thread's ops stay off the tape."""
    with setting(tracking=False):
        yield


def last_error() -> str | None:
    """The cause of this thread's latest failure. A call that succeeds does not clear it."""
    return thread.error


def clear_error() -> None:
    """Forget this thread's latest failure."""
    thread.error = None


def seed(n: int) -> None:
    """Seed randn, dropout and sample: for this thread, and for threads that have no seed of their own."""
    if thread.scope is not None:
        raise ValueError("seed would act only while tracing; call it outside ffi.jit and ffi.functional")
    thread.stream = _Thread.stream = seeded(n)


def seeded(n: int) -> Stream:
    return Stream(operator.index(n) % 2**64)


def next_key() -> Any:
    return thread.stream.take() if thread.scope is None else thread.scope.next_key()


class Counters(TypedDict):
    make: int
    acquire: int
    release: int


_counts = {"make": 0, "acquire": 0, "release": 0}
_counts_lock = threading.Lock()


def count(event: str) -> None:
    with _counts_lock:
        _counts[event] += 1


def counters() -> Counters:
    """The handles made, acquired and released by all threads. With no leak, make + acquire == release."""
    with _counts_lock:
        return Counters(make=_counts["make"], acquire=_counts["acquire"], release=_counts["release"])


def reset_counters() -> None:
    with _counts_lock:
        _counts.update(dict.fromkeys(_counts, 0))
