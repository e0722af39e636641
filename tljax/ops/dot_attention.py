"""Scaled dot-product attention."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from tljax.ops._arrays import (
    as_array,
    as_float,
    as_scalar,
    broadcasts_to,
    check_int,
    check_number,
    is_float,
    widen,
    with_rank,
)
from tljax.ops._op import op
from tljax.ops._rule import Gradients, apply_rule
from tljax.ops.probabilities import softmax_gradient, softmax_value


def _check_shapes(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> None:
    if min(len(q), len(k)) < 3 or q[:-3] != k[:-3] or q[-1] != k[-1] or k[:-1] != v[:-1]:
        raise ValueError(
            "expected q [..., queries, heads, dim], k [..., keys, groups, dim] and "
            f"v [..., keys, groups, any], got {q}, {k} and {v}"
        )
    if k[-2] == 0 or q[-2] % k[-2]:
        raise ValueError(f"the heads of q {q} must be a multiple of those of k {k}")


def _checked_mask(mask: ArrayLike, scores: tuple[int, ...]) -> Array:
    mask = as_array(mask)
    if mask.dtype != bool and not is_float(mask):
        raise TypeError(
            f"mask must be boolean (True attends) or float (added to the scores), got {mask.dtype}"
        )
    if not broadcasts_to(mask.shape, scores):
        raise ValueError(f"mask {mask.shape} does not broadcast to [..., heads, queries, keys] = {scores}")
    return with_rank(mask, len(scores))


def _grouped(x: Array, groups: int) -> Array:
    """`[..., seq, heads, dim]` as `[..., groups, rows, dim]`: a group's heads share one matrix product."""
    *batch, seq, heads, dim = x.shape
    return widen(x).swapaxes(-2, -3).reshape(*batch, groups, heads // groups * seq, dim)


def _ungrouped(x: Array, seq: int, heads: int) -> Array:
    return x.reshape(*x.shape[:-3], heads, seq, x.shape[-1]).swapaxes(-2, -3)


@op("causal", "window", "softcap")
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike | None = None,
    causal: bool = False,
    scale: ArrayLike | None = None,
    window: int = 0,
    softcap: float | None = None,
) -> Array:
    """`p @ v` for `p = softmax(scale · q @ kᵀ + mask)`, in each head of `[..., seq, heads, dim]` operands.

    `k` and `v` may have fewer heads, each serving a run of query heads. `scale` defaults to `1/√dim`.
    `mask` broadcasts to `[..., heads, queries, keys]`: a boolean one is True where a query may look, and a
    float one is added. With `causal`, query i sees keys 0 to i. A fully masked query gives zeros in both
    passes. Half precision computes in float32.

    With a `window`, query i sees only the keys j with `|i - j| < window`. With a `softcap` c, each scaled
    product s becomes `c · tanh(s / c)` before the mask, as in Gemma 2.

    With `d = p · (g @ vᵀ - Σ p · (g @ vᵀ))`, the gradients are `scale · d @ k`, `scale · dᵀ @ q`, `pᵀ @ g`,
    and `d` for a float mask. A soft cap multiplies `d` by `1 - tanh²(s / c)` in the first two.
    """
    q, k, v = as_float(q), as_float(k), as_float(v)
    _check_shapes(q.shape, k.shape, v.shape)
    *batch, queries, heads, dim = q.shape
    keys, groups = k.shape[-3:-1]
    per_head = (*batch, heads, queries, keys)
    scale = as_scalar(max(dim, 1) ** -0.5 if scale is None else scale, "scale")
    dtype = jnp.result_type(q, k, v)
    reach = check_int(window, "window", least=0) or max(queries, keys)
    if softcap is not None and not 0 < check_number(softcap, "softcap") < math.inf:
        raise ValueError(f"softcap must be a positive number, got {softcap}")

    def forward(q: Array, k: Array, v: Array, mask: Array | None, scale: Array) -> tuple[Array, Any]:
        q, k, v = _grouped(q, groups), _grouped(k, groups), _grouped(v, groups)
        products = jnp.einsum("...qd,...kd->...qk", q, k)
        scores, slopes = products.reshape(per_head) * scale, None
        if softcap:
            squashed = jnp.tanh(scores / softcap)
            scores, slopes = squashed * softcap, 1 - jnp.square(squashed).reshape(products.shape)
        if mask is not None:
            scores = scores + mask if is_float(mask) else jnp.where(mask, scores, -jnp.inf)
        if causal or window:
            visible = jnp.tri(queries, keys, 0 if causal else reach - 1, dtype=bool)
            visible &= ~jnp.tri(queries, keys, -reach, dtype=bool)
            scores = jnp.where(with_rank(visible, scores.ndim), scores, -jnp.inf)
        weights = softmax_value(scores, -1).reshape(products.shape)
        return _ungrouped(weights @ v, queries, heads).astype(dtype), (q, k, v, weights, scale, slopes)

    def backward(saved: Any, g: Array) -> Gradients:
        q, k, v, weights, scale, slopes = saved
        g = _grouped(g, groups)
        by_score = softmax_gradient(weights, jnp.einsum("...qd,...kd->...qk", g, v), -1)
        d = by_score if slopes is None else by_score * slopes
        towards_keys = d @ k
        return (
            _ungrouped(towards_keys, queries, heads) * scale,
            jnp.einsum("...qk,...qd->...kd", d, q).swapaxes(-2, -3) * scale,
            jnp.einsum("...qk,...qd->...kd", weights, g).swapaxes(-2, -3),
            by_score.reshape(per_head),
            towards_keys * q,
        )

    mask = None if mask is None else _checked_mask(mask, per_head)
    return apply_rule(forward, backward, q, k, v, mask, scale)
