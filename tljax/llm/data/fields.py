"""The fields of a record and of its messages, found under any of their usual names."""

import ast
import contextlib
import datetime
import decimal
import json
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sized
from typing import Any, NamedTuple

from tljax.llm.text.messages import REASONING_KEYS, ROLES, Message, check_calls

# Each field's other names. `columns` maps the fields, which are the keys here, to further ones.
NAMES: dict[str, tuple[str, ...]] = {
    "messages": ("conversations", "conversation"),
    "prompt": ("instruction", "question", "query", "problem", "user"),
    "completion": ("output", "answer", "answers", "response", "solution", "target", "assistant"),
    "input": (),
    "context": (),
    "passage": (
        "passages",
        "paragraph",
        "paragraphs",
        "contexts",
        "article",
        "document",
        "story",
        "dialogue",
    ),
    "schema": ("db_schema", "database_schema", "table_schema", "json_schema", "sql_context"),
    "choices": ("options", "answer_choices"),
    # The answer, in a record that has no completion.
    "label": (
        "label_text",
        "sentiment",
        "intent",
        "summary",
        "highlights",
        "translation",
        "answerkey",
        "answer_key",
        "answer_idx",
        "answer_index",
        "correct_answer",
    ),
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
_STRUCTURE = re.compile(r"""\s*(\[\s*)?(\{\s*["']|\[\s*["']|\]\s*\Z)|\s*\[[-\d.\s]+,[-\d.,\s]+\]\s*\Z""")
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+["]""")
STRINGS = re.compile(rf"\s*\[(?:\s*(?:{_STRING.pattern}),?)++\s*\]\s*")  # NumPy prints no commas.
_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios")

_SPEAKERS = {
    **{role: role for role in ROLES},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_SPEAKERS)})["']""", re.IGNORECASE)
# LLaMA-Factory gives a call a turn of its own, with the call as JSON in its text.
_CALLERS = ("function_call", "tool_call")
_WEIGHTS = ("weight", "train", "training", "loss")
_PARTLY_LEARNED = ("train_detail", "training_detail")

Columns = Mapping[str, str]


class Wanted(NamedTuple):
    """The kind of record to look for, by which a table's header is found."""

    columns: Columns
    fits: Callable[[Mapping[str, Any]], object]
    needs: str  # the fields, in words
    naming: str  # how `columns` would name them
    keeps_empty_rows: bool = False  # of a table, where results must line up with its rows


def normal(name: object) -> str:
    """`System Prompt` and `system_prompt` are one name."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().strip("\ufeff").casefold())


def check_columns(
    columns: Columns | None, names: Mapping[str, tuple[str, ...]] = NAMES
) -> tuple[dict[str, str], str | None]:
    """The columns by field, and the workbook's sheet. A column that is mapped to "" is not read."""
    if not isinstance(columns, Mapping | None) or not all(
        isinstance(v, str) for v in (columns or {}).values()
    ):
        raise TypeError('columns should map fields to names, as in {"prompt": "question"}')
    checked, sheet = {}, None
    field_of = {name: field for field, others in names.items() for name in (field, *others)}
    for field, name in (columns or {}).items():
        if name and field == "sheet":
            sheet = name
            continue
        if name and normal(field) not in field_of:
            raise ValueError(f"`columns` has no field {field!r}; the fields are {', '.join(names)}")
        checked[field_of[normal(field)] if name else normal(field)] = name
    return checked, sheet


def is_absent(value: Any) -> bool:
    """Exports of tables fill the columns that a row lacks with null, and pandas does with NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, float) and math.isinf(value):
        raise ValueError(f"{what} is infinite")
    if isinstance(value, numbers.Real | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    raise ValueError(f"{what} should be a string or a number, got {type(value).__name__}")


def as_structure(value: Any, what: str) -> Any:
    """A list or an object, which a table's cell holds as JSON. Anything else is returned as it is."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    if not _STRUCTURE.match(value):
        return value
    if STRINGS.fullmatch(value):
        value = f"[{','.join(_STRING.findall(value))}]"
    for parse in (json.loads, ast.literal_eval):  # pandas writes a list as Python prints it.
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value.strip())
    raise ValueError(f"{what} holds invalid JSON")


