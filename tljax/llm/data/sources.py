"""The records of a file or of a Python object, one at a time."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tljax.llm.data.arrow import read_parquet, without_padding
from tljax.llm.data.fields import Columns, Fields
from tljax.llm.data.forms import form_of
from tljax.llm.data.json_file import JsonValues
from tljax.llm.data.sheets import Header, find_header, read_sheet
from tljax.llm.data.text_file import text_chunks

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_UNSUPPORTED = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods", ".numbers"), "save the sheet as CSV"),
    **dict.fromkeys((".arrow", ".feather"), "export it as Parquet"),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst"), "unpack it first"),
}


class PlainText(NamedTuple):
    chunks: Iterator[str]


def name_of(source: Source) -> str:
    return str(Path(source).expanduser()) if isinstance(source, str | os.PathLike) else "the data"


def records_of(source: Source, columns: Columns, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """Each record, after its place as an error names it. A plain text is one record."""
    if isinstance(source, str | os.PathLike):
        return _file_records(Path(source).expanduser(), columns, encoding)
    if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable) or hasattr(source, "iloc"):
        raise TypeError(
            f"the data should be a path, a list of dicts or a datasets.Dataset, got {type(source).__name__}"
        )
    records = map(_row, source) if hasattr(source, "features") else source
    return ((f"record {number}", record) for number, record in enumerate(records, 1))


def _file_records(path: Path, columns: Columns, encoding: str | None) -> Iterator[tuple[str, Any]]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _UNSUPPORTED:
        raise ValueError(f"{path}: {suffix} files are not supported; {_UNSUPPORTED[suffix]}")
    if suffix in (".parquet", ".pq"):
        return ((f"{path}, row {n}", _row(row)) for n, row in enumerate(read_parquet(path), 1))
    rows = (
        read_sheet(path, columns, encoding)
        if suffix in (".csv", ".tsv")
        else _text_records(path, suffix, columns, encoding)
    )
    return ((f"{path}:{line}", record) for line, record in rows)


def _text_records(
    path: Path, suffix: str, columns: Columns, encoding: str | None
) -> Iterator[tuple[int, Any]]:
    rest, start = text_chunks(path, encoding), ""
    while not start.strip():
        if (chunk := next(rest, None)) is None:
            raise ValueError(f"{path} is empty")
        start += chunk
    chunks = itertools.chain([start], rest)
    if suffix in _JSON_SUFFIXES or _JSON_START.match(start):
        for line, value in JsonValues(path, chunks):
            yield from ((line, record) for record in _unwrapped(value, columns))
    elif (header := find_header(start, columns)) and (columns or _is_unlike_prose(header)):
        yield from read_sheet(path, columns, encoding)  # Excel saves its "Unicode Text" as .txt.
    elif columns:
        raise ValueError(f"{path} has no header with the names in `columns`")
    else:
        yield 1, PlainText(chunks)


def _row(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: without_padding(cell) for name, cell in row.items()}


def _is_unlike_prose(header: Header) -> bool:
    return len(header.names) > 1 and (header.line == 1 or header.delimiter == "\t")


def _unwrapped(value: Any, columns: Columns) -> list[Any]:
    """The records in `{"data": [...]}`."""
    if isinstance(value, dict) and len(value) == 1 and form_of(Fields(value, columns)) is None:
        (inner,) = value.values()
        if (
            isinstance(inner, list)
            and inner
            and isinstance(inner[0], dict)
            and form_of(Fields(inner[0], columns))
        ):
            return inner
    return [value]
