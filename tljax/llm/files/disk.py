"""Reading and writing the bytes of files, with a message for each common way that they go wrong."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

MAX_TEXT_BYTES = 128 << 20


def check_downloaded(path: Path) -> bytes:
    """Refuse what often stands in for a model's file, and return its first bytes."""
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file")
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    with path.open("rb") as stream:
        start = stream.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` to fetch it")
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise ValueError(f"{path} is a web page: download the file that the page links to")
    return start


def truncated(path: Path, needed: int, size: int) -> ValueError:
    return ValueError(f"{path} is truncated: it has {size:,} of at least {needed:,} bytes; download it again")


def read_whole(path: Path) -> bytes:
    """A configuration or vocabulary file, which is small beside the weights."""
    check_downloaded(path)
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB")
    return path.read_bytes()


def parse_json(source: Path | str, raw: bytes | str, kind: type = dict) -> Any:
    try:
        parsed = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source} holds invalid JSON: {error}") from None
    if not isinstance(parsed, kind):
        raise ValueError(
            f"{source} should hold a JSON {'list' if kind is list else 'object'}, got {type(parsed).__name__}"
        )
    return parsed


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file; empty when there is no such file."""
    return parse_json(path, read_whole(path)) if path.exists() else {}


@contextmanager
def writing_to(path: Path, *stand_ins: Path) -> Iterator[None]:
    """Puts the user's name for a file on an error that has none, or that of a temporary file."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or Path(error.filename) in stand_ins):
            raise type(error)(error.errno, error.strerror, str(path)) from None
        raise


@dataclass(frozen=True)
class Span:
    """Calling it reads a span of a file. It maps nothing and shares no position, so threads may call it."""

    path: Path
    opened: os.stat_result
    offset: int
    nbytes: int

    def __call__(self) -> np.ndarray:
        data = np.empty(self.nbytes, np.uint8)
        with self.path.open("rb") as stream:
            now = os.fstat(stream.fileno())
            stream.seek(self.offset)
            same = (now.st_size, now.st_mtime_ns) == (self.opened.st_size, self.opened.st_mtime_ns)
            if not same or stream.readinto(data.data) != self.nbytes:
                raise OSError(f"{self.path} changed after it was opened: open it again")
        return data

    def part(self, start: int, nbytes: int) -> "Span":
        return replace(self, offset=self.offset + start, nbytes=nbytes)


@dataclass(frozen=True)
class Joined:
    """Spans that are read as one."""

    spans: tuple[Span, ...]

    def __call__(self) -> np.ndarray:
        data, start = np.empty(sum(span.nbytes for span in self.spans), np.uint8), 0
        for span in self.spans:
            data[start : (start := start + span.nbytes)] = span()
        return data

    def part(self, start: int, nbytes: int) -> "Joined":
        parts = []
        for span in self.spans:
            first, end = max(start, 0), min(start + nbytes, span.nbytes)
            parts += [span.part(first, end - first)] if first < end else []
            start -= span.nbytes
        return Joined(tuple(parts))