def is_blank(value: Any) -> bool:
    """A sheet cannot tell an empty text from none, so no source does."""
    if isinstance(value, str):
        return not value.strip()
    return is_absent(value) or (isinstance(value, Sized) and not len(value))


class Fields:
    """A record that remembers which of its keys were read. It `has` only those that are filled in."""

    def __init__(self, record: Mapping[Any, Any], columns: Columns) -> None:
        self.columns = columns
        self._values: dict[str, Any] = {}
        self._spelled: dict[str, str] = {}
        self._read: set[str] = set()
        self.dropped: list[str] = []  # by `columns`
        fields_of = {normal(name): field for field, name in columns.items() if name}
        for key, value in record.items():
            name = normal(key)
            if name not in fields_of and (name in columns or columns.get(_FIELD_OF.get(name, ""))):
                self.dropped += [str(key)] * (not is_blank(value))
                continue
            name = fields_of.get(name, name)
            if is_blank(value):
                self._spelled.setdefault(name, str(key))
            elif name in self._values:
                raise ValueError(f"{self._spelled[name]!r} and {key!r} are the same field: remove one")
            else:
                self._values[name], self._spelled[name] = value, str(key)

    def has(self, *names: str) -> bool:
        return all(name in self._values for name in names)

    def find(self, *fields: str) -> list[str]:
        """The names under which the record has these fields."""
        return [name for field in fields for name in (field, *NAMES[field]) if name in self._values]

    def find_blank(self, *fields: str) -> list[str]:
        """The names of these fields that the record has, but leaves empty."""
        names = (name for field in fields for name in (field, *NAMES[field]))
        return [name for name in names if name in self._spelled and name not in self._values]

    def one(self, field: str) -> str | None:
        names = self.find(field)
        if len(names) > 1:
            first, second = map(self.shown, names[:2])
            raise ValueError(f"both {first} and {second} could be the {field}: choose one with `columns`")
        return next(iter(names), None)

    def peek(self, name: str | None) -> Any:
        return self._values.get(name or "")

    def take(self, name: str | None) -> Any:
        self._read.add(name or "")
        if isinstance(value := self.peek(name), ValueError):  # a workbook's cell that has no value
            raise value
        return value

    def text(self, name: str | None) -> str:
        return "" if name is None or not self.has(name) else as_text(self.take(name), self.shown(name))

    def structure(self, name: str | None) -> Any:
        return None if name is None else as_structure(self.take(name), self.shown(name))

    def holds_messages(self, name: str | None) -> bool:
        """An answer may be JSON of its own, so a text counts only if it reads as turns of a conversation."""
        value = self.peek(name)
        if isinstance(value, list):
            return any(isinstance(item, Mapping) for item in value)
        if not isinstance(value, str):
            return isinstance(value, Mapping) and ("role" in value or "from" in value)
        if not _MESSAGES.match(value) or not _SPEAKER.search(value):
            return False
        turns = _listed(as_structure(value, self.shown(name or "")))
        return all(
            isinstance(turn, Mapping) and turn.keys() & {"content", "value", "tool_calls"} for turn in turns
        )

    def spelled(self, name: str) -> str:
        return self._spelled.get(name, name)

    def shown(self, name: str) -> str:
        return repr(self.spelled(name))

    def names(self) -> list[str]:
        return list(self._values)

    def unread(self) -> list[str]:
        return [name for name in self._values if name not in self._read]


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def read_turn(given: Any, what: str, unused: list[str]) -> Message:
    """With `role`, `content`, and only those other keys that say something. The rest go into `unused`."""
    if not isinstance(given, Mapping):
        raise ValueError(f"{what} should be an object with a role and a content")
    left = {str(key).lower(): value for key, value in given.items() if not is_absent(value)}
    for key in (*MEDIA, *_PARTLY_LEARNED):
        if left.get(key):
            raise ValueError(f"{what} has {key!r}, which is not supported")
    speaker, content = _pop(left, "role", "from"), _pop(left, "content", "value", "refusal", "text")
    calls = _calls(left, what)
    reasoning = _pop(left, *REASONING_KEYS)
    if not isinstance(speaker, str) or (content is None and not calls and not reasoning):
        raise ValueError(f"{what} should have a role and a content (or from and value)")
    if speaker.lower() in _CALLERS:
        speaker, content, calls = "assistant", None, _listed(as_structure(content, what))
    if (role := _SPEAKERS.get(speaker.strip().lower())) is None:
        raise ValueError(f"{what} has the role {speaker!r}; the roles are {', '.join(ROLES)}")
    if role in ("tool", "ipython") and _is_json_result(content):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        content, thought = _parts(content, what)
        reasoning = reasoning or thought

    message: Message = {
        "role": role,
        "content": "" if content is None else as_text(content, f"the content of {what}"),
    }
    if calls:
        message["tool_calls"] = check_calls(calls, what)
        if content is None:  # Templates tell it from an empty one.
            message["content"] = None
    if reasoning:
        message["reasoning_content"] = as_text(reasoning, f"the reasoning of {what}")
    for key in ("name", "tool_call_id"):
        if value := left.pop(key, None):
            message[key] = as_text(value, f"the {key} of {what}")
    if not _is_learned(left, role, what):
        message["weight"] = 0
    elif role == "assistant" and not (calls or reasoning or message["content"].strip()):
        raise ValueError(f"{what}, the assistant's, is empty: fill it in, or delete it")
    unused += (f"a message's {key}" for key, value in left.items() if value not in ("", []))
    return message


