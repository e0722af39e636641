"""What the public qmatmul lowers to for CUDA, by row count, format, card and jax release."""

import dataclasses
import subprocess
import sys
import warnings
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import tljax as tl
from tests.quant.reference import normal, random_weight, relative_error
from tljax.ops.precision import MODES
from tljax.quant import kernels
from tljax.quant.kernels import pallas
from tljax.quant.kernels.pallas import cards, proof, tiling
from tljax.quant.kernels.pallas.decoders import DECODERS

H100, F32 = "NVIDIA H100 80GB HBM3", MODES["f32"]


@pytest.fixture(autouse=True)
def known_release(monkeypatch):
    """These tests hold for a jax newer than the table, and each sees its own warnings."""
    monkeypatch.setattr(jax, "__version_info__", min(jax.__version_info__, max(cards.COMPILES)))
    monkeypatch.delenv("TLJAX_KERNEL", raising=False)
    monkeypatch.setattr(cards, "_present", dict)
    kernels._warn_slow_path.cache_clear()


def lower(function=tl.qmatmul, x_shape=(1, 256), type="Q8_0", n=40, card=None, dtype=np.float32):
    x, q = jax.ShapeDtypeStruct(x_shape, dtype), tl.QTensor.abstract(type, (n, x_shape[-1]))
    with jax.sharding.use_abstract_mesh(
        jax.sharding.AbstractMesh((), (), abstract_device=card and named(card))
    ):
        return jax.jit(lambda x, q: function(x, q)).trace(x, q).lower(lowering_platforms=("cuda",)).as_text()


def named(kind):
    fields = {"device_kind": kind, "num_cores": None, "platform": "gpu"}
    return jax.sharding.AbstractDevice(
        *(fields[f.name] for f in dataclasses.fields(jax.sharding.AbstractDevice))
    )


def kernel_calls(text):
    return text.count("custom_call @mosaic_gpu")


def energy(x, q):
    return (tl.qmatmul(x, q) ** 2).sum()


@pytest.mark.parametrize("type", DECODERS)
def test_one_row_is_one_kernel_and_no_loop(type):
    text = lower(x_shape=(2304,), type=type, n=4300)
    assert kernel_calls(text) == 1
    assert "stablehlo.while" not in text


def test_vmap_folds_into_the_rows_of_one_call():
    text = lower(jax.vmap(tl.qmatmul, (0, None)), (4, 2, 256), "Q4_K")
    assert kernel_calls(text) == 1
    assert "-> tensor<8x48xf32>" in text


def test_grad_is_the_kernel_forward_and_tiles_backward():
    text = lower(jax.grad(energy), type="Q6_K")
    assert kernel_calls(text) == 1
    assert text.count("dot_general") == 1


@pytest.mark.parametrize("dtype", [np.float32, jax.numpy.bfloat16])
def test_lowers_with_64_bit_types_enabled(dtype):
    with jax.enable_x64():
        assert kernel_calls(lower(x_shape=(1, 4128), n=8500, dtype=dtype)) == 1


def test_lowers_under_shard_map():
    mesh = jax.sharding.AbstractMesh((2,), ("n",), (jax.sharding.AxisType.Auto,))
    split = jax.shard_map(tl.qmatmul, mesh=mesh, in_specs=(jax.P(), jax.P("n")), out_specs=jax.P(None, "n"))
    x, q = jax.ShapeDtypeStruct((1, 64), np.float32), tl.QTensor.abstract("Q8_0", (64, 64))
    assert kernel_calls(jax.jit(split).trace(x, q).lower(lowering_platforms=("cuda",)).as_text()) == 1


@pytest.mark.parametrize(
    "changes",
    [
        {"x_shape": (9, 256)},
        {"type": "Q3_K"},
        {"n": 1 << 23},
        {"function": lambda x, q: tl.qmatmul(x, q, kernel="xla")},
    ],
)
def test_the_rest_takes_tiles_in_float32(changes):
    text = lower(**changes)
    assert kernel_calls(text) == 0
    assert text.count("dot_general") == text.count("precision = [HIGHEST, HIGHEST]") == 1


def test_many_rows_use_the_tensor_cores_but_not_tf32():
    text = lower(jax.grad(energy), (9, 256), card=H100)
    assert text.count("dot_general") == text.count("num_primitive_operations = 6") == 2
    assert "tf32" not in text


