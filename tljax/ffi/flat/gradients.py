"""Flat functions for the tape."""

from tljax.ffi import table
from tljax.ffi.cell import cell_of
from tljax.ffi.failure import fallible
from tljax.ffi.handle import Handle, compute, wrap


@fallible
def tl_cuda_enable_grad(t: Handle | None) -> None:
    """Make an untracked f32 tensor a leaf, whose ops go on the tape."""
    cell_of(t).enable_grad()


@fallible
def tl_cuda_backward(t: Handle | None) -> None:
    """Add the gradient of the sum of `t` into every leaf that it depends on, then free the graph."""
    cell_of(t).backward()


@fallible
def tl_cuda_grad(t: Handle | None) -> Handle:
    """A new handle with a leaf's gradient, or with zeros where there is none."""
    cell = cell_of(t)
    return wrap(compute(table.ZEROS, (), cell.value.shape) if cell.grad is None else cell.grad)


@fallible
def tl_cuda_detach(t: Handle | None) -> Handle:
    """A new handle with no history or gradient. It is a leaf if `t` requires a gradient."""
    return wrap(*cell_of(t).detached())


@fallible
def zero_grad(*handles: Handle | None) -> None:
    """Clear the gradients of leaves, which stay leaves."""
    for cell in [cell_of(handle) for handle in handles]:
        cell.zero_grad()