def _pop(left: dict[str, Any], *keys: str) -> Any:
    """The first of these that is filled in. One that says something else stays, to be listed as unused."""
    values = [left[key] for key in keys if key in left]
    chosen = next((value for value in values if value != ""), "" if values else None)
    for key in keys:
        if left.get(key) == chosen:
            left.pop(key, None)
    return chosen


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _calls(left: dict[str, Any], what: str) -> list[Any]:
    given = (as_structure(left.pop(key, None), what) for key in ("tool_calls", "function_call"))
    return [call for calls in given if calls for call in _listed(calls)]


def _is_json_result(content: Any) -> bool:
    if isinstance(content, list):
        return not content or not all(isinstance(part, Mapping) and "type" in part for part in content)
    return isinstance(content, Mapping)


def _parts(parts: list[Any], what: str) -> tuple[str, str]:
    """The text and the reasoning in a content that is a list."""
    texts: dict[str, list[str]] = {"text": [], "thinking": []}
    for given in parts:
        part = given if isinstance(given, Mapping) else {"text": given}
        kind = part.get("type") or "text"
        kind = {"input_text": "text", "output_text": "text", "reasoning": "thinking"}.get(
            str(kind), str(kind)
        )
        text = next((part[key] for key in (kind, "text", "value") if isinstance(part.get(key), str)), None)
        if kind not in texts or text is None:
            raise ValueError(f"{what} has a part of the type {kind!r}, which is not text")
        if weighted := [key for key in _WEIGHTS if part.get(key) not in (None, 1)]:
            raise ValueError(f"{what} has a part with {weighted[0]!r}; only whole turns can be left out")
        texts[kind].append(text)
    return "".join(texts["text"]), "".join(texts["thinking"])


def _is_learned(left: dict[str, Any], role: str, what: str) -> bool:
    """False only for a turn of the assistant's that is switched off."""
    weights = {key: left.pop(key) for key in _WEIGHTS if key in left}
    for key, weight in weights.items():
        if weight not in (0, 1):
            raise ValueError(f"{what} has {key!r} of {weight!r}; it should be 0 or 1")
        if weight and role != "assistant":
            raise ValueError(f"{what} has {key!r} set, but only the assistant's turns are learned")
    return role != "assistant" or all(weights.values())
