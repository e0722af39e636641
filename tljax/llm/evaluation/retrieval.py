"""How well an embedding model finds each query's passages among all those of a data set."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tljax.llm.data.passages import Matches, Text, candidates_of
from tljax.llm.embedding import embed_ids
from tljax.llm.model.forward import Model

_CUTS = (1, 5, 10)
_MOST_SIMILARITIES = 1 << 24  # that exist at once


class Found(NamedTuple):
    """One query's result."""

    query: str
    nearest: str  # the passage that is ranked first
    ranks: list[int]  # of the query's own passages, from 1 and in order


class Retrieval(NamedTuple):
    """What `evaluate` found for an embedding model.

    Attributes:
        recall: for k of 1, 5 and 10, the mean share of a query's passages that are among its k nearest.
        mrr: the mean reciprocal rank of a query's nearest own passage.
        answers: the result of each distinct query, in order.
        summary: one line on what was read, truncated and not used.
    """

    recall: dict[int, float]
    mrr: float
    answers: list[Found]
    summary: str


def retrieve(model: Model, matches: Matches) -> Retrieval:
    """A wrong passage wins a tie, so that a model that cannot tell texts apart finds nothing."""
    asked, passages = list({match.query.key: match for match in matches}.values()), candidates_of(matches)
    places = {text.key: place for place, text in enumerate(passages)}
    queries, vectors = _embedded(model, [match.query for match in asked]), _embedded(model, passages)
    answers, block = [], max(_MOST_SIMILARITIES // len(passages), 1)
    for first in range(0, len(asked), block):
        part = slice(first, first + block)
        for (query, _, _, relevant), similarities in zip(asked[part], queries[part] @ vectors.T, strict=True):
            if query.key in places and query.key not in relevant:  # It is another query's passage.
                similarities[places[query.key]] = -np.inf
            own = [places[key] for key in relevant]
            right, wrong = np.sort(similarities[own])[::-1], np.delete(similarities, own)
            ranks = [int((wrong >= value).sum()) + rank for rank, value in enumerate(right, 1)]
            nearest = passages[similarities.argmax()]
            answers.append(Found(matches.spellings[query.key], matches.spellings[nearest.key], ranks))
    recall = {k: float(np.mean([np.less_equal(own.ranks, k).mean() for own in answers])) for k in _CUTS}
    return Retrieval(
        recall, float(np.mean([1 / own.ranks[0] for own in answers])), answers, matches.summary()
    )


def _embedded(model: Model, texts: Sequence[Text]) -> np.ndarray:
    return embed_ids(model, [text.tokens.tolist() for text in texts])
