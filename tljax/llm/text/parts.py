"""Encoding a long text without the words of all of it in memory at once."""

import re
from collections.abc import Iterable, Iterator

from tljax.llm.text.tokenizer import Tokenizer

# No token spans these places: before the space between two words, or after a line break between two lines.
_LAST_BREAK = re.compile(r"(?s:.*)(?:(?<=\w)(?= \w)|(?<=\S\n)(?=\w))")
_CONTEXT = 2


def ids_in_parts(tokenizer: Tokenizer, chunks: Iterable[str]) -> Iterator[list[int]]:
    """Joined, they are the ids of the joined `chunks`."""
    text, known = "", 0  # The text starts with the end of the part before, of which this many ids are known.
    for chunk in chunks:
        if found := _LAST_BREAK.match(chunk):
            text += found[0]
            yield tokenizer.encode(text)[known:]
            text, chunk = text[-_CONTEXT:], chunk[found.end() :]
            known = len(tokenizer.encode(text))
        text += chunk
    yield tokenizer.encode(text)[known:]
