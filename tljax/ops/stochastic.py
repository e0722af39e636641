"""Ops that draw random numbers. Each takes a key, and one key always gives one result."""

from collections.abc import Sequence
from numbers import Real

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from tljax.ops._arrays import (
    as_array,
    as_float,
    as_scalar,
    broadcasts_to,
    cast_like,
    check_int,
    check_number,
    widen,
    with_rank,
)
from tljax.ops._op import op, within
from tljax.ops._rule import apply_rule
from tljax.ops._sharding import may_be_split, merged, sharded, spec_of
from tljax.ops.probabilities import softmax_value
from tljax.ops.shapes import contiguous


def dropout(x: ArrayLike, p: ArrayLike = 0.5, *, key: Array | None = None, training: bool = True) -> Array:
    """Zero each element with probability `p` and divide the rest by `1 - p`. The gradient does that to `g`.

    `p` may be traced, and has no gradient. `p=1` gives zeros. With `p=0` or `training=False` the result
    is `x`, and no key is needed.
    """
    idle = isinstance(p, Real) and p == 0
    return _dropout(x, p, key, False if idle else training)


@op("training", p=within(0, 1))
@sharded(lambda x: spec_of(x))
def _dropout(x: ArrayLike, p: ArrayLike, key: Array | None, training: bool) -> Array:
    if not training:
        return contiguous(as_array(x))
    if key is None:
        raise ValueError("training needs a key, got None; pass key=jax.random.key(seed)")
    x, keep = as_float(x), 1 - lax.stop_gradient(as_float(as_scalar(p, "p")))

    def thin(x: Array, kept: Array, scale: Array) -> Array:
        return jnp.where(kept, cast_like(widen(x) * scale, x), 0)

    return apply_rule(
        lambda x, *saved: (thin(x, *saved), saved),
        lambda saved, g: (thin(g, *saved), None, jnp.zeros_like(saved[1])),
        x,
        jax.random.bernoulli(key, keep.astype(jnp.float32), x.shape),
        1 / jnp.where(keep > 0, keep, 1),
    )


def sample(
    logits: ArrayLike,
    temp: ArrayLike = 1.0,
    top_p: ArrayLike = 1.0,
    top_k: int = 0,
    *,
    key: Array | None = None,
) -> Array:
    """Draw an int32 token from `softmax(logits / temp)` for each row of `[..., vocab]`. It has no gradient.

    `top_k`, unless 0, keeps the likeliest k tokens. Of those, `top_p` keeps the likeliest up to and including
    the one that takes their total past it. A logit of -inf is never drawn while another is finite.
    `temp <= 0` picks the first maximum, and needs no key if `temp` is a Python number. `temp` and `top_p`
    may be traced, and may hold a value for each row.

    >>> tl.sample(jnp.array([0.0, 2.0, 1.0]), top_p=0.5, key=jax.random.key(0)).item()
    1
    """
    # Python numbers are looked at before `jit` hides them, to leave out the draw or the sort.
    if isinstance(top_p, Real) and check_number(top_p, "sample: top_p", least=0) >= 1:
        top_p = None  # type: ignore[assignment]
    if isinstance(temp, Real) and check_number(temp, "sample: temp") <= 0:
        key = None
    elif key is None:
        raise ValueError("sample: drawing needs a key, got None; pass key=jax.random.key(seed), or temp=0")
    return _sample(logits, temp, top_p, top_k, key)


def _for_each_row(setting: ArrayLike, name: str, logits: Array) -> Array:
    setting = as_float(setting)
    if not broadcasts_to(setting.shape, logits.shape[:-1]):
        raise ValueError(
            f"{name} must be a scalar or one for each row of {logits.shape}, got {setting.shape}"
        )
    return with_rank(setting[..., None], logits.ndim)


def _likeliest(logits: Array, count: int) -> Sequence[Array]:
    if logits.size == logits.shape[-1] or not may_be_split(logits):
        return lax.top_k(logits, count)
    # XLA gathers a split batch for `top_k`, but not for a sort.
    tokens = lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    negated, tokens = lax.sort_key_val(-logits, tokens)
    return -negated[..., :count], tokens[..., :count]


@op("top_k")
@sharded(lambda logits, temp, top_p: merged(spec_of(logits)[:-1], spec_of(temp), spec_of(top_p)))
def _sample(
    logits: ArrayLike, temp: ArrayLike, top_p: ArrayLike | None, top_k: int, key: Array | None
) -> Array:
    logits = widen(lax.stop_gradient(as_float(logits)))
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"expected logits [..., vocab] with at least one token, got shape {logits.shape}")
    vocab = logits.shape[-1]
    count = min(check_int(top_k, "top_k", least=0) or vocab, vocab)
    if key is None:
        return jnp.argmax(logits, -1).astype(jnp.int32)

    temp, tokens = _for_each_row(temp, "temp", logits), None
    if count < vocab or top_p is not None:
        logits, tokens = _likeliest(logits, count)
    peak = logits.max(-1, keepdims=True)
    scores = jnp.where(logits == peak, 0, (logits - peak) / temp)
    scores = jnp.where(logits == -jnp.inf, -jnp.inf, scores)
    if top_p is not None:
        top_p, shares = _for_each_row(top_p, "top_p", logits), softmax_value(scores, -1)
        before = jnp.cumsum(shares, -1) - shares
        scores = jnp.where((before <= jnp.maximum(top_p, 0)) | (top_p >= 1), scores, -jnp.inf)
    choice = jnp.where(temp[..., 0] > 0, jax.random.categorical(key, scores), jnp.argmax(logits, -1))
    if tokens is not None:
        choice = jnp.take_along_axis(tokens, choice[..., None], -1)[..., 0]
    return choice.astype(jnp.int32)
