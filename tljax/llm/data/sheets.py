"""CSV, TSV and Excel workbooks: the rows under a header, with every cell as text."""

import csv
import datetime
import decimal
import itertools
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tljax._extras import require
from tljax.llm.data.fields import Wanted, normal

MOST_WORKBOOK_BYTES = 256 << 20  # unpacked; openpyxl holds all of it in memory, many times over
_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 20
_LINES = re.compile(r".*\n|.+")  # `splitlines` also breaks at characters that a cell may hold.
_TOTAL = re.compile(r"(grand )?(totals?|sum|average):?\s[-\s\d.,%$€£]+", re.IGNORECASE)
# A number format's parts: a currency, quoted or escaped text, a colour or padding, and any other character.
_FORMAT_PARTS = re.compile(r'\[\$([^\]-]*)[^\]]*\]|"([^"]*)"|\\(.)|\[[A-Za-z]\w*\]|[_*].|(.)')

Records = Iterator[tuple[str, Any]]  # each after its place, as an error names it


class Row(NamedTuple):
    line: int
    cells: list[Any]  # text, or the error to raise if the cell is used

    @property
    def width(self) -> int:
        return sum(bool(str(cell).strip()) for cell in self.cells)


def read_csv(path: Path, text: str, wanted: Wanted, unused: list[str]) -> Records:
    text = text.replace("\n\ufeff", "\n")  # Joining files leaves their byte order marks before their headers.
    found = csv_header(text, wanted)
    if found is None:
        raise _no_header(path, wanted, (row for each in _DELIMITERS for row in _first_rows(text, each)))
    delimiter, header = found
    limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))
    try:
        rows = _csv_rows(path, text, delimiter, header)
    finally:
        csv.field_size_limit(limit)
    for row in rows:
        if Row(row.line, row.cells[len(header.cells) :]).width:
            raise ValueError(
                f"{path}:{row.line}: the row has {len(row.cells)} cells and the header {len(header.cells)}; "
                f"put quotes around a cell that holds {delimiter!r}"
            )
    return _records(f"{path}:", header, [*_first_rows(text, delimiter)], rows, wanted, unused)


def csv_header(text: str, wanted: Wanted) -> tuple[str, Row] | None:
    """The delimiter that gives the header most names, and that header."""
    headers = [(each, row) for each in _DELIMITERS if (row := _header(_first_rows(text, each), wanted))]
    return max(headers, key=lambda found: found[1].width, default=None)


def is_tab_table(text: str) -> bool:
    """Whether tabs part each of the first lines into as many cells, and do not only indent them."""
    rows = list(_first_rows(text, "\t"))
    return len({len(row.cells) for row in rows}) == 1 and sum(row.width > 1 for row in rows) > 1


def read_workbook(path: Path, wanted: Wanted, sheet: str | None, unused: list[str]) -> Records:
    """The records of the sheet of that name, or else of the only visible sheet that has a header."""
    sheets, visible = _workbook_rows(path)
    if sheet is not None and sheet not in sheets:
        raise ValueError(f"{path} has no sheet {sheet!r}; its sheets are {', '.join(map(repr, sheets))}")
    names = visible if sheet is None else [sheet]
    headers = {name: row for name in names if (row := _header(sheets[name], wanted))}
    if not headers:
        raise _no_header(path, wanted, (row for name in names for row in sheets[name][:_MOST_TITLE_ROWS]))
    name, header = next(iter(headers.items()))
    if len(headers) > 1:  # They may well be a training set and a test set.
        listed = ", ".join(map(repr, headers))
        raise ValueError(f"{path} has records in the sheets {listed}: choose one with `columns` sheet=NAME")
    unused += (f"the sheet {other!r}" for other in sheets if other != name and sheets[other] and not sheet)
    rows = [row for row in sheets[name] if row.line > header.line]
    if wanted.keeps_empty_rows and rows:
        by_line = {row.line: row for row in rows}
        rows = [by_line.get(line, Row(line, [""])) for line in range(header.line + 1, rows[-1].line + 1)]
    return _records(f"{path}, sheet {name!r}, row ", header, sheets[name], rows, wanted, unused)


def _header(rows: Iterable[Row], wanted: Wanted) -> Row | None:
    """The first row that names a record's fields, if the rows above it can be a title.

    A title is narrower than the header, or has an empty row under it. Otherwise the table has begun, and this
    is one of its rows that happens to hold a word like `text`.
    """
    named = {normal(name) for name in wanted.columns.values() if name}
    above: list[Row] = []
    for row in itertools.islice(rows, _MOST_TITLE_ROWS):
        names = dict.fromkeys(map(normal, row.cells), "-")
        if above and row.line > above[-1].line + 1:
            above = []
        is_first = all(other.width < row.width for other in above) or (named and named <= names.keys())
        if is_first and wanted.fits(names):
            return row
        above.append(row)
    return None


