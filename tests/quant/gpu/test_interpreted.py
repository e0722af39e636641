"""The kernel in Pallas's GPU interpreter, against the gguf package."""

import functools
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import tljax as tl
from benchmarks.gpu import interpreter
from tests.quant.reference import normal, random_weight, relative_error
from tljax.ops.precision import MODES
from tljax.quant.kernels.pallas import Fused, cards, proof, tiling
from tljax.quant.kernels.pallas.matvec import matvec


def interpret(x, tiles, spec, chosen):
    kernel = functools.partial(
        matvec, spec=spec, card=interpreter.CARD, tiling=chosen, interpret=interpreter.PARAMS
    )
    return interpreter.checked(jax.jit(kernel), x, tiles)


@pytest.mark.parametrize(
    ("type", "m", "n", "k", "rows", "lanes"),
    [
        # Loading ahead, from step to step and from group to group. The steps overlap, and a block is odd.
        ("Q4_K", 1, 70, 2816, 16, 4),
        ("Q6_K", 1, 70, 2816, 16, 4),
        ("Q5_0", 1, 150, 608, 8, 4),
        ("Q8_0", 1, 150, 2144, 16, 1),
        ("Q5_K", 1, 40, 1280, 16, 4),
        ("Q4_0", 1, 150, 608, 8, 4),
        pytest.param("Q5_K", 3, 20, 512, 8, 8, marks=pytest.mark.slow),
        pytest.param("Q4_0", 5, 33, 1056, 16, 1, marks=pytest.mark.slow),
        ("Q4_K", 8, 20, 512, 8, 8),
        ("Q6_K", 3, 1, 1024, 8, 8),
        ("Q5_0", 5, 16, 128, 16, 1),
        ("Q8_0", 2, 17, 32, 16, 4),
        pytest.param("Q5_0", 4, 33, 1056, 16, 2, marks=pytest.mark.slow),
        pytest.param("Q8_0", 6, 33, 1056, 8, 2, marks=pytest.mark.slow),
        pytest.param("Q8_0", 7, 33, 1056, 16, 8, marks=pytest.mark.slow),
    ],
)
def test_agrees_with_gguf(type, m, n, k, rows, lanes):
    (q, w), x = random_weight(type, n, k), normal(m, k)
    (chosen,) = (t for t in tiling.candidates(q.spec, 1) if (t.rows, t.lanes) == (rows, lanes))
    assert relative_error(interpret(x, q.data, q.spec, chosen), x @ w.T) < 1e-6


def test_int8_activations_agree_with_the_xla_kernel():
    (q, w), x = random_weight("Q8_0", 24, 128), jnp.asarray(normal(2, 128))
    expected = tl.qmatmul(x, q, "int8", kernel="xla")
    with interpreter.interpreting():
        got = tl.qmatmul(x, q, "int8")
    assert relative_error(got, expected) < 1e-6 < 1e-3 < relative_error(got, np.asarray(x) @ w.T)


@pytest.mark.parametrize("mode", ["bf16", "f16"])
def test_16_bit_activations_are_rounded_as_for_many_rows(mode):
    (q, w), x = random_weight("Q8_0", 24, 128), normal(2, 128)
    with interpreter.interpreting():
        got = tl.qmatmul(x * 2**20, q, mode)
    assert relative_error(got / 2**20, np.float64(x.astype(MODES[mode].half)) @ w.T) < 1e-6


@pytest.mark.parametrize("chosen", [[[3, -1, 0]], [[4, 5, 1], [1, 1, 2]]])
def test_few_rows_take_all_their_experts_in_one_launch(chosen):
    q, x, chosen = tl.quantize(normal(5, 12, 64), "Q8_0"), normal(len(chosen), 64), np.array(chosen)
    matrices = np.concatenate([np.float64(tl.dequantize(q)), np.zeros((1, 12, 64))])[chosen]
    with interpreter.interpreting():
        got = tl.qmatmul(x, q, experts=chosen)
    assert relative_error(got, np.einsum("mk,munk->mun", x, matrices)) < 1e-6


def test_an_infinite_x_stays_in_its_own_row():
    (q, w), x = random_weight("Q8_0", 16, 224), normal(2, 224)
    x[0, 100] = np.inf
    got = interpret(x, q.data, q.spec, tiling.choose(q.spec, 1))
    assert not np.isfinite(got[0]).any()
    assert relative_error(got[1], x[1] @ w.T) < 1e-6


@pytest.mark.parametrize("fault", [None, "wrong", "refused"])
def test_a_card_that_fails_its_first_product_takes_the_xla_kernel(monkeypatch, recwarn, fault):
    rows, right = [], Fused._matvec

    def on_card(self, x, tiles, spec):
        rows.append(len(x))
        if fault == "refused":
            raise RuntimeError("no such instruction")
        return right(self, x, tiles, spec) * (1.001 if fault else 1)

    monkeypatch.setattr(Fused, "_matvec", on_card)
    monkeypatch.setattr(cards, "_present", lambda: {interpreter.CARD: jax.devices()[0]})
    monkeypatch.setattr(proof, "_SHAPE", (16, 64))
    monkeypatch.setattr(proof, "_ROWS", (1,))
    (q, w), x, kernel = (
        random_weight("Q4_0", 16, 32),
        normal(2, 32),
        Fused(interpreter.CARD, interpreter.PARAMS),
    )
    interpreter.checked(lambda: None)
    (got,) = jax.jit(lambda x, tiles: kernel.forward(x, [tiles], [q.spec], MODES["f32"]))(x, q.data)
    assert relative_error(got, x @ w.T) < 1e-6
    assert rows == ([1] if fault else [1, 2])
    assert sum("XLA kernel" in str(warning.message) for warning in recwarn) == bool(fault)


def test_a_read_out_of_bounds_would_be_caught():
    q, _ = random_weight("Q8_0", 32, 64)
    with pytest.raises(Exception, match=r"(?i)out.of.bounds"):
        interpret(normal(1, 64), q.data[:1], q.spec, tiling.choose(q.spec, 1))


def test_a_race_would_be_caught():
    def both_write(out_ref):
        out_ref[...] = jnp.zeros(128)

    out = jax.ShapeDtypeStruct((128,), np.float32)
    kernel = plgpu.kernel(
        both_write, out_type=out, num_threads=2, thread_name="t", interpret=interpreter.PARAMS
    )
    with pytest.raises(RuntimeError, match="race"):
        interpreter.checked(jax.jit(kernel))


@pytest.mark.slow
def test_gpu_check_passes_in_the_interpreter(monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    script = Path(__file__).parents[3] / "scripts" / "gpu_check"
    done = subprocess.run([script, "--interpret"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "0 failed, 0 skipped" in done.stdout
    assert "GB/s" not in done.stdout
