"""The log-probabilities of labels, from a few rows of logits at a time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tljax.ops._arrays import is_float
from tljax.ops._rule import match_varying
from tljax.ops.probabilities import cross_entropy

# Rows of logits that exist at once: enough to hide the unpacking of the head.
ROWS = 64

# Some leaves of a head, by their places among all of them.
Leaves = dict[int, Array]


@jax.jit
def label_log_probs(head: Callable[[Array], Array], x: Array, labels: Array) -> Array:
    """`log_softmax(head(x))` at each of the labels [...], and 0 for a negative one.

    `head` is a pytree, such as a `jax.tree_util.Partial`. Its float leaves get gradients.
    """
    rows = min(ROWS, max(labels.size, 1))
    # Labelled rows go first, so that the chunks after them can be skipped.
    order, spare = jnp.argsort(labels.ravel() < 0), -labels.size % rows
    x = jnp.pad(x.reshape(-1, x.shape[-1])[order], ((0, spare), (0, 0))).reshape(-1, rows, x.shape[-1])
    chunked = jnp.pad(labels.ravel()[order], (0, spare), constant_values=-1).reshape(-1, rows)
    leaves, structure = jax.tree.flatten(head)
    packed = {index: leaf for index, leaf in enumerate(leaves) if not is_float(leaf)}
    dense = {index: leaf for index, leaf in enumerate(leaves) if is_float(leaf)}
    # Devices skip different chunks, so a sum over devices must not be left inside the loop.
    x, chunked, *matched = match_varying(x, chunked, *dense.values())
    results = _chunks(structure, packed, dict(zip(dense, matched, strict=True)), x, chunked)
    results = results.ravel()[: labels.size]
    return jnp.zeros_like(results).at[order].set(results, unique_indices=True).reshape(labels.shape)


def _chunk(structure: Any, packed: Leaves, dense: Leaves, x: Array, labels: Array) -> Array:
    head = structure.unflatten(leaf for _, leaf in sorted((packed | dense).items()))
    return -jax.vmap(cross_entropy)(head(x), labels)


def _unless_unlabelled(function: Callable[[], Any], labels: Array, like: Any) -> Any:
    return lax.cond((labels >= 0).any(), function, lambda: jax.tree.map(jnp.zeros_like, like))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunks(structure: Any, packed: Leaves, dense: Leaves, x: Array, labels: Array) -> Array:
    def scores(chunk: tuple[Array, Array]) -> Array:
        return _unless_unlabelled(lambda: _chunk(structure, packed, dense, *chunk), chunk[1], chunk[0][:, 0])

    return lax.map(scores, (x, labels))


def _forward(structure: Any, packed: Leaves, dense: Leaves, x: Array, labels: Array) -> tuple[Array, Any]:
    """Takes each row's gradient while its logits are at hand, so they are neither kept nor made again."""

    def with_slopes(x: Array, labels: Array) -> tuple[Array, Array]:
        scores, pull_back = jax.vjp(lambda x: _chunk(structure, packed, dense, x, labels), x)
        return scores, pull_back(jnp.ones_like(scores))[0]

    def visit(chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        return _unless_unlabelled(lambda: with_slopes(*chunk), chunk[1], (chunk[0][:, 0], chunk[0]))

    scores, slopes = lax.map(visit, (x, labels))
    return scores, (packed, dense, x, labels, slopes)


def _backward(structure: Any, saved: Any, g: Array) -> Any:
    """Only the gradient of a dense or adapted head needs the logits again."""
    packed, dense, x, labels, slopes = saved

    def add_chunk(sums: Leaves, chunk: tuple[Array, Array, Array]) -> tuple[Leaves, None]:
        def gradients() -> Leaves:
            return jax.vjp(lambda dense: _chunk(structure, packed, dense, *chunk[:2]), dense)[1](chunk[2])[0]

        return jax.tree.map(jnp.add, sums, _unless_unlabelled(gradients, chunk[1], dense)), None

    sums = jax.tree.map(jnp.zeros_like, dense)
    if dense:
        sums, _ = lax.scan(add_chunk, sums, (x, labels, g))
    return None, sums, slopes * g[..., None], None


_chunks.defvjp(_forward, _backward)
