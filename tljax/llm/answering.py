"""How well a model answers the records of a data set."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from tljax import ops
from tljax.llm.data import Example, Examples, Pair, read
from tljax.llm.data.fields import Columns
from tljax.llm.data.sources import Source
from tljax.llm.decoding import Decoder
from tljax.llm.generation import DAMAGED, generate
from tljax.llm.model.head import Head, label_log_probs
from tljax.llm.model.transformer import Model, head_of
from tljax.llm.text import Tokenizer

MAX_LENGTH = 2048
_ROWS = 8
# An answer that is this much longer than the expected one cannot match, and shows what went wrong.
_SPARE_TOKENS = 16


class Answer(NamedTuple):
    """One example's result. The texts and `match` are None where it has no prompt, or is truncated."""

    prompt: str | None
    expected: str | None
    answer: str | None
    match: bool | None
    loss: float
    tokens: int  # that count in the loss
    preferred: bool | None  # for a pair: whether the chosen answer is likelier than the rejected one


class Evaluation(NamedTuple):
    loss: float  # the mean over learned tokens
    exact_match: float | None  # the share of answers that match, if any were asked for
    preferred: float | None  # the share of pairs whose chosen answer is the likelier
    answers: list[Answer]

    @classmethod
    def of(cls, answers: Sequence[Answer]) -> "Evaluation":
        def share(flags: list[bool | None]) -> float | None:
            known = len(flags) - flags.count(None)
            return flags.count(True) / known if known else None

        loss = sum(a.loss * a.tokens for a in answers) / sum(a.tokens for a in answers)
        return cls(
            loss, share([a.match for a in answers]), share([a.preferred for a in answers]), list(answers)
        )


def evaluate(
    model: Model,
    tokenizer: Tokenizer,
    data: Source,
    *,
    columns: Columns | None = None,
    max_length: int = MAX_LENGTH,
) -> Evaluation:
    """The loss on `data`, which is as in `data.read`, and how many greedy answers are the expected ones.

    Of a conversation the last answer is asked for, and of a pair the chosen one. Texts are compared without
    the white space at their ends.
    """
    examples = read(data, tokenizer, min(max_length, model.config.context_length), columns)
    return Evaluation.of(list(answer_each(model, tokenizer, examples)))


def answer_each(model: Model, tokenizer: Tokenizer, examples: Examples) -> Iterator[Answer]:
    """In the order of `examples`."""
    rows = min(_ROWS, len(examples))
    for first in range(0, len(examples), rows):
        items = examples[first : first + rows]
        wanted = [item.chosen if isinstance(item, Pair) else item for item in items]
        scores = _log_probs(model, wanted, rows)
        others = _log_probs(model, [pair.rejected for pair in items], rows) if examples.are_pairs else None
        asked = {i: e for i, e in enumerate(wanted) if _is_question(tokenizer, e, examples.max_length)}
        texts = dict(zip(asked, _greedy(model, tokenizer, list(asked.values()), rows), strict=True))
        for i, example in enumerate(wanted):
            count, preferred = int(example.mask[1:].sum()), others[i] < scores[i] if others else None
            result = Answer(None, None, None, None, -scores[i] / count, count, preferred)
            if i in texts:
                expected, answer = example.answer_text(tokenizer).strip(), texts[i].strip()
                prompt = tokenizer.decode(example.prompt, special=True)
                result = result._replace(
                    prompt=prompt, expected=expected, answer=answer, match=answer == expected
                )
            yield result


def _is_question(tokenizer: Tokenizer, example: Example, max_length: int) -> bool:
    ends = (
        example.answer[-1] in tokenizer.stop_ids or len(example.tokens) < max_length or not example.mask[-1]
    )
    return bool(ends) and len(example.prompt) > tokenizer.adds_bos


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
