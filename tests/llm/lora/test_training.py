import inspect
import itertools
import json
import re
import shutil
import sys
from dataclasses import fields, replace
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from tests.llm.lora.runs import (
    OPTIONS,
    RECORDS,
    assert_trees_close,
    curve,
    planned,
    read_metrics,
    train,
    write_inputs,
    write_lines,
)
from tljax import llm
from tljax.llm import lora
from tljax.llm.files import read_gguf, write_gguf
from tljax.llm.lora import batches
from tljax.llm.lora.checkpoint import read_checkpoint
from tljax.llm.lora.options import Options
from tljax.llm.lora.trainer import Trainer


@pytest.fixture(scope="module")
def unbroken(inputs, tmp_path_factory):
    """The folder and the metrics of a finished run."""
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, train(*inputs, folder / "a.gguf")


@pytest.fixture
def output(unbroken, tmp_path):
    """The adapter of a copy of that run."""
    return shutil.copytree(unbroken[0], tmp_path / "copy") / "a.gguf"


def test_the_held_out_loss_falls(unbroken):
    before, after = curve(unbroken[1], "held_out_loss")
    assert after < 0.9 * before
    assert curve(unbroken[1], "step") == [0, 1, 2, 3, 4, 5, 6, 6]


def test_the_default_is_integer_and_a_resumed_run_keeps_its_mode(inputs, unbroken, output, tmp_path):
    metrics = train(*inputs, tmp_path / "default.gguf", activations=None)
    assert read_checkpoint(tmp_path / "default.checkpoint").options.activations == "integer"
    assert curve(metrics) != curve(unbroken[1])
    np.testing.assert_allclose(curve(metrics), curve(unbroken[1]), rtol=0.01)
    train(*inputs, output, resume=True, steps=7)
    assert read_checkpoint(output.with_suffix(".checkpoint")).options.activations == "f32"


def test_the_loop_is_optax_on_the_public_loss(inputs, model, unbroken, tmp_path):
    plan = planned(*inputs, tmp_path / "a.gguf")
    adapter = lora.init(model, jax.random.key(0), OPTIONS["rank"], targets=OPTIONS["targets"])
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(OPTIONS["lr"]))

    @jax.jit
    def step(adapter, state, batch):
        updates, state = optimizer.update(jax.grad(lora.loss)(adapter, model, *batch), state)
        return optax.apply_updates(adapter, updates), state

    state = optimizer.init(adapter)
    for examples in itertools.islice(batches.step_order(plan.examples, plan.buckets, 4, 0, 0), 6):
        adapter, state = step(adapter, state, *batches.Packing(plan.buckets, 4).padded(examples))
    assert_trees_close(lora.load(unbroken[0] / "a.gguf", model), adapter, 1e-3)


@pytest.mark.parametrize("split", [{"batch_size": 4}, {"batch_size": 3, "accumulate": 2}])
def test_two_devices_and_accumulation_give_one_device_s_curve(inputs, tmp_path, split):
    examples = split["batch_size"] * split.get("accumulate", 1)
    two = train(*inputs, tmp_path / "two.gguf", devices=2, held_out=0, **split)
    one = train(*inputs, tmp_path / "one.gguf", held_out=0, batch_size=examples)
    np.testing.assert_allclose(curve(two), curve(one), rtol=1e-4)


@pytest.mark.slow
def test_a_run_resumes_on_any_other_mesh(inputs, unbroken, tmp_path):
    output = tmp_path / "a.gguf"
    train(*inputs, output, steps=2, devices=2, mesh="fsdp=2")
    with jax.set_mesh(explicit := jax.make_mesh((2,), ("tensor",))):
        llm.finetune(*inputs, output, resume=True, steps=4, mesh=explicit, progress=False)
    metrics = train(*inputs, output, resume=True, steps=6)
    assert curve(metrics, "tokens") == curve(unbroken[1], "tokens")
    for key in ("loss", "gradient_norm"):
        np.testing.assert_allclose(curve(metrics, key), curve(unbroken[1], key), rtol=1e-4)


