"""The next-token loss, through the head a few rows at a time."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from tljax import ops
from tljax.llm.model.low_rank import Adapter
from tljax.llm.model.transformer import Model
from tljax.ops._rule import match_varying

# Rows of logits that exist at once: enough to hide the unpacking of the head.
HEAD_ROWS = 64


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
    tokens = jnp.asarray(tokens)
    if tokens.ndim == 0 or tokens.shape[-1] < 2:
        raise ValueError(f"the loss needs tokens [..., seq] with seq of at least 2, got shape {tokens.shape}")
    mask = jnp.ones_like(tokens, bool) if mask is None else jnp.asarray(mask, bool)
    if mask.shape != tokens.shape:
        raise ValueError(f"the mask must have the shape of the tokens, {tokens.shape}, got {mask.shape}")
    hidden = model.hidden_states(model.embed(tokens[..., :-1], adapter), adapter, remat=remat)[-1]
    labels = jnp.where(mask, tokens.astype(jnp.int32), -1)[..., 1:]
    head_update = {name: update for name, update in (adapter or {}).items() if name == "output"}
    total = _head_loss(replace(model, layers=()), head_update, hidden, labels)
    return total / jnp.maximum((labels >= 0).sum(), 1)


def _head_loss(model: Model, update: Adapter, hidden: Array, labels: Array) -> Array:
    """The sum of the losses. Labelled rows go first, so that the chunks after them can be skipped."""
    rows = min(HEAD_ROWS, max(labels.size, 1))
    order, spare = jnp.argsort(labels.ravel() < 0), -labels.size % rows
    hidden = jnp.pad(hidden.reshape(-1, hidden.shape[-1])[order], ((0, spare), (0, 0)))
    labels = jnp.pad(labels.ravel()[order], (0, spare), constant_values=-1)
    # Devices skip different chunks, so a sum over devices must not be left inside the loop.
    leaves, structure = jax.tree.flatten(((model.norm, update), hidden, labels))
    parameters, hidden, labels = jax.tree.unflatten(structure, match_varying(*leaves))
    return _summed(model, parameters, hidden.reshape(-1, rows, hidden.shape[-1]), labels.reshape(-1, rows))


def _chunk_loss(model: Model, parameters: Any, hidden: Array, labels: Array) -> Array:
    norm, update = parameters
    return ops.cross_entropy(replace(model, norm=norm).logits(hidden, update), labels) * (labels >= 0).sum()


def _unless_unlabelled(function: Callable[..., Any], chunk: tuple[Array, Array], zeros: Any) -> Any:
    hidden, labels = chunk
    return lax.cond((labels >= 0).any(), lambda: function(hidden, labels), lambda: zeros)


@jax.custom_vjp
def _summed(model: Model, parameters: Any, hidden: Array, labels: Array) -> Array:
    chunk_loss, zero = functools.partial(_chunk_loss, model, parameters), jnp.zeros_like(hidden, shape=())
    return lax.map(lambda chunk: _unless_unlabelled(chunk_loss, chunk, zero), (hidden, labels)).sum()


def _forward(model: Model, parameters: Any, hidden: Array, labels: Array) -> tuple[Array, Any]:
    """Takes each chunk's gradient while its logits are at hand, so they are neither kept nor made again."""
    differentiated = functools.partial(jax.value_and_grad(_chunk_loss, (1, 2)), model, parameters)
    zeros = jax.tree.map(jnp.zeros_like, (hidden[0, 0, 0], (parameters, hidden[0])))

    def add_chunk(sums: Any, chunk: tuple[Array, Array]) -> tuple[Any, Array]:
        value, (by_parameters, by_hidden) = _unless_unlabelled(differentiated, chunk, zeros)
        return jax.tree.map(jnp.add, sums, (value, by_parameters)), by_hidden

    (total, by_parameters), by_hidden = lax.scan(add_chunk, (zeros[0], zeros[1][0]), (hidden, labels))
    return total, (by_parameters, by_hidden)


def _backward(gradients: Any, g: Array) -> Any:
    return None, *jax.tree.map(lambda gradient: gradient * g, gradients), None


_summed.defvjp(_forward, _backward)
