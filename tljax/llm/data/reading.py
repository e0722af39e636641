"""From a file or a list of records to token ids and masks."""

import hashlib
import heapq
import itertools
import json
import random
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from tljax._extras import require
from tljax.llm.data.examples import Candidates, Example, Examples
from tljax.llm.data.fields import Columns, check_columns, normal, turn
from tljax.llm.data.forms import Content, Continuations, Dialogue, Preference, Segments, read_record, wanted
from tljax.llm.data.sheets import Records
from tljax.llm.data.sources import PlainText, Source, name_of, records_of
from tljax.llm.text import Tokenizer
from tljax.llm.text.messages import Message, is_learned
from tljax.llm.text.template import shared_length
from tljax.llm.text.tokenizer import ids_in_parts

WINDOW = 512
_CHUNK = 1 << 18  # characters of a plain text that are tokenized at once
# A sample takes a text in parts of so many characters, if it has so many for each token that is wanted.
_PART, _LONG_TEXT = 1 << 13, 32
_MOST_UNUSED = 30
_MANY_TURNS = 32

Encoded = tuple[list[int], list[bool]]


class DataWarning(UserWarning):
    """Records were truncated or left out, or a field was not used. The text is `Examples.summary()`."""


def read(
    source: Source,
    tokenizer: Tokenizer,
    max_length: int | None = None,
    columns: Columns | None = None,
    *,
    context: int | None = None,
    encoding: str | None = None,
    choices: bool = False,
    enough: int | None = None,
) -> Examples:
    """Turn records into examples, each with `tokens` and the `mask` of those to learn.

    Args:
        source: a file (JSON Lines, JSON, CSV, TSV, .xlsx, Parquet or plain text), a list of dicts, or a
            `datasets.Dataset`. Records with `chosen` and `rejected` give pairs of examples.
        tokenizer: the model's own.
        max_length: truncate records to so many tokens, or to `context` if that is less. By default every
            record is kept whole. A plain text is cut into windows of this length, by default 512.
        columns: the names of fields that have no usual name, as in `{"prompt": "Written"}`. `{"notes": ""}`
            leaves a column out, and `{"sheet": "Train"}` chooses a workbook's sheet.
        context: the model's context length. Without `max_length`, a longer record is refused.
        encoding: that of a text file with no byte order mark, if it is not UTF-8.
        choices: also encode each choice of a multiple-choice record as its answer, in `examples.choices`.
        enough: tokenize only a fixed sample from all over the data, with at least so many tokens.

    Raises:
        ValueError: for a record that cannot be read as it was meant, with its file and line.

    Warns:
        DataWarning: if a record was truncated or left out, or a column other than `id` was not used.
    """
    if max_length is not None:
        if not isinstance(max_length, int) or max_length < 2:
            raise ValueError(f"max_length should be a whole number of at least 2, got {max_length!r}")
        max_length = min(max_length, context or max_length)
    examples, (columns, sheet) = Examples(name_of(source), max_length), check_columns(columns)
    reader = _Reader(examples, tokenizer, columns, context, choices)
    records = records_of(source, wanted(columns), sheet, encoding, examples.unused)
    records = records if enough is None else _sample(records, enough)
    with require("tqdm").tqdm(records, "tokenizing", unit="record", leave=False, delay=2) as shown:
        for place, record in shown:
            try:
                reader.add(record)
            except RecursionError:
                raise ValueError(f"{place}: the record is nested too deeply") from None
            except (ValueError, TypeError) as error:
                raise ValueError(f"{place}: {error}") from None
            if enough is not None and reader.credit >= enough and len(examples) > 1:
                break
        else:
            reader.check_columns()
    reader.finish()
    if examples.truncated or examples.skipped or any(normal(name) != "id" for name in examples.unused):
        warnings.warn(examples.summary(), DataWarning, stacklevel=2)
    return examples


def _sample(records: Records, most: int) -> Records:
    """Up to `most` records in a random order. A long plain text counts as its parts."""

    def parts() -> Records:
        for place, record in records:
            if isinstance(record, PlainText) and len(record.text) > _LONG_TEXT * most:
                starts = range(0, len(record.text), _PART)
                yield from ((place, PlainText(record.text[at : at + _PART])) for at in starts)
            else:
                yield place, record

    chance = random.Random(0).random
    return iter(heapq.nsmallest(most, parts(), key=lambda _: chance()))


