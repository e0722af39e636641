"""Compiles for a card that is not there, with the CUDA plugin's own compiler.

Each card gets a process, since the compiler keeps the first card's settings, and a fault in LLVM aborts.
"""

import functools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies

import tljax as tl
from benchmarks.gpu import generated
from tljax.llm import decoding

# Name, multiprocessors, KiB of shared memory for a thread block, and GB of memory.
CARDS = {
    75: ("Tesla T4", 40, 64, 16),
    80: ("NVIDIA A100-SXM4-80GB", 108, 163, 80),
    86: ("NVIDIA A10G", 80, 99, 24),
    89: ("NVIDIA GeForce RTX 4090", 128, 99, 24),
    90: ("NVIDIA H100 80GB HBM3", 132, 227, 80),
    120: ("NVIDIA GeForce RTX 5090", 170, 99, 32),
}
_END = "end of program: "


def compile_all(sm, programs):
    """For each program, a name from PROGRAMS and its arguments: XLA's report, and the PTX of each kernel."""
    command = [sys.executable, "-m", __name__, str(sm), json.dumps(programs)]
    settings = {"JAX_PLATFORMS": "cpu", "MOSAIC_GPU_DUMP_PTX": "1", "TLJAX_KERNEL": "pallas"}
    root = Path(__file__).parents[3]
    done = subprocess.run(command, env=os.environ | settings, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    printed = re.findall(rf"(.*?){_END}([^\n]*)", done.stdout, re.DOTALL)
    return {
        program: (json.loads(report), re.findall(r"^\.version.*?^}", text, re.DOTALL | re.MULTILINE))
        for program, (text, report) in zip(programs, printed, strict=True)
    }


def spilled_bytes(ptx):
    """What ptxas reports of a kernel's stack frame and spills."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = ["ptxas", "--verbose", "--gpu-name", re.search(r"\.target (\w+)", ptx)[1], "kernel.ptx"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return [int(size) for size in re.findall(r"(\d+) bytes (?:stack frame|spill)", report)]


def _forward(type, m, n, k, mode="f32"):
    product = functools.partial(tl.qmatmul, activations=mode)
    return product, jax.ShapeDtypeStruct((m, k), np.float32), tl.QTensor.abstract(type, (n, k))


def _gradient(*sizes):
    return jax.grad(lambda x, q: (tl.qmatmul(x, q) ** 2).sum()), *_forward(*sizes)[1:]


def _decode_step():
    model = generated.model()
    cache = jax.eval_shape(lambda: model.init_cache(128, 1))
    return decoding.compiled_step, model, np.zeros(1, np.int32), cache


def _experts(type, m, mode="f32"):
    def loss(x, chosen, q):
        return (tl.qmatmul(x, q, mode, experts=chosen) ** 2).sum()

    x, chosen = jax.ShapeDtypeStruct((m, 1024), np.float32), np.zeros((m, 8), np.int32)
    return jax.grad(loss), x, chosen, tl.QTensor.abstract(type, (32, 512, 1024))


PROGRAMS = {"forward": _forward, "gradient": _gradient, "decode step": _decode_step, "experts": _experts}


def absent_cards(sm, count=1):
    name, multiprocessors, shared, memory = CARDS[sm]
    limits = {
        "core_count": multiprocessors,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.7,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 1024,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": shared << 10,
        "shared_memory_per_core": shared << 10,
        "l2_cache_size": 4 << 20,
        "device_memory_size": memory * 10**9,
        "memory_bandwidth": 10**12,
    }
    extension = "feature_extension: ACCELERATED_FEATURES" * (sm >= 90)
    fields = " ".join(f"{key}: {value}" for key, value in limits.items())
    config = f"""
        platform_name: "CUDA"
        device_description_str: "{name}"
        runtime_version {{ major: 13 }}
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
            {fields}
            cuda_compute_capability {{ major: {sm // 10} minor: {sm % 10} {extension} }}
        }}
    """
    return topologies.get_topology_desc("gpu", "cuda", target_config=config, topology=f"1x1x{count}").devices


def _main(sm, programs):
    sharding = jax.NamedSharding(jax.sharding.Mesh(absent_cards(sm), ("card",)), jax.P())
    for name, *sizes in programs:
        function, *arguments = PROGRAMS[name](*sizes)
        placed = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), arguments)
        compiled = jax.jit(function).lower(*placed).compile()
        report = {
            "kernel calls": len(re.findall(r'custom_call_target="mosaic_gpu', compiled.as_text())),
            "scratch bytes": compiled.memory_analysis().temp_size_in_bytes,
        }
        print(f"\n{_END}{json.dumps(report)}", flush=True)


if __name__ == "__main__":
    _main(int(sys.argv[1]), json.loads(sys.argv[2]))
