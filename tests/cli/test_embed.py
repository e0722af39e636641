"""tljax embed, and the other commands on an encoder."""

import json

import numpy as np
import openpyxl
import pytest

from tests.llm.embedding.samples import STORED, TEXTS
from tests.llm.embedding.tiny_encoders import write_tiny_encoder
from tljax.cli import main
from tljax.llm.data import DataWarning
from tljax.llm.data.texts import read_texts

FILES = {
    "texts.txt": "\n".join(TEXTS) + "\n",
    "texts.jsonl": "\n".join(json.dumps({"id": i, "Text": text}) for i, text in enumerate(TEXTS)),
    "texts.json": json.dumps(TEXTS),
    "texts.csv": "id,body\n" + "".join(f'{i},"{text}"\n' for i, text in enumerate(TEXTS)),
}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_tiny_encoder(tmp_path / "model.gguf")
    for name, text in FILES.items():
        (tmp_path / name).write_text(text, encoding="utf-8")

    def command(name, *arguments):
        return main([name, "model.gguf", "--activations", "f32", *arguments]), capsys.readouterr()

    return command


def test_texts_come_from_any_source_and_go_to_any_output(run, tmp_path):
    for name in FILES:
        assert (
            run("embed", "-f", name, "-o", "out.npy", *["--columns", "text=body"] * ("csv" in name))[0] == 0
        )
        np.testing.assert_allclose(np.load("out.npy")[:, :3], STORED["bert"], atol=2e-5)
    arguments = [f"--prompt={text}" for text in TEXTS]
    printed = run("embed", *arguments)[1].out
    assert [json.loads(line)["text"] for line in printed.splitlines()] == TEXTS
    vectors = [json.loads(line)["embedding"] for line in printed.splitlines()]
    np.testing.assert_allclose(vectors, np.load("out.npy"), atol=1e-7)
    for _ in range(2):
        assert run("embed", *arguments, "-o", "out.jsonl")[0] == 0
    assert (tmp_path / "out.jsonl").read_text(encoding="utf-8") == printed


@pytest.mark.parametrize("table", ['text\na\n""\nb\n', "id,text\n1,a\n\n,\n3,b\n,\n"])
def test_an_empty_row_keeps_the_later_ones_in_their_places(tmp_path, table):
    (path := tmp_path / "texts.csv").write_text(table)
    assert [text for _, text in read_texts(path)] == ["a", "", "b"]


def test_a_workbook_keeps_its_empty_rows_and_names_the_sheets_left_out(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["A2"], book.active["A4"] = "text", "a", "b"
    book.create_sheet("More").append(["c"])
    book.save(path := tmp_path / "texts.xlsx")
    with pytest.warns(DataWarning, match="not used: the sheet 'More'"):
        assert [text for _, text in read_texts(path)] == ["a", "", "b"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["embed", "-f", "texts.txt", "--prefix", "cat " * 120], "texts.txt:1: the text is 13"),
        (["embed", "-p", "cat " * 200], "--max-length to 128"),
        (
            ["embed", "-f", "texts.jsonl", "--columns", "text=body"],
            "texts.jsonl:1: the record needs one field 'body'",
        ),
        (["embed", "-p", "a", "-o", "texts.jsonl"], "exists and is not a file of embeddings"),
        (["embed", "-p", "a", "-o", "out.csv"], "should end in .npy or .jsonl"),
        (["embed", "-p", "a", "--prompt-name", "query"], "no prompt named 'query'"),
        (["evaluate", "texts.txt"], "a query and a passage; got plain text"),
        (["generate", "-p", "a"], "bert is an encoder"),
        (["perplexity", "-f", "texts.txt", "-c", "8"], "bert is an encoder"),
    ],
)
def test_a_mistake_gets_one_line(run, arguments, message):
    code, printed = run(*arguments)
    assert (code, printed.out) == (1, "")
    assert message in printed.err.splitlines()[-1]
