"""Sheets, Parquet, gzip and Python objects give the examples that the same records do."""

import csv
import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from tests.llm.data.reading import TOKENIZER, assistant, read_shown, user
from tljax.llm import data
from tljax.llm.data import reading, sources
from tljax.llm.data.sources import read_text

pytestmark = pytest.mark.filterwarnings("ignore::tljax.llm.data.DataWarning")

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
        ("quoted.csv", (sheet() + '\ufeff"Question","Answer"\n').encode("utf-8-sig")),
        ("packed.csv.gz", gzip.compress(mtime=0, data=sheet().encode())),
        ("packed.jsonl.gz", gzip.compress(mtime=0, data="\n".join(map(json.dumps, RECORDS)).encode())),
        ("wrapped.json", json.dumps({"data": RECORDS}).encode()),
        ("number.json", json.dumps(RECORDS).replace('"1.50"', "1.50").encode()),
    ],
)
def test_how_a_table_is_saved_changes_nothing(tmp_path, name, raw):
    (tmp_path / name).write_bytes(raw)
    assert read_shown(tmp_path / name) == EXPECTED
    assert data.read(tmp_path / name, TOKENIZER).digest == data.read(RECORDS, TOKENIZER).digest


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_way_of_saving_gives_the_same_text(tmp_path, encoding, newline):
    (tmp_path / "text").write_text("naïve 日本\nsecond line\n", encoding, newline=newline)
    assert read_text(tmp_path / "text") == "naïve 日本\nsecond line\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_outranks_the_given_encoding(tmp_path, encoding):
    (tmp_path / "text").write_text("\ufeffŻółć", encoding)
    assert read_text(tmp_path / "text", "cp1252") == "Żółć"


@pytest.mark.parametrize(
    ("encoding", "word", "line"),
    [
        ("cp1250", "Łoś", 2),
        ("cp1252", "März", 2),
        ("cp1254", "ağaç", 2),
        ("shift_jis", "日本", 2),
        ("utf-16-le", "a", 1),
    ],
)
def test_another_encoding_is_read_only_when_it_is_named(tmp_path, encoding, word, line):
    (tmp_path / "d.csv").write_text(f"prompt,completion\nq,{word}\n", encoding, newline="\r")
    with pytest.raises(ValueError, match=f"d.csv:{line}: .*`encoding`"):
        read_shown(tmp_path / "d.csv")
    assert read_shown(tmp_path / "d.csv", encoding=encoding) == [f"user:q$assistant:«{word}$»"]
    with pytest.raises(ValueError, match="`encoding` 'ansi!' is not known"):
        read_shown(tmp_path / "d.csv", encoding="ansi!")


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ('q,"1 Elm St\nDover, Kent"', "1 Elm St\nDover, Kent"),
        ('q,"It costs\nabout 1,000"', "It costs\nabout 1,000"),
        ('"q","Table:\nx,y"', "Table:\nx,y"),
        ('q,"{""role"": ""admin""}"', '{"role": "admin"}'),
        ('q,"[{""role"": ""user"", ""id"": 1}]"', '[{"role": "user", "id": 1}]'),
    ],
)
def test_a_cell_that_only_resembles_rows_or_messages_is_text(tmp_path, row, answer):
    (tmp_path / "d.csv").write_text(f"prompt,completion\n{row}\n")
    assert read_shown(tmp_path / "d.csv") == [f"user:q$assistant:«{answer}$»"]


@pytest.mark.parametrize("spell", [json.dumps, repr])
@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [user("q")], "completion": [assistant("a")]},
        {"messages": [user("it's"), assistant("a")]},
        {"chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]},
        {"question": "q", "choices": ["x", "y"], "answer": 1},
    ],
)
def test_lists_in_cells_read_as_they_do_in_json(tmp_path, record, spell):
    with (tmp_path / "d.csv").open("w", newline="") as file:
        cells = [spell(cell) if isinstance(cell, list) else cell for cell in record.values()]
        csv.writer(file).writerows([["", *record], [0, *cells]])
    assert data.read(tmp_path / "d.csv", TOKENIZER).digest == data.read([record], TOKENIZER).digest


def test_columns_find_the_header(tmp_path):
    (tmp_path / "d.csv").write_text("A title\n" + sheet(header=("Date, raw".join('""'), "ISO")), "utf-8")
    assert read_shown(tmp_path / "d.csv", columns={"prompt": "date, raw", "completion": "iso"}) == EXPECTED


