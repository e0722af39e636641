"""Cutting text into words, which BPE then merges one at a time."""

from collections.abc import Callable
from functools import cache

from tljax._extras import require


def split_words(text: str, patterns: tuple[str, ...]) -> list[str]:
    """The matches and the text between them. Each pattern cuts the pieces that the last one left."""
    pieces = [text]
    for pattern in patterns:
        split = _splitter(pattern)
        pieces = [part for piece in pieces for part in split(piece) if part]
    return pieces


@cache
def _splitter(pattern: str) -> Callable[[str], list[str]]:
    # Version 1 of the syntax can subtract and intersect character classes.
    return require("regex").compile(f"(?V1)({pattern})").split
