"""What every form of attention shares: its settings, the window, the soft cap and the sinks."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax

from tljax.ops._arrays import with_rank


class Settings(NamedTuple):
    scale: float
    causal: bool = True
    window: int = 0
    softcap: float | None = None
    half: Any = None  # the 16-bit type of the products' operands, if any
    precision: Any = None  # of the products otherwise


class Kernel(Protocol):
    """Both passes without a mask. Results are in at least float32."""

    def forward(self, q: Array, k: Array, v: Array, sinks: Array, /) -> Sequence[Array]:
        """The result, and the log-sum-exp [..., heads, queries] of each query's scores and sink."""

    def backward(self, q: Array, k: Array, v: Array, out: Array, lse: Array, g: Array, /) -> Sequence[Array]:
        """The gradients of q, k and v."""


def visible(queries: Array, keys: Array, how: Settings) -> Array:
    """[..., queries, keys], from the positions [..., queries] and [..., keys]. A negative key is absent."""
    keys = keys[..., None, :]
    back = with_rank(queries[..., None], max(queries.ndim + 1, keys.ndim)) - keys
    seen = (keys >= 0) & (back >= 0 if how.causal else jnp.ones_like(back, bool))
    return seen & (abs(back) < how.window) if how.window else seen


def unpadded(lengths: Array, size: int) -> Array:
    """Which of `size` places [..., size] lie within the sequences' `lengths` [...]."""
    return lax.broadcasted_iota(jnp.int32, (*lengths.shape, size), lengths.ndim) < lengths[..., None]


def capped(scores: Array, how: Settings) -> tuple[Array, Array | float]:
    """The scores under any soft cap, and the cap's slope."""
    if not how.softcap:
        return scores, 1.0
    squashed = jnp.tanh(scores / how.softcap)
    return squashed * how.softcap, 1 - jnp.square(squashed)


def finite(peak: Array) -> Array:
    """What to subtract from a row of scores: 0 where it is all -inf."""
    return jnp.where(peak == -jnp.inf, 0, peak)


def by_group(x: Array, groups: int) -> Array:
    """[..., seq, heads, dim] as [..., groups, heads in a group, seq, dim]."""
    *batch, seq, heads, dim = x.shape
    return x.swapaxes(-2, -3).reshape(*batch, groups, heads // groups, seq, dim)


def by_token(x: Array) -> Array:
    """Undoes `by_group`."""
    return lax.collapse(x, -4, -2).swapaxes(-2, -3)


def join_sinks(out: Array, lse: Array, sinks: Array) -> tuple[Array, Array]:
    """Adds sinks [..., heads] to a result and a log-sum-exp [..., heads, queries] that were made without."""
    joined = jnp.logaddexp(lse, sinks[..., None])
    return out * jnp.exp(lse - finite(joined)).swapaxes(-1, -2)[..., None], joined


def sinks_gradient(sinks: Array, out: Array, lse: Array, g: Array) -> Array:
    """A sink is a key whose value is zero."""
    return -(jnp.exp(sinks[..., None] - finite(lse)) * (out * g).sum(-1).swapaxes(-1, -2)).sum(-1)
