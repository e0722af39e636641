"""The losses: next-token cross-entropy, and DPO."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from tljax.llm.model.adapter import Adapter
from tljax.llm.model.forward import Model
from tljax.llm.model.scoring import labelled, next_token_scores


def loss(
    adapter: Adapter | None,
    model: Model,
    tokens: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    remat: bool = False,
) -> Array:
    """The mean cross-entropy of `tokens` [..., seq], each predicted from those before it.

    Only tokens where `mask` is true count, and never a sequence's first; with none the loss is 0. A negative
    id is padding wherever it lies, and so is any id after the last token that counts. `remat` computes each
    layer again in the backward pass, to save memory.
    """
    inputs, labels = labelled(tokens, mask)
    scores = next_token_scores(model.with_adapter(adapter), inputs, labels, remat)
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
    sides = labelled(chosen, chosen_mask), labelled(rejected, rejected_mask)
    shapes = [inputs.shape for inputs, _ in sides]
    if shapes[0][:-1] != shapes[1][:-1]:
        raise ValueError(
            f"chosen and rejected must have one batch shape, got {shapes[0][:-1]} and {shapes[1][:-1]}"
        )
    inputs, labels = map(_stacked, zip(*sides, strict=True))
    reference = jax.lax.stop_gradient(next_token_scores(model, inputs, labels, False))
    gains = (next_token_scores(model.with_adapter(adapter), inputs, labels, remat) - reference).sum(-1)
    counted = (labels >= 0).any((-2, -1))
    losses = jnp.where(counted, jax.nn.softplus(beta * (gains[..., 1] - gains[..., 0])), 0)
    return losses.sum() / jnp.maximum(counted.sum(), 1)


def _stacked(sides: tuple[Array, ...]) -> Array:
    """As [..., 2, seq], so that a mesh still splits the batch, and keeps a pair on one device."""
    length = max(ids.shape[-1] for ids in sides)
    widths = ([(0, 0)] * (ids.ndim - 1) + [(0, length - ids.shape[-1])] for ids in sides)
    padded = [jnp.pad(ids, own, constant_values=-1) for ids, own in zip(sides, widths, strict=True)]
    return jnp.stack(padded, -2)