class _Reader:
    def __init__(
        self, examples: Examples, tokenizer: Tokenizer, columns: Columns, context: int | None, choices: bool
    ) -> None:
        self._examples, self._tokenizer, self._columns, self._context = examples, tokenizer, columns, context
        self._eos = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
        self._digest = hashlib.sha256()
        self.credit = 0  # tokens so far, with at most a window of each record, so that a few cannot suffice
        self._unseen = {normal(name): name for name in columns.values() if name}
        self._has_tried_names, self._wants_choices = False, choices

    def add(self, record: Any) -> None:
        examples = self._examples
        before = examples.token_count
        self._add(record)
        self.credit += min(examples.token_count - before, WINDOW)

    def _add(self, record: Any) -> None:
        examples = self._examples
        examples.records += 1
        if isinstance(record, PlainText):
            self._digest.update(json.dumps(record.text).encode())
            for window in self._windows(record.text):
                examples.add(window)
            return
        content, unused = read_record(record, self._columns)
        is_pair = isinstance(content, Preference | Continuations)
        if examples.records > 1 and examples.are_pairs != is_pair:
            raise ValueError("records with 'chosen' and 'rejected' cannot be mixed with ordinary ones")
        examples.are_pairs = is_pair
        self._digest.update(json.dumps(_said(content)).encode())
        self._add_content(content)
        for key in map(normal, record if self._unseen else ()):
            self._unseen.pop(key, None)
        for key in unused:
            if key not in examples.unused and len(examples.unused) < _MOST_UNUSED:
                examples.unused.append(key)

    def check_columns(self) -> None:
        """Once all records are read."""
        examples = self._examples
        if not examples.records:
            raise ValueError(f"{examples.name} holds no records")
        for name in self._unseen.values():
            raise ValueError(f"{examples.name} has nothing under {name!r}, which `columns` names")

    def finish(self) -> None:
        examples = self._examples
        if not examples:
            raise ValueError(examples.summary())
        examples.digest = self._digest.hexdigest()

    def _add_content(self, content: Content) -> None:
        examples = self._examples
        if isinstance(content, Preference):
            sides = [self._dialogue(side, examples.max_length) for side in content]
            if any(len(side) != 1 for side in sides):
                raise ValueError("with this chat template, each side of a pair should be one answer")
            self._keep(*(side[0] for side in sides))
        elif isinstance(content, Continuations):
            self._keep(*self._after(content.start, content.chosen, content.rejected))
        elif isinstance(content, Segments):
            self._keep(self._segments(content))
        elif isinstance(content, str):
            self._keep(self._text(content))
        else:
            if len(content.messages) > _MANY_TURNS:  # Refuse it before making an example of each answer.
                self._check_length(*self._dialogue(content, 1))
            parts = self._dialogue(content, examples.max_length)
            examples.skipped += not parts
            examples.split += len(parts) > 1
            if len(parts) > 1:
                self._digest.update(b"split")  # A run that had it whole had other steps.
            is_asked = self._wants_choices and content.choices is not None and bool(parts)
            candidates, count = self._candidates(content) if is_asked else None, len(examples)
            for part in parts:
                self._keep(part, is_last=part is parts[-1] and is_asked == bool(candidates))
            if candidates and len(examples) > count and examples.has_last_answer(len(examples) - 1):
                examples.choices[len(examples) - 1] = candidates
            self._note_unused_names(content)

    def _candidates(self, dialogue: Dialogue) -> Candidates | None:
        """None if `max_length` cuts any. The record's reasoning is left out, as it gives the answer away."""
        assert dialogue.choices
        question = dialogue.messages[:-1]
        answers = ([*question, turn("assistant", text)] for text in dialogue.choices.texts)
        sides = [self._dialogue(dialogue._replace(messages=messages), None)[-1] for messages in answers]
        self._check_length(*sides)
        each = [Example(np.array(ids, np.int32), np.array(mask)) for ids, mask in sides]
        start, ends = (
            min(len(own.prompt) for own in each),
            [len(own.prompt) + len(own.answer) for own in each],
        )
        if max(ends) > (self._examples.max_length or max(ends)):
            return None
        rests = [own.tokens[start:end].copy() for own, end in zip(each, ends, strict=True)]
        return Candidates(each[0].tokens[:start], rests, *dialogue.choices)

    def _keep(self, *sides: Encoded, is_last: bool = True) -> None:
        self._check_length(*sides)
        self._examples.add(*sides, is_last=is_last)

    def _check_length(self, *sides: Encoded) -> None:
        length = max((len(ids) for ids, _ in sides), default=0)
        if self._examples.max_length is None and self._context and length > self._context:
            raise ValueError(
                f"the record has {length:,} tokens, and the model's context is {self._context:,}: "
                "shorten it, or pass `max_length` to truncate long records"
            )

    def _note_unused_names(self, dialogue: Dialogue) -> None:
        """Few templates show who spoke. One conversation is enough to tell."""
        nameless = dialogue._replace(messages=list(map(_without_speaker, dialogue.messages)))
        if not self._has_tried_names and nameless != dialogue:
            self._has_tried_names, length = True, self._examples.max_length
            if self._dialogue(dialogue, length) == self._dialogue(nameless, length):
                self._examples.unused.append("a message's name")

    def _dialogue(self, dialogue: Dialogue, max_length: int | None) -> list[Encoded]:
        messages, tools, variables, _ = dialogue
        if self._tokenizer.has_chat_template:
            return self._tokenizer.encode_answers(
                messages, tools=tools, variables=variables, max_length=max_length
            )
        extras: list[str] = [key for m in messages for key in m if key in ("tool_calls", "reasoning_content")]
        extras += ["tools"] * bool(tools) + list(variables or ())
        if extras or [message["role"] for message in messages] != ["user", "assistant"]:
            raise ValueError(
                "this model has no chat template, so it takes only text, or one prompt and its answer"
                + (f" without {extras[0]!r}" if extras else "")
            )
        prompt, answer = (message["content"] for message in messages)
        return self._after(prompt, prompt + answer) if is_learned(messages[1]) else []

    def _after(self, start: str, *texts: str) -> list[Encoded]:
        """Texts that begin with `start`, of which the rest and an end token are learned."""
        prompt, encoded = (
            self._tokenizer.encode(start),
            [self._tokenizer.encode(t) + self._eos for t in texts],
        )
        given = min(shared_length(prompt, ids) for ids in encoded)
        return [(ids, [index >= given for index in range(len(ids))]) for ids in encoded]

    def _text(self, text: str) -> Encoded:
        """A text that has been through a chat template keeps its control tokens, and its own end."""
        tokenizer = self._tokenizer
        ids = tokenizer.encode(text, special=True)
        trimmed = ids if text == text.rstrip() else tokenizer.encode(text.rstrip(), special=True)
        if not text or not (trimmed and trimmed[-1] in tokenizer.stop_ids):
            ids += self._eos
        return ids, [bool(text) and index >= tokenizer.adds_bos for index in range(len(ids))]

    def _segments(self, segments: Segments) -> Encoded:
        """As in axolotl, each is encoded alone and no end token is added."""
        ids: list[int] = []
        mask: list[bool] = []
        for text, learned in segments.parts:
            part = self._tokenizer.encode(text, special=True, bos=self._tokenizer.adds_bos and not ids)
            ids += part
            mask += [learned] * len(part)
        return ids, mask

    def _windows(self, text: str) -> Iterator[Encoded]:
        """Each starts with BOS or with the last token of the one before, so each token is learned once."""
        length = self._examples.max_length or min(WINDOW, self._context or WINDOW)
        first = self._tokenizer.encode("")

        def window(ids: list[int]) -> Encoded:
            return first + ids[len(first) :], [True] * len(ids)

        chunks = (text[at : at + _CHUNK] for at in range(0, len(text), _CHUNK))
        ids: list[int] = []
        for part in itertools.chain(ids_in_parts(self._tokenizer, chunks), [self._eos]):
            ids += part
            starts = range(0, len(ids) - length + 1, length - 1)
            yield from (window(ids[start : start + length]) for start in starts)
            del ids[: len(starts) * (length - 1)]
        if len(ids) > 1:
            yield window(ids)


def _said(content: Content) -> Any:
    """What the digest covers. Checkpoints hold it, so it must not change for a record that reads the same."""
    if isinstance(content, Preference):
        return {"chosen": _said(content.chosen), "rejected": _said(content.rejected)}
    if not isinstance(content, Dialogue):
        return content
    messages = list(map(_without_speaker, content.messages))
    return [messages, content.tools, content.variables] if content.tools or content.variables else messages


def _without_speaker(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "name" or message["role"] == "tool"}