def test_devices_exchange_nothing_but_sums_and_the_rows_lengths(model):
    adapter = lora.init(model, jax.random.key(0), OPTIONS["rank"], targets=OPTIONS["targets"])
    trainer = Trainer(model.with_mesh(jax.sharding.Mesh(jax.devices(), ("data",))), adapter)
    text = trainer.program((4, 33), differentiate=True, remat=False).as_text()
    assert 1 <= text.count(" all-reduce(") <= 2
    assert set(re.findall(r"= (\w+\[[\d,]*\]).* all-gather\(", text)) <= {"s32[4]"}
    assert not any(name in text for name in ("all-to-all", "collective-permute"))


@pytest.mark.parametrize("stop", [0, 4])
def test_an_interrupted_run_resumes_to_the_same_bytes(inputs, unbroken, tmp_path, stop):
    polls, output = itertools.count(-1), tmp_path / "a.gguf"
    with pytest.raises(KeyboardInterrupt):
        train(*inputs, output, interrupted=lambda: next(polls) == stop)
    assert read_checkpoint(tmp_path / "a.checkpoint").step == stop and not output.exists()
    with (tmp_path / "a.metrics.jsonl").open("a") as stream:
        stream.write('{"step": 5, "loss": 1.0}\n{"step": 6, "lo')
    metrics = train(*inputs, output, resume=True)
    assert output.read_bytes() == (unbroken[0] / "a.gguf").read_bytes()
    assert (curve(metrics), curve(metrics, "step")) == (curve(unbroken[1]), curve(unbroken[1], "step"))


def test_a_finished_run_can_be_written_again_or_extended(inputs, output):
    written = output.read_bytes()
    output.unlink()
    assert len(curve(train(*inputs, output, resume=True))) == 6 and output.read_bytes() == written
    assert len(curve(train(*inputs, output, resume=True, steps=8))) == 8
    assert len(curve(train(*inputs, output, resume=True, epochs=4))) == 12


@pytest.mark.parametrize("steps", [7, 9])
def test_a_nan_keeps_the_last_good_checkpoint(inputs, output, steps):
    written = output.read_bytes()
    with pytest.raises(FloatingPointError, match=r"NaN.*of step 6"):
        train(*inputs, output, resume=True, steps=steps, lr=1e30, save_every=1)
    assert output.read_bytes() == written
    assert np.isfinite(curve(train(*inputs, output, resume=True, steps=8))).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rank": 4}, "the rank was 2, and is now 4"),
        ({"alpha": 1.0}, "alpha"),
        ({"targets": ("attn_v",)}, "targets"),
        ({"seed": 1}, "seed"),
        ({"accumulate": 2}, "examples in a step"),
        ({"held_out": 2}, "held-out"),
        ({"steps": 5}, "past the 5"),
    ],
)
def test_resuming_with_other_options_is_refused(inputs, output, options, cause):
    with pytest.raises(ValueError, match=cause):
        planned(*inputs, output, resume=True, **options)


def test_resuming_goes_by_contents_and_not_by_names(inputs, output, tmp_path):
    sibling, data = write_inputs(tmp_path, tied=False, seed=1)
    with pytest.raises(ValueError, match="the model is not the same"):
        planned(sibling, data, output, resume=True)
    with pytest.raises(ValueError, match="the data is not the same"):
        planned(inputs[0], write_lines(data, RECORDS[::-1]), output, resume=True)
    data.write_text(json.dumps(RECORDS, indent=1), encoding="utf-16")
    assert planned(shutil.copy(inputs[0], sibling), data, output, resume=True).step == 6


def test_bad_checkpoints(inputs, output):
    path = output.with_suffix(".checkpoint")
    whole, file = path.read_bytes(), read_gguf(path)
    write_gguf(path.with_name("b"), file.metadata | {"tljax.checkpoint.version": 4}, file.tensors)
    path.with_name("b").replace(path)
    with pytest.raises(ValueError, match="update tljax"):
        planned(*inputs, output, resume=True)
    for damaged in (whole[:-100], whole[:-100] + b"x" * 100, output.read_bytes()):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            planned(*inputs, output, resume=True)


