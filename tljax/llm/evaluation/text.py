"""Perplexity and KL divergence on a text, by llama-perplexity's method."""

import math
import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tljax.llm.data import Example
from tljax.llm.decoding import DAMAGED, Decoder, own_devices, padded
from tljax.llm.model.adapter import Adapter
from tljax.llm.model.config import Config
from tljax.llm.model.forward import Model, logits_of, without_layers
from tljax.llm.model.mesh import replicated
from tljax.llm.model.scoring import label_scores
from tljax.llm.text import Tokenizer
from tljax.llm.text.messages import check_text
from tljax.llm.text.tokenizer import ids_in_parts
from tljax.ops.label_scores import ROWS

_PART = 1 << 16  # characters that are encoded at once
# For each token, the KL and whether both models rank the same token first.
Scores = tuple[np.ndarray, np.ndarray]


def perplexity(
    model: Model,
    tokenizer: Tokenizer,
    text: str,
    context: int = 512,
    *,
    adapter: Adapter | None = None,
    chunks: int | None = None,
) -> float:
    """Cut `text` into at most `chunks` windows of `context` tokens, and score the second half of each."""
    windows = cut_windows(model.config, tokenizer, text, context, chunks)
    *_, last = running_perplexity(model.with_adapter(adapter), windows)
    return last


def cut_windows(
    config: Config, tokenizer: Tokenizer, text: str, context: int, most: int | None
) -> np.ndarray:
    """Token ids [windows, context]. Each window starts with BOS where the model uses one."""
    if not 4 <= context <= config.context_length:
        raise ValueError(
            f"the context must be from 4 to the model's {config.context_length:,}, got {context:,}"
        )
    if most is not None and most < 1:
        raise ValueError(f"chunks must be at least 1, got {most}")
    end, ids = len(check_text(text, "the text")) - text.endswith("\n"), array("i")
    for part in ids_in_parts(tokenizer, (text[i : min(i + _PART, end)] for i in range(0, end, _PART))):
        ids.extend(part)
        if most is not None and len(ids) >= most * context:
            break
    if len(ids) < context:
        raise ValueError(
            f"the text is {len(ids):,} tokens long, less than one context of {context:,}: "
            "give a longer text or a smaller context"
        )
    windows = np.frombuffer(ids, np.int32, len(ids) - len(ids) % context).reshape(-1, context)[:most]
    if tokenizer.adds_bos and tokenizer.bos_id is not None:
        windows[:, 0] = tokenizer.bos_id
    return windows


def running_perplexity(model: Model, windows: np.ndarray) -> Iterator[float]:
    """The perplexity so far, after each window."""
    decoder, total, mask = Decoder(model), 0.0, np.arange(windows.shape[1]) > windows.shape[1] // 2
    for count, window in enumerate(windows, 1):
        total -= summed_log_probs(decoder, [Example(window, mask)])[0]
        mean = total / (count * mask.sum())
        yield math.exp(mean) if mean < math.log(sys.float_info.max) else math.inf


def summed_log_probs(decoder: Decoder, texts: Sequence[Example]) -> list[float]:
    """The log-probability of each text's learned tokens. The decoder may have more rows."""
    spare = [np.zeros(0, np.int32)] * (len(decoder.tokens) - len(texts))
    labels = [np.where(mask, tokens, -1)[1:] for tokens, mask in texts] + spare
    head, totals = without_layers(decoder.model), np.zeros(len(labels))
    for part, hidden in _outputs(decoder, [tokens for tokens, _ in texts] + spare):
        chunk = padded([own[part] for own in labels], hidden.shape[1])
        if (chunk >= 0).any():
            with own_devices(head.mesh):
                totals += np.asarray(_label_scores(head, hidden, chunk), np.float64).sum(-1)
    if np.isnan(totals).any():
        raise ValueError(DAMAGED)
    return totals[: len(texts)].tolist()


def _outputs(decoder: Decoder, texts: Sequence[np.ndarray]) -> Iterator[tuple[slice, Array]]:
    """The features of each chunk of some texts, with the chunk's place in them."""
    decoder.rewind(0)
    for index, hidden in enumerate(decoder.read([tokens.tolist() for tokens in texts])):
        yield slice(index * hidden.shape[1], (index + 1) * hidden.shape[1]), hidden


@jax.jit
def _label_scores(model: Model, hidden: Array, labels: Array) -> Array:
    return replicated(label_scores(model, hidden, labels), model.mesh)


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
    """From both models' features [tokens, width], with a few rows of logits at a time."""
    heads, parts = [without_layers(own) for own in (reference, model)], []
    for first in range(0, len(expected), ROWS):
        rows = [own[first : first + ROWS] for own in (expected, got)]
        whole = [np.pad(own, ((0, ROWS - len(own)), (0, 0))) for own in rows]
        with own_devices(model.mesh or reference.mesh):
            parts.append([np.asarray(own)[: len(rows[0])] for own in divergence(*heads, *whole)])
    kl, agree = map(np.concatenate, zip(*parts, strict=True))
    if np.isnan(kl).any():
        raise ValueError(DAMAGED)
    return kl, agree


def _scored_states(decoder: Decoder, window: np.ndarray) -> np.ndarray:
    states = [
        np.asarray(replicated(hidden, decoder.model.mesh))[0] for _, hidden in _outputs(decoder, [window])
    ]
    return np.concatenate(states)[len(window) // 2 : len(window) - 1]


@jax.jit
def divergence(reference: Model, model: Model, expected: Array, got: Array) -> tuple[Array, Array]:
    """`Scores` from both models' features, with all their logits at once."""
    p, q = jax.nn.log_softmax(logits_of(reference, expected)), jax.nn.log_softmax(logits_of(model, got))
    scores = jnp.maximum((jnp.exp(p) * (p - q)).sum(-1), 0), p.argmax(-1) == q.argmax(-1)
    return replicated(scores, model.mesh or reference.mesh)
