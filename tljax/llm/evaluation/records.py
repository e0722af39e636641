"""Figures for a model on records: the loss, exact match, and accuracy on multiple choice."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tljax.llm.data import Columns, Example, Examples, Pair, Source, read
from tljax.llm.data.passages import Matches, read_matches
from tljax.llm.decoding import Decoder, rows_for
from tljax.llm.evaluation.choices import picks, standard_error
from tljax.llm.evaluation.retrieval import Retrieval, retrieve
from tljax.llm.evaluation.text import summed_log_probs
from tljax.llm.generation import generate
from tljax.llm.model.config import Config
from tljax.llm.model.forward import Model
from tljax.llm.text import Tokenizer

_BATCH_ROWS = 8
_BATCH_TOKENS = 16_384  # A batch of long records has fewer rows, so that its KV cache stays small.
# An answer that is this much longer than the expected one cannot match, and shows what went wrong.
_SPARE_TOKENS = 16
UNSCORED = "records are not scored for their answer: they have no prompt, or their last answer is truncated"


class Answer(NamedTuple):
    """One example's result. The texts are None unless its record's last answer was asked for.

    With choices, `answer` is the likeliest one, and `correct` takes the place of `match`.
    """

    prompt: str | None
    expected: str | None
    answer: str | None
    match: bool | None
    loss: float
    tokens: int  # that count in the loss
    preferred: bool | None  # for a whole pair: whether the chosen answer is likelier than the rejected one
    correct: bool | None = None
    correct_by_length: bool | None = None
    choices: dict[str, float] | None = None  # the log-probability of each


class Evaluation(NamedTuple):
    """What `evaluate` found.

    Attributes:
        loss: the mean cross-entropy of the tokens that training would learn.
        exact_match: the share of answers that match, or None if none was asked for.
        preferred: the share of pairs whose chosen answer is the likelier, or None.
        answers: the result of each example, in order.
        unscored: how many records count in neither share, having no prompt or no whole last answer.
        summary: one line on what was read, truncated, left out, not used and not scored.
        accuracy: of the records with choices, the share whose likeliest choice is right, or None.
        accuracy_by_length: the same, with each log-probability divided by its choice's characters.
        accuracy_error, accuracy_by_length_error: their standard errors.
    """

    loss: float
    exact_match: float | None
    preferred: float | None
    answers: list[Answer]
    unscored: int
    summary: str
    accuracy: float | None = None
    accuracy_error: float | None = None
    accuracy_by_length: float | None = None
    accuracy_by_length_error: float | None = None

    @classmethod
    def of(cls, examples: Examples, answers: Sequence[Answer]) -> "Evaluation":
        def known(field: str) -> list[bool]:
            return [flag for answer in answers if (flag := getattr(answer, field)) is not None]

        def share(field: str) -> float | None:
            return sum(flags) / len(flags) if (flags := known(field)) else None

        def with_error(field: str) -> tuple[float | None, float | None]:
            return share(field), standard_error(flags) if (flags := known(field)) else None

        loss = sum(a.loss * a.tokens for a in answers) / sum(a.tokens for a in answers)
        summary, accuracies = examples.summary(), (*with_error("correct"), *with_error("correct_by_length"))
        if unscored := examples.records - len(known("match")) - len(known("correct")):
            summary += f"; {unscored:,} of {examples.records:,} {UNSCORED}"
        return cls(loss, share("match"), share("preferred"), list(answers), unscored, summary, *accuracies)


def evaluate(
    model: Model,
    tokenizer: Tokenizer,
    data: Source,
    *,
    columns: Columns | None = None,
    max_length: int | None = None,
    encoding: str | None = None,
    query_prefix: str | None = None,
    passage_prefix: str | None = None,
) -> Evaluation | Retrieval:
    """The loss on `data`, and how many greedy answers are the expected ones.

    `data`, `columns`, `max_length` and `encoding` are as in `data.read`, which warns of what it leaves out.
    Records are kept whole by default, and one that is longer than the model's context is refused.

    Of a conversation the last answer is asked for, and of a pair the chosen one. Texts are compared without
    the white space at their ends. A record whose last answer is cut by `max_length` is not scored.

    For a record with choices nothing is generated: the answer is the choice that the model finds likeliest.

    An embedding model takes queries and their passages, each after its prefix, and gives a `Retrieval`.
    """
    prefixes = {"query_prefix": query_prefix, "passage_prefix": passage_prefix}
    examples = read_for(model.config, tokenizer, data, max_length, columns, encoding, prefixes)
    if isinstance(examples, Matches):
        return retrieve(model, examples)
    return Evaluation.of(examples, list(answer_each(model, tokenizer, examples)))


def read_for(
    config: Config,
    tokenizer: Tokenizer,
    data: Source,
    max_length: int | None,
    columns: Columns | None,
    encoding: str | None,
    prefixes: dict[str, str | None],
) -> Examples | Matches:
    """The records, in the form that this kind of model is evaluated on."""
    how: dict[str, Any] = {"context": config.context_length, "encoding": encoding}
    if config.embeds:
        how.update(prefixes)
        return read_matches(data, tokenizer, max_length, columns, **how)
    for name, prefix in prefixes.items():
        if prefix is not None:
            raise ValueError(f"`{name}` is for an embedding model, but this one predicts tokens")
    return read(data, tokenizer, max_length, columns, **how, choices=True)


def answer_each(model: Model, tokenizer: Tokenizer, examples: Examples) -> Iterator[Answer]:
    """In the order of `examples`."""
    chosen, generated = _chosen(model, tokenizer, examples), _generated(model, tokenizer, examples)
    return (next(chosen if at in examples.choices else generated) for at in range(len(examples)))


def _chosen(model: Model, tokenizer: Tokenizer, examples: Examples) -> Iterator[Answer]:
    for (at, choices), pick in zip(examples.choices.items(), picks(model, examples), strict=True):
        texts, count = choices.texts, int(examples[at].mask[1:].sum())
        yield Answer(
            prompt=tokenizer.decode(choices.prompt, special=True),
            expected=texts[choices.right],
            answer=texts[pick.likeliest],
            match=None,
            loss=-pick.learned / count,
            tokens=count,
            preferred=None,
            correct=pick.likeliest == choices.right,
            correct_by_length=pick.likeliest_by_length == choices.right,
            choices=dict(zip(texts, pick.log_probs, strict=True)),
        )


def _generated(model: Model, tokenizer: Tokenizer, examples: Examples) -> Iterator[Answer]:
    for indices in _batches(examples):
        rows = rows_for(model, len(indices))
        items, whole = [examples[at] for at in indices], list(map(examples.has_last_answer, indices))
        wanted = [item.chosen if isinstance(item, Pair) else item for item in items]
        scores = summed_log_probs(Decoder(model, rows), wanted)
        rejected = [item.rejected for item in items if isinstance(item, Pair)]
        others = summed_log_probs(Decoder(model, rows), rejected) if rejected else None
        asked = {i: e for i, e in enumerate(wanted) if whole[i] and len(e.prompt) > tokenizer.adds_bos}
        texts = dict(zip(asked, _greedy(model, tokenizer, list(asked.values())), strict=True))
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


def _batches(examples: Examples) -> Iterator[list[int]]:
    """Of the examples without choices."""
    others = [at for at in range(len(examples)) if at not in examples.choices]
    for first in range(0, len(others), _BATCH_ROWS):
        indices, rows = others[first : first + _BATCH_ROWS], _BATCH_ROWS
        sides = (side for at in indices for side in (examples[at] if examples.are_pairs else [examples[at]]))
        longest = max(len(side.tokens) for side in sides)
        while rows > 1 and rows * longest > _BATCH_TOKENS:
            rows //= 2
        yield from (indices[at : at + rows] for at in range(0, len(indices), rows))


def _greedy(model: Model, tokenizer: Tokenizer, examples: list[Example]) -> list[str]:
    prompts: Any = [example.prompt for example in examples]
    most = max((len(example.answer) for example in examples), default=0) + _SPARE_TOKENS
    return generate(model, tokenizer, prompts, temp=0, repeat_penalty=1, max_tokens=most, details=False)