def test_files_of_version_1_still_open(tmp_path):
    """They were written by the first release, three steps into a run of six, and must never be remade."""
    folder = shutil.copytree(Path(__file__).with_name("version1"), tmp_path / "run")
    model, data, output = (
        folder / "model.gguf",
        write_lines(folder / "data.jsonl", RECORDS),
        folder / "a.gguf",
    )
    adapter = lora.load(output, llm.load(model)[0])
    vector = np.concatenate([np.ravel(factor) for factor in jax.tree.leaves(adapter)])
    np.testing.assert_array_equal(read_checkpoint(folder / "a.checkpoint").state.parameters, vector)
    assert [update.scale for update in adapter.values()] == [2.0, 2.0]
    expected = json.loads((folder / "later_losses.json").read_text())
    np.testing.assert_allclose(curve(train(model, data, output, resume=True, steps=6)), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("schedule", "reference"),
    [
        ("constant", lambda done: 0.1),
        ("linear", lambda done: 0.1 * (1 - done / 8)),
        ("cosine", lambda done: 0.05 * (1 + np.cos(np.pi * done / 8))),
    ],
)
def test_schedules(schedule, reference):
    rates = list(map(Options(lr=0.1, warmup=2, schedule=schedule).rates(10), range(10)))
    np.testing.assert_allclose(rates, [0.05, 0.1, *map(reference, range(8))], rtol=1e-5)


def test_a_second_run_on_one_output_is_refused(inputs, unbroken, tmp_path):
    output = tmp_path / "a.gguf"
    first, second = (planned(*inputs, output) for _ in range(2))

    def meanwhile():
        with pytest.raises(ValueError, match="another run is writing"):
            second.train(jax.devices()[:1], sys.stdout)
        with pytest.raises(ValueError, match="another run is writing"):
            train(*inputs, output, overwrite=True)
        return False

    first.train(jax.devices()[:1], sys.stdout, meanwhile)
    with pytest.raises(ValueError, match="another run wrote"):
        second.train(jax.devices()[:1], sys.stdout)
    assert output.read_bytes() == (unbroken[0] / "a.gguf").read_bytes()
    assert curve(read_metrics(tmp_path / "a.metrics.jsonl")) == curve(unbroken[1])


@pytest.mark.parametrize("name", ["output_norm.weight", "blk.0.ffn_up.weight"])
def test_a_nan_in_the_model_is_not_blamed_on_the_rate(inputs, tmp_path, name):
    file = read_gguf(inputs[0])
    damaged = file.tensors[name].read()
    damaged[:4] = 255
    write_gguf(
        tmp_path / "nan.gguf",
        file.metadata,
        file.tensors | {name: replace(file.tensors[name], read=damaged.copy)},
    )
    with pytest.raises(
        FloatingPointError, match=f"nan.gguf gives NaN without any training: its tensor {name}"
    ):
        train(tmp_path / "nan.gguf", inputs[1], tmp_path / "a.gguf")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"steps": 0}, "`steps` must be"),
        ({"batch_size": 1.5}, "`batch_size` must be"),
        ({"schedule": "step"}, "`schedule` must be"),
        ({"activations": "f8"}, "f8"),
        ({"steps": 1, "epochs": 1}, "not both"),
        ({"beta": 0.1}, "`beta` is for DPO"),
        ({"mesh": "fsdp=3"}, "`mesh` fsdp=3 is for 3 devices, but JAX has 2"),
        ({"mesh": jax.sharding.Mesh(jax.devices(), ("model",))}, "model"),
        ({"resume": True}, "leave out `resume`"),
        ({"held_out_data": [{"prompt": "a", "chosen": "b", "rejected": "c"}]}, "held-out data must hold"),
    ],
)
def test_finetune_names_its_own_arguments(inputs, tmp_path, options, cause):
    with pytest.raises((ValueError, FileNotFoundError), match=cause):
        llm.finetune(*inputs, tmp_path / "a.gguf", **options)
    assert not list(tmp_path.iterdir())


def test_finetune_takes_every_option():
    assert {field.name for field in fields(Options)} <= inspect.signature(llm.finetune).parameters.keys()
    assert "    lr: Adam's learning rate (default: 0.0002)." in llm.finetune.__doc__
    with pytest.raises(TypeError, match="no training option 'learning_rate'"):
        llm.finetune("model.gguf", RECORDS, "a.gguf", learning_rate=1)


