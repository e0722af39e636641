"""Attention without a mask as two primitives, one for each pass, and the kernel that each platform takes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tljax.ops._lowering import Target, with_lowerings
from tljax.ops.attention_kernels import blocked, dense
from tljax.ops.attention_kernels.scores import Settings


def _on(target: Target, q: Array, how: Settings) -> Settings:
    """An accelerator multiplies 16-bit arrays as they are. A CPU gains nothing from that."""
    if target.platform == "cpu" or q.dtype.itemsize != 2:
        return how
    return how._replace(half=how.half or q.dtype.type)


def _forward(target: Target, q: Array, k: Array, v: Array, sinks: Array, how: Settings) -> Sequence[Array]:
    if 0 in (q.size, v.size):
        return dense.forward(q, k, v, sinks, how=how)
    how = _on(target, q, how)
    return blocked.forward(q, k, v, sinks, how=how, side=blocked.block_side(q, how.window, target.platform))


def _backward(target: Target, *operands: Array, how: Settings) -> Sequence[Array]:
    q, k, v, _, out, lse, g = operands
    if 0 in (q.size, v.size):
        return _dense_backward(*operands, how=how)
    how = _on(target, q, how)
    side = blocked.block_side(q, how.window, target.platform)
    return blocked.backward(q, k, v, out, lse, g, how=how, side=side)


def _dense_backward(*operands: Array, how: Settings) -> Sequence[Array]:
    q, k, v, sinks, _, _, g = operands
    return dense.backward(q, k, v, sinks, g, how=how)[:3]


def _typed(q: Any, shape: tuple[int, ...]) -> Any:
    """In at least float32. Callers make a mesh's axes automatic, so no type names a split."""
    dtype = q.dtype if q.dtype.itemsize >= 4 else jnp.dtype(jnp.float32)
    return q.update(shape=shape, dtype=dtype, weak_type=False, sharding=q.sharding.update(spec=jax.P()))


def _forward_types(q: Any, _k: Any, v: Any, *_: Any) -> list[Any]:
    *batch, queries, heads, _ = q.shape
    return [_typed(q, (*batch, queries, heads, v.shape[-1])), _typed(q, (*batch, heads, queries))]


def _backward_types(*operands: Any) -> list[Any]:
    return [_typed(x, x.shape) for x in operands[:3]]


# (q, k, v, sinks, how=) gives the result and the log-sum-exp.
forward = with_lowerings("attention", dense.forward, _forward, _forward_types)
# (q, k, v, sinks, out, lse, g, how=) gives the gradients of q, k and v.
backward = with_lowerings("attention_backward", _dense_backward, _backward, _backward_types)
