"""Queries and their passages, as the ids that an embedding model reads."""

import hashlib
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tljax._extras import require
from tljax.llm.data.fields import (
    STRINGS,
    Columns,
    Wanted,
    as_structure,
    as_text,
    check_columns,
    is_blank,
    normal,
)
from tljax.llm.data.reading import DataWarning
from tljax.llm.data.sources import PlainText, Source, name_of, records_of
from tljax.llm.embedding import text_ids
from tljax.llm.text import Tokenizer

# Each field's other names. Negatives may also be numbered, as in negative_1.
NAMES = {
    "query": ("anchor", "question", "prompt", "sentence1"),
    "passage": (
        *("positive", "positives", "pos", "positive_passages", "document", "context", "text"),
        *("answer", "completion", "response", "sentence2"),
    ),
    "negative": ("negatives", "neg", "hard_negative", "hard_negatives", "negative_passages"),
}
_FIELD_OF = {name: field for field, others in NAMES.items() for name in (field, *others)}
_NUMBERED = re.compile(r"(negative)_?\d+")
_GRADES = ("label", "score", "relevance", "similarity", "is_duplicate")
_NEEDS, _NAMING = "a query and a passage", "query=NAME,passage=NAME"
_MOST_UNUSED = 30


class Text(NamedTuple):
    tokens: np.ndarray
    key: int  # the same for texts of one data set that have the same tokens

    @property
    def mask(self) -> np.ndarray:
        return np.ones(len(self.tokens), bool)


class Match(NamedTuple):
    """A query, a passage that answers it, and any that are known not to."""

    query: Text
    passage: Text
    negatives: tuple[Text, ...]
    relevant: set[int]  # the keys of all the passages that the data set gives this query

    @property
    def texts(self) -> tuple[Text, ...]:
        return self.query, self.passage, *self.negatives


class Matches(list[Match]):
    """A data set. `spellings` has each text as it was first written, by its key."""

    def __init__(self, name: str, max_length: int | None) -> None:
        self.name, self.max_length, self.digest, self.truncated = name, max_length, "", 0
        self.unused: list[str] = []
        self.spellings: list[str] = []

    def summary(self) -> str:
        queries, passages = {match.query.key for match in self}, len(candidates_of(self))
        parts = [f"{self.name}: {len(self):,} pairs, with {len(queries):,} queries and {passages:,} passages"]
        if negatives := sum(len(match.negatives) for match in self):
            parts.append(f"{negatives:,} hard negatives")
        if self.truncated:
            parts.append(
                f"{self.truncated:,} texts truncated to {self.max_length:,} tokens (see `max_length`)"
            )
        if self.unused:
            parts.append(f"not used: {', '.join(self.unused)}")
        return "; ".join(parts)


def candidates_of(matches: Sequence[Match]) -> list[Text]:
    """Their passages and negatives, each once."""
    return list({text.key: text for match in matches for text in match.texts[1:]}.values())


def read_matches(
    source: Source,
    tokenizer: Tokenizer,
    max_length: int | None = None,
    columns: Columns | None = None,
    *,
    context: int,
    encoding: str | None = None,
    query_prefix: str | None = None,
    passage_prefix: str | None = None,
) -> Matches:
    """As `read`, for an embedding model. A record with several passages gives a match for each."""
    matches = Matches(name_of(source), None if max_length is None else min(max_length, context))
    columns, sheet = check_columns(columns, NAMES)
    reader = _Reader(matches, tokenizer, columns, context, (query_prefix, passage_prefix))
    records = records_of(
        source, Wanted(columns, reader.fits, _NEEDS, _NAMING), sheet, encoding, matches.unused
    )
    with require("tqdm").tqdm(records, "tokenizing", unit="record", leave=False, delay=2) as shown:
        for place, record in shown:
            try:
                reader.add(record)
            except (ValueError, TypeError) as error:
                raise ValueError(f"{place}: {error}") from None
    reader.finish()
    if matches.truncated or any(normal(name) != "id" for name in matches.unused):
        warnings.warn(matches.summary(), DataWarning, stacklevel=2)
    return matches


