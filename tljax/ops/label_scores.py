"""The log-probabilities of labels, from a few rows of logits at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from tljax.ops._arrays import is_float
from tljax.ops._rule import match_varying
from tljax.ops.probabilities import cross_entropy

# Rows of logits that exist at once with a CPU's fused kernel: enough to hide the unpacking of the head.
ROWS = 64
# Elsewhere each chunk decodes the head to memory, so it is as large as 512 MiB of logits allow.
_MOST_LOGITS, _FEWEST_ROWS, _MOST_ROWS = 1 << 27, 128, 2048

# Some leaves of a head, by their places among all of them.
Leaves = dict[int, Array]


class _Plan(NamedTuple):
    structure: Any  # of the head
    cpu_rows: int
    rows: int


@functools.partial(jax.jit, static_argnames="half")
def label_log_probs(head: Callable[[Array], Array], x: Array, labels: Array, half: Any = None) -> Array:
    """`log_softmax(head(x))` at each of the labels [...], and 0 for a negative one.

    `head` is a pytree, such as a `jax.tree_util.Partial`. Its float leaves get gradients. `half` is the
    16-bit type of its product, if it has one.
    """
    # Labelled rows go first, so that the chunks after them can be skipped.
    order = jnp.argsort(labels.ravel() < 0)
    x = x.reshape(-1, x.shape[-1])[order]
    leaves, structure = jax.tree.flatten(head)
    packed = {index: leaf for index, leaf in enumerate(leaves) if not is_float(leaf)}
    dense = {index: leaf for index, leaf in enumerate(leaves) if is_float(leaf)}
    # Devices skip different chunks, so a sum over devices must not be left inside the loop.
    x, ordered, *matched = match_varying(x, labels.ravel()[order], *dense.values())
    fitting = _MOST_LOGITS // jax.eval_shape(lambda: head(x[:ROWS])).shape[-1]
    rows = min(max(fitting - fitting % _FEWEST_ROWS, _FEWEST_ROWS), _MOST_ROWS)
    plan = _Plan(structure, *(min(own, max(len(x), 1)) for own in (rows if half else ROWS, rows)))
    results = _chunks(plan, packed, dict(zip(dense, matched, strict=True)), x, ordered)
    return jnp.zeros_like(results).at[order].set(results, unique_indices=True).reshape(labels.shape)


def _chunk(plan: _Plan, packed: Leaves, dense: Leaves, x: Array, labels: Array) -> Array:
    head = plan.structure.unflatten(leaf for _, leaf in sorted((packed | dense).items()))
    return -jax.vmap(cross_entropy)(head(x), labels)


def _scan(
    plan: _Plan, visit: Callable[..., Any], sums: Leaves, like: Any, labels: Array, *arrays: Array
) -> Any:
    """`visit(labels, *arrays)` on each chunk that has a label, which gives terms of `sums` and rows.

    `like` makes something of the rows' types from the same arguments.
    """

    def step(sums: Leaves, chunk: tuple[Array, ...]) -> tuple[Leaves, Any]:
        def skip() -> Any:
            return jax.tree.map(jnp.zeros_like, (sums, like(*chunk)))

        terms, rows = lax.cond((chunk[0] >= 0).any(), lambda: visit(*chunk), skip)
        return jax.tree.map(jnp.add, sums, terms), rows

    def in_chunks_of(rows: int) -> Any:
        def split(array: Array, fill: int = 0) -> Array:
            widths = [(0, -len(array) % rows)] + [(0, 0)] * (array.ndim - 1)
            return jnp.pad(array, widths, constant_values=fill).reshape(-1, rows, *array.shape[1:])

        totals, results = lax.scan(step, sums, (split(labels, -1), *map(split, arrays)))
        return totals, jax.tree.map(lambda result: lax.collapse(result, 0, 2)[: len(labels)], results)

    if plan.cpu_rows == plan.rows:
        return in_chunks_of(plan.rows)
    return lax.platform_dependent(
        cpu=lambda: in_chunks_of(plan.cpu_rows), default=lambda: in_chunks_of(plan.rows)
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunks(plan: _Plan, packed: Leaves, dense: Leaves, x: Array, labels: Array) -> Array:
    def scores(labels: Array, x: Array) -> tuple[Leaves, Array]:
        return {}, _chunk(plan, packed, dense, x, labels)

    return _scan(plan, scores, {}, lambda _, x: x[:, 0], labels, x)[1]


def _forward(plan: _Plan, packed: Leaves, dense: Leaves, x: Array, labels: Array) -> tuple[Array, Any]:
    """Takes each row's gradient while its logits are at hand, so they are neither kept nor made again."""

    def with_slopes(labels: Array, x: Array) -> tuple[Leaves, tuple[Array, Array]]:
        scores, pull_back = jax.vjp(lambda x: _chunk(plan, packed, dense, x, labels), x)
        return {}, (scores, pull_back(jnp.ones_like(scores))[0])

    scores, slopes = _scan(plan, with_slopes, {}, lambda _, x: (x[:, 0], x), labels, x)[1]
    return scores, (packed, dense, x, labels, slopes)


def _backward(plan: _Plan, saved: Any, g: Array) -> Any:
    """Only the gradient of a dense or adapted head needs the logits again."""
    packed, dense, x, labels, slopes = saved

    def gradients(labels: Array, x: Array, g: Array) -> tuple[Leaves, None]:
        return jax.vjp(lambda dense: _chunk(plan, packed, dense, x, labels), dense)[1](g)[0], None

    sums = jax.tree.map(jnp.zeros_like, dense)
    if dense:
        sums, _ = _scan(plan, gradients, sums, lambda *_: None, labels, x, g)
    return None, sums, slopes * g[..., None], None


_chunks.defvjp(_forward, _backward)