def _no_header(path: Path, wanted: Wanted, rows: Iterable[Row]) -> ValueError:
    widest = max(rows, key=lambda row: row.width, default=Row(1, []))
    has = ", ".join(repr(name) for name in widest.cells if name)[:200] or "nothing"
    return ValueError(
        f"{path} needs a header with {wanted.needs}; it has {has}. "
        f"Name the fields with `columns` {wanted.naming}"
    )


def _records(
    place: str, header: Row, first: list[Row], rows: list[Row], wanted: Wanted, unused: list[str]
) -> Records:
    names = [str(name).strip() or f"column {number}" for number, name in enumerate(header.cells, 1)]
    known = [normal(name) for name in names]
    if twice := [name for name in names if known.count(normal(name)) > 1]:
        raise ValueError(f"{place}{header.line}: two columns are named {twice[0]!r}")
    if first[0].line < header.line:
        unused.append("the rows above the header")
    last = next((row for row in reversed(rows) if row.width), header)
    if _TOTAL.fullmatch(" ".join(map(str, last.cells)).strip()):
        raise ValueError(
            f"{place}{last.line}: the last row is a total: delete it, or move it up if it is a record"
        )
    repeated = [name for name in map(normal, header.cells) if name]
    for row in rows:
        filled = [normal(cell) for cell in row.cells if str(cell).strip()]
        # Joining sheets leaves their headers between the rows.
        if len(repeated) > 1 and sorted(filled) == sorted(repeated):
            if filled != repeated:
                raise ValueError(f"{place}{row.line}: a second header has the columns in another order")
        elif filled or (wanted.keeps_empty_rows and row.cells and row.line < last.line):
            yield f"{place}{row.line}", dict(zip(names, itertools.chain(row.cells, itertools.repeat(""))))  # noqa: B905


def _first_rows(text: str, delimiter: str) -> Iterator[Row]:
    """Those that are not empty. Under the wrong delimiter, a quote can make all the rest one cell."""
    reader = csv.reader(
        (line[0] for line in _LINES.finditer(text)), delimiter=delimiter, skipinitialspace=True
    )
    line = 1
    try:
        for cells in itertools.islice(reader, 2 * _MOST_TITLE_ROWS):
            if any(map(str.strip, cells)) and not cells[0].startswith("sep="):  # Excel's hint is no title.
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error:
        return


def _csv_rows(path: Path, text: str, delimiter: str, header: Row, quoted: bool = True) -> list[Row]:
    """Those under the header."""
    lines = _LINES.findall(text)[header.line - 1 :]
    # A header that has a space after each delimiter shows that those in the rows are padding too.
    padded = lines[0].count(f"{delimiter} ") == lines[0].count(delimiter) > 0
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=padded, strict=True)  # type: ignore[arg-type]
    rows, spans, start = [], {}, 0
    try:
        for cells in reader:
            rows.append(Row(header.line + start, [cell.strip(" ") for cell in cells] if padded else cells))
            if reader.line_num > start + 1:
                spans[header.line + start] = lines[start : reader.line_num]
            start = reader.line_num
    except csv.Error:
        if delimiter == "\t" and quoted and '""' not in text:  # Many programs write TSV without quoting.
            return _csv_rows(path, text, delimiter, header, quoted=False)
        raise ValueError(
            f"{path}:{header.line + start}: a quote is not closed, or is not doubled inside a cell"
        ) from None

    def is_row(line: str) -> bool:
        cells = line.split(delimiter)
        is_prose = not padded and re.search(r"[,;] |\d,\d{3}\b", line) and delimiter in ",;"
        return len(cells) == len(header.cells) and Row(0, cells).width > 1 and not is_prose

    # Two stray quotes make valid CSV of the rows between them. One true cell of several lines rules that out.
    if spans and all(is_row(line) for span in spans.values() for line in span if line.strip()):
        line, span = next(iter(spans.items()))
        if "".join(span).count('"') == 2:
            raise ValueError(
                f"{path}:{line}: a quote joins the rows up to line {line + len(span) - 1} into one cell. "
                'Write a quote that is text as "" inside a quoted cell, or, if these lines are one cell, '
                "put quotes around the row's other cells too"
            )
    return rows[1:]


