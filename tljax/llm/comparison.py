"""How far one model's predictions are from another's, by llama-perplexity's method."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tljax.llm.decoding import Decoder
from tljax.llm.evaluation import cut_windows
from tljax.llm.generation import DAMAGED
from tljax.llm.model.forward import mode_of
from tljax.llm.model.head import ROWS
from tljax.llm.model.linear import Mode
from tljax.llm.model.transformer import Model
from tljax.llm.text import Tokenizer

# For each token, the KL and whether both models rank the same token first.
Scores = tuple[np.ndarray, np.ndarray]


class Comparison(NamedTuple):
    """The KL divergence of a model's predictions from the reference's, in nats a token."""

    kl: float  # the mean
    top1: float  # the share of tokens where both rank the same token first
    kl_error: float  # the standard error of the mean
    kl_median: float
    kl_99: float  # the 99th percentile
    kl_max: float
    tokens: int

    @classmethod
    def of(cls, scores: Iterable[Scores]) -> "Comparison":
        kl, agree = (np.concatenate(own).astype(np.float64) for own in zip(*scores, strict=True))
        figures = (
            kl.mean(),
            agree.mean(),
            kl.std() / max(len(kl) - 1, 1) ** 0.5,
            *np.percentile(kl, [50, 99, 100]),
        )
        return cls(*map(float, figures), tokens=len(kl))  # type: ignore[arg-type, misc]


def compare(
    reference: Model,
    model: Model,
    tokenizer: Tokenizer,
    text: str,
    context: int = 512,
    *,
    chunks: int | None = None,
) -> Comparison:
    """Cut `text` into at most `chunks` windows of `context` tokens, and compare the second half of each."""
    shorter = min(reference.config, model.config, key=lambda config: config.context_length)
    return Comparison.of(
        window_scores(reference, model, cut_windows(shorter, tokenizer, text, context, chunks))
    )


def window_scores(reference: Model, model: Model, windows: np.ndarray) -> Iterator[Scores]:
    if (sizes := (reference.config.vocab_size, model.config.vocab_size))[0] != sizes[1]:
        raise ValueError(f"the models have different vocabularies, of {sizes[0]:,} and {sizes[1]:,} tokens")
    decoders = Decoder(reference), Decoder(model)
    for window in windows:
        yield compare_states(reference, model, *(_scored_states(decoder, window) for decoder in decoders))


def compare_states(reference: Model, model: Model, expected: np.ndarray, got: np.ndarray) -> Scores:
    """From the last layers' outputs [tokens, width], with a few rows of logits at a time."""
    heads, parts = [replace(own, layers=(), hooks={}) for own in (reference, model)], []
    for first in range(0, len(expected), ROWS):
        rows = [own[first : first + ROWS] for own in (expected, got)]
        padded = [np.pad(own, ((0, ROWS - len(own)), (0, 0))) for own in rows]
        parts.append([np.asarray(own)[: len(rows[0])] for own in _scores(mode_of(model), *heads, *padded)])
    kl, agree = map(np.concatenate, zip(*parts, strict=True))
    if np.isnan(kl).any():
        raise ValueError(DAMAGED)
    return kl, agree


def _scored_states(decoder: Decoder, window: np.ndarray) -> np.ndarray:
    decoder.rewind(0)
    decoder.make_room(len(window))
    states = [np.asarray(hidden)[0] for hidden in decoder.read([window[:-1].tolist()])]
    return np.concatenate(states)[len(window) // 2 : len(window) - 1]


@functools.partial(jax.jit, static_argnums=0)
def _scores(_: Mode, reference: Model, model: Model, expected: Array, got: Array) -> tuple[Array, Array]:
    p, q = jax.nn.log_softmax(reference.logits(expected)), jax.nn.log_softmax(model.logits(got))
    return jnp.maximum((jnp.exp(p) * (p - q)).sum(-1), 0), p.argmax(-1) == q.argmax(-1)
