"""A step of an embedding model, whose loss joins all the texts of the step.

The texts are embedded first, a micro-batch at a time. The loss then gives each embedding's gradient, which
a second pass carries back to the adapter (gradient caching). So a step's negatives do not depend on its
micro-batches or on the mesh, and its memory does not grow with them.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tljax.llm.data.passages import Match, candidates_of
from tljax.llm.lora.batches import Batch, Packing
from tljax.llm.lora.checkpoint import State
from tljax.llm.lora.losses import ranking_losses
from tljax.llm.lora.trainer import Trainer, placed, to_host
from tljax.llm.model.adapter import Adapter
from tljax.llm.model.forward import Model
from tljax.llm.model.mesh import replicated
from tljax.llm.model.pooling import pooled


class Contest(NamedTuple):
    """Queries, and the candidates among which each is to find its passage."""

    batches: list[Batch]  # of the distinct texts, whose places the next two fields give
    queries: np.ndarray
    candidates: np.ndarray
    targets: np.ndarray  # [queries], among the candidates
    rivals: np.ndarray  # [queries, candidates], true for a query's negatives

    @classmethod
    def of(cls, matches: Sequence[Match], packing: Packing) -> "Contest":
        distinct = {text.key: text for match in matches for text in match.texts}
        texts = sorted(distinct.values(), key=lambda text: len(text.tokens))  # `padded` keeps this order.
        places = {text.key: place for place, text in enumerate(texts)}
        columns = {text.key: column for column, text in enumerate(candidates_of(matches))}
        rivals = np.ones((len(matches), len(columns)), bool)
        for row, match in zip(rivals, matches, strict=True):
            row[[columns[key] for key in columns.keys() & {match.query.key, *match.relevant}]] = False
        return cls(
            list(packing.padded(texts)),
            np.array([places[match.query.key] for match in matches]),
            np.array([places[key] for key in columns]),
            np.array([columns[match.passage.key] for match in matches], np.int32),
            rivals,
        )


class ContrastiveTrainer(Trainer):
    """It takes contests where a `Trainer` takes batches. The loss is the mean over their queries."""

    def __init__(self, model: Model, adapter: Adapter, temperature: float) -> None:
        super().__init__(model, adapter)
        self._temperature = temperature

    def _lowered(self, parameters: Any, batch: Batch, differentiate: bool, remat: bool) -> Any:
        if not differentiate:
            return _embeddings.lower(self.layout, parameters, self.model, batch)
        shape = batch.tokens.shape[0], self.model.config.width
        slopes = jax.ShapeDtypeStruct(shape, np.float32, sharding=self._by_rows)
        return _adapter_gradient.lower(self.layout, remat, parameters, self.model, batch, slopes)

    def _accumulate(
        self, state: State, batches: Iterable[Any], differentiate: bool, scale: float
    ) -> tuple[Any, int]:
        total, gradient, count = 0.0, None, 0
        for contest in batches:
            real = [batch.mask[:, 0] for batch in contest.batches]
            vectors = [
                to_host(self._run(state, batch))[rows]
                for batch, rows in zip(contest.batches, real, strict=True)
            ]
            loss, slopes = _loss_and_slopes(contest, np.concatenate(vectors), self._temperature)
            total, count = total + loss, count + len(contest.queries)
            if not differentiate:
                continue
            parts = np.split(slopes * np.float32(scale), np.cumsum(list(map(len, vectors)))[:-1])
            for batch, part in zip(contest.batches, parts, strict=True):
                term = self._run(state, batch, _with_rows(part, len(batch.tokens)))
                gradient = jax.block_until_ready(term if gradient is None else gradient + term)
        return ((self.replicate(np.array(total, np.float32)), gradient) if differentiate else total), count

    def _run(self, state: State, batch: Batch, *slopes: np.ndarray) -> Array:
        """The batch's embeddings, or given their gradient that of the adapter."""
        program = self.program(shape := batch.tokens.shape, bool(slopes), self.remats(shape))
        return program(state.parameters, self.model, *placed((batch, *slopes), self._by_rows))


def _loss_and_slopes(contest: Contest, vectors: np.ndarray, temperature: float) -> tuple[float, np.ndarray]:
    """The summed loss, and its gradient at each text's embedding. Padding keeps the compiled shapes few."""
    rows, columns = (1 << (count - 1).bit_length() for count in contest.rivals.shape)
    rivals = _with_rows(_with_rows(contest.rivals.T, columns).T, rows)  # A query with none has no loss.
    sides = _with_rows(vectors[contest.queries], rows), _with_rows(vectors[contest.candidates], columns)
    loss, by_side = _summed_with_gradient(sides, _with_rows(contest.targets, rows), rivals, temperature)
    slopes = np.zeros_like(vectors)
    for places, own in zip((contest.queries, contest.candidates), by_side, strict=True):
        np.add.at(slopes, places, np.asarray(own)[: len(places)])
    return float(loss), slopes


def _with_rows(array: np.ndarray, rows: int) -> np.ndarray:
    return np.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1))


@jax.jit
@jax.value_and_grad
def _summed_with_gradient(
    sides: tuple[Array, Array], targets: Array, rivals: Array, temperature: float
) -> Array:
    return ranking_losses(*sides, targets, rivals, temperature).sum()


def _pooled(adapter: Adapter, model: Model, batch: Batch, remat: bool) -> Array:
    """A batch's last column is for labels, and so is empty here."""
    ids = jnp.where(batch.mask, batch.tokens, -1)[:, :-1]
    return pooled(model.with_adapter(adapter), ids, remat=remat)


@functools.partial(jax.jit, static_argnums=0)
def _embeddings(layout: Any, parameters: Array, model: Model, batch: Batch) -> Array:
    return replicated(_pooled(layout.unravel(parameters), model, batch, False), model.mesh)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _adapter_gradient(
    layout: Any, remat: bool, parameters: Array, model: Model, batch: Batch, slopes: Array
) -> Array:
    pull_back = jax.vjp(lambda own: _pooled(layout.unravel(own), model, batch, remat), parameters)[1]
    return replicated(pull_back(slopes)[0], model.mesh)
