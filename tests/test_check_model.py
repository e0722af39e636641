"""The script that compares a model with transformers and llama.cpp."""

from dataclasses import replace

import pytest

from scripts import check_model
from tests.llm.architectures.seeded import write_stored
from tljax import llm

pytestmark = [pytest.mark.reference, pytest.mark.slow]


def verdicts(folder, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["check_model", str(folder)])
    status = check_model.main()
    return status, [line[29:38].strip() for line in capsys.readouterr().out.splitlines()[1:]]


def test_a_right_model_agrees_and_one_with_another_rope_does_not(tmp_path, monkeypatch, capsys, llama_cpp):
    llama_cpp("llama-server")
    folder = write_stored(tmp_path, "qwen3")
    assert verdicts(folder, monkeypatch, capsys) == (0, ["agrees"] * 8)
    model, tokenizer = llm.load(folder)
    wrong = replace(model, config=replace(model.config, rope_base=5000.0))
    monkeypatch.setattr(llm, "load", lambda *_: (wrong, tokenizer))
    assert verdicts(folder, monkeypatch, capsys) == (1, ["agrees", "agrees", "DIFFERS", "DIFFERS"] * 2)


def test_it_fails_where_there_is_no_peer(tmp_path, monkeypatch, capsys):
    llm.quantize_file(write_stored(tmp_path / "folder", "qwen3"), tmp_path / "model.gguf", "F16")
    monkeypatch.setenv("LLAMA_CPP_BIN", str(tmp_path))
    with pytest.raises(SystemExit, match="nothing could be compared"):
        verdicts(tmp_path / "model.gguf", monkeypatch, capsys)
