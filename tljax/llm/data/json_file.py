"""JSON Lines and JSON arrays, read a record at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Joining files leaves their byte order marks between records.
_GAP = re.compile(r"[\s\ufeff]*")


class _Number(float):
    """Keeps its spelling, so that the answer 1.50 is not learned as 1.5."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


class JsonValues:
    """The items of one JSON array, or JSON values one after another, each with the line where it starts."""

    def __init__(self, path: Path, chunks: Iterator[str]) -> None:
        self._path, self._chunks = path, chunks
        self._text, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder(parse_float=_Number)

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
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so an error before a line break is not for want of more text.
                if self._text.find("\n", error.pos) < 0 and self._read_more():
                    continue
                line = self._line + self._text.count("\n", self._at, error.pos)
                place = f"line {line}, column {error.colno}"
                raise self._invalid(f"{error.msg.removesuffix(' at')} at {place}") from None
            except (RecursionError, ValueError):
                raise self._invalid("it is nested too deeply, or a number is too long") from None
            self._move_to(end)
            return value

    def _read_more(self) -> bool:
        """At least doubles what is unread, so that a long record is parsed only a few times."""
        parts, wanted = [], len(self._text) - self._at
        while wanted >= 0 and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            wanted -= len(chunk)
        if any(parts):
            self._text, self._at = "".join([self._text[self._at :], *parts]), 0
        return any(parts)

    def _take(self, character: str) -> bool:
        if found := self._text.startswith(character, self._at):
            self._move_to(self._at + 1)
        return found

    def _move_to(self, position: int) -> None:
        while True:
            gap = _GAP.match(self._text, position)
            end = gap.end() if gap else position
            self._line += self._text.count("\n", self._at, end)
            self._at = end
            if end < len(self._text) or not self._read_more():
                return
            position = 0

    def _invalid(self, cause: str) -> ValueError:
        return ValueError(f"{self._path}:{self._line}: invalid JSON: {cause}")
