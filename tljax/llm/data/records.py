"""Training data, in the forms in which people have it."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tljax.llm.data.text_file import read_text

Messages = list[dict[str, Any]]

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
# Joining files leaves their byte order marks between records.
_GAP = re.compile(r"[\s\ufeff]*")
_SPEAKERS = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
_FORMS = "messages, conversations, instruction and output, prompt and completion, or text"


class Record(NamedTuple):
    """A conversation or a text. `line` is None where it is a whole file of plain text."""

    content: Messages | str
    line: int | None


def read_records(path: Path) -> list[Record]:
    """The records of a JSON Lines file, a JSON array or a plain text. A bad one is named by its line."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv", ".parquet", ".arrow"):
        raise ValueError(f"{path} is a table, which is not supported: export it as JSON Lines")
    text = read_text(path)
    if not text.strip():
        raise ValueError(f"{path} is empty")
    if suffix not in _JSON_SUFFIXES and not _JSON_START.match(text):
        return [Record(text, None)]
    records = []
    for line, value in _Values(path, text):
        try:
            records.append(Record(_content(value), line))
        except ValueError as error:
            raise ValueError(f"{path}:{line}: {error}") from None
    if not records:
        raise ValueError(f"{path} holds no records")
    return records


class _Values:
    """The items of one JSON array, or JSON values one after another, each with the line where it starts."""

    def __init__(self, path: Path, text: str) -> None:
        self._path, self._text = path, text
        self._at, self._line = 0, 1
        self._decoder = json.JSONDecoder()

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        self._move_to(0)
        if not self._take("["):
            while self._at < len(self._text):
                yield self._line, self._value()
            return
        while not self._take("]"):
            yield self._line, self._value()
            if not self._take(",") and not self._text.startswith("]", self._at):
                raise self._invalid("expecting ',' or ']'")
        if self._at < len(self._text):
            raise self._invalid("there is more after the array")

    def _value(self) -> Any:
        try:
            value, end = self._decoder.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            raise self._invalid(f"{error.msg.removesuffix(' at')} at {place}") from None
        except (RecursionError, ValueError):
            raise self._invalid("it is nested too deeply, or a number is too long") from None
        self._move_to(end)
        return value

    def _take(self, character: str) -> bool:
        if found := self._text.startswith(character, self._at):
            self._move_to(self._at + 1)
        return found

    def _move_to(self, position: int) -> None:
        gap = _GAP.match(self._text, position)
        end = gap.end() if gap else position
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _invalid(self, cause: str) -> ValueError:
        return ValueError(f"{self._path}:{self._line}: invalid JSON: {cause}")


def _content(value: Any) -> Messages | str:
    if not isinstance(value, dict):
        raise ValueError(f"a record should be a JSON object with {_FORMS}; got {type(value).__name__}")
    # Exports of tables fill the columns that a row lacks with null.
    record = {key: field for key, field in value.items() if field is not None}
    if "messages" in record:
        messages = _turns(record, "messages")
    elif "conversations" in record:
        messages = _with_system(record, _turns(record, "conversations"))
    elif {"instruction", "output"} <= record.keys():
        question = "\n\n".join(filter(None, (_string(record, "instruction"), _string(record, "input"))))
        messages = _with_system(
            record, [_turn("user", question), _turn("assistant", _string(record, "output"))]
        )
    elif {"prompt", "completion"} <= record.keys():
        messages = _side(record, "prompt", "user") + _side(record, "completion", "assistant")
    elif "text" in record:
        return _string(record, "text")
    else:
        raise ValueError(
            f"a record needs {_FORMS}; this one has {str(list(record))[1:-1][:200] or 'nothing'}"
        )
    if not any(message["role"] == "assistant" for message in messages):
        raise ValueError("the conversation has no turn of the assistant's, so there is nothing to learn")
    return messages


def _turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _string(record: dict[str, Any], key: str) -> str:
    if not isinstance(text := record.get(key, ""), str):
        raise ValueError(f"{key!r} should be a string, got {type(text).__name__}")
    return text


def _with_system(record: dict[str, Any], messages: Messages) -> Messages:
    system, has_own = _string(record, "system"), any(message["role"] == "system" for message in messages)
    return [_turn("system", system), *messages] if system and not has_own else messages


def _side(record: dict[str, Any], key: str, role: str) -> Messages:
    return _turns(record, key) if isinstance(record[key], list) else [_turn(role, _string(record, key))]


def _turns(record: dict[str, Any], key: str) -> Messages:
    if not isinstance(record[key], list):
        raise ValueError(f"{key!r} should be a list of messages, got {type(record[key]).__name__}")
    return [_message(message, f"message {number}") for number, message in enumerate(record[key], 1)]


def _message(message: Any, what: str) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise ValueError(f"{what} should be an object with a role and a content")
    if message.get("tool_calls"):
        raise ValueError(f"{what} has tool_calls, which are not supported: write the call in its content")
    role, content = (
        message.get(key) for key in (("role", "content") if "role" in message else ("from", "value"))
    )
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError(f"{what} has a part that is not text")
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise ValueError(f"{what} should have a role and a content (or from and value), both strings")
    return _turn(_SPEAKERS.get(role.lower(), role.lower()), content)