def test_tiles_for_the_tensor_cores_agree_with_gguf():
    (q, w), x, g = random_weight("Q4_K", 300, 256), normal(9, 256), normal(9, 300)
    kernel = pallas.Fused(cards.target(named(H100)))
    both = jax.jit(
        lambda x, g, tiles: (
            kernel.forward(x, [tiles], [q.spec], F32),
            kernel.backward(g, tiles, q.spec, F32),
        )
    )
    (forward,), backward = both(x, g, q.data)
    assert relative_error(forward, x @ w.T) < 1e-6
    assert relative_error(backward, g @ w) < 1e-6


def test_an_unknown_card_takes_the_xla_kernel_and_says_so_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [kernel_calls(lower(n=n, card="Tesla V100-SXM2-16GB")) for n in (16, 32)] == [0, 0]
    (warning,) = caught
    assert "slow XLA kernel" in str(warning.message) and "not Tesla V100" in str(warning.message)


@pytest.mark.parametrize(
    ("release", "kind", "kernel", "expected"),
    [
        ((0, 10, 2), H100, "auto", f"pallas ({H100}, sm_90)"),
        ((0, 10, 2), "NVIDIA A100-SXM4-40GB", "pallas", "xla"),
        ((0, 11, 2), "NVIDIA A100-SXM4-40GB", "auto", "pallas (NVIDIA A100-SXM4-40GB, sm_80)"),
        ((0, 11, 2), "NVIDIA A10", "auto", "pallas (NVIDIA A10, sm_86)"),
        ((0, 11, 2), "Tesla T4", "native", "pallas (Tesla T4, sm_75)"),
        ((0, 10, 3), H100, "auto", f"pallas ({H100}, sm_90)"),
        ((0, 10, 3), "Tesla T4", "auto", "xla"),
        ((0, 11, 0), "Tesla T4", "pallas", "xla"),
        ((0, 12, 7), "Tesla T4", "auto", "pallas (Tesla T4, sm_75)"),
        ((9, 0, 0), H100, "auto", "xla"),
        ((9, 0, 0), H100, "pallas", f"pallas ({H100}, sm_90)"),
        ((9, 0, 0), "Tesla P100", "pallas", "xla"),
    ],
)
def test_only_what_is_known_to_compile_is_tried(monkeypatch, recwarn, release, kind, kernel, expected):
    monkeypatch.setattr(jax, "__version_info__", release)
    assert kernels.for_platform("cuda", kernel, named(kind)).describe() == expected
    assert len(recwarn) == (expected == "xla")


def test_a_card_proves_a_format_once(monkeypatch):
    proved = []
    monkeypatch.setattr(cards, "device_of", lambda card: "a card that proves once")
    monkeypatch.setattr(proof, "_error", lambda *arguments: proved.append(arguments) or 0.0)
    for n in (24, 56):
        assert kernel_calls(lower(n=n)) == 1
    assert len(proved) == 1


def test_a_card_in_the_machine_speaks_for_itself(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    devices = [
        SimpleNamespace(device_kind="New", compute_capability="12.0", core_count=170),
        SimpleNamespace(device_kind="Old", compute_capability="8.6", core_count=28),
    ]
    monkeypatch.setattr(jax, "local_devices", lambda backend: devices)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert cards.target(named("New")) == ("New", 120, 170)
    assert tl.kernel_name() == "pallas (Old, sm_86)"


def test_without_mosaic_the_warning_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.mosaic_gpu", None)
    with pytest.warns(RuntimeWarning, match="cuda13 extra"):
        assert kernels.for_platform("cuda", "auto").describe() == "xla"


def test_importing_tljax_leaves_mosaic_alone():
    code = "import sys, tljax; sys.exit('jax.experimental.mosaic.gpu' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("type", DECODERS)
def test_a_small_square_weight_fills_an_h100(type):
    chosen = tiling.choose(tl.QTensor.abstract(type, (2048, 2048)).spec, 132)
    assert chosen.thread_blocks >= 132
    assert (
        chosen.units * chosen.blocks * chosen.lanes * chosen.rows == tiling.THREADS * tiling.ROWS_PER_THREAD
    )
