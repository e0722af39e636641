"""From logits to probabilities and losses. Half precision computes in float32."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from tljax.ops._arrays import along, as_float, as_indices, cast_like, check_axis, widen
from tljax.ops._op import op, saturated
from tljax.ops._rule import Gradients, apply_rule


def _shifted(x: Array, axis: int) -> tuple[Array, Array]:
    """`x` less its maximum, and the sum of that's exponentials, taken as 1 in a row of -inf."""
    x = widen(x)
    peak = jnp.max(lax.stop_gradient(x), axis, keepdims=True, initial=-jnp.inf)
    masked = peak == -jnp.inf
    shifted = x - jnp.where(masked, 0, peak)
    return shifted, jnp.where(masked, 1, jnp.exp(shifted).sum(axis, keepdims=True))


def softmax_value(x: Array, axis: int) -> Array:
    shifted, total = _shifted(x, axis)
    return jnp.exp(shifted) / total


def softmax_gradient(out: Array, g: Array, axis: int) -> Array:
    return out * (g - jnp.sum(g * out, axis, keepdims=True))


@op("axis")
def softmax(x: ArrayLike, axis: int = -1) -> Array:
    """`e^x / Σ e^x` along an axis, with gradient `out · (g - Σ g · out)`.

    Large logits do not overflow. An entry of -inf gives 0, and so does a whole row of them, in both passes.

    >>> tl.softmax(jnp.array([[1e4, 1e4], [-jnp.inf, -jnp.inf]])).tolist()
    [[0.5, 0.5], [0.0, 0.0]]
    """
    x = as_float(x)
    axis = check_axis(axis, x.shape)
    return apply_rule(
        lambda x: (cast_like(softmax_value(x, axis), x),) * 2,
        lambda out, g: [softmax_gradient(widen(out), widen(g), axis)],
        x,
    )


@op("axis")
def log_softmax(x: ArrayLike, axis: int = -1) -> Array:
    """`x - ln Σ e^x` along an axis, with gradient `g - e^out · Σ g`.

    Large logits do not overflow. A row that is all -inf stays so, and its gradient is 0.
    """
    x = as_float(x)
    axis = check_axis(axis, x.shape)

    def forward(x: Array) -> tuple[Array, Array]:
        shifted, total = _shifted(x, axis)
        out = shifted - jnp.log(total)
        return cast_like(out, x), out

    def backward(out: Array, g: Array) -> Gradients:
        masked = jnp.all(out == -jnp.inf, axis, keepdims=True)
        return [jnp.where(masked, 0, g - jnp.exp(out) * widen(g).sum(axis, keepdims=True))]

    return apply_rule(forward, backward, x)


@op("reduction", labels=saturated)
def cross_entropy(logits: ArrayLike, labels: ArrayLike, reduction: str = "mean") -> Array:
    """The mean of `-log_softmax(logits)[label]`, for logits `[..., classes]` and integer labels `[...]`.

    The gradient is `g · (softmax(logits) - one_hot(labels)) / n`. Negative labels are ignored, and n counts
    the rest. With none left, loss and gradient are 0. A label past the last class makes the loss NaN so
    that it is seen, and has a one-hot row of zeros in the gradient.

    With `reduction="sum"` n is 1, and "none" gives each label's own loss `[...]`, or 0 if it is ignored.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", got {reduction!r}')
    logits, labels = as_float(logits), as_indices(labels, "labels")
    if logits.ndim == 0 or labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"expected logits [..., classes] and labels [...], got {logits.shape} and {labels.shape}"
        )
    classes = logits.shape[-1]

    def one_hot(labels: Array) -> Array:
        return labels == along(jnp.arange(classes), -1, labels.ndim)

    def forward(logits: Array, labels: Array) -> tuple[Array, tuple[Array, ...]]:
        shifted, total = _shifted(logits, -1)
        losses = jnp.log(total) - jnp.where(one_hot(labels), shifted, 0).sum(-1, keepdims=True)
        count = jnp.maximum(jnp.sum(labels >= 0) if reduction == "mean" else 1, 1).astype(losses.dtype)
        losses = jnp.where(labels >= classes, jnp.nan, jnp.where(labels >= 0, losses, 0))
        loss = losses[..., 0] if reduction == "none" else losses.sum() / count
        return cast_like(loss, logits), (shifted, total, labels, count)

    def backward(saved: tuple[Array, ...], g: Array) -> Gradients:
        shifted, total, labels, count = saved
        errors = jnp.exp(shifted) / total - one_hot(labels).astype(total.dtype)
        return jnp.where(labels >= 0, errors * (g[..., None] if reduction == "none" else g / count), 0), None

    return apply_rule(forward, backward, logits, labels[..., None])