class _Reader:
    def __init__(
        self,
        matches: Matches,
        tokenizer: Tokenizer,
        columns: Columns,
        context: int,
        prefixes: tuple[str | None, str | None],
    ) -> None:
        self._matches, self._tokenizer, self._columns, self._context = matches, tokenizer, columns, context
        self._prefixes, self._digest = prefixes, hashlib.sha256()
        self._named = {normal(name): field for field, name in columns.items() if name}
        self._unseen = {normal(name): name for name in columns.values() if name}
        self._by_spelling: dict[tuple[str | None, str], Text] = {}
        self._by_tokens: dict[bytes, Text] = {}
        self._relevant: dict[int, set[int]] = {}

    def fits(self, record: Mapping[str, Any]) -> bool:
        return {"query", "passage"} <= set(map(self._field, record))

    def add(self, record: Any) -> None:
        if not isinstance(record, Mapping):
            got = "plain text" if isinstance(record, PlainText) else type(record).__name__
            raise ValueError(f"an embedding model takes records with {_NEEDS}; got {got}")
        filled = {key: value for key, value in record.items() if not is_blank(value)}
        asked, answered = self._one(record, "query"), self._one(record, "passage")
        query, passages = as_text(_value(filled[asked]), repr(asked)), _texts(filled[answered], answered)
        negatives = [
            text for key in filled if self._field(key) == "negative" for text in _texts(filled[key], key)
        ]
        if not passages:
            raise ValueError(f"{answered!r} is empty: fill it in, or delete the record")
        for key, value in filled.items():
            self._unseen.pop(normal(key), None)
            if not self._field(key):
                self._leave_out(str(key), value)
        self._digest.update(json.dumps([query, passages, negatives]).encode())
        encoded = self._encoded(query, "the query", self._prefixes[0])
        others = tuple(self._encoded(text, "a negative", self._prefixes[1]) for text in negatives)
        for passage in (self._encoded(text, "the passage", self._prefixes[1]) for text in passages):
            (relevant := self._relevant.setdefault(encoded.key, set())).add(passage.key)
            self._matches.append(Match(encoded, passage, others, relevant))

    def finish(self) -> None:
        matches = self._matches
        if not matches:
            raise ValueError(f"{matches.name} holds no records")
        for name in self._unseen.values():
            raise ValueError(f"{matches.name} has nothing under {name!r}, which `columns` names")
        matches.digest = self._digest.hexdigest()

    def _field(self, key: Any) -> str | None:
        if (name := normal(key)) in self._named:
            return self._named[name]
        field = "negative" if _NUMBERED.fullmatch(name) else _FIELD_OF.get(name)
        return None if name in self._columns or self._columns.get(field or "") else field

    def _one(self, record: Mapping[Any, Any], field: str) -> Any:
        keys = [key for key in record if self._field(key) == field]
        filled = [key for key in keys if not is_blank(record[key])]
        if len(filled) > 1:
            raise ValueError(
                f"both {filled[0]!r} and {filled[1]!r} could be the {field}: "
                f"choose one with `columns` {field}=NAME"
            )
        if not keys:
            has = ", ".join(map(repr, record))[:200] or "nothing"
            raise ValueError(
                f"a record for an embedding model needs {_NEEDS}; this one has {has}. "
                f"Name the fields with `columns` {_NAMING}"
            )
        if not filled:
            raise ValueError(f"{keys[0]!r} is empty: fill it in, or delete the record")
        return filled[0]

    def _leave_out(self, key: str, value: Any) -> None:
        is_graded = normal(key) in _GRADES and normal(key) not in self._columns
        if is_graded and str(value).strip().lower() not in ("1", "1.0", "true"):
            raise ValueError(
                f"the record has {key!r} of {value!r:.40}, but every pair counts as a match: "
                f"keep only those that are, and leave the column out with `columns` {key}="
            )
        if key not in (unused := self._matches.unused) and len(unused) < _MOST_UNUSED:
            unused.append(key)

    def _encoded(self, text: str, what: str, prefix: str | None) -> Text:
        if (prefix, text) not in self._by_spelling:
            matches, ids = self._matches, text_ids(self._tokenizer, text, prefix)
            if matches.max_length is not None and len(ids) > matches.max_length:
                ids = text_ids(self._tokenizer, text, prefix, matches.max_length)
                matches.truncated += 1
            elif len(ids) > self._context:
                raise ValueError(
                    f"{what} has {len(ids):,} tokens, and the model's context is {self._context:,}: "
                    "split it into shorter texts, or pass `max_length` to truncate long ones"
                )
            new = Text(
                np.frombuffer(data := np.array(ids, np.int32).tobytes(), np.int32), len(self._by_tokens)
            )
            if self._by_tokens.setdefault(data, new) is new:
                matches.spellings.append(text)
            self._by_spelling[prefix, text] = self._by_tokens[data]
        return self._by_spelling[prefix, text]


def _value(value: Any) -> Any:
    if isinstance(value, ValueError):  # a workbook's cell that has no value
        raise value
    return value


def _texts(value: Any, key: Any) -> list[str]:
    """One text or a list of them. Each may be an object with a text and a title."""
    is_plain = isinstance(_value(value), str) and not STRINGS.fullmatch(value)
    items = value if is_plain else as_structure(value, repr(key))

    def text_of(item: Any) -> str:
        if not isinstance(item, Mapping) or "text" not in item:
            return as_text(item, f"a text of {key!r}")
        return " ".join(
            as_text(item[name], f"a {name} of {key!r}") for name in ("title", "text") if item.get(name)
        )

    texts = (
        text_of(item)
        for item in (items if isinstance(items, list | tuple) else [items])
        if not is_blank(item)
    )
    return [text for text in texts if text.strip()]
