"""From normed hidden states to logits, or to the labels' log-probabilities a few rows at a time."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tljax import ops
from tljax.llm.model.linear import Mode, project
from tljax.llm.model.low_rank import LowRank
from tljax.ops._rule import match_varying
from tljax.quant import QTensor

# Rows of logits that exist at once: enough to hide the unpacking of the head.
ROWS = 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Head:
    weight: Any
    updates: tuple[LowRank, ...]
    mode: Mode = field(metadata={"static": True})
    scale: float = field(metadata={"static": True})
    softcap: float | None = field(metadata={"static": True})

    def __call__(self, x: Array) -> Array:
        (logits,) = project(
            self.mode, {"output.weight": self.weight}, {"output": self.updates}, x, ["output"]
        )
        logits = logits if self.scale == 1 else logits * self.scale
        return ops.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


@jax.jit
def label_log_probs(head: Head, x: Array, labels: Array) -> Array:
    """The log-probability of each label [...] given x [..., width], and 0 for a negative one."""
    rows = min(ROWS, max(labels.size, 1))
    # Labelled rows go first, so that the chunks after them can be skipped.
    order, spare = jnp.argsort(labels.ravel() < 0), -labels.size % rows
    x = jnp.pad(x.reshape(-1, x.shape[-1])[order], ((0, spare), (0, 0))).reshape(-1, rows, x.shape[-1])
    chunked = jnp.pad(labels.ravel()[order], (0, spare), constant_values=-1).reshape(-1, rows)
    packed = isinstance(head.weight, QTensor)
    frozen = replace(head, weight=head.weight if packed else None, updates=())
    # Devices skip different chunks, so a sum over devices must not be left inside the loop.
    leaves, structure = jax.tree.flatten(((None if packed else head.weight, head.updates), x, chunked))
    results = _chunks(frozen, *jax.tree.unflatten(structure, match_varying(*leaves))).ravel()[: labels.size]
    return jnp.zeros_like(results).at[order].set(results, unique_indices=True).reshape(labels.shape)


def _chunk(frozen: Head, parameters: Any, x: Array, labels: Array) -> Array:
    dense, updates = parameters
    head = replace(frozen, weight=frozen.weight if dense is None else dense, updates=updates)
    return -jax.vmap(ops.cross_entropy)(head(x), labels)


def _unless_unlabelled(function: Callable[[], Any], labels: Array, like: Any) -> Any:
    return lax.cond((labels >= 0).any(), function, lambda: jax.tree.map(jnp.zeros_like, like))


@jax.custom_vjp
def _chunks(frozen: Head, parameters: Any, x: Array, labels: Array) -> Array:
    def scores(chunk: tuple[Array, Array]) -> Array:
        return _unless_unlabelled(lambda: _chunk(frozen, parameters, *chunk), chunk[1], chunk[0][:, 0])

    return lax.map(scores, (x, labels))


def _forward(frozen: Head, parameters: Any, x: Array, labels: Array) -> tuple[Array, Any]:
    """Takes each row's gradient while its logits are at hand, so they are neither kept nor made again."""

    def with_slopes(x: Array, labels: Array) -> tuple[Array, Array]:
        scores, pull_back = jax.vjp(lambda x: _chunk(frozen, parameters, x, labels), x)
        return scores, pull_back(jnp.ones_like(scores))[0]

    def visit(chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        return _unless_unlabelled(
            functools.partial(with_slopes, *chunk), chunk[1], (chunk[0][:, 0], chunk[0])
        )

    scores, slopes = lax.map(visit, (x, labels))
    return scores, (frozen, parameters, x, labels, slopes)


def _backward(saved: Any, g: Array) -> Any:
    """Only the gradient of a dense or adapted head needs the logits again."""
    frozen, parameters, x, labels, slopes = saved

    def add_chunk(sums: Any, chunk: tuple[Array, Array, Array]) -> tuple[Any, None]:
        def gradients() -> Any:
            return jax.vjp(lambda parameters: _chunk(frozen, parameters, *chunk[:2]), parameters)[1](
                chunk[2]
            )[0]

        return jax.tree.map(jnp.add, sums, _unless_unlabelled(gradients, chunk[1], parameters)), None

    sums = jax.tree.map(jnp.zeros_like, parameters)
    if jax.tree.leaves(parameters):
        sums, _ = lax.scan(add_chunk, sums, (x, labels, g))
    return None, sums, slopes * g[..., None], None


_chunks.defvjp(_forward, _backward)
