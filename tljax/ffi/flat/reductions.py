"""Flat functions that work along axes."""

import operator

from tljax.ffi import state, table
from tljax.ffi.arguments import Scalar, scalar_for
from tljax.ffi.failure import fallible
from tljax.ffi.handle import Constant, Handle, apply
from tljax.ffi.op import Op
from tljax.ops._arrays import check_number


@fallible
def tl_cuda_sum(t: Handle | None) -> Handle:
    """The sum of all elements, with shape [1]."""
    return apply(table.SUM, (t,))


@fallible
def tl_cuda_mean(t: Handle | None) -> Handle:
    """The mean of all elements, with shape [1]."""
    return apply(table.MEAN, (t,))


@fallible
def tl_cuda_max(t: Handle | None) -> Handle:
    """The maximum of all elements, with shape [1]."""
    return apply(table.MAX, (t,))


@fallible
def tl_cuda_min(t: Handle | None) -> Handle:
    """The minimum of all elements, with shape [1]."""
    return apply(table.MIN, (t,))


@fallible
def tl_cuda_sum_dim(t: Handle | None, dim: int, keep_dim: bool) -> Handle:
    """The sum along an axis."""
    return _along(table.SUM, t, dim, keep_dim)


@fallible
def tl_cuda_mean_dim(t: Handle | None, dim: int, keep_dim: bool) -> Handle:
    """The mean along an axis."""
    return _along(table.MEAN, t, dim, keep_dim)


@fallible
def tl_cuda_max_dim(t: Handle | None, dim: int, keep_dim: bool) -> Handle:
    """The maximum along an axis."""
    return _along(table.MAX, t, dim, keep_dim)


@fallible
def tl_cuda_min_dim(t: Handle | None, dim: int, keep_dim: bool) -> Handle:
    """The minimum along an axis."""
    return _along(table.MIN, t, dim, keep_dim)


@fallible
def tl_cuda_argmax(t: Handle | None, dim: int, keepdim: bool) -> Handle:
    """The position of the first maximum along an axis, as f32."""
    return _along(table.ARGMAX, t, dim, keepdim)


@fallible
def tl_cuda_argmin(t: Handle | None, dim: int, keepdim: bool) -> Handle:
    """The position of the first minimum along an axis, as f32."""
    return _along(table.ARGMIN, t, dim, keepdim)


@fallible
def tl_cuda_softmax(t: Handle | None, dim: int) -> Handle:
    """`e^t / Σ e^t` along an axis."""
    return apply(table.SOFTMAX, (t,), operator.index(dim))


@fallible
def tl_cuda_sample(t: Handle | None, temp: Scalar, top_p: Scalar) -> Handle:
    """A position drawn from all of `t` as logits, as f32 with shape [1]. Greedy if `temp <= 0`."""
    if isinstance(temp, int | float) and temp <= 0:
        return apply(table.ARGMAX, (t,), None, False)
    # Leaving out a top_p that keeps everything saves sorting the logits.
    everything = isinstance(top_p, int | float) and check_number(top_p, "top_p", least=0) >= 1
    nucleus = Constant(None) if everything else scalar_for(None, top_p)
    return apply(table.SAMPLE, (t, scalar_for(None, temp), nucleus, Constant(state.next_key())))


def _along(op: Op, t: Handle | None, dim: int, keep_dim: bool) -> Handle:
    return apply(op, (t,), operator.index(dim), bool(keep_dim))
