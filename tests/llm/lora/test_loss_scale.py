import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.llm.lora.runs import curve, train
from tljax.llm.files import read_gguf, write_gguf
from tljax.llm.lora import loss_scale, trainer
from tljax.llm.lora.checkpoint import read_checkpoint, write_checkpoint

F16 = {"activations": "f16", "held_out": 0}


@pytest.fixture
def overflowing(monkeypatch):
    """Makes the backward pass overflow once the scale is above a limit, as float16 would."""

    def above(limit):
        def program(self, *arguments, compiled=trainer.Trainer.program, **named):
            def run(parameters, model, batch, scale):
                loss, gradient = compiled(self, *arguments, **named)(parameters, model, batch, scale)
                return loss, jnp.where(scale > limit, jnp.inf, gradient)

            run.memory_analysis = compiled(self, *arguments, **named).memory_analysis
            return run

        monkeypatch.setattr(trainer.Trainer, "program", program)

    monkeypatch.setattr(loss_scale, "STEPS_TO_GROW", 2)
    return above


def test_the_scale_leaves_the_gradient_as_float32_has_it(inputs, tmp_path):
    half, full = (
        train(*inputs, tmp_path / f"{own}.gguf", activations=own, held_out=0) for own in ("f16", "f32")
    )
    assert curve(half, "loss_scale") == [64] * 6 and not curve(full, "loss_scale")
    for key in ("loss", "gradient_norm"):
        np.testing.assert_allclose(curve(half, key), curve(full, key), rtol=0.01)


def test_an_overflow_skips_its_step_and_a_resumed_run_keeps_the_scale(inputs, tmp_path, overflowing):
    overflowing(16)
    whole = train(*inputs, tmp_path / "whole.gguf", steps=8, **F16)
    assert curve(whole, "loss_scale") == [64, 32, 16, 16, 32, 16, 16, 32]
    assert [line["step"] for line in whole if line["gradient_norm"] is None] == [1, 2, 5, 8]

    output, states = tmp_path / "a.gguf", {}
    for stop in (2, 3, 4, 5):
        polls = itertools.count(-1 + (stop - 1) * (stop > 2))
        with pytest.raises(KeyboardInterrupt):
            train(*inputs, output, interrupted=lambda: next(polls) == stop, resume=stop > 2, steps=8, **F16)  # noqa: B023
        states[stop] = read_checkpoint(tmp_path / "a.checkpoint").state
    assert not states[2].variance.any()
    np.testing.assert_array_equal(states[5], states[4])
    # Adam's first update moves a weight by the rate, so the skipped steps were not counted as its own.
    np.testing.assert_allclose(np.abs(states[3].parameters - states[2].parameters).max(), 0.01, rtol=1e-3)
    assert curve(train(*inputs, output, resume=True), "loss_scale") == curve(whole, "loss_scale")
    assert output.read_bytes() == (tmp_path / "whole.gguf").read_bytes()

    file = read_gguf(tmp_path / "a.checkpoint")
    del file.metadata["tljax.checkpoint.loss_scale"]
    write_gguf(tmp_path / "changed", file.metadata, file.tensors)
    with pytest.raises(ValueError, match="damaged"):
        read_checkpoint(tmp_path / "changed")


def test_a_real_overflow_leaves_the_adapter_as_it_was(inputs, tmp_path):
    path = tmp_path / "a.checkpoint"
    train(*inputs, tmp_path / "a.gguf", steps=2, **F16)
    before = read_checkpoint(path)
    write_checkpoint(path, before._replace(loss_scale=loss_scale.LossScale(2.0**127)))
    last = train(*inputs, tmp_path / "a.gguf", resume=True, steps=3)[-1]
    assert last["gradient_norm"] is None and np.isfinite(last["loss"])
    np.testing.assert_array_equal(read_checkpoint(path).state, before.state)
    assert read_checkpoint(path).loss_scale == (2.0**126, 0, 1)


def test_a_gradient_that_overflows_at_every_scale_fails_the_run(inputs, tmp_path, overflowing):
    overflowing(0)
    with pytest.raises(FloatingPointError, match="NaN"):
        train(*inputs, tmp_path / "a.gguf", **F16)
    assert not (tmp_path / "a.gguf").exists()


@pytest.mark.parametrize(("lr", "cause"), [(1e30, "NaN or infinite"), (10, "diverged")])
def test_a_run_that_has_diverged_fails_as_in_any_mode(inputs, tmp_path, lr, cause):
    with pytest.raises(FloatingPointError, match=cause):
        train(*inputs, tmp_path / "a.gguf", lr=lr, targets=("output",), **F16)
    assert all(
        np.isfinite(own).all() for own in jax.tree.leaves(read_checkpoint(tmp_path / "a.checkpoint").state)
    )


def test_the_scale_is_bounded():
    assert loss_scale.LossScale(loss_scale.MOST, 199).after_update() == (loss_scale.MOST, 0, 0)
    assert loss_scale.LossScale(loss_scale.LEAST, 7).after_overflow() == (loss_scale.LEAST, 0, 1)
