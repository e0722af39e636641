"""CSV and TSV, as spreadsheets save them. Every cell stays text."""

import csv
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from tljax.llm.data.fields import Columns, Fields, normal
from tljax.llm.data.forms import NEEDS, form_of
from tljax.llm.data.text_file import MOST_BYTES, EncodingError, text_chunks

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 20
# Western words have accents here and there. Other code pages, read as Windows-1252, have nothing else.
_NOT_WESTERN = re.compile(r"[^\x00-\x7f]{4}|[ÂÃ][^\x00-\x7f]")


class Header(NamedTuple):
    delimiter: str
    line: int  # the last of its lines
    names: list[str]


def read_sheet(
    path: Path, columns: Columns, encoding: str | None
) -> Iterator[tuple[int, dict[str, str | None]]]:
    """Each row under the header that is not empty, with its line. An empty cell is None."""
    chunks = list(text_chunks(path, encoding)) if encoding else _chunks(path)
    if not any(chunk.strip() for chunk in chunks):
        raise ValueError(f"{path} is empty")
    header = find_header(chunks[0], columns)
    if header is None:
        widest = max((row for _, _, row in _first_rows(chunks[0])), key=_filled, default=[])
        has = ", ".join(repr(name) for name in widest if name.strip())[:200]
        raise ValueError(f"{path} needs a header with {NEEDS}; it has {has}. Name the fields with `columns`")
    names = [name.strip() or f"column {number}" for number, name in enumerate(header.names, 1)]
    known = [normal(name) for name in names]
    if twice := [name for name in names if known.count(normal(name)) > 1]:
        raise ValueError(f"{path}:{header.line}: two columns are named {twice[0]!r}")
    for line, row in _rows(path, chunks, header):
        if _filled(row[len(names) :]):
            raise ValueError(
                f"{path}:{line}: the row has {len(row)} cells and the header {len(names)}; "
                f"put quotes around a cell that holds {header.delimiter!r}"
            )
        # Joining sheets leaves their headers between the rows.
        if _filled(row) and [cell.strip("\ufeff") for cell in row] != header.names:
            cells = itertools.zip_longest(names, row[: len(names)], fillvalue="")
            yield line, {name: cell if cell.strip() else None for name, cell in cells}


def find_header(start: str, columns: Columns) -> Header | None:
    """Of the first rows that name the fields of a record, under each delimiter, the one with most names."""
    headers: dict[str, Header] = {}
    for delimiter, line, row in _first_rows(start):
        fields = Fields({normal(name): "-" for name in row}, columns)
        if form_of(fields):
            headers.setdefault(delimiter, Header(delimiter, line, row))
    return max(headers.values(), key=lambda header: _filled(header.names), default=None)


def _first_rows(start: str) -> Iterator[tuple[str, int, list[str]]]:
    for delimiter in _DELIMITERS:
        reader = csv.reader(_lines([start]), delimiter=delimiter, skipinitialspace=True)
        try:
            for row in itertools.islice(filter(_filled, reader), _MOST_TITLE_ROWS):
                yield delimiter, reader.line_num, row
        except csv.Error:
            continue  # Under the wrong delimiter, a quote can make the rest of the file one cell.


def _rows(path: Path, chunks: list[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    # A header that has a space after each delimiter shows that those in the rows are padding too.
    padded = f"{header.delimiter} " in next(itertools.islice(_lines(chunks), header.line - 1, None))

    def parsed(quoting: bool) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(
            itertools.islice(_lines(chunks), header.line, None),
            delimiter=header.delimiter,
            quotechar='"' if quoting else None,
            quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
            skipinitialspace=padded,
            strict=True,
        )
        line = header.line + 1
        try:
            for row in reader:
                yield line, [cell.strip(" ") for cell in row] if padded else row
                line = header.line + reader.line_num + 1
        except csv.Error:
            raise ValueError(
                f"{path}:{line}: a quote is not closed, or is not doubled inside a cell"
            ) from None

    limit = csv.field_size_limit(MOST_BYTES)
    try:
        # Programs write TSV without quoting, so there a quote may be just a character.
        yield from parsed(header.delimiter != "\t" or _parses(parsed(True)))
    finally:
        csv.field_size_limit(limit)


def _parses(rows: Iterator[object]) -> bool:
    try:
        return all(rows)
    except ValueError:
        return False


def _chunks(path: Path) -> list[str]:
    try:
        return list(text_chunks(path))
    except EncodingError as error:
        try:
            chunks = list(text_chunks(path, "cp1252"))
        except ValueError:
            raise error from None
        if any(map(_NOT_WESTERN.search, chunks)):
            raise
    warnings.warn(f"{path} is not UTF-8, and was read as Windows-1252: check its accents", stacklevel=1)
    return chunks


def _lines(chunks: Iterable[str]) -> Iterator[str]:
    """Not `splitlines`, which also breaks at characters that a cell may hold."""
    rest = ""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split("\n")
        yield from (line + "\n" for line in lines)
    yield rest


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
