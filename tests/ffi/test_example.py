import gc
import sys

import jax
import numpy as np
import pytest

from examples import flat_training
from tljax import ffi


def test_the_example_converges_alike_eagerly_and_compiled():
    ffi.tl_cuda_debug_reset_counters()
    with ffi.strict():
        eager, compiled = flat_training.train(500), flat_training.train(500, ffi.jit(flat_training.step))
    assert eager[0] > 1 > 0.05 > max(eager[-1], compiled[-1])
    np.testing.assert_allclose(compiled[:10], eager[:10], rtol=1e-4)
    assert ffi.counters()["make"] == ffi.counters()["release"] > 0


def test_the_example_prints_its_losses(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["flat_training.py", "--steps", "2"])
    flat_training.main()
    assert "step    2  loss" in capsys.readouterr().out


@pytest.mark.parametrize("steps", [400, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("compile", [lambda f: f, ffi.jit], ids=["eager", "jit"])
def test_counters_balance_and_memory_is_flat(steps, compile):
    step, usage, calls = compile(flat_training.step), [], iter(range(steps))

    def measured(parameters, x, labels, _):
        if next(calls) in (100, steps - 1):
            gc.collect()
            usage.append((sum(each.nbytes for each in jax.live_arrays()), len(gc.get_objects())))
        return step(parameters, x, labels, 0.1)

    ffi.tl_cuda_debug_reset_counters()
    flat_training.train(steps, measured)
    (early_bytes, early_objects), (late_bytes, late_objects) = usage
    assert late_bytes <= early_bytes
    assert late_objects < early_objects + 100
    assert ffi.counters()["make"] == ffi.counters()["release"] > steps
