"""The check that every refusal of a bad file must pass."""

import tracemalloc
from contextlib import contextmanager

import pytest


@contextmanager
def refused(message, max_megabytes=16):
    """Expects an error that the command line would print: one line, raised without a large allocation."""
    tracemalloc.start()
    try:
        with pytest.raises((ValueError, OSError), match=message) as caught:
            yield
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert str(caught.value).isprintable()
    assert peak < max_megabytes << 20
