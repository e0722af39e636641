"""Sheets, Parquet, gzip and Python objects give the examples that the same records do."""

import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from tests.llm.data.reading import TOKENIZER, assistant, read_shown, user
from tljax.llm import data
from tljax.llm.data import text_file

ROWS = [('März; "so", then\non', "007"), ("none?", "NA"), ("price", "1.50")]
EXPECTED = [f"user:{question}$assistant:«{answer}$»" for question, answer in ROWS]
RECORDS = [{"prompt": question, "completion": answer} for question, answer in ROWS]
CALLS = [
    {"messages": [user("q"), assistant(None, tool_calls=[{"name": "f", "arguments": arguments}])]}
    for arguments in ({"x": 1}, {"y": "z"})
]


def sheet(delimiter=",", header=("Question", "Answer"), end="\n"):
    rows = [header, ('"März; ""so"", then\non"', "007"), *ROWS[1:]]
    return "".join(delimiter.join(row) + end for row in rows)


@pytest.mark.parametrize(
    ("name", "raw"),
    [
        ("clean.csv", sheet().encode()),
        ("excel.CSV", sheet(";", end="\r\n").encode("utf-8-sig")),
        ("tabs.tsv", sheet("\t").encode()),
        ("unicode.txt", sheet("\t", end="\r\n").encode("utf-16")),
        ("titled.csv", ("sep=;\nDates, spring;\n;\n" + sheet(";", end="\n;\n\n")).encode()),
        ("wide.csv", sheet(end=",,\n").encode()),
        ("padded.csv", sheet(", ").encode()),
        ("joined.csv", (sheet() + "\ufeffQuestion,Answer\n").encode()),
        ("packed.csv.gz", gzip.compress(sheet().encode())),
        ("packed.jsonl.gz", gzip.compress("\n".join(map(json.dumps, RECORDS)).encode())),
        ("wrapped.json", json.dumps({"data": RECORDS}).encode()),
        ("number.json", json.dumps(RECORDS).replace('"1.50"', "1.50").encode()),
    ],
)
def test_how_a_table_is_saved_changes_nothing(tmp_path, name, raw):
    (tmp_path / name).write_bytes(raw)
    assert read_shown(tmp_path / name) == EXPECTED
    assert data.read(tmp_path / name, TOKENIZER).digest == data.read(RECORDS, TOKENIZER).digest


def test_a_western_code_page_is_read_with_a_warning(tmp_path):
    (tmp_path / "d.csv").write_bytes(sheet().encode("cp1252"))
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert read_shown(tmp_path / "d.csv") == EXPECTED


def test_columns_find_the_header(tmp_path):
    (tmp_path / "d.csv").write_text("A title\n" + sheet(header=("Date, raw".join('""'), "ISO")), "utf-8")
    assert read_shown(tmp_path / "d.csv", columns={"prompt": "date, raw", "completion": "iso"}) == EXPECTED


def test_prose_with_a_line_like_a_header_stays_prose(tmp_path):
    (tmp_path / "d.txt").write_text("It goes:\nquestion, answer\nand so, on")
    assert read_shown(tmp_path / "d.txt") == ["«It goes:\nquestion, answer\nand so, on$»"]


def test_a_quote_in_a_tsv_may_be_only_a_character(tmp_path):
    (tmp_path / "d.tsv").write_text('prompt\tcompletion\n"So" he said\ta\n')
    assert read_shown(tmp_path / "d.tsv") == ['user:"So" he said$assistant:«a$»']


@pytest.mark.parametrize(
    ("name", "raw", "cause"),
    [
        ("d.csv", b"prompt,completion\na,b\nc,d,e\n", "d.csv:3: the row has 3 cells"),
        ("d.csv", b'prompt,completion\na,b\n"c,d\ne,f\n', "d.csv:3: a quote is not closed"),
        ("d.csv", b"prompt,Answer\na,b\nc,\n", "d.csv:3: 'Answer' is empty"),
        ("d.csv", b"prompt,completion,Prompt\na,b,c\n", "two columns are named"),
        ("d.csv", "prompt,completion\nпривет,мир\n".encode("cp1251"), "d.csv:2: .*save the file as UTF-8"),
        ("d.csv", b"prompt,completion\n", "no records"),
        ("d.csv.gz", gzip.compress(sheet().encode())[:-9], "incomplete gzip"),
        ("d.parquet", b"PAR1 cut short", "is not Parquet"),
        ("d.xlsx", b"PK", "save the sheet as CSV"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, name, raw, cause):
    (tmp_path / name).write_bytes(raw)
    with pytest.raises(ValueError, match=cause):
        data.read(tmp_path / name, TOKENIZER)


def test_the_size_limit_holds_for_what_a_gzip_file_unpacks_to(tmp_path, monkeypatch):
    monkeypatch.setattr(text_file, "MOST_BYTES", 1000)
    (tmp_path / "d.txt.gz").write_bytes(gzip.compress(b"a " * 1000))
    with pytest.raises(ValueError, match="larger than the limit"):
        data.read(tmp_path / "d.txt.gz", TOKENIZER)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("d.csv", sheet()),
        ("d.json", json.dumps(RECORDS, indent=1)),
        ("d.txt", "the cat  is\n\né and\nof " * 9),
    ],
)
def test_where_a_file_is_cut_into_chunks_changes_nothing(tmp_path, monkeypatch, name, text):
    (tmp_path / name).write_text(text, "utf-8", newline="\r\n")
    whole = data.read(tmp_path / name, TOKENIZER, 48)
    for size in range(18, 30):
        monkeypatch.setattr(text_file, "_CHUNK", size)
        parts = data.read(tmp_path / name, TOKENIZER, 48)
        assert [e.tokens.tolist() for e in parts] == [e.tokens.tolist() for e in whole]
        assert parts.digest == whole.digest


@pytest.mark.parametrize("records", [RECORDS, CALLS])
def test_parquet(tmp_path, records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "d.parquet")
    assert read_shown(tmp_path / "d.parquet") == read_shown(records)


@pytest.mark.reference
@pytest.mark.parametrize("records", [RECORDS, CALLS])
def test_a_hugging_face_dataset(records):
    import datasets

    dataset = datasets.Dataset.from_list(records)
    for source in (dataset, dataset.to_iterable_dataset(), dataset.with_format("numpy")):
        assert read_shown(source) == read_shown(records)
    with pytest.raises(TypeError, match="got DatasetDict"):
        read_shown(datasets.DatasetDict(train=dataset))
