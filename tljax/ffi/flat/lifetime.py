"""Flat functions that count references."""

from tljax.ffi import state
from tljax.ffi.cell import cell_of
from tljax.ffi.handle import Handle


def tl_cuda_free(t: Handle | None) -> None:
    """Drop one reference, and with the last one the array. Freeing None does nothing."""
    release_if_live(t)


def release_if_live(t: Handle | None) -> None:
    """The same as `tl_cuda_free`."""
    if t is not None:
        cell_of(t, "double free").release()


def acquire_tensor(t: Handle | None) -> None:
    """Add one reference, which takes one more free. Acquiring None does nothing."""
    if t is not None:
        cell_of(t).acquire()


def tl_cuda_debug_reset_counters() -> None:
    """Set `ffi.counters()` to zero."""
    state.reset_counters()
