"""The losses: next-token cross-entropy, and DPO."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from tljax.llm.model.low_rank import Adapter
from tljax.llm.model.scoring import checked_sequences, next_token_log_probs
from tljax.llm.model.transformer import Model


def loss(
    adapter: Adapter | None,
    model: Model,
    tokens: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    remat: bool = False,
) -> Array:
    """The mean cross-entropy of `tokens` [..., seq], each predicted from those before it.

    Only tokens where `mask` is true count, and never a sequence's first; with none the loss is 0. Pad on the
    right, with any id. `remat` computes each layer again in the backward pass, to save memory.
    """
    inputs, labels = _labelled(tokens, mask)
    scores = next_token_log_probs(model.with_adapter(adapter), inputs, labels, remat)
    return (0 - scores.sum()) / jnp.maximum((labels >= 0).sum(), 1)


def dpo_loss(
    adapter: Adapter | None,
    model: Model,
    chosen: ArrayLike,
    chosen_mask: ArrayLike | None,
    rejected: ArrayLike,
    rejected_mask: ArrayLike | None,
    beta: ArrayLike = 0.1,
    *,
    remat: bool = False,
) -> Array:
    """The DPO loss: the mean over pairs of `-log sigmoid(beta * (gain(chosen) - gain(rejected)))`.

    A side's gain is the log-probability of its masked tokens with the adapter, less that without it. So
    `model` is also the reference, and there is no second copy of the weights. Each side is as in `loss`, and
    their lengths may differ. A pair with no masked token is padding, and does not count.
    """
    sides = _labelled(chosen, chosen_mask), _labelled(rejected, rejected_mask)
    shapes = [inputs.shape for inputs, _ in sides]
    if shapes[0][:-1] != shapes[1][:-1]:
        raise ValueError(
            f"chosen and rejected must have one batch shape, got {shapes[0][:-1]} and {shapes[1][:-1]}"
        )
    length = max(shape[-1] for shape in shapes)
    inputs, labels = (jnp.stack([_padded(x, length) for x in both]) for both in zip(*sides, strict=True))
    inputs = jnp.maximum(inputs, 0)
    reference = jax.lax.stop_gradient(next_token_log_probs(model, inputs, labels, False))
    gains = (next_token_log_probs(model.with_adapter(adapter), inputs, labels, remat) - reference).sum(-1)
    counted = (labels >= 0).any((0, -1))
    losses = jnp.where(counted, jax.nn.softplus(beta * (gains[1] - gains[0])), 0)
    return losses.sum() / jnp.maximum(counted.sum(), 1)


def _labelled(tokens: ArrayLike, mask: ArrayLike | None) -> tuple[Array, Array]:
    """The inputs, and the token that follows each, or -1 where it does not count."""
    tokens = checked_sequences(tokens)
    mask = jnp.ones_like(tokens, bool) if mask is None else jnp.asarray(mask, bool)
    if mask.shape != tokens.shape:
        raise ValueError(f"the mask must have the shape of the tokens, {tokens.shape}, got {mask.shape}")
    return tokens[..., :-1], jnp.where(mask, tokens.astype(jnp.int32), -1)[..., 1:]


def _padded(ids: Array, length: int) -> Array:
    return jnp.pad(ids, [(0, 0)] * (ids.ndim - 1) + [(0, length - ids.shape[-1])], constant_values=-1)