def test_a_run_replaces_no_adapter_but_its_own(inputs, model, output):
    lora.save(output, lora.init(model, jax.random.key(1)), model)
    other = output.read_bytes()
    with pytest.raises(ValueError, match=r"is a trained adapter.*`overwrite`"):
        train(*inputs, output, resume=True, steps=7)
    for polls, step in [([True], 6), ([False, True], 0)]:  # while it loads, and before its first step
        with pytest.raises(KeyboardInterrupt):
            train(*inputs, output, overwrite=True, interrupted=iter(polls).__next__)
        assert (
            output.read_bytes() == other and read_checkpoint(output.with_suffix(".checkpoint")).step == step
        )
    train(*inputs, output, resume=True)
    assert output.read_bytes() != other


@pytest.mark.parametrize("held_out", [None, 0])
def test_a_run_that_diverges_fails_and_goes_back_to_a_sound_state(inputs, tmp_path, held_out):
    output = tmp_path / "a.gguf"
    train(*inputs, output, held_out=held_out, targets=("output",))
    written, state = output.read_bytes(), read_checkpoint(tmp_path / "a.checkpoint").state
    with pytest.raises(FloatingPointError, match=r"diverged: .*loss went from .* of step 6: give an `lr`"):
        train(*inputs, output, resume=True, steps=9, lr=10, save_every=1)
    assert output.read_bytes() == written
    np.testing.assert_array_equal(read_checkpoint(tmp_path / "a.checkpoint").state, state)
    losses = curve(train(*inputs, output, resume=True, steps=12, lr=0.01))
    assert len(losses) == 12 and losses[-1] < losses[0]


def test_a_long_run_stops_soon_after_it_diverges(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(lora.run, "_STEPS_TO_RECOVER", 2)
    with pytest.raises(FloatingPointError, match="by step 4;"):
        train(*inputs, tmp_path / "a.gguf", steps=50, lr=10, eval_every=2, targets=("output",))
    assert not (tmp_path / "a.gguf").exists()


def test_overfitting_fails_only_when_it_ruins_the_model(inputs, tmp_path):
    unlike = {"held_out_data": [{"prompt": "Hello", "completion": "zq7 #Kx of and"}], "targets": ("output",)}
    before, after = curve(train(*inputs, tmp_path / "mild.gguf", steps=30, **unlike), "held_out_loss")
    assert after > before + 1
    with pytest.raises(FloatingPointError, match=r"held-out loss went from .* fewer `steps`"):
        train(*inputs, tmp_path / "a.gguf", steps=60, lr=0.1, **unlike)
    assert (tmp_path / "a.gguf").exists() and read_checkpoint(tmp_path / "a.checkpoint").step == 60


def test_long_records_are_kept_whole_and_a_split_step_has_the_unsplit_gradient(tmp_path):
    path, _ = write_inputs(tmp_path, tied=False, context_length=2048)
    records = [*RECORDS[:3], {"prompt": "Hello", "completion": "x" * 1100}]
    model, tokenizer = llm.load(path)
    examples = llm.data.read(records, tokenizer)
    first, _, _, second = (line for line in train(path, records, tmp_path / "a.gguf", steps=4))
    assert first["tokens"] == sum(len(example.tokens) for example in examples) > 1100

    def whole(part):
        return np.array([np.pad(own[part], (0, 1200 - len(own.tokens))) for own in examples])

    train(path, records, tmp_path / "b.gguf", steps=3)
    adapter = lora.load(tmp_path / "b.gguf", model)
    loss, gradient = jax.jit(jax.value_and_grad(lora.loss))(adapter, model, whole(0), whole(1))
    norm = np.linalg.norm(np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(gradient)]))
    np.testing.assert_allclose([second["loss"], second["gradient_norm"]], [loss, norm], rtol=1e-4)

    with pytest.raises(ValueError, match=r"record 1: .*2,048.*`max_length`"):
        planned(path, [{"text": "x" * 2100}], tmp_path / "c.gguf")


def test_a_quiet_caller_is_still_told_of_truncation(inputs, tmp_path):
    with pytest.warns(UserWarning, match="truncated to 32"):
        lora.run.Run(inputs[0], [*RECORDS, {"text": "x" * 99}], tmp_path / "a.gguf", {"max_length": 32})
