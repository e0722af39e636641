"""Attention with all its scores at once: for masks, a hook on the pattern, and higher derivatives.

q is [..., queries, heads, dim], k and v are [..., keys, groups, dim], and sinks are [..., heads]. A mask has
the rank of the pattern, [..., heads, queries, keys].
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from tljax.ops._arrays import is_float, widen, with_rank
from tljax.ops.attention_kernels.scores import Settings, by_group, by_token, capped, finite, unpadded, visible
from tljax.ops.half import rounded
from tljax.ops.probabilities import softmax_gradient

# Takes the pattern, and gives the one to use.
Watch = Callable[[Array], Array] | None


def forward(
    q: Array,
    k: Array,
    v: Array,
    sinks: Array,
    mask: Array | None = None,
    *,
    how: Settings,
    watch: Watch = None,
) -> tuple[Array, Array]:
    """The result, and the log-sum-exp [..., heads, queries]."""
    q, k, v = (_operand(x, how) for x in (q, k, v))
    pattern, lse, _ = _pattern(q, k, sinks, mask, how)
    return _mix(watch(pattern) if watch else pattern, v, how), lse


def backward(
    q: Array, k: Array, v: Array, sinks: Array, g: Array, mask: Array | None = None, *, how: Settings
) -> tuple[Array, Array, Array, Array]:
    """The gradients of q, k, v and a float mask."""
    q, k, v, g = (_operand(x, how) for x in (q, k, v, g))
    pattern, _, slopes = _pattern(q, k, sinks, mask, how)
    by_score = softmax_gradient(pattern, _products(g, v, how), -1)
    d, groups = by_score * slopes * how.scale, k.shape[-2]
    return _mix(d, k, how), _gather(d, q, groups, how), _gather(pattern, g, groups, how), by_score


def length_mask(q: Array, k: Array, lengths: Array | None = None) -> Array | None:
    """Past their sequence's length, queries see nothing and keys are not seen."""
    if lengths is None:
        return None
    return (
        unpadded(lengths, q.shape[-3])[..., None, :, None]
        & unpadded(lengths, k.shape[-3])[..., None, None, :]
    )


def _operand(x: Array, how: Settings) -> Array:
    """As a 16-bit product would see it. Derivatives pass straight through the rounding."""
    x = widen(x)
    return x + lax.stop_gradient(rounded(x, how.half) - x) if how.half else x


def _pattern(
    q: Array, k: Array, sinks: Array, mask: Array | None, how: Settings
) -> tuple[Array, Array, Array | float]:
    scores, slopes = capped(_products(q, k, how) * how.scale, how)
    if mask is not None:
        scores = scores + mask if is_float(mask) else jnp.where(mask, scores, -jnp.inf)
    if how.causal or how.window:
        seen = visible(jnp.arange(q.shape[-3]), jnp.arange(k.shape[-3]), how)
        scores = jnp.where(with_rank(seen, scores.ndim), scores, -jnp.inf)
    sinks = sinks[..., None, None]
    peak = lax.stop_gradient(jnp.maximum(scores.max(-1, keepdims=True, initial=-jnp.inf), sinks))
    weights, sunk = (jnp.exp(x - finite(peak)) for x in (scores, sinks))
    total = jnp.where(peak == -jnp.inf, 1, weights.sum(-1, keepdims=True) + sunk)
    return weights / total, (peak + jnp.log(total))[..., 0], slopes


def _products(q: Array, k: Array, how: Settings) -> Array:
    products = jnp.einsum("...grqd,...kgd->...grqk", by_group(q, k.shape[-2]), k, precision=how.precision)
    return lax.collapse(products, -4, -2)


def _mix(pattern: Array, v: Array, how: Settings) -> Array:
    grouped = _grouped(pattern, v.shape[-2])
    return by_token(jnp.einsum("...grqk,...kgd->...grqd", grouped, v, precision=how.precision))


def _gather(pattern: Array, q: Array, groups: int, how: Settings) -> Array:
    """For each key, a weighted sum over the queries of its group."""
    grouped = _grouped(pattern, groups), by_group(q, groups)
    return jnp.einsum("...grqk,...grqd->...kgd", *grouped, precision=how.precision)


def _grouped(pattern: Array, groups: int) -> Array:
    *batch, heads, queries, keys = pattern.shape
    return pattern.reshape(*batch, groups, heads // groups, queries, keys)
