"""From a file or a list of records to examples."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from tljax._extras import require
from tljax.llm.data import encoding
from tljax.llm.data.examples import Examples
from tljax.llm.data.fields import Columns, check_columns, normal
from tljax.llm.data.forms import Content, Dialogue, Preference, Segments, read_record
from tljax.llm.data.sources import PlainText, Source, name_of, records_of
from tljax.llm.text import Tokenizer

WINDOW = 512
_MOST_UNUSED = 30


def read(
    source: Source,
    tokenizer: Tokenizer,
    max_length: int | None = None,
    columns: Columns | None = None,
    *,
    context: int | None = None,
    encoding: str | None = None,
) -> Examples:
    """The examples, each with `tokens` and `mask`, in a file, a list of dicts or a `datasets.Dataset`.

    Every record is kept whole, and one of more than `context` tokens is refused. With `max_length`, which is
    capped at `context`, longer records are truncated. A plain text is cut into windows of `max_length`, or
    else of 512 tokens. `columns` names fields that have no usual name, as in `{"prompt": "question"}`.
    """
    if max_length is not None:
        if not isinstance(max_length, int) or max_length < 2:
            raise ValueError(f"max_length should be a whole number of at least 2, got {max_length!r}")
        max_length = min(max_length, context or max_length)
    reader = _Reader(Examples(name_of(source), max_length), tokenizer, check_columns(columns), context)
    records = records_of(source, reader.columns, encoding)
    with require("tqdm").tqdm(records, "tokenizing", unit="record", leave=False, delay=2) as shown:
        for place, record in shown:
            if isinstance(record, PlainText):
                reader.add_plain_text(record.chunks)
                continue
            try:
                reader.add_record(record)
            except RecursionError:
                raise ValueError(f"{place}: the record is nested too deeply") from None
            except (ValueError, TypeError) as error:
                raise ValueError(f"{place}: {error}") from None
    return reader.finished()


class _Reader:
    def __init__(
        self, examples: Examples, tokenizer: Tokenizer, columns: Columns, context: int | None
    ) -> None:
        self.columns, self._context = columns, context
        self._examples, self._tokenizer = examples, tokenizer
        self._digest, self._records = hashlib.sha256(), 0
        self._unseen = {normal(name): name for name in columns.values() if name}
        self._has_tried_names = False

    def add_plain_text(self, chunks: Iterator[str]) -> None:
        def digested() -> Iterator[str]:
            self._digest.update(b'"')
            for chunk in chunks:
                self._digest.update(json.dumps(chunk)[1:-1].encode())
                yield chunk
            self._digest.update(b'"')

        self._records += 1
        length = self._examples.max_length or min(WINDOW, self._context or WINDOW)
        for window in encoding.encode_windows(self._tokenizer, digested(), length):
            self._examples.add(window)

    def add_record(self, record: Any) -> None:
        examples = self._examples
        content, unused = read_record(record, self.columns)
        if self._records and examples.are_pairs != isinstance(content, Preference):
            raise ValueError("records with 'chosen' and 'rejected' cannot be mixed with ordinary ones")
        examples.are_pairs = isinstance(content, Preference)
        self._records += 1
        self._digest.update(json.dumps(_said(content)).encode())
        self._encode(content)
        if self._unseen:
            seen = set(map(normal, record))
            self._unseen = {key: name for key, name in self._unseen.items() if key not in seen}
        for key in unused:
            if key not in examples.unused and len(examples.unused) < _MOST_UNUSED:
                examples.unused.append(key)

    def finished(self) -> Examples:
        examples = self._examples
        if not self._records:
            raise ValueError(f"{examples.name} holds no records")
        for name in self._unseen.values():
            raise ValueError(f"{examples.name} has nothing under {name!r}, which `columns` names")
        if not examples:
            raise ValueError(examples.summary())
        examples.digest = self._digest.hexdigest()
        return examples

    def _encode(self, content: Content) -> None:
        examples, tokenizer = self._examples, self._tokenizer
        if isinstance(content, Preference) and content.chosen == content.rejected:
            examples.skipped += 1
        elif isinstance(content, Preference):
            sides = [encoding.encode_dialogue(tokenizer, side, examples.max_length) for side in content]
            if any(len(side) != 1 for side in sides):
                raise ValueError("with this chat template, each side of a pair should be one answer")
            self._add(*(side[0] for side in sides))
        elif isinstance(content, Segments):
            self._add(encoding.encode_segments(tokenizer, content))
        elif isinstance(content, str):
            self._add(encoding.encode_text(tokenizer, content))
        else:
            parts = encoding.encode_dialogue(tokenizer, content, examples.max_length)
            examples.skipped += not parts
            examples.split += len(parts) > 1
            if len(parts) > 1:
                self._digest.update(b"split")  # A run that had it whole had other steps.
            for part in parts:
                self._add(part)
            self._note_unused_names(content)

    def _add(self, *sides: encoding.Encoded) -> None:
        length = max(len(ids) for ids, _ in sides)
        if self._examples.max_length is None and self._context and length > self._context:
            raise ValueError(
                f"the record has {length:,} tokens, and the model's context is {self._context:,}: "
                "shorten it, or pass `max_length` to truncate long records"
            )
        self._examples.add(*sides)

    def _note_unused_names(self, dialogue: Dialogue) -> None:
        """Few templates show who spoke. One conversation is enough to tell."""
        if self._has_tried_names or not any(_has_speaker(message) for message in dialogue.messages):
            return
        self._has_tried_names, length = True, self._examples.max_length
        both = (dialogue, dialogue._replace(messages=list(map(_without_speaker, dialogue.messages))))
        named, nameless = (encoding.encode_dialogue(self._tokenizer, each, length) for each in both)
        if named == nameless:
            self._examples.unused.append("a message's name")


def _said(content: Content) -> Any:
    """What the digest covers. Checkpoints hold it, so that of a text or of plain messages must not change."""
    if isinstance(content, Preference):
        return {"chosen": _said(content.chosen), "rejected": _said(content.rejected)}
    if not isinstance(content, Dialogue):
        return content
    messages = list(map(_without_speaker, content.messages))
    return [messages, content.tools, content.variables] if content.tools or content.variables else messages


def _has_speaker(message: Mapping[str, Any]) -> bool:
    return "name" in message and message["role"] != "tool"


def _without_speaker(message: dict[str, Any]) -> dict[str, Any]:
    return (
        {key: value for key, value in message.items() if key != "name"} if _has_speaker(message) else message
    )
