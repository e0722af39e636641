import inspect
import itertools
import json
import shutil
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
    read_metrics,
    train,
    write_inputs,
    write_lines,
)
from tljax import llm
from tljax.llm import lora
from tljax.llm.files import read_gguf, write_gguf
from tljax.llm.lora import batches, parallel
from tljax.llm.lora.checkpoint import read_checkpoint
from tljax.llm.lora.options import Options
from tljax.llm.lora.plan import Plan
from tljax.llm.lora.run import Run
from tljax.llm.lora.step import Trainer, summed_loss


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
    plan = Plan(*inputs, tmp_path / "a.gguf", OPTIONS)
    adapter = lora.init(model, jax.random.key(0), OPTIONS["rank"], targets=OPTIONS["targets"])
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(OPTIONS["lr"]))

    @jax.jit
    def step(adapter, state, batch):
        updates, state = optimizer.update(jax.grad(lora.loss)(adapter, model, *batch), state)
        return optax.apply_updates(adapter, updates), state

    state = optimizer.init(adapter)
    for examples in itertools.islice(batches.step_order(plan.examples, plan.buckets, 4, 0, 0), 6):
        adapter, state = step(adapter, state, *batches.padded(examples, plan.buckets, 4, 1))
    assert_trees_close(lora.load(unbroken[0] / "a.gguf", model), adapter, 1e-3)


@pytest.mark.parametrize("split", [{"batch_size": 4}, {"batch_size": 3, "accumulate": 2}])
def test_two_devices_and_accumulation_give_one_device_s_curve(inputs, tmp_path, split):
    examples = split["batch_size"] * split.get("accumulate", 1)
    two = train(*inputs, tmp_path / "two.gguf", devices=2, held_out=0, **split)
    one = train(*inputs, tmp_path / "one.gguf", held_out=0, batch_size=examples)
    np.testing.assert_allclose(curve(two), curve(one), rtol=1e-4)


def test_devices_exchange_nothing_but_the_sum(model):
    adapter = lora.init(model, jax.random.key(0), OPTIONS["rank"], targets=OPTIONS["targets"])
    trainer = Trainer(model, adapter, jax.devices(), None)
    rows = parallel.split_rows(
        batches.Batch(np.zeros((4, 33), np.int32), np.ones((4, 33), bool)), trainer.mesh
    )
    parameters = parallel.replicate(trainer.initial.parameters, trainer.mesh)
    text = summed_loss.lower(trainer.layout, True, parameters, trainer.model, rows).compile().as_text()
    assert 1 <= text.count(" all-reduce(") <= 2
    assert not any(name in text for name in ("all-gather", "all-to-all", "collective-permute"))


@pytest.mark.parametrize("stop", [0, 4])
def test_an_interrupted_run_resumes_to_the_same_bytes(inputs, unbroken, tmp_path, stop):
    polls, output = itertools.count(), tmp_path / "a.gguf"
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
        Plan(*inputs, output, options, resume=True)


def test_resuming_goes_by_contents_and_not_by_names(inputs, output, tmp_path):
    sibling, data = write_inputs(tmp_path, tied=False, seed=1)
    with pytest.raises(ValueError, match="the model is not the same"):
        Plan(sibling, data, output, {}, resume=True)
    with pytest.raises(ValueError, match="the data is not the same"):
        Plan(inputs[0], write_lines(data, RECORDS[::-1]), output, {}, resume=True)
    data.write_text(json.dumps(RECORDS, indent=1), encoding="utf-16")
    assert Plan(shutil.copy(inputs[0], sibling), data, output, {}, resume=True).first_step == 6


def test_bad_checkpoints(inputs, output):
    path = output.with_suffix(".checkpoint")
    whole, file = path.read_bytes(), read_gguf(path)
    write_gguf(path, file.metadata | {"tljax.checkpoint.version": 3}, file.tensors)
    with pytest.raises(ValueError, match="update tljax"):
        Plan(*inputs, output, {}, resume=True)
    for damaged in (whole[:-100], whole[:-100] + b"x" * 100, output.read_bytes()):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            Plan(*inputs, output, {}, resume=True)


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
        ("constant", optax.constant_schedule(0.1)),
        ("linear", optax.linear_schedule(0.1, 0, 8)),
        ("cosine", optax.cosine_decay_schedule(0.1, 8)),
    ],
)
def test_schedules(schedule, reference):
    rates = [Options(lr=0.1, warmup=2, schedule=schedule).rate_at(done, 10) for done in range(10)]
    np.testing.assert_allclose(rates, [0.05, 0.1, *map(reference, range(8))], rtol=1e-5)


def test_a_second_run_on_one_output_is_refused(inputs, unbroken, tmp_path):
    output = tmp_path / "a.gguf"
    first, second = (Run(Plan(*inputs, output, OPTIONS), jax.devices()[:1]) for _ in range(2))

    def meanwhile(_):
        with pytest.raises(ValueError, match="another run is writing"):
            second.train(print, lambda: False)
        with pytest.raises(ValueError, match="another run is writing"):
            Plan(*inputs, output, OPTIONS, overwrite=True)

    first.train(meanwhile, lambda: False)
    with pytest.raises(ValueError, match="another run wrote"):
        second.train(print, lambda: False)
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
        ({"activations": "f16"}, "f16"),
        ({"steps": 1, "epochs": 1}, "not both"),
        ({"beta": 0.1}, "`beta` is for DPO"),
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
