"""The native kernel's own tests. They run again for each instruction set and thread count."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import tljax as tl
from tests.quant.reference import (
    QUANTIZED,
    gguf_dequantize,
    normal,
    random_bytes,
    random_weight,
    relative_error,
    set_scales,
)
from tljax.native import calls, library
from tljax.ops.precision import MODES
from tljax.quant.formats import FORMATS
from tljax.quant.kernels import native
from tljax.quant.matmul import qmatmul_each


@pytest.fixture(autouse=True)
def registered_handlers():
    assert library.available()


def products(x, g, q):
    """The f32 product, the int8 product, and the gradient in f32 and in int16, straight from the kernel."""
    assert native.available()
    forward = [native.forward(x, [q.data], [q.spec], MODES[mode])[0] for mode in ("f32", "int8")]
    return *forward, *(native.backward(g, q.data, q.spec, MODES[mode]) for mode in ("f32", "integer"))


def check(type, row_counts, n, k, scale=1e-2):
    q, w = random_weight(type, n, k, scale=scale)
    inputs = [(normal(m, k), normal(m, n)) for m in row_counts]
    results = jax.jit(lambda inputs, q: [products(x, g, q) for x, g in inputs])(inputs, q)
    for (x, g), (exact, rounded, gradient, rounded_gradient) in zip(inputs, results, strict=True):
        assert relative_error(exact, x @ w.T) < 1e-5
        assert relative_error(rounded, x @ w.T) < 1e-2
        assert relative_error(gradient, g @ w) < 1e-5
        assert relative_error(rounded_gradient, g @ w) < 2e-3


@pytest.mark.parametrize("type", FORMATS)
def test_every_format_with_ragged_edges(type):
    k = {1: 301, 32: 352, 256: 768}[FORMATS[type].block_size]
    check(type, (1, 2, 7, 17), 149, k)


@pytest.mark.parametrize("type", ["Q4_K", "Q5_0"])
def test_every_remainder_of_rows_and_several_blocks_of_them(type):
    check(type, (*range(1, 14), 131, 401, 531), 35, 512)


def test_rows_too_many_to_pack_at_once():
    check("Q8_0", (300,), 17, 1 << 15)
    check("Q8_0", (300,), 1 << 15, 32)


@pytest.mark.parametrize("type", ["Q6_K", "Q4_1", "IQ1_M"])
def test_subnormal_scales_are_not_flushed(type):
    check(type, (1, 3), 64, 256, scale=3e-5)


@pytest.mark.parametrize("type", QUANTIZED)
@pytest.mark.parametrize("byte", [0x00, 0x80, 0xFF])
def test_extreme_codes_do_not_overflow(type, byte):
    raw = np.full((16, 256 // FORMATS[type].block_size, FORMATS[type].block_bytes), byte, np.uint8)
    set_scales(raw, type, iter([[1], [0.25]]).__next__)
    q, w = tl.QTensor.from_bytes(raw, type, (16, 256)), gguf_dequantize(raw.reshape(16, -1), type)
    x = np.float32([[1], [-1]]).repeat(256, axis=1)
    np.testing.assert_allclose(tl.qmatmul(x, q, "int8", "native"), x @ w.T, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("type", ["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M"])
def test_whole_numbers_give_exact_products_on_every_point_of_a_grid(type):
    # 32,768 draws or more, from at most 2,048 points.
    raw = random_bytes(type, 1024, 256)
    set_scales(raw, type, lambda: [1])
    q, w = tl.QTensor.from_bytes(raw, type, (1024, 256)), gguf_dequantize(raw, type)
    x = np.random.default_rng(0).integers(-127, 128, (2, 256)).astype(np.float32)
    x[0], x[1, 0] = 127, 127
    np.testing.assert_array_equal(tl.qmatmul(x, q, "int8", "native"), np.float32(np.float64(x) @ w.T))


def test_mxfp4_takes_every_exponent():
    raw = random_bytes("MXFP4", 248, 32)
    raw[:, 0] = np.arange(248)
    q, w = tl.QTensor.from_bytes(raw, "MXFP4", (248, 32)), gguf_dequantize(raw, "MXFP4")
    got = tl.qmatmul(np.eye(32, dtype=np.float32), q, kernel="native")
    np.testing.assert_allclose(got, w.T, rtol=0, atol=2.0**-123)  # The two lowest are subnormal.


@pytest.mark.parametrize("type", ["Q4_K", "Q5_K", "Q6_K", "Q5_0", "Q8_0", "IQ2_S", "F16", "F32"])
def test_an_int8_row_does_not_depend_on_its_batch(type):
    q, x = random_weight(type, 48, 512)[0], normal(7, 512)
    together = tl.qmatmul(x, q, "int8", "native")
    np.testing.assert_array_equal([tl.qmatmul(row, q, "int8", "native") for row in x], together)


def test_a_rounded_gradient_row_does_not_depend_on_its_batch():
    q, g = random_weight("Q4_K", 300, 256)[0], normal(41, 300)
    backward = jax.jit(lambda g, q: native.backward(g, q.data, q.spec, MODES["integer"]))
    np.testing.assert_array_equal([backward(row[None], q)[0] for row in g], backward(g, q))


def test_a_rounded_gradient_takes_rows_of_any_size_and_the_largest_sums():
    w = np.ones((512, 32), np.float32)
    q, g = tl.quantize(w, "F16"), np.float32([1, -1e30, 1e-30, 0, 1, 1])[:, None].repeat(512, 1)
    g[4, 300], g[5, 7] = np.nan, np.inf
    got = np.asarray(native.backward(g, q.data, q.spec, MODES["integer"]))
    np.testing.assert_allclose(got[:4], g[:4] @ w, rtol=1e-5)
    assert not np.isfinite(got[4:]).any()


@pytest.mark.parametrize("activations", ["f32", "int8"])
def test_nan_stays_in_its_row_and_zeros_stay_zero(activations):
    q, x = random_weight("Q4_K", 16, 256)[0], normal(4, 256)
    x[0, 5], x[1, 7], x[2] = np.nan, np.inf, 0
    y = np.asarray(tl.qmatmul(x, q, activations, "native"))
    assert np.isnan(y[0]).all()
    assert not np.isfinite(y[1]).any()
    assert not y[2].any()
    assert np.isfinite(y[3]).all()


@pytest.mark.parametrize("zeros", [[4], [1, 3, 4], [1, 2, 3, 4], range(5)])
def test_rows_of_zeros_at_the_end_change_no_other(zeros):
    q, x = random_weight("Q4_K", 20, 256)[0], normal(5, 256)
    expected = np.array(tl.qmatmul(x, q, "int8", "native"))
    x[list(zeros)] = expected[list(zeros)] = 0
    np.testing.assert_array_equal(tl.qmatmul(x, q, "int8", "native"), expected)


def test_one_call_serves_weights_of_mixed_formats():
    weights = [random_weight(type, n, 256, n)[0] for type, n in [("Q4_K", 40), ("Q4_K", 9), ("Q6_K", 16)]]
    x = normal(3, 256)
    for y, q in zip(qmatmul_each(x, weights, "int8", "native"), weights, strict=True):
        np.testing.assert_array_equal(y, tl.qmatmul(x, q, "int8", "native"))


def test_calls_from_several_threads_do_not_mix():
    q = random_weight("Q4_K", 512, 512)[0]
    inputs = [normal(5, 512, seed=seed) for seed in range(8)]
    expected = [np.asarray(tl.qmatmul(x, q, kernel="native")) for x in inputs]

    def agrees(i):
        return np.array_equal(tl.qmatmul(inputs[i % 8], q, kernel="native"), expected[i % 8])

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(agrees, range(400)))


def test_the_library_checks_shapes_itself():
    q = random_weight("Q4_K", 16, 256)[0]
    assert native.available()
    with pytest.raises(Exception, match="shapes or types do not fit"):
        native.forward(normal(1, 512), [q.data], [q.spec], MODES["f32"])[0].block_until_ready()


@pytest.mark.parametrize("wrong", [None, 1.1, np.nan])
def test_a_build_with_one_wrong_value_is_passed_over(monkeypatch, recwarn, wrong):
    names, probe = library.runnable_instruction_sets(), library._probe
    if len(names) < 2:
        pytest.skip("there is only the portable build")

    def faulty(name):
        results = probe(name)
        if wrong and name == names[-1]:
            results[100, abs(results[100]).argmax()] *= wrong
        return results

    monkeypatch.setattr(library, "_probe", faulty)
    assert library._proved(names) == names[-2 if wrong else -1]
    assert [f"{names[-1]} kernel gives wrong" in str(warning.message) for warning in recwarn] == [
        True
    ] * bool(wrong)


def test_the_build_that_was_asked_for_is_in_use():
    name = os.environ.get("TLJAX_ISA") or library.runnable_instruction_sets()[-1]
    assert library.describe().startswith(f"native ({name},")


DIGEST = """
import hashlib, jax, numpy as np
from tests.quant.test_native import normal, products, random_weight
from tests.quant.test_native_flash_attention import PLAIN, both_passes, operands
q = random_weight("Q4_K", 700, 1024)[0]
results = [jax.jit(products)(normal(m, 1024), normal(m, 700), q) for m in (1, 230)]
results += [both_passes(*operands(900, 800, 2, 1, 8, 8), **PLAIN | {"causal": c}) for c in (True, False)]
print(hashlib.sha256(b"".join(np.asarray(y).tobytes() for y in jax.tree.leaves(results))).hexdigest())
"""


def run_python(*arguments, **settings):
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_results_do_not_depend_on_the_thread_count():
    assert run_python("-c", DIGEST, TLJAX_THREADS="1") == run_python("-c", DIGEST, TLJAX_THREADS="5")


@pytest.mark.slow
@pytest.mark.parametrize("name", library.runnable_instruction_sets()[:-1])
def test_narrower_instruction_sets(name):
    here = Path(__file__).parent
    files = (
        __file__,
        here / "test_native_attention.py",
        here / "test_native_flash_attention.py",
        here / "test_experts.py",
        here.parent / "ops" / "test_recurrence.py",
    )
    run_python(
        "-m",
        "pytest",
        "-q",
        *files,
        "-k",
        "not instruction_sets and not thread_count and not xla",
        TLJAX_ISA=name,
    )


@pytest.mark.parametrize(("rows", "width", "rank"), [(1, 1, 1), (70, 523, 8), (5, 256, 33)])
def test_a_low_rank_product_is_added(rows, width, rank):
    y, narrow, wide = normal(2, rows, width), normal(2, rows, rank, seed=2), normal(2, rank, width, seed=3)
    assert relative_error(calls.add_low_rank(y, narrow, wide)[0], y + np.float64(narrow) @ wide) < 1e-6


@pytest.mark.parametrize("width", [1, 37, 600])
def test_sums_along_rows(width):
    x, eps = normal(3, 50, width), np.full((3, 50, 1), 0.5, np.float32)
    squares = np.square(np.float64(x)).sum(-1, keepdims=True)
    assert relative_error(calls.row_dots(x, x, eps)[0], squares) < 1e-6
    (unit,), (centered,) = (calls.unit_rows(x, eps, centered=own) for own in (False, True))
    assert relative_error(unit, x / np.sqrt(squares / width + eps)) < 1e-6
    expected = (x - x.mean(-1, float, keepdims=True)) / np.sqrt(x.var(-1, float, keepdims=True) + eps)
    np.testing.assert_allclose(centered, expected, atol=1e-6)
