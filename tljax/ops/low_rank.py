"""A low-rank update added to a matmul's output."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tljax.native import calls
from tljax.ops._lowering import with_cpu_lowering
from tljax.ops._rows import is_native
from tljax.ops._rule import Gradients, apply_rule
from tljax.ops.half import half_linear, held
from tljax.ops.linear import linear, through_experts
from tljax.ops.recomputation import kept

# As in decoding, where a pass over b would show.
_FEW_ROWS = 16
# The sum lives until the backward pass, and unless it is held XLA keeps both of its terms.
_WORTH_HOLDING = 1 << 25
# Up to so many ranks in all, multiplying by every expert's update is faster than sorting the tokens.
_MOST_RANKS = 512


def add_low_rank(y: Array, x: Array, a: Array, b: Array, scale: float, half: Any = None) -> Array:
    """`y + scale · x @ a.T @ b.T`, with the products' operands in the 16-bit type `half` if there is one."""
    if half:
        update = half_linear(kept(half_linear(x, a, half)), b * scale, half)
        return held(held(y, half) + held(update, half), half, _WORTH_HOLDING)
    if x.size <= _FEW_ROWS * x.shape[-1]:
        return y + _through(None, x, a, b) * scale
    # Scaled once, b serves both passes, so a gradient has fewer kernels to compile.
    return _through(y, x, a, b * scale)


def add_experts_low_rank(
    y: Array, x: Array, a: Array, b: Array, scale: float, experts: Array, half: Any = None
) -> Array:
    """The same for stacks a and b, where y [..., used, n] has a row for each of `experts` [..., used]."""
    count, rank, k = a.shape
    if experts.size <= count or count * rank > _MOST_RANKS:
        return y + through_experts(x, (a, b * scale), experts, half)
    narrow = linear(x, a.reshape(-1, k), half).reshape(*x.shape[:-1], 1, count, rank)
    own = jnp.where(jax.nn.one_hot(experts, count, dtype=bool)[..., None], narrow, 0)
    return y + linear(lax.collapse(own, -2), lax.collapse((b * scale).swapaxes(0, 1), 1), half)


def _through(y: Array | None, x: Array, a: Array, b: Array) -> Array:
    """The gradients transpose only what is narrow, sparing copies of x and g."""

    def forward(y: Array | None, x: Array, a: Array, b: Array) -> tuple[Array, tuple[Array, ...]]:
        narrow = kept(jnp.tensordot(x, a.T, 1))
        if y is None:
            return jnp.tensordot(narrow, b.T, 1), (x, a, b, narrow)
        operands = y, narrow, lax.broadcast(b.T, y.shape[:-2])
        return (_in_place if all(map(is_native, operands)) else _added)(*operands)[0], (x, a, b, narrow)

    def backward(saved: tuple[Array, ...], g: Array) -> Gradients:
        x, a, b, narrow = saved
        back = jnp.tensordot(g, b, 1)
        # Without the barriers XLA folds the transposes into the products, and those take five times as long.
        turned = lax.optimization_barrier([jnp.moveaxis(u, -1, 0) for u in (back, narrow)])
        by_a, by_b = lax.optimization_barrier(
            [jnp.tensordot(u, v, x.ndim - 1) for u, v in zip(turned, (x, g), strict=True)]
        )
        return g, jnp.tensordot(back, a, 1), by_a, by_b.T

    return apply_rule(forward, backward, y, x, a, b)


def _added(y: Array, narrow: Array, wide: Array) -> Sequence[Array]:
    return [y + narrow @ wide]


_in_place = with_cpu_lowering("add_low_rank", _added, calls.add_low_rank, like=(0,))
