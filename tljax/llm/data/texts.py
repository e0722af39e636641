"""Texts to embed, from the lines of a file or from one field of its records."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tljax.llm.data.fields import Columns, Wanted, as_text, check_columns, normal
from tljax.llm.data.reading import DataWarning
from tljax.llm.data.sources import PlainText, read_text, records_of


def read_texts(
    path: Path, columns: Columns | None = None, encoding: str | None = None
) -> list[tuple[str, str]]:
    """Each text's place, for messages, and the text. Empty lines and rows count, so that results line up."""
    columns, sheet = check_columns(columns, {"text": ()})
    if not (columns or sheet) and path.name.lower().removesuffix(".gz").endswith(".txt"):
        return _lines(path, read_text(path, encoding))
    name = columns.get("text") or "text"

    def keys_of(record: Any) -> list[Any]:
        return [key for key in record if normal(key) == normal(name)] if isinstance(record, Mapping) else []

    texts, wanted = [], Wanted(columns, keys_of, "a text", "text=NAME", keeps_empty_rows=True)
    unused: list[str] = []
    for place, record in records_of(path, wanted, sheet, encoding, unused):
        if isinstance(record, PlainText):
            return _lines(path, record.text)
        if not isinstance(record, str) and len(keys := keys_of(record)) != 1:
            raise ValueError(
                f"{place}: the record needs one field {name!r}: name another with `columns` text=NAME"
            )
        text = record if isinstance(record, str) else record[keys[0]]
        if isinstance(text, ValueError):  # a workbook's cell that has no value
            raise text
        texts.append((place, as_text(text, f"{place}: {name!r}")))
    if not texts:
        raise ValueError(f"{path} has no records")
    if unused:
        warnings.warn(f"{path}: not used: {', '.join(unused)}", DataWarning, stacklevel=2)
    return texts


def _lines(path: Path, text: str) -> list[tuple[str, str]]:
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return [(f"{path}:{number}", line) for number, line in enumerate(text.rstrip("\n").split("\n"), 1)]
