"""The losses: next-token cross-entropy, DPO, and the contrastive loss of an embedding model."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from tljax.llm.model.adapter import Adapter
from tljax.llm.model.forward import Model
from tljax.llm.model.mesh import replicated
from tljax.llm.model.padding import checked_ids
from tljax.llm.model.partition import on_own_mesh
from tljax.llm.model.pooling import pooled
from tljax.llm.model.scoring import labelled, next_token_scores

USUAL_TEMPERATURE = 0.05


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


def contrastive_loss(
    adapter: Adapter | None,
    model: Model,
    queries: ArrayLike,
    passages: ArrayLike,
    negatives: ArrayLike | None = None,
    temperature: ArrayLike = USUAL_TEMPERATURE,
    *,
    remat: bool = False,
) -> Array:
    """The mean cross-entropy with which each query picks its passage by `cosine / temperature`.

    `queries` and `passages` are ids [pairs, seq], and `negatives` are [..., seq]. Their lengths may differ.
    A query chooses among all the passages and negatives, also on a mesh, and each text counts once. The
    passages of an equal query, and a copy of the query itself, are not held against it. A negative id is
    padding, and a pair with a side that is all padding does not count.
    """
    sides = [checked_ids(ids) for ids in (queries, passages, negatives) if ids is not None]
    if sides[0].ndim != 2 or sides[0].shape[:-1] != sides[1].shape[:-1]:
        raise ValueError(
            f"queries and passages must be [pairs, seq], got {sides[0].shape} and {sides[1].shape}"
        )
    if isinstance(temperature, int | float) and not 0 < temperature < math.inf:
        raise ValueError(f"`temperature` must be a number above 0, got {temperature}")
    model = on_own_mesh(model.with_adapter(adapter), *sides)
    length = max(ids.shape[-1] for ids in sides)

    def whole(x: Array) -> Array:
        return replicated(x, model.mesh).reshape(-1, x.shape[-1])

    asked, *offered = (whole(pooled(model, ids, remat=remat)) for ids in sides)
    asked_ids, *offered_ids = (_tokens_first(whole(jnp.asarray(ids)), length) for ids in sides)
    rivals = _rivals(asked_ids, jnp.concatenate(offered_ids))
    losses = ranking_losses(asked, jnp.concatenate(offered), jnp.arange(len(asked)), rivals, temperature)
    counted = (asked_ids[:, 0] >= 0) & (offered_ids[0][:, 0] >= 0)
    return jnp.where(counted, losses, 0).sum() / jnp.maximum(counted.sum(), 1)


def ranking_losses(
    queries: Array, candidates: Array, targets: Array, rivals: Array, temperature: ArrayLike
) -> Array:
    """From embeddings, the cross-entropy of each query's target beside its `rivals` [queries, candidates]."""
    logits = jnp.matmul(queries, candidates.T, precision="highest") / temperature
    is_target = targets[:, None] == jnp.arange(len(candidates))[None]
    return jax.nn.logsumexp(logits, -1, where=rivals | is_target) - jnp.where(is_target, logits, 0).sum(-1)


def _rivals(queries: Array, candidates: Array) -> Array:
    """From their ids, the candidates that are each query's negatives. The first are the queries' passages."""

    def equal(rows: Array, columns: Array) -> Array:
        return (rows[:, None] == columns[None]).all(-1)

    copies = equal(candidates, candidates)
    is_first = ~jnp.triu(copies, 1).any(0) & (candidates[:, 0] >= 0)
    relevant = equal(queries, queries).astype(jnp.float32) @ copies[: len(queries)].astype(jnp.float32) > 0
    return is_first[None] & ~relevant & ~equal(queries, candidates)


def _tokens_first(ids: Array, length: int) -> Array:
    """In one form, so that equal texts have equal rows."""
    ids = jnp.take_along_axis(jnp.maximum(ids, -1), jnp.argsort(ids < 0, -1), -1)
    return jnp.pad(ids, ((0, 0), (0, length - ids.shape[-1])), constant_values=-1)


def _stacked(sides: tuple[Array, ...]) -> Array:
    """As [..., 2, seq], so that a mesh still splits the batch, and keeps a pair on one device."""
    length = max(ids.shape[-1] for ids in sides)
    widths = ([(0, 0)] * (ids.ndim - 1) + [(0, length - ids.shape[-1])] for ids in sides)
    padded = [jnp.pad(ids, own, constant_values=-1) for ids, own in zip(sides, widths, strict=True)]
    return jnp.stack(padded, -2)