def _workbook_rows(path: Path) -> tuple[dict[str, list[Row]], list[str]]:
    """Each sheet's rows that are not empty, and the names of the visible sheets."""
    load = require("openpyxl").load_workbook
    with (
        path.open("rb") as file,
        warnings.catch_warnings(action="ignore"),
    ):  # It warns of styles that it skips.
        try:
            archive = zipfile.ZipFile(file)
            is_small = sum(part.file_size for part in archive.infolist()) <= MOST_WORKBOOK_BYTES
            books = [load(file, data_only=stored).worksheets for stored in (True, False) if is_small]
            # A program that cannot calculate stores 0 for each formula, and asks Excel to calculate.
            is_stale = is_small and b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
        except Exception as error:  # openpyxl passes on whatever its parsers raise.
            raise ValueError(f"{path} is damaged, has a password, or is not an .xlsx workbook") from error
    if not is_small:
        raise ValueError(f"{path} unpacks to over {MOST_WORKBOOK_BYTES >> 20} MB: save it as CSV")
    rows = {
        sheet.title: _sheet_rows(sheet, formulas, is_stale) for sheet, formulas in zip(*books, strict=True)
    }
    return rows, [sheet.title for sheet in books[0] if sheet.sheet_state == "visible"]


def _sheet_rows(sheet: Any, formulas: Any, is_stale: bool) -> list[Row]:
    texts: dict[int, dict[int, Any]] = defaultdict(dict)
    # `iter_rows` would make every cell up to the last formatted one, which can be billions.
    for (line, column), cell in sorted(sheet._cells.items()):
        has_no_value = (cell.value is None and cell.data_type != "str") or (is_stale and cell.value == 0)
        if has_no_value and formulas.cell(line, column).data_type == "f":
            cause = "a formula with no stored value: calculate and save the workbook in a spreadsheet program"
            texts[line][column] = ValueError(f"cell {cell.coordinate} holds {cause}")
        elif cell.data_type == "e":
            texts[line][column] = ValueError(f"cell {cell.coordinate} holds the error {cell.value}")
        elif cell.value is not None and (text := _cell_text(cell.value, cell.number_format)).strip():
            texts[line][column] = text
    for merged in sheet.merged_cells.ranges:  # A cell that spans several rows belongs to each.
        if value := texts.get(merged.min_row, {}).get(merged.min_col):
            for line in filter(texts.__contains__, range(merged.min_row, merged.max_row + 1)):
                texts[line][merged.min_col] = value
    used = range(1, max(map(max, texts.values()), default=0) + 1)
    return [Row(line, [cells.get(column, "") for column in used]) for line, cells in texts.items()]


def _cell_text(value: Any, number_format: str) -> str:
    """As the sheet shows it, except that dates are in ISO form, since their look depends on the locale."""
    if isinstance(value, str):
        return re.sub(r"(_x000D_|\r)\n?", "\n", value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number_text(
            decimal.Decimal(value if isinstance(value, int) else f"{value:.15g}"), number_format
        )
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        text = f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    else:
        text = str(value).removesuffix(" 00:00:00")
    return text.removesuffix(":00") if text.count(":") == 2 and "s" not in number_format.lower() else text


def _number_text(value: decimal.Decimal, number_format: str) -> str:
    """With its format's decimals, leading zeros, separators, currency and percent sign."""
    sections = number_format.split(";")
    has_own_sign = value < 0 and len(sections) > 1
    parts = _FORMAT_PARTS.findall(sections[has_own_sign])
    shown = [("".join(literal) + code, bool(code) and code in "0#?") for *literal, code in parts]
    codes = "".join(code for *_, code in parts)
    places = [at for at, (_, is_digit) in enumerate(shown) if is_digit]
    # General, text, scientific, fractions, conditions and thousands left off: the plain value is exact.
    if not places or re.search(r"[Ee/\[]|,(?![0#?])", codes):
        return f"{value:f}"
    whole, _, fraction = re.sub(r"[^0#?.,]", "", codes).partition(".")
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        digits, _, decimals = f"{abs(value) * 100 ** codes.count('%'):.{len(fraction)}f}".partition(".")
    digits, decimals = digits.zfill(whole.count("0")), decimals.rstrip("0").ljust(fraction.count("0"), "0")
    texts = [text for text, _ in shown]
    if "," in whole or fraction:
        grouped = re.sub(r"\B(?=(\d{3})+$)", "," * ("," in whole), digits)
        start = places[0] - (texts[places[0] - 1] == "." and not whole)
        texts[start : places[-1] + 1] = [grouped + "." * bool(decimals) + decimals]
    else:  # The digits fill their places from the right, as in 000-0000.
        for at in reversed(places):
            digits, texts[at] = ("", digits) if at == places[0] else (digits[:-1], digits[-1:])
    text = "".join(texts).strip()
    # Where only a colour marks a negative number, the text needs a sign.
    return "-" * (value < 0 and not (has_own_sign and re.search(r"[-(]", text))) + text
