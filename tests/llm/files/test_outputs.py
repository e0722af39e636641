"""Every writer, on every kind of existing file."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.llm.lora.runs import FLAGS, OPTIONS, RECORDS, write_inputs, write_lines
from tests.llm.tiny_checkpoints import write_checkpoint
from tests.llm.tiny_models import tiny_model, write_tiny_model
from tljax import llm
from tljax.cli import main, process
from tljax.llm import lora
from tljax.llm.files import Tensor, read_gguf, write_gguf
from tljax.llm.files.outputs import check_output, replacing

EXISTING = {
    "model": "other.gguf",
    "adapter": "trained.gguf",
    "peft": "peft",
    "control vector": "vector.gguf",
    "checkpoint": "trained.checkpoint",
    "metrics": "trained.metrics.jsonl",
    "answers": "answers.jsonl",
    "records": "data.jsonl",
    "records with scores": "scored.jsonl",
    "sheet": "sheet.csv",
    "importance matrix": "imatrix.gguf",
    "shard": "split-00002-of-00002.gguf",
    "model's folder": "folder",
    "safetensors": "folder/model.safetensors",
}


def command(line):
    def write(capsys):
        if main(line.split()):
            raise ValueError(capsys.readouterr().err.splitlines()[-1])

    return write


def library(write):
    return lambda _: write(llm.load("model.gguf")[0])


def new_adapter(model):
    return lora.init(model, jax.random.key(5), targets="attn_v")


FINETUNE = f"finetune model.gguf data.jsonl -o out.gguf {' '.join(FLAGS)} --steps 1"
# The path that each one writes, the kind of file that it may replace there, and the writer.
WRITERS = {
    "write_gguf": ("out", "model", lambda _: write_gguf("out", *tiny_model(seed=5))),
    "lora.save": ("out", "adapter", library(lambda model: lora.save("out", new_adapter(model), model))),
    "save_peft": ("out", "peft", library(lambda model: lora.save_peft("out", new_adapter(model), model))),
    "save_control_vector": (
        "out",
        "control vector",
        lambda _: llm.save_control_vector("out", {1: np.ones(64)}, llm.load("other.gguf")[0]),
    ),
    "quantize_file": ("out", "model", lambda _: llm.quantize_file("other.gguf", "out", "F16")),
    "llm.merge": ("out", "model", lambda _: llm.merge("model.gguf", "trained.gguf", "out")),
    "llm.finetune": ("out", None, lambda _: llm.finetune("model.gguf", RECORDS, "out", **OPTIONS)),
    "quantize": ("out", "model", command("quantize other.gguf out --type F16")),
    "merge": ("out", "model", command("merge model.gguf trained.gguf -o out")),
    "evaluate": ("out", "answers", command("evaluate model.gguf data.jsonl --lora trained.gguf -o out")),
    "export": ("out.gguf", None, command("export model.gguf new.gguf -o out.gguf")),
    "export --overwrite": (
        "out.gguf",
        "adapter",
        command("export model.gguf new.gguf -o out.gguf --overwrite"),
    ),
    "export to PEFT": ("out", None, command("export model.gguf new.gguf -o out")),
    "export to PEFT --overwrite": ("out", "peft", command("export model.gguf new.gguf -o out --overwrite")),
    "finetune": ("out.gguf", None, command(FINETUNE)),
    "finetune --overwrite": ("out.gguf", "adapter", command(f"{FINETUNE} --overwrite")),
    "finetune's checkpoint": ("out.checkpoint", None, command(FINETUNE)),
    "finetune's checkpoint --overwrite": ("out.checkpoint", "checkpoint", command(f"{FINETUNE} --overwrite")),
    "finetune's metrics": ("out.metrics.jsonl", "metrics", command(FINETUNE)),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(process, "keep_compiled_programs", lambda: None)
        write_inputs(folder, tied=False)
        adapter = llm.finetune("model.gguf", "data.jsonl", "trained.gguf", **OPTIONS, progress=False)
        model, other = llm.load("model.gguf")[0], llm.load(write_tiny_model(folder / "other.gguf"))[0]
        lora.save_peft("peft", adapter, model)
        lora.save("new.gguf", new_adapter(model), model)
        llm.save_control_vector("vector.gguf", {1: np.zeros(64)}, other)
        write_lines(folder / "one.jsonl", RECORDS[:1])
        assert main(["evaluate", "model.gguf", "one.jsonl", "-o", "answers.jsonl"]) == 0
        write_lines(folder / "scored.jsonl", [RECORDS[0] | {"tokens": 12, "loss": 0.3}])
        Path("sheet.csv").write_text("prompt,completion\na,b\n")
        write_gguf("imatrix.gguf", {"general.type": "imatrix"}, [Tensor.from_array("a", np.ones(1, "f4"))])
        write_checkpoint(folder / "folder", "llama")
        metadata, tensors = tiny_model()
        for n in range(2):
            split = {"split.no": np.uint16(n), "split.count": np.uint16(2)}
            write_gguf(
                f"split-0000{n + 1}-of-00002.gguf", ({} if n else metadata) | split, [*tensors.values()][n::2]
            )
    return folder


@pytest.fixture
def folder(originals, tmp_path, monkeypatch):
    monkeypatch.setattr(process, "keep_compiled_programs", lambda: None)
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "work"))
    return Path.cwd()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_writer_replaces_only_its_own_kind(folder, capsys, writer):
    out, own_kind, write = WRITERS[writer]
    for kind in sorted(EXISTING, key=lambda kind: kind == own_kind):
        existing = folder / EXISTING[kind]
        (shutil.copytree if existing.is_dir() else shutil.copy)(existing, out)
        before = contents(folder)
        if kind == own_kind:
            write(capsys)
            after = contents(folder)
            changed = {path.relative_to(folder).parts[0] for path in after if after[path] != before.get(path)}
            assert out in changed and all(name.startswith("out") for name in changed)
        else:
            with pytest.raises(ValueError, match=r"\bout\b"):
                write(capsys)
            assert contents(folder) == before, kind
            (shutil.rmtree if existing.is_dir() else os.remove)(out)


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("line", "source"),
    [
        ("quantize other.gguf OUT", "other.gguf"),
        ("quantize split-00001-of-00002.gguf OUT", "split-00002-of-00002.gguf"),
        ("quantize folder OUT", "folder/model.safetensors"),
        ("merge model.gguf trained.gguf -o OUT", "model.gguf"),
        ("merge model.gguf peft -o OUT", "peft/adapter_config.json"),
        ("evaluate model.gguf data.jsonl -o OUT", "data.jsonl"),
        ("export model.gguf trained.gguf -o OUT --overwrite", "trained.gguf"),
        ("finetune model.gguf data.jsonl -o OUT --overwrite", "model.gguf"),
    ],
)
def test_no_command_replaces_an_input_by_any_name(folder, capsys, link, line, source):
    link(source, "link.gguf")
    before = contents(folder)
    for out in (source, "link.gguf"):
        assert main(line.replace("OUT", out).split()) == 1
        assert "is an input" in capsys.readouterr().err
    assert contents(folder) == before


def test_an_input_folder_takes_new_files_but_none_that_it_would_read(folder):
    check_output("folder/model.gguf", "model", ["folder"])
    for out, kind, source in [
        ("folder/chat_template.jinja", "answers", "folder"),
        ("peft", "peft", "peft"),
        ("peft", "peft", "peft/adapter_model.safetensors"),
    ]:
        with pytest.raises(ValueError, match="is an input"):
            check_output(out, kind, [source])


def test_write_gguf_keeps_the_file_that_it_reads_from(folder):
    file = read_gguf("other.gguf")
    with pytest.raises(ValueError, match="is an input"):
        write_gguf("other.gguf", file.metadata, [file.tensors["output_norm.weight"]])


KILLED = """
import os, sys
from tljax.llm.files.outputs import replacing
with replacing(sys.argv[1]) as stream:
    stream.write(b"half")
    stream.flush()
    os._exit(9)
"""


def test_the_old_file_outlasts_a_kill_and_the_next_writer_clears_up(tmp_path):
    (path := tmp_path / "a").write_bytes(b"old")
    path.chmod(0o600)
    assert subprocess.run([sys.executable, "-c", KILLED, path]).returncode == 9
    assert path.read_bytes() == b"old" and len(list(tmp_path.glob("*.partial"))) == 1
    with replacing(path) as alive:
        alive.write(b"new")
        with replacing(tmp_path / "b") as other:
            other.write(b"other")
        assert path.read_bytes() == b"old"
    assert contents(tmp_path) == {path: b"new", tmp_path / "b": b"other"}
    assert path.stat().st_mode & 0o777 == 0o600
