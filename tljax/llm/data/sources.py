"""The records of a file or of a Python object, one at a time."""

import gzip
import importlib
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tljax.llm.data.fields import Wanted
from tljax.llm.data.sheets import Records, csv_header, is_tab_table, read_csv, read_workbook

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

MOST_BYTES = 1 << 30
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_JSON_GAP = re.compile(r"[\s,\ufeff]*")  # Joining files leaves their byte order marks between records.
_UNSUPPORTED = {
    **dict.fromkeys((".xls", ".xlsb", ".ods", ".fods", ".numbers"), "save the sheet as .xlsx or as CSV"),
    **dict.fromkeys((".arrow", ".feather"), "export it as Parquet"),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst"), "unpack it first"),
}


class PlainText(NamedTuple):
    text: str


class _Number(float):
    """Keeps its spelling, so that the answer 1.50 is not learned as 1.5."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def read_text(path: str | os.PathLike[str], encoding: str | None = None) -> str:
    """The text of a file, which may be gzipped, with "\\n" line ends.

    A byte order mark decides the encoding. A file without one is in `encoding`, by default UTF-8.
    """
    path = Path(path).expanduser()
    raw = _read_bytes(path)
    marked = json.detect_encoding(raw)
    name = marked if marked in ("utf-8-sig", "utf-16", "utf-32") else encoding or "utf-8"
    remedy = "save the file as UTF-8, or give its `encoding`, such as cp1252, cp1250, shift_jis or utf-16-le"
    try:
        text = _with_newlines(raw.decode(name))
    except LookupError:
        raise ValueError(f"`encoding` {name!r} is not known: try one such as cp1252 or shift_jis") from None
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(name if name != "utf-8-sig" else "utf-8", "replace")
        line, name = _with_newlines(before).count("\n") + 1, name.removesuffix("-sig").upper()
        raise ValueError(f"{path}:{line}: this is not {name} text: {remedy}") from None
    if (at := text.find("\0")) >= 0:
        line = text.count("\n", 0, at) + 1
        raise ValueError(f"{path}:{line}: this is binary data, or UTF-16 with no byte order mark: {remedy}")
    return text


def name_of(source: Source) -> str:
    return str(Path(source).expanduser()) if isinstance(source, str | os.PathLike) else "the data"


def records_of(
    source: Source, wanted: Wanted, sheet: str | None, encoding: str | None, unused: list[str]
) -> Records:
    """A plain text is one record. The parts of a file that hold no records are added to `unused`."""
    suffix = Path(name_of(source).lower().removesuffix(".gz")).suffix
    if suffix in (".xlsx", ".xlsm"):
        return read_workbook(Path(name_of(source)), wanted, sheet, unused)
    if sheet is not None:
        raise ValueError(f"`columns` names a sheet, but {name_of(source)} is not a workbook")
    if not isinstance(source, str | os.PathLike):
        if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable) or hasattr(source, "iloc"):
            kind = type(source).__name__
            raise TypeError(f"the data should be a path, a list of dicts or a datasets.Dataset, got {kind}")
        records = map(_arrow_row, source) if hasattr(source, "features") else source
        return ((f"record {number}", record) for number, record in enumerate(records, 1))
    path = Path(source).expanduser()
    if suffix in _UNSUPPORTED:
        raise ValueError(f"{path}: {suffix} files are not supported; {_UNSUPPORTED[suffix]}")
    if suffix in (".parquet", ".pq"):
        return ((f"{path}, row {n}", _arrow_row(row)) for n, row in enumerate(_parquet_rows(path), 1))
    text = read_text(path, encoding)
    if not text or text.isspace():
        raise ValueError(f"{path} is empty")
    if suffix in (".csv", ".tsv"):
        return read_csv(path, text, wanted, unused)
    if suffix in _JSON_SUFFIXES or _JSON_START.match(text):
        return _json_records(path, text, wanted, unused)
    # Excel saves its "Unicode Text" as .txt. Prose can have a line such as "question, answer", but not first.
    found = csv_header(text, wanted)
    has_header = found and len(found[1].cells) > 1 and (found[0] == "\t" or found[1].line == 1)
    if wanted.columns or has_header or is_tab_table(text):
        return read_csv(path, text, wanted, unused)
    return iter([(str(path), PlainText(text))])


def _read_bytes(path: Path) -> bytes:
    raw = bytearray()
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        size = os.fstat(file.fileno()).st_size
        try:
            while max(size, len(raw)) <= MOST_BYTES:
                if not (part := stream.read(1 << 20)):
                    return bytes(raw)
                raw += part
        except (EOFError, gzip.BadGzipFile, zlib.error):
            raise ValueError(f"{path} is a damaged or incomplete gzip file") from None
    raise ValueError(f"{path} is larger than the limit of {MOST_BYTES >> 30} GB for a text file")


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _json_records(path: Path, text: str, wanted: Wanted, unused: list[str]) -> Records:
    """The items of one array, or values one after another, each with the line where it starts."""

    def after_gap(at: int) -> int:
        return _JSON_GAP.match(text, at).end()  # type: ignore[union-attr]

    decoder = json.JSONDecoder(parse_float=_Number, object_pairs_hook=_object)
    is_array = text.startswith("[", at := after_gap(0))
    at, line, counted = after_gap(at + is_array), 1, 0
    while not text.startswith("]", at) if is_array else at < len(text):
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, end = decoder.raw_decode(text, at)
        except RecursionError:
            raise ValueError(f"{path}:{line}: invalid JSON: it is nested too deeply") from None
        except ValueError as error:
            raise ValueError(f"{path}:{line}: invalid JSON: {str(error).partition(' (char')[0]}") from None
        if key := _key_of_records(value, wanted):
            unused += (other for other in value if other != key)
            yield from ((f"{path}:{line}, record {n}", record) for n, record in enumerate(value[key], 1))
        else:
            yield f"{path}:{line}", value
        at = after_gap(end)
    if is_array and after_gap(at + 1) < len(text):
        raise ValueError(f"{path}:{line}: invalid JSON: there is more after the array")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) is not value and found[key] != value:
            raise ValueError(f"the key {key!r} has two values")
    return found


def _key_of_records(value: Any, wanted: Wanted) -> str | None:
    """Of the list of records in `{"data": [...]}`, or under an object's only key."""
    if not isinstance(value, dict) or not value:
        return None
    key = "data" if len(value) > 1 else next(iter(value))
    first = value[key][0] if isinstance(value.get(key), list) and value[key] else None
    try:
        is_wrapper = isinstance(first, dict) and not wanted.fits(value) and wanted.fits(first)
    except ValueError:
        return None  # Reading it as a record gives the error its place.
    return key if is_wrapper else None


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    try:
        pyarrow, parquet = map(importlib.import_module, ("pyarrow", "pyarrow.parquet"))
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"reading {path} needs the package pyarrow: install it, or tljax with its parquet extra"
        ) from error
    with path.open("rb") as stream:
        try:
            for batch in parquet.ParquetFile(stream).iter_batches(256):
                yield from batch.to_pylist()
        except (pyarrow.ArrowException, OSError) as error:
            raise ValueError(f"{path} is damaged, or is not Parquet: {str(error).splitlines()[0]}") from None


def _arrow_row(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _without_padding(cell) for name, cell in row.items()}


def _without_padding(value: Any) -> Any:
    """Arrow pads each object in a column with nulls for the others' keys, even a call's arguments."""
    if hasattr(value, "tolist"):  # from a Dataset that is formatted as arrays
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    return [_without_padding(item) for item in value] if isinstance(value, list) else value
