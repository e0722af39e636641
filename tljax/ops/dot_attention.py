"""Scaled dot-product attention."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from tljax.ops._arrays import as_array, as_float, as_scalar, broadcasts_to, is_float, widen, with_rank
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


@op("causal")
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike | None = None,
    causal: bool = False,
    scale: ArrayLike | None = None,
) -> Array:
    """`p @ v` for `p = softmax(scale · q @ kᵀ + mask)`, in each head of `[..., seq, heads, dim]` operands.

    `k` and `v` may have fewer heads, each serving a run of query heads. `scale` defaults to `1/√dim`.
    `mask` broadcasts to `[..., heads, queries, keys]`: a boolean one is True where a query may look, and a
    float one is added. With `causal`, query i sees keys 0 to i. A fully masked query gives zeros in both
    passes. Half precision computes in float32.

    With `d = p · (g @ vᵀ - Σ p · (g @ vᵀ))`, the gradients are `scale · d @ k`, `scale · dᵀ @ q`, `pᵀ @ g`,
    and `d` for a float mask.
    """
    q, k, v = as_float(q), as_float(k), as_float(v)
    _check_shapes(q.shape, k.shape, v.shape)
    *batch, queries, heads, dim = q.shape
    keys, groups = k.shape[-3:-1]
    per_head = (*batch, heads, queries, keys)
    scale = as_scalar(max(dim, 1) ** -0.5 if scale is None else scale, "scale")
    dtype = jnp.result_type(q, k, v)

    def forward(q: Array, k: Array, v: Array, mask: Array | None, scale: Array) -> tuple[Array, Any]:
        q, k, v = _grouped(q, groups), _grouped(k, groups), _grouped(v, groups)
        products = jnp.einsum("...qd,...kd->...qk", q, k)
        scores = products.reshape(per_head) * scale
        if mask is not None:
            scores = scores + mask if is_float(mask) else jnp.where(mask, scores, -jnp.inf)
        if causal:
            scores = jnp.where(with_rank(jnp.tri(queries, keys, dtype=bool), scores.ndim), scores, -jnp.inf)
        weights = softmax_value(scores, -1).reshape(products.shape)
        return _ungrouped(weights @ v, queries, heads).astype(dtype), (q, k, v, weights, scale)

    def backward(saved: Any, g: Array) -> Gradients:
        q, k, v, weights, scale = saved
        g = _grouped(g, groups)
        d = softmax_gradient(weights, jnp.einsum("...qd,...kd->...qk", g, v), -1)
        towards_keys = d @ k
        return (
            _ungrouped(towards_keys, queries, heads) * scale,
            jnp.einsum("...qk,...qd->...kd", d, q).swapaxes(-2, -3) * scale,
            jnp.einsum("...qk,...qd->...kd", weights, g).swapaxes(-2, -3),
            d.reshape(per_head),
            towards_keys * q,
        )

    mask = None if mask is None else _checked_mask(mask, per_head)
    return apply_rule(forward, backward, q, k, v, mask, scale)
