"""The fields of a record, found under any of their usual names."""

import datetime
import decimal
import json
import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

# Each field's other names. `columns` maps the fields, which are the keys here, to further ones.
NAMES: dict[str, tuple[str, ...]] = {
    "messages": ("conversations", "conversation"),
    "prompt": ("instruction", "question", "query", "problem", "user"),
    "completion": ("output", "answer", "response", "solution", "target", "assistant"),
    "input": (),
    "context": (),
    "system": ("system_prompt", "system_message"),
    "history": (),
    "reasoning": ("reasoning_content", "thinking"),
    "tools": ("functions",),
    "chosen": ("preferred_output", "chosen_response"),
    "rejected": ("non_preferred_output", "rejected_response"),
    "text": (),
    "segments": (),
}
_FIELD_OF = {name: field for field, others in NAMES.items() for name in (field, *others)}
_JSON_START = re.compile(r'\s*(\[\s*)?(\{\s*"|\[\s*"|\]\s*\Z)')

Columns = Mapping[str, str]


def normal(name: object) -> str:
    """`System Prompt` and `system_prompt` are one name."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().strip("\ufeff").casefold())


def check_columns(columns: Columns | None) -> dict[str, str]:
    """By field, whichever of its names was used. A column that is mapped to "" is not read."""
    if not isinstance(columns, Mapping | None) or not all(
        isinstance(v, str) for v in (columns or {}).values()
    ):
        raise TypeError('columns should map fields to names, as in {"prompt": "question"}')
    checked = {}
    for field, name in (columns or {}).items():
        if name and normal(field) not in _FIELD_OF:
            raise ValueError(f"`columns` has no field {field!r}; the fields are {', '.join(NAMES)}")
        checked[_FIELD_OF[normal(field)] if name else normal(field)] = name
    return checked


def is_absent(value: Any) -> bool:
    """Exports of tables fill the columns that a row lacks with null, and pandas does with NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, numbers.Real | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    raise ValueError(f"{what} should be a string or a number, got {type(value).__name__}")


def as_structure(value: Any, what: str) -> Any:
    """A list or an object, which a table's cell holds as JSON. Anything else is returned as it is."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    try:
        return json.loads(value) if _JSON_START.match(value) else value
    except (ValueError, RecursionError):
        raise ValueError(f"{what} holds invalid JSON") from None


class Fields:
    """A record that remembers which of its keys were read."""

    def __init__(self, record: Mapping[Any, Any], columns: Columns) -> None:
        self._values: dict[str, Any] = {}
        self._spelled: dict[str, str] = {}
        self._read: set[str] = set()
        self._dropped: list[str] = []
        fields_of = {normal(name): field for field, name in columns.items() if name}
        for key, value in record.items():
            if is_absent(value):
                continue
            name = normal(key)
            if name not in fields_of and (name in columns or columns.get(_FIELD_OF.get(name, ""))):
                self._dropped.append(str(key))
                continue
            name = fields_of.get(name, name)
            if name in self._values:
                raise ValueError(f"{self._spelled[name]!r} and {key!r} are the same field: remove one")
            self._values[name], self._spelled[name] = value, str(key)

    def has(self, *names: str) -> bool:
        return all(name in self._values for name in names)

    def find(self, field: str) -> list[str]:
        """The names under which the record has this field."""
        return [name for name in (field, *NAMES[field]) if name in self._values]

    def one(self, field: str) -> str | None:
        """The one name of this field that is filled in, or failing that an empty one."""
        names = self.find(field)
        filled = [name for name in names if not self.is_empty(name)]
        if len(filled) > 1:
            first, second = map(self.shown, filled[:2])
            raise ValueError(f"both {first} and {second} could be the {field}: choose one with `columns`")
        return next(iter(filled or names), None)

    def is_empty(self, name: str) -> bool:
        value = self._values.get(name, "")
        return not value.strip() if isinstance(value, str) else hasattr(value, "__len__") and not len(value)

    def peek(self, name: str) -> Any:
        return self._values.get(name)

    def take(self, name: str | None) -> Any:
        if name is None:
            return None
        self._read.add(name)
        return self._values.get(name)

    def text(self, name: str | None) -> str:
        value = self.take(name)
        return "" if name is None or value is None else as_text(value, self.shown(name))

    def structure(self, name: str | None) -> Any:
        value = self.take(name)
        return None if name is None or self.is_empty(name) else as_structure(value, self.shown(name))

    def shown(self, name: str) -> str:
        return repr(self._spelled.get(name, name))

    def unread(self) -> list[str]:
        names = (name for name in self._values if name not in self._read and not self.is_empty(name))
        return [*map(self._spelled.__getitem__, names), *self._dropped]
