"""How likely the model finds given tokens."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from tljax.llm.model.forward import run_sequence
from tljax.llm.model.head import label_log_probs
from tljax.llm.model.transformer import Model, head_of
from tljax.ops.norms import rms_norm_by_row


def log_probs(model: Model, tokens: ArrayLike, *, remat: bool = False) -> Array:
    """The log-probability [..., seq - 1] of each of `tokens` [..., seq] after those before it.

    The logits never exist whole. A negative id is padding, which is skipped wherever it lies and scores 0,
    so padded prompts and their samples can simply be joined. `remat` saves memory in a gradient.
    """
    tokens = checked_sequences(tokens)
    order = jnp.argsort(tokens < 0, -1)
    joined = jnp.take_along_axis(tokens, order, -1)
    scores = next_token_log_probs(model, joined[..., :-1], joined[..., 1:], remat)
    scores = jnp.concatenate([jnp.zeros_like(scores[..., :1]), scores], -1)
    return jnp.take_along_axis(scores, jnp.argsort(order, -1)[..., 1:], -1)


def checked_sequences(tokens: ArrayLike) -> Array:
    tokens = jnp.asarray(tokens)
    if tokens.ndim == 0 or tokens.shape[-1] < 2:
        raise ValueError(f"scoring needs tokens [..., seq] with seq of at least 2, got shape {tokens.shape}")
    return tokens


def next_token_log_probs(model: Model, tokens: Array, labels: Array, remat: bool) -> Array:
    """Of each label, after the tokens up to its place. A negative label costs nothing and scores 0."""
    # What follows a sequence's last label is padding, unless a hook looks ahead.
    places = lax.broadcasted_iota(jnp.int32, labels.shape, labels.ndim - 1)
    counts = None if model.hooks else jnp.where(labels >= 0, places + 1, 0).max(-1)
    hidden = run_sequence(model, model.embed(tokens), tokens, remat=remat, counts=counts).streams[-1]
    x = rms_norm_by_row(hidden, model.norm, model.config.norm_eps)
    return label_log_probs(head_of(model), x, labels.astype(jnp.int32))
