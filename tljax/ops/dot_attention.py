"""Scaled dot-product attention."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import jax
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
    check_vector,
    is_float,
    widen,
    with_rank,
)
from tljax.ops._op import op
from tljax.ops._rule import Gradients, apply_rule
from tljax.ops._sharding import Spec, merged, sharded, spec_of
from tljax.ops.attention_kernels import dense, passes
from tljax.ops.attention_kernels.scores import Settings, sinks_gradient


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


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Fixed:
    """A scale that is known when compiling, which kernels can take."""

    value: float


def _fixed_if_known(scale: Any, _label: str) -> Any:
    return _Fixed(float(scale)) if isinstance(scale, Real) and 0 < float(scale) < math.inf else scale


@op("causal", "window", "softcap", scale=_fixed_if_known)
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike | None = None,
    causal: bool = False,
    scale: ArrayLike | None = None,
    window: int = 0,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
) -> Array:
    """`p @ v` for `p = softmax(scale · q @ kᵀ + mask)`, in each head of `[..., seq, heads, dim]` operands.

    `k` and `v` may have fewer heads, each serving a run of query heads. `scale` defaults to `1/√dim`.
    `mask` broadcasts to `[..., heads, queries, keys]`: a boolean one is True where a query may look, and a
    float one is added. With `causal`, query i sees keys 0 to i. A fully masked query gives zeros in both
    passes.

    With a `window`, query i sees only the keys j with `|i - j| < window`. With a `softcap` c, each scaled
    product s becomes `c · tanh(s / c)` before the mask, as in Gemma 2. `sinks` holds a logit for each head
    that joins the softmax's denominator and has no value, as in gpt-oss.

    Without a `mask`, both passes take memory linear in the length, and skip the blocks that `causal` and
    `window` hide. Half precision computes in float32, except that without a `mask` an accelerator keeps the
    products' operands in 16 bits.

    With `d = p · (g @ vᵀ - Σ p · (g @ vᵀ))`, the gradients are `scale · d @ k`, `scale · dᵀ @ q`, `pᵀ @ g`,
    `d` for a float mask, and `-Σ d` for a sink. A soft cap multiplies `d` by `1 - tanh²(s / c)` in the first
    two.
    """
    q, k, v = as_float(q), as_float(k), as_float(v)
    _check_shapes(q.shape, k.shape, v.shape)
    *batch, queries, heads, dim = q.shape
    keys, dtype = k.shape[-3], jnp.result_type(q, k, v)
    mask = None if mask is None else _checked_mask(mask, (*batch, heads, queries, keys))
    sinks = check_vector(sinks, "sinks", q.shape, -2)
    window = window if check_int(window, "window", least=0) < max(queries, keys) else 0
    if softcap is not None and not 0 < check_number(softcap, "softcap") < math.inf:
        raise ValueError(f"softcap must be a positive number, got {softcap}")
    q, k, v = (x.astype(dtype) for x in (q, k, v))
    given: Any = _Fixed(max(dim, 1) ** -0.5) if scale is None else scale
    if not isinstance(given, _Fixed):
        q, k, v = (widen(x) for x in (q, k, v))
        q, given = q * as_scalar(given, "scale").astype(q.dtype), _Fixed(1.0)
    precision = jax.default_matmul_precision.value  # The products are traced later, when they are lowered.
    how = Settings(given.value, bool(causal), window, softcap, None, precision)
    return attend(q, k, v, sinks, mask, how).astype(dtype)


def each_sink(sinks: Array | None, q: Array) -> Array:
    """As the kernels take them: [..., heads] in at least float32, with -inf for none."""
    shape, dtype = (*q.shape[:-3], q.shape[-2]), jnp.float64 if q.dtype == jnp.float64 else jnp.float32
    return jnp.broadcast_to(jnp.asarray(-jnp.inf if sinks is None else sinks).astype(dtype), shape)


def _result_specs(q: Array, k: Array, v: Array) -> list[Spec]:
    batch, (queries, heads, _) = merged(*(spec_of(x)[:-3] for x in (q, k, v))), spec_of(q)[-3:]
    return [(*batch, queries, heads, None), (*batch, heads, queries)]


def attend(
    q: Array, k: Array, v: Array, sinks: Array | None, mask: Array | None, how: Settings, *lengths: Array
) -> Array:
    """`attention` of checked operands of one type, in at least float32.

    In place of a mask it may take int32 `lengths` [...], past which queries give zeros and keys are hidden.
    """

    @sharded(_result_specs)
    def results(
        q: Array, k: Array, v: Array, sinks: Array | None, mask: Any, *lengths: Array
    ) -> tuple[Array, ...]:
        if mask is None:
            return tuple(passes.forward(q, k, v, each_sink(sinks, q), *lengths, how=how))
        return dense.forward(q, k, v, each_sink(sinks, q), mask, how=how)

    def forward(*operands: Any) -> tuple[Array, Any]:
        out, lse = results(*operands)
        return out, (*operands, out, lse)

    def backward(saved: Any, g: Array) -> Gradients:
        q, k, v, sinks, mask, *lengths, out, lse = saved
        sinks = each_sink(sinks, q)
        if mask is None:
            *heads, by_score = *passes.backward(q, k, v, sinks, out, lse, g, *lengths, how=how), None
        else:
            *heads, by_score = dense.backward(q, k, v, sinks, g, mask, how=how)
        return *heads, sinks_gradient(sinks, out, lse, g), by_score, *[None] * len(lengths)

    return apply_rule(forward, backward, q, k, v, sinks, mask, *lengths)
