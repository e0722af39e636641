"""Attention without a mask as two primitives, one for each pass, and the kernel that each platform takes."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tljax.native import attention, library
from tljax.ops._arrays import widen
from tljax.ops._lowering import Target, with_lowerings
from tljax.ops.attention_kernels import blocked, dense, fused
from tljax.ops.attention_kernels.scores import Kernel, Settings
from tljax.ops.recomputation import always_kept, kept

# Where a query sees more keys than this, the forward pass is a large part of a CPU's training step.
_COSTLY_SPAN = 1024


def forward(q: Array, k: Array, v: Array, sinks: Array, *lengths: Array, how: Settings) -> Sequence[Array]:
    """As `dense.forward`, with `dense.length_mask` for any `lengths`.

    Recomputation keeps the results like a matmul's, and long ones on a CPU always.
    """
    device = jax.typeof(q).sharding.mesh.abstract_device or jax.sharding.get_abstract_mesh().abstract_device
    on_cpu = jax.default_backend() == "cpu" and (device is None or device.device_kind == "cpu")
    mark = always_kept if on_cpu and (how.window or k.shape[-3]) > _COSTLY_SPAN else kept
    return [mark(x) for x in _forward(q, k, v, sinks, *lengths, how=how, plain=_wants_xla())]


def backward(*operands: Array, how: Settings) -> Sequence[Array]:
    """The gradients of q, k and v, from those, the sinks, both results, the first's gradient, any lengths."""
    return _backward(*operands, how=how, plain=_wants_xla())


def _wants_xla() -> bool:
    return os.environ.get("TLJAX_KERNEL") == "xla"


def _kernel(
    target: Target, q: Array, k: Array, v: Array, lengths: Sequence[Array], how: Settings, plain: bool
) -> Kernel:
    """`plain` asks for XLA's own ops."""
    # A CPU would gain nothing by multiplying 16-bit arrays as they are.
    if target.platform != "cpu" and q.dtype.itemsize == 2:
        how = how._replace(half=how.half or q.dtype.type)
    if target.takes_kernels and not plain:
        # A 16-bit mode rounds as an accelerator does, the weights too, which the native kernel cannot.
        if target.platform == "cpu" and not how.half and q.dtype != jnp.float64 and library.available():
            return _Native(how, lengths)
        if not lengths and (kernel := fused.choose(target, (q.shape, k.shape, v.shape), how)):
            return kernel
    return blocked.Blocked(how, blocked.block_side(q, how.window, target.platform), *lengths)


class _Native(NamedTuple):
    how: Settings
    lengths: Sequence[Array]

    def forward(self, *operands: Array) -> Sequence[Array]:
        return self._call(attention.attention, operands)

    def backward(self, *operands: Array) -> Sequence[Array]:
        return self._call(attention.attention_backward, operands)

    def _call(self, handler: Callable[..., Sequence[Array]], operands: Sequence[Array]) -> Sequence[Array]:
        scale, causal, window, softcap, *_ = self.how
        arrays = *map(widen, operands), *self.lengths
        return handler(*arrays, causal=causal, scale=scale, window=window, softcap=softcap)


def _lowered_forward(target: Target, *operands: Array, how: Settings, plain: bool) -> Sequence[Array]:
    q, k, v, sinks, *lengths = operands
    if 0 in (q.size, v.size):
        return _dense_forward(*operands, how=how)
    return _kernel(target, q, k, v, lengths, how, plain).forward(q, k, v, sinks)


def _lowered_backward(target: Target, *operands: Array, how: Settings, plain: bool) -> Sequence[Array]:
    q, k, v, _, out, lse, g, *lengths = operands
    if 0 in (q.size, v.size):
        return _dense_backward(*operands, how=how)
    return _kernel(target, q, k, v, lengths, how, plain).backward(q, k, v, out, lse, g)


def _dense_forward(*operands: Array, how: Settings, **_: Any) -> Sequence[Array]:
    q, k, v, sinks, *lengths = operands
    return dense.forward(q, k, v, sinks, dense.length_mask(q, k, *lengths), how=how)


def _dense_backward(*operands: Array, how: Settings, **_: Any) -> Sequence[Array]:
    q, k, v, sinks, _out, _lse, g, *lengths = operands
    return dense.backward(q, k, v, sinks, g, dense.length_mask(q, k, *lengths), how=how)[:3]


def _typed(q: Any, shape: tuple[int, ...]) -> Any:
    """In at least float32. Callers make a mesh's axes automatic, so no type names a split."""
    dtype = q.dtype if q.dtype.itemsize >= 4 else jnp.dtype(jnp.float32)
    return q.update(shape=shape, dtype=dtype, weak_type=False, sharding=q.sharding.update(spec=jax.P()))


def _forward_types(q: Any, _k: Any, v: Any, *_: Any) -> list[Any]:
    *batch, queries, heads, _ = q.shape
    return [_typed(q, (*batch, queries, heads, v.shape[-1])), _typed(q, (*batch, heads, queries))]


def _backward_types(*operands: Any) -> list[Any]:
    return [_typed(x, x.shape) for x in operands[:3]]


_forward = with_lowerings("attention", _dense_forward, _lowered_forward, _forward_types)
_backward = with_lowerings("attention_backward", _dense_backward, _lowered_backward, _backward_types)
