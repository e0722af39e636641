"""A workbook's cells read as the sheet shows them, or are refused by their address."""

import datetime
import zipfile

import openpyxl
import pytest

from tests.llm.data.reading import TOKENIZER, read_shown
from tljax.llm import data
from tljax.llm.data import sheets

HEADER = ["Question", "Answer"]


def book_of(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


@pytest.fixture
def path(tmp_path):
    return tmp_path / "d.xlsx"


def answers(path, book=None, **options):
    if book:
        book.save(path)
    return [example.answer_text(TOKENIZER) for example in data.read(path, TOKENIZER, **options)]


def rewrite(path, old, new):
    """openpyxl cannot store a formula's value, so the XML is edited."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in part for part in parts.values())
    with zipfile.ZipFile(path, "w") as archive:
        for name, part in parts.items():
            archive.writestr(name, part.replace(old, new))


CELLS = [
    ("007", "@", "007"),
    ("one_x000D_\ntwo", "General", "one\ntwo"),
    (42.0, "General", "42"),
    (0.1 + 0.2, "General", "0.3"),
    (123456789012345, "General", "123456789012345"),
    (0.00001, "General", "0.00001"),
    (True, "General", "TRUE"),
    (7, "000", "007"),
    (12345, "000", "12345"),
    (5551234, "000\\-0000", "555-1234"),
    (2125551234, '"("000") "000-0000', "(212) 555-1234"),
    (2125551234, "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####", "2125551234"),
    (1.5, "0.00", "1.50"),
    (2.5, "0", "3"),
    (1.5, "0.0#", "1.5"),
    (0.25, "0%", "25%"),
    (-0.1234, "0.0%", "-12.3%"),
    (1234567.891, "#,##0.00", "1,234,567.89"),
    (1234.5, '"$"#,##0.00', "$1,234.50"),
    (1234.5, "#,##0.00\\ [$€-407]", "1,234.50 €"),
    (-1234, "#,##0_);[Red](#,##0)", "(1,234)"),
    (-5, "0;[Red]0", "-5"),
    (5, '0" kg"', "5 kg"),
    (1500, "0.00E+00", "1500"),
    (datetime.date(2021, 3, 4), "mm-dd-yy", "2021-03-04"),
    (datetime.datetime(2021, 3, 4, 6, 40), "d/m/yy h:mm", "2021-03-04 06:40"),
    (datetime.time(6, 40), "h:mm:ss", "06:40:00"),
    (datetime.timedelta(hours=26, minutes=5), "[h]:mm", "26:05"),
]


def test_cells_read_as_they_are_shown(path):
    book = book_of(HEADER, *(["q", value] for value, _, _ in CELLS))
    for cell, (_, number_format, _) in zip(book.active["B"][1:], CELLS, strict=True):
        cell.number_format = number_format
    assert answers(path, book) == [text for _, _, text in CELLS]


def test_titles_margins_and_merged_cells(path):
    book = book_of(
        ["Spring quiz"], [], [None, "System", *HEADER], [None, "s", "q", "a"], [], [None, None, "p", "b"]
    )
    book.active.merge_cells("A1:D1")
    book.active.merge_cells("B4:B6")
    book.active["XFD1048576"].number_format = "0"
    book.save(path)
    with pytest.warns(data.DataWarning, match="not used: the rows above the header"):
        assert read_shown(path) == ["system:s$user:q$assistant:«a$»", "system:s$user:p$assistant:«b$»"]


def test_a_formula_gives_its_stored_value_or_is_refused(path):
    refusal = r"sheet 'Sheet', row 2: cell B2 holds a formula with no stored value"
    with pytest.raises(ValueError, match=refusal):
        answers(path, book_of(HEADER, ["q", "=6*7"]))
    rewrite(path, b"</f>", b"</f><v>0</v>")  # as XlsxWriter leaves it
    with pytest.raises(ValueError, match=refusal):
        answers(path)
    rewrite(path, b' fullCalcOnLoad="1"', b"")
    assert answers(path) == ["0"]
    rewrite(path, b"</f><v>0</v>", b"</f><v>42</v>")
    assert answers(path) == ["42"]


def test_an_error_is_refused_only_in_a_column_that_is_used(path):
    assert answers(path, book_of([*HEADER, "id"], ["q", "a", "#REF!"])) == ["a"]
    with pytest.raises(ValueError, match="row 3: cell B3 holds the error #N/A"):
        answers(path, book_of(HEADER, ["q", "a"], ["p", "#N/A"]))


def test_one_sheet_is_read_and_the_others_are_named(path):
    book = book_of(["About this file"])
    for name in ("Train", "Test"):
        book.create_sheet(name).append(HEADER)
        book[name].append(["q", name])
    with pytest.raises(ValueError, match=r"sheets 'Train', 'Test': choose one with `columns` sheet=NAME"):
        answers(path, book)
    assert answers(path, columns={"sheet": "Test"}) == ["Test"]
    with pytest.raises(ValueError, match="no sheet 'Dev'"):
        answers(path, columns={"sheet": "Dev"})
    with pytest.raises(ValueError, match="is not a workbook"):
        answers([{"text": "t"}], columns={"sheet": "Test"})
    book["Test"].sheet_state = "hidden"
    with pytest.warns(data.DataWarning, match="not used: the sheet 'Sheet', the sheet 'Test'"):
        assert answers(path, book) == ["Train"]


def test_the_size_limit_holds_for_what_a_workbook_unpacks_to(path, monkeypatch):
    monkeypatch.setattr(sheets, "MOST_WORKBOOK_BYTES", 1 << 16)
    with pytest.raises(ValueError, match="unpacks to over"):
        answers(path, book_of(HEADER, *(["q", f"{n}" * 30_000] for n in range(3))))
