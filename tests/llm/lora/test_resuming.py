"""What a checkpoint vouches for, across changes to the files and to tljax."""

import json
import warnings
from pathlib import Path

import pytest

from tests.llm.lora.first_release import CASES, write_case
from tests.llm.tiny_checkpoints import change_json
from tljax.llm.data import forms
from tljax.llm.files import read_gguf, write_gguf
from tljax.llm.files.pretrained import folder as pretrained
from tljax.llm.lora.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from tljax.llm.lora.plan import Plan

VERSION1 = Path(__file__).with_name("version1")
IDENTITIES = json.loads((VERSION1 / "identities.json").read_text())
STATE = read_checkpoint(VERSION1 / "a.checkpoint").state


def store_version_1(folder, name):
    file = read_gguf(VERSION1 / "a.checkpoint")
    identity = {"tljax.checkpoint.identity": json.dumps(IDENTITIES[name])}
    write_gguf(folder / "a.checkpoint", file.metadata | identity, file.tensors)


def store(plan):
    write_checkpoint(plan.outputs.checkpoint, Checkpoint(3, STATE, plan.options, plan.identity))


def resumed(folder, model, data, **options):
    """The plan, and the warnings about it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plan = Plan(model, data, folder / "a.gguf", options, resume=True)
    assert plan.first_step == 3
    return plan, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("name", CASES)
def test_version_1_resumes_with_the_same_files_and_no_others(tmp_path, name):
    store_version_1(tmp_path, name)
    for changed in ("model", "data"):
        with pytest.raises(ValueError, match=f"the {changed} is not the same"):
            resumed(tmp_path, *write_case(tmp_path, name, changed))
    files = write_case(tmp_path, name)
    plan, said = resumed(tmp_path, *files)
    assert len(said) == (name != "plain") and all("differently" in line for line in said)
    assert plan.identity["maximum length"] == (48 if "window" in name else 256)
    assert plan.beta is None and len(plan.examples) == (23 if name == "split" else 11)
    store(plan)
    assert resumed(tmp_path, *files)[1] == []


def test_version_2_outlasts_a_change_in_reading(tmp_path, monkeypatch):
    model, data = write_case(tmp_path, "dropped fields")
    store(Plan(model, data, tmp_path / "a.gguf", {}))
    read_tokenizer = pretrained.tokenizer_metadata
    monkeypatch.setattr(
        pretrained, "tokenizer_metadata", lambda *given: read_tokenizer(*given) | {"tokenizer.new": 1}
    )
    assert resumed(tmp_path, model, data)[1] == []
    monkeypatch.setattr(forms, "_history", lambda *_: [])
    assert "read the data differently" in resumed(tmp_path, model, data)[1][0]
    with pytest.raises(ValueError, match="the data is not the same"):
        resumed(tmp_path, model, data, columns={"system": ""})
    change_json(model / "config.json", rms_norm_eps=1e-3)
    with pytest.raises(ValueError, match="the model is not the same"):
        resumed(tmp_path, model, data)
    with pytest.raises(ValueError, match="the model is not the same"):
        resumed(tmp_path, *write_case(tmp_path, "dropped fields", "model"))


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("version", lambda _: 1),
        ("step", lambda _: 2),
        ("options", lambda text: text.replace("0.0002", "0.2002")),
        ("identity", lambda text: text.replace('"seed": 0', '"seed": 1')),
    ],
)
def test_the_digest_covers_every_key(inputs, tmp_path, key, change):
    store(Plan(*inputs, tmp_path / "a.gguf", {}))
    path, key = tmp_path / "a.checkpoint", f"tljax.checkpoint.{key}"
    file = read_gguf(path)
    write_gguf(path, file.metadata | {key: change(file.metadata[key])}, file.tensors)
    with pytest.raises(ValueError, match="damaged"):
        read_checkpoint(path)
