"""Multiple choice: which of a record's answers the model finds likeliest."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tljax.llm.data import Example, Examples
from tljax.llm.data.examples import Candidates
from tljax.llm.evaluation.likelihood import Request, score_all
from tljax.llm.model.forward import Model

_RECORDS = 256  # that are scored together, and so can share the reading of a prefix


class Pick(NamedTuple):
    log_probs: list[float]  # of each choice, with the token that ends it
    likeliest: int
    likeliest_by_length: int  # by log-probability over characters, as in lm-eval's acc_norm
    learned: float  # the log-probability of the tokens that training would learn


def picks(model: Model, examples: Examples) -> Iterator[Pick]:
    """For each example that has choices, in order."""
    indices = list(examples.choices)
    for first in range(0, len(indices), _RECORDS):
        block = [(examples.choices[at], examples[at]) for at in indices[first : first + _RECORDS]]
        # The right choice is usually all that is learned, and equal requests are scored once.
        asked = [(_each_choice(choices), _learned_runs(example)) for choices, example in block]
        scores = iter(score_all(model, [request for each, runs in asked for request in each + runs]))
        for (choices, _), (each, runs) in zip(block, asked, strict=True):
            log_probs, learned = ([next(scores).log_prob for _ in own] for own in (each, runs))
            by_length = np.divide(log_probs, [len(text) for text in choices.texts])
            yield Pick(log_probs, int(np.argmax(log_probs)), int(np.argmax(by_length)), sum(learned))


def standard_error(flags: Sequence[bool]) -> float:
    """Of the share that is true, from the sample's variance. One flag gives NaN."""
    share = sum(flags) / len(flags)
    return math.sqrt(share * (1 - share) / (len(flags) - 1)) if len(flags) > 1 else math.nan


def _each_choice(choices: Candidates) -> list[Request]:
    prompt = tuple(choices.prompt.tolist())
    return [Request(prompt, tuple(answer.tolist())) for answer in choices.answers]


def _learned_runs(example: Example) -> list[Request]:
    ids = tuple(example.tokens.tolist())
    edges = 1 + np.flatnonzero(np.diff(example.mask[1:], prepend=False, append=False))
    return [Request(ids[:start], ids[start:end]) for start, end in edges.reshape(-1, 2).tolist()]
