"""How likely the model finds given tokens. Losses, perplexity and `evaluate` all end in `label_scores`."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from tljax.llm.model.forward import Model, by_rows, forward, head
from tljax.llm.model.mesh import batch_spec, split_like, typed
from tljax.llm.model.padding import checked_ids
from tljax.llm.model.partition import on_own_mesh
from tljax.llm.model.shards import gathered
from tljax.ops.label_scores import label_log_probs
from tljax.ops.precision import precision_of


def log_probs(model: Model, tokens: ArrayLike, *, remat: bool = False) -> Array:
    """The log-probability [..., seq - 1] of each of `tokens` [..., seq] after those before it.

    The logits never exist whole. A negative id is padding, which is skipped wherever it lies and scores 0,
    so padded prompts and their samples can simply be joined. `remat` saves memory in a gradient.
    """
    tokens, labels = labelled(tokens)
    scores = next_token_scores(model, tokens, labels, remat)
    # Each score moves from the token that made the prediction to the one that was predicted.
    earlier = lax.cummax(jnp.where(tokens >= 0, _places(tokens), -1), tokens.ndim - 1)[..., :-1]
    return jnp.where((tokens[..., 1:] >= 0) & (earlier >= 0), jnp.take_along_axis(scores, earlier, -1), 0)


def labelled(tokens: ArrayLike, mask: ArrayLike | None = None) -> tuple[Array, Array]:
    """The ids [..., seq], and for all but the last the token that follows, or -1 if that does not count."""
    ids = jnp.asarray(checked_ids(tokens))
    if (seq := ids.shape[-1]) < 2:
        raise ValueError(f"scoring needs tokens [..., seq] with seq of at least 2, got shape {ids.shape}")
    if (counted := jnp.ones_like(ids, bool) if mask is None else jnp.asarray(mask, bool)).shape != ids.shape:
        raise ValueError(f"the mask must have the shape of the tokens, {ids.shape}, got {counted.shape}")
    following = lax.cummin(jnp.where(ids >= 0, _places(ids), seq), ids.ndim - 1, reverse=True)[..., 1:]
    labels = jnp.take_along_axis(jnp.where(counted, ids, -1), following, -1, mode="fill", fill_value=-1)
    return ids, jnp.where(ids[..., :-1] >= 0, labels, -1)


def next_token_scores(model: Model, tokens: Array, labels: Array, remat: bool) -> Array:
    """The log-probabilities of what `labelled` gives. A negative label costs nothing and scores 0."""
    inputs = tokens[..., :-1]
    # A text ends with its last label. What follows is padding, whatever its ids, but a hook may look at it.
    needed = (inputs >= 0) & (
        _places(labels) <= jnp.where(labels >= 0, _places(labels), -1).max(-1)[..., None]
    )
    if not model.hooks:
        inputs = jnp.where(needed, inputs, -1)
        if (mesh := on_own_mesh(model).mesh) is not None:  # The hidden states then stay split.
            inputs = typed(inputs, mesh, batch_spec(mesh, inputs.shape[:-1]))
    return label_scores(
        model, forward(model, inputs, text_lengths=needed.sum(-1) + 1, remat=remat)[0], labels
    )


def label_scores(model: Model, features: Array, labels: Array) -> Array:
    """The log-probability of each label [...], from the features [..., width]."""
    scores = by_rows(_label_scores, on_own_mesh(model, features), labels.ndim, features, labels)
    return split_like(scores, labels, labels.ndim)


def _label_scores(model: Model, features: Array, labels: Array) -> Array:
    # With nothing else in it, a packed head has no leaf that could want a gradient.
    unused: Any = None
    alone = replace(
        model,
        head=model.embedding if model.head is None else model.head,
        updates={name: own for name, own in model.updates.items() if name == "output"},
        **{"embedding": unused, "norm": unused, "layers": (), "others": {}, "hooks": {}},
    )
    alone = alone if model.mesh is None else gathered(alone, features)
    return label_log_probs(
        jax.tree_util.Partial(head, alone), features, labels, precision_of(model.activations).half
    )


def _places(ids: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, ids.shape, ids.ndim - 1)
