"""How well a model answers the records of a data set."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from tljax import ops
from tljax.llm.data import Columns, Example, Examples, Pair, Source, read
from tljax.llm.decoding import Decoder
from tljax.llm.generation import DAMAGED, generate
from tljax.llm.model.head import Head, label_log_probs
from tljax.llm.model.transformer import Model, head_of
from tljax.llm.text import Tokenizer

_ROWS = 8
_BATCH_TOKENS = 16_384  # A batch of long records has fewer rows, so that its KV cache stays small.
# An answer that is this much longer than the expected one cannot match, and shows what went wrong.
_SPARE_TOKENS = 16
UNSCORED = "records are not scored for exact match: they have no prompt, or their last answer is truncated"


class Answer(NamedTuple):
    """One example's result. The texts and `match` are None unless its record's last answer was asked for."""

    prompt: str | None
    expected: str | None
    answer: str | None
    match: bool | None
    loss: float
    tokens: int  # that count in the loss
    preferred: bool | None  # for a whole pair: whether the chosen answer is likelier than the rejected one


class Evaluation(NamedTuple):
    """What `evaluate` found.

    Attributes:
        loss: the mean cross-entropy of the tokens that training would learn.
        exact_match: the share of answers that match, or None if none was asked for.
        preferred: the share of pairs whose chosen answer is the likelier, or None.
        answers: the result of each example, in order.
        unscored: how many records are missing from `exact_match`, having no prompt or no whole last answer.
        summary: one line on what was read, truncated, left out, not used and not scored.
    """

    loss: float
    exact_match: float | None
    preferred: float | None
    answers: list[Answer]
    unscored: int
    summary: str

    @classmethod
    def of(cls, examples: Examples, answers: Sequence[Answer]) -> "Evaluation":
        def share(flags: list[bool | None]) -> float | None:
            known = len(flags) - flags.count(None)
            return flags.count(True) / known if known else None

        loss = sum(a.loss * a.tokens for a in answers) / sum(a.tokens for a in answers)
        matches, summary = [a.match for a in answers], examples.summary()
        if unscored := examples.records - (len(matches) - matches.count(None)):
            summary += f"; {unscored:,} of {examples.records:,} {UNSCORED}"
        return cls(
            loss, share(matches), share([a.preferred for a in answers]), list(answers), unscored, summary
        )


def evaluate(
    model: Model,
    tokenizer: Tokenizer,
    data: Source,
    *,
    columns: Columns | None = None,
    max_length: int | None = None,
    encoding: str | None = None,
) -> Evaluation:
    """The loss on `data`, and how many greedy answers are the expected ones.

    `data`, `columns`, `max_length` and `encoding` are as in `data.read`, which warns of what it leaves out.
    Records are kept whole by default, and one that is longer than the model's context is refused.

    Of a conversation the last answer is asked for, and of a pair the chosen one. Texts are compared without
    the white space at their ends. A record whose last answer is cut by `max_length` is not scored.
    """
    examples = read(
        data, tokenizer, max_length, columns, context=model.config.context_length, encoding=encoding
    )
    return Evaluation.of(examples, list(answer_each(model, tokenizer, examples)))


def answer_each(model: Model, tokenizer: Tokenizer, examples: Examples) -> Iterator[Answer]:
    """In the order of `examples`."""
    for indices, rows in _batches(examples):
        items, whole = [examples[at] for at in indices], list(map(examples.has_last_answer, indices))
        wanted = [item.chosen if isinstance(item, Pair) else item for item in items]
        scores = _log_probs(model, wanted, rows)
        others = _log_probs(model, [pair.rejected for pair in items], rows) if examples.are_pairs else None
        asked = {i: e for i, e in enumerate(wanted) if whole[i] and len(e.prompt) > tokenizer.adds_bos}
        texts = dict(zip(asked, _greedy(model, tokenizer, list(asked.values()), rows), strict=True))
        for i, example in enumerate(wanted):
            count = int(example.mask[1:].sum())
            preferred = others[i] < scores[i] if others and whole[i] else None
            result = Answer(None, None, None, None, -scores[i] / count, count, preferred)
            if i in texts:
                expected, answer = example.answer_text(tokenizer).strip(), texts[i].strip()
                prompt = tokenizer.decode(example.prompt, special=True)
                result = result._replace(
                    prompt=prompt, expected=expected, answer=answer, match=answer == expected
                )
            yield result


def _batches(examples: Examples) -> Iterator[tuple[range, int]]:
    """Each batch's examples and its count of rows, of which there are few, since each is compiled."""
    for first in range(0, len(examples), _ROWS):
        indices, rows = range(len(examples))[first : first + _ROWS], min(_ROWS, len(examples))
        sides = (side for at in indices for side in (examples[at] if examples.are_pairs else [examples[at]]))
        longest = max(len(side.tokens) for side in sides)
        while rows > 1 and rows * longest > _BATCH_TOKENS:
            rows //= 2
        yield from ((indices[at : at + rows], rows) for at in range(0, len(indices), rows))


def _greedy(model: Model, tokenizer: Tokenizer, examples: list[Example], rows: int) -> list[str]:
    if not examples:
        return []
    # A full batch has the shape that is compiled already.
    prompts = [example.prompt for example in examples] + [examples[0].prompt] * (rows - len(examples))
    most = max(len(example.answer) for example in examples) + _SPARE_TOKENS
    return generate(model, tokenizer, prompts, temp=0, repeat_penalty=1, max_tokens=most)[: len(examples)]  # type: ignore[arg-type, return-value]


def _log_probs(model: Model, examples: list[Example], rows: int) -> list[float]:
    """Of each one's learned tokens. It runs the programs that generation does, and so compiles little."""
    decoder, spare = Decoder(model, rows), [[]] * (rows - len(examples))  # type: ignore[var-annotated]
    labels = [np.where(example.mask, example.tokens, -1)[1:] for example in examples]
    totals, first = np.zeros(rows), 0
    for hidden in decoder.read([example.tokens[:-1].tolist() for example in examples] + spare):
        chunk = np.full(hidden.shape[:2], -1, np.int32)
        for row, own in zip(chunk, labels, strict=False):
            row[: len(own[first : first + len(row)])] = own[first : first + len(row)]
        totals += np.asarray(_scores(head_of(model), model.norm, model.config.norm_eps, hidden, chunk)).sum(
            -1
        )
        first += hidden.shape[1]
    if np.isnan(totals[: len(examples)]).any():
        raise ValueError(DAMAGED)
    return totals.tolist()


@functools.partial(jax.jit, static_argnames="eps")
def _scores(head: Head, norm: Array, eps: float, hidden: Array, labels: Array) -> Array:
    return label_log_probs(head, ops.rms_norm(hidden, norm, eps), labels)
