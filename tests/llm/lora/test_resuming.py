"""What a checkpoint vouches for, across changes to the files and to tljax."""

import hashlib
import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

from tests.llm.lora.first_release import CASES, write_case
from tests.llm.lora.runs import RECORDS, curve, planned, train, write_inputs, write_lines
from tests.llm.tiny_checkpoints import change_json
from tljax.llm.files import Tensor, read_gguf, write_gguf
from tljax.llm.lora.checkpoint import Checkpoint, State, read_checkpoint, write_checkpoint

VERSION1 = Path(__file__).with_name("version1")
# Written by the second release, three steps into runs of eight. They must never be remade.
VERSION2 = Path(__file__).with_name("version2")
LATER_LOSSES = json.loads((VERSION2 / "later_losses.json").read_text())
IDENTITIES = json.loads((VERSION1 / "identities.json").read_text())


def state_for(run):
    size = sum(run.options.rank * sum(shape) for shape in run._targets.values())
    return State(*np.zeros((3, size), np.float32))


def store_version_1(folder, name, model):
    """The first release's identity for this case, with a state of the model's size."""
    file, path = read_gguf(VERSION1 / "a.checkpoint"), folder / "a.checkpoint"
    state = state_for(planned(model, RECORDS, folder / "other.gguf"))
    changes = {
        "identity": json.dumps(IDENTITIES[name]),
        "sha256": hashlib.sha256(np.array(state)).hexdigest(),
    }
    metadata = file.metadata | {f"tljax.checkpoint.{key}": value for key, value in changes.items()}
    write_gguf(path, metadata, [Tensor.from_array(*named) for named in state._asdict().items()])


def store(run):
    write_checkpoint(run.checkpoint, Checkpoint(3, state_for(run), run.options, run.identity))


def resumed(folder, model, data, **options):
    """The run, and the warnings about its checkpoint."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = planned(model, data, folder / "a.gguf", resume=True, **options)
    assert run.step == 3
    return run, [line for warning in caught if "a.checkpoint" in (line := str(warning.message))]


REMEDIES = {"now refused": {"weight": ""}, "now pairs": {"chosen": "", "rejected": ""}}


@pytest.mark.parametrize("name", CASES)
def test_version_1_resumes_and_says_what_it_trusts(tmp_path, name):
    model, data = write_case(tmp_path, name)
    store_version_1(tmp_path, name, model)
    if name in (*REMEDIES, "no place for a system prompt"):
        with pytest.raises(ValueError, match=r"`columns`|system"):
            resumed(tmp_path, model, data)
    if name == "no place for a system prompt":
        write_lines(data, [{"messages": CASES[name][1]["messages"][1:]}] * len(RECORDS))
    run, (said,) = resumed(tmp_path, model, data, columns=REMEDIES.get(name))
    is_reread = name in ("dropped fields", "split", "no place for a system prompt")
    assert f"cannot vouch for the model{' and the data' * is_reread}:" in said
    assert run.identity["maximum length"] == (48 if "window" in name else 256)
    assert run.identity["DPO beta"] is None and len(run.examples) == (23 if name == "split" else 11)
    with pytest.raises(ValueError, match="the seed was 0"):
        resumed(tmp_path, model, data, columns=REMEDIES.get(name), seed=1)
    store(run)
    assert resumed(tmp_path, model, data)[1] == []


def test_version_1_still_checks_a_gguf_model_and_the_size_of_a_folder_s(tmp_path):
    shutil.copy(VERSION1 / "a.checkpoint", tmp_path)
    assert resumed(tmp_path, VERSION1 / "model.gguf", RECORDS)[1] == []
    with pytest.raises(ValueError, match="the model is not the same"):
        resumed(tmp_path, write_inputs(tmp_path, tied=False, seed=1)[0], RECORDS)
    file = read_gguf(VERSION1 / "a.checkpoint")
    identity = {"tljax.checkpoint.identity": json.dumps(IDENTITIES["plain"])}
    write_gguf(tmp_path / "a.checkpoint", file.metadata | identity, file.tensors)
    with pytest.raises(ValueError, match="the model is not the same"):
        resumed(tmp_path, *write_case(tmp_path, "plain"))


def second_release(folder, name):
    """The model, the data and the adapter of a run that it left."""
    file = read_gguf(VERSION1 / "model.gguf")
    write_gguf(folder / "model.gguf", file.metadata | {"llama.context_length": 1024}, file.tensors)
    shutil.copy((VERSION2 / name).with_suffix(".checkpoint"), folder / "a.checkpoint")
    return folder / "model.gguf", VERSION2 / name, folder / "a.gguf"


@pytest.mark.filterwarnings("error:.*checkpoint")
@pytest.mark.parametrize(
    ("name", "remedy", "is_needed"),
    [
        ("long.jsonl", {}, False),
        ("column.jsonl", {"columns": {"mood": ""}}, True),
        ("windows.csv", {"encoding": "cp1252"}, True),
        ("choices.jsonl", {"columns": {"choices": ""}}, False),
    ],
)
def test_version_2_goes_on_as_its_release_did(tmp_path, name, remedy, is_needed):
    files = second_release(tmp_path, name)
    if is_needed:
        with pytest.raises(ValueError, match=f"`{next(iter(remedy))}`"):
            planned(*files, resume=True)
    train(*files, resume=True, steps=5, **remedy)
    losses = curve(train(*files, resume=True, steps=8))
    np.testing.assert_allclose(losses, LATER_LOSSES[Path(name).stem], rtol=1e-4)
    assert read_checkpoint(tmp_path / "a.checkpoint").options.max_length == 512


@pytest.mark.parametrize(
    ("name", "options"),
    [("pairs.jsonl", {}), ("choices.jsonl", {}), ("column.jsonl", {"columns": {"input": "mood"}})],
)
def test_version_2_outlasts_a_change_in_reading(tmp_path, name, options):
    _, (said,) = resumed(tmp_path, *second_release(tmp_path, name)[:2], steps=8, **options)
    assert "read the data differently" in said


def test_a_change_by_the_user_is_refused(tmp_path):
    model, data = write_case(tmp_path, "dropped fields")
    store(planned(model, data, tmp_path / "a.gguf"))
    assert resumed(tmp_path, model, data)[1] == []
    with pytest.raises(ValueError, match="the data is not the same"):
        resumed(tmp_path, model, data, columns={"system": ""})
    change_json(model / "config.json", rms_norm_eps=1e-3)
    with pytest.raises(ValueError, match="the model is not the same"):
        resumed(tmp_path, model, data)
    for changed in ("model", "data"):
        with pytest.raises(ValueError, match=f"the {changed} is not the same"):
            resumed(tmp_path, *write_case(tmp_path, "dropped fields", changed))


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
    store(planned(*inputs, tmp_path / "a.gguf", defaults={}))
    path, key = tmp_path / "a.checkpoint", f"tljax.checkpoint.{key}"
    file = read_gguf(path)
    write_gguf(path := tmp_path / "changed", file.metadata | {key: change(file.metadata[key])}, file.tensors)
    with pytest.raises(ValueError, match="damaged"):
        read_checkpoint(path)