def test_a_single_column_under_excel_s_hint(tmp_path):
    (tmp_path / "d.csv").write_text("sep=;\ntext\nfirst\ntext\n")
    assert read_shown(tmp_path / "d.csv") == ["«first$»", "«text$»"]


def test_prose_with_a_line_like_a_header_stays_prose(tmp_path):
    (tmp_path / "d.txt").write_text("It goes:\nquestion, answer\nand so, on")
    assert read_shown(tmp_path / "d.txt") == ["«It goes:\nquestion, answer\nand so, on$»"]


@pytest.mark.parametrize("text", ["\tOne.\n\tTwo.", "a\tb\nc\td\nProse."])
def test_prose_with_tabs_stays_prose(tmp_path, text):
    (tmp_path / "d.txt").write_text(text)
    assert read_shown(tmp_path / "d.txt") == [f"«{text}$»"]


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
        ("d.csv", "prompt,completion\nпривет,мир\n".encode("cp1251"), "d.csv:2: .*`encoding`"),
        (
            "d.csv",
            "prompt,completion\nWhat’s up?,a\nSize?,5".encode() + b"\xa0cm",
            "d.csv:3: this is not UTF-8",
        ),
        (
            "d.csv",
            b'prompt,completion\nSay it,"Or not\nOne?,1\nLength?,12"\nSix?,6\n',
            "d.csv:2: a quote joins",
        ),
        ("d.tsv", b'prompt\tcompletion\nSay it\t"Or not\nLength?\t12"\n', "d.tsv:2: a quote joins"),
        ("d.tsv", b'prompt\tcompletion\n"a ""b"""\tc\n"d\te\n', "d.tsv:3: a quote is not closed"),
        ("d.csv", b"Given,Sort\nhi,text\n7,number\n", "it has 'Given', 'Sort'.*`columns`"),
        ("d.csv", b"Word,Opposite\nhot,cold\nquestion,answer\nup,down\n", "it has 'Word', 'Opposite'"),
        ("d.csv", b"prompt,output\na,b\noutput,prompt\nc,d\n", "d.csv:3: a second header"),
        ("d.csv", b"text,label\na,1\nb,1\nTotal,2\n,\n", "d.csv:4: the last row is a total"),
        ("d.csv", b"text,label\na,b\nc,\n", "d.csv:3: 'label' is empty"),
        ("d.csv", b'question,choices,answer\nq,"[2, 1, 0]",0\n', "both a choice and an index"),
        ("d.csv", b"question,choices,answer\nq,['x'],0\n", "at least two choices"),
        ("d.txt", "Written\tISO\r\n3 May\t05-03\r\n".encode("utf-16"), "needs a header.*'Written', 'ISO'"),
        ("d.csv", b"prompt,completion\n", "no records"),
        ("d.csv.gz", gzip.compress(mtime=0, data=sheet().encode())[:-9], "incomplete gzip"),
        ("d.parquet", b"PAR1 cut short", "is not Parquet"),
        ("d.xlsx", b"PK", "is not an .xlsx workbook"),
        ("d.xls", b"", r"\.xls files are not supported; save the sheet as \.xlsx"),
        ("d.ods", b"", r"\.ods files are not supported"),
    ],
)
def test_a_bad_table_is_refused(tmp_path, name, raw, cause):
    (tmp_path / name).write_bytes(raw)
    with pytest.raises(ValueError, match=cause):
        data.read(tmp_path / name, TOKENIZER)


def test_the_size_limit_holds_for_what_a_gzip_file_unpacks_to(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MOST_BYTES", 1000)
    (tmp_path / "d.txt.gz").write_bytes(gzip.compress(mtime=0, data=b"a " * 1000))
    with pytest.raises(ValueError, match="larger than the limit"):
        data.read(tmp_path / "d.txt.gz", TOKENIZER)


def test_where_a_text_is_cut_into_chunks_changes_nothing(tmp_path, monkeypatch):
    (tmp_path / "d.txt").write_text("the cat  is\n\né and\nof " * 9, "utf-8", newline="\r\n")
    whole = data.read(tmp_path / "d.txt", TOKENIZER, 48)
    for size in range(18, 30):
        monkeypatch.setattr(reading, "_CHUNK", size)
        parts = data.read(tmp_path / "d.txt", TOKENIZER, 48)
        assert [e.tokens.tolist() for e in parts] == [e.tokens.tolist() for e in whole]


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
