"""scripts/gpu_check, as far as a CPU can run it."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from benchmarks.gpu import peaks
from benchmarks.gpu.__main__ import _outcome
from tljax.quant.kernels.pallas import proof

EXTRAS = ["filelock", "gguf", "huggingface_hub", "jinja2", "optax", "regex", "safetensors", "tqdm"]


@pytest.mark.slow
def test_the_quick_run_passes_without_the_extras(tmp_path):
    for name in EXTRAS:
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    script = Path(__file__).parents[1] / "scripts" / "gpu_check"
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}
    environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # Compiling is most of the time.
    done = subprocess.run([script, "--quick"], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    for words in ("in the gradient", "tensor=2", "attention in bf16", "tokens/s", "0 failed, 0 skipped"):
        assert words in done.stdout


def test_a_kernel_that_gives_way_to_xla_fails_its_row():
    def broken(*_):
        raise RuntimeError("no such instruction")

    def check():
        proof.passes(broken, "F16", jax.devices()[0])
        return "error 0", True

    result, passed = _outcome(check)
    assert not passed
    assert "no such instruction" in result


@pytest.mark.parametrize(
    ("kind", "teraflops"),
    [
        ("Tesla T4", 65),
        ("NVIDIA L40S", 362),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("TPU v5 lite", 197),
        ("TPU v5", 459),
        ("NVIDIA L40", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("TPU v4 lite", None),
    ],
)
def test_devices_with_similar_names_are_told_apart(kind, teraflops):
    assert peaks.rated(kind) == (teraflops and teraflops * 1e12)
