"""The next-token loss."""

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
    tokens = checked_sequences(tokens)
    mask = jnp.ones_like(tokens, bool) if mask is None else jnp.asarray(mask, bool)
    if mask.shape != tokens.shape:
        raise ValueError(f"the mask must have the shape of the tokens, {tokens.shape}, got {mask.shape}")
    labels = jnp.where(mask, tokens.astype(jnp.int32), -1)[..., 1:]
    scores = next_token_log_probs(model.with_adapter(adapter), tokens[..., :-1], labels, remat)
    return (0 - scores.sum()) / jnp.maximum((labels >= 0).sum(), 1)
