"""Whole models' LoRA gradients, compiled for absent cards. As a program, it prints the manual's table."""

import json
import math
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from benchmarks.memory import abstract_model
from tests.quant.gpu import compiler
from tljax import QTensor, llm

# The vocabulary, width, feed-forward width, layers, heads, key heads and head size.
SIZES = {
    "Llama 3 8B": (128256, 4096, 14336, 32, 32, 8, 128),
    "Qwen 2.5 32B": (152064, 5120, 27648, 64, 40, 8, 128),
}


class Step(NamedTuple):
    model: str
    sm: int
    batch: int
    length: int
    cards: int = 1

    @property
    def mode(self):
        return "f16" if self.sm < 80 else "bf16"


SHORT = [Step("Llama 3 8B", sm, 2, 2048) for sm in (75, 89, 90)]
LONG = [Step("Llama 3 8B", sm, 1, 32768) for sm in (89, 90)]  # A T4 has only 16 GB.
SPLIT = Step("Qwen 2.5 32B", 89, 8, 2048, cards=8)


def abstract_arguments(sizes, mode, batch, length):
    """A rank 16 adapter, a model whose matrices are all Q4_K, and tokens."""
    model = jax.tree.map(
        lambda w: QTensor.abstract("Q4_K", w.shape) if isinstance(w, QTensor) else w,
        abstract_model(sizes, tied=False),
        is_leaf=lambda w: isinstance(w, QTensor),
    )
    model = replace(model, activations=mode, config=replace(model.config, context_length=length))
    adapter = jax.eval_shape(lambda model: llm.lora.init(model, jax.random.key(0), rank=16), model)
    return adapter, model, jax.ShapeDtypeStruct((batch, length), np.int32)


@jax.jit
def gradient(adapter, model, tokens):
    return jax.grad(llm.lora.loss)(adapter, model, tokens, remat=True)


def measure(step):
    """The compiler's report, from a process of its own. Sizes are in bytes on each card."""
    command = [sys.executable, "-m", __spec__.name, json.dumps(step)]
    settings = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    done = subprocess.run(
        command, env=settings, cwd=Path(__file__).parents[3], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def products(text):
    """Each product in an optimized program: its multiply-adds, and whether it is a single 16-bit one."""
    types = {}
    for line in text.splitlines():
        if not (found := re.match(r"\s*(?:ROOT )?(%\S+) = \(?(\w+)\[([\d,]*)\]", line)):
            continue
        types[found[1]] = found[2], [int(size) for size in found[3].split(",") if size]
        if " dot(" in line or 'custom_call_target="__cublas' in line:
            operands = re.search(r" (?:dot|custom-call)\((%[^,]+), (%[^,)]+)", line).groups()
            (first, shape), (second, _) = map(types.get, operands)
            axes = re.search(r'lhs_contracting_dim\w*(?:=\{|":\[)([^}\]]*)', line)[1]
            terms = math.prod(shape[int(axis)] for axis in re.findall(r"\d+", axes))
            single = first == second in ("bf16", "f16") and not re.search(r"(?i)_x[369]\b", line)
            yield math.prod(types[found[1]][1]) * terms, single


def _report(step):
    mesh = jax.sharding.Mesh(compiler.absent_cards(step.sm, step.cards), ("fsdp",))
    adapter, model, tokens = abstract_arguments(SIZES[step.model], step.mode, step.batch, step.length)

    def placed(tree, *spec):
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree)

    before = sum(os.times()[:4])
    model = model.with_mesh(mesh) if step.cards > 1 else placed(model)
    compiled = gradient.lower(placed(adapter), model, placed(tokens, "fsdp")).compile()
    seconds, memory = sum(os.times()[:4]) - before, compiled.memory_analysis()
    found = list(products(compiled.as_text()))
    return {
        "weights": memory.argument_size_in_bytes,
        "gradient": memory.output_size_in_bytes,
        "scratch": memory.temp_size_in_bytes,
        "seconds": seconds,
        # A product in a loop counts once.
        "16-bit": sum(size for size, single in found if single),
        "wider": sum(size for size, single in found if not single),
    }


def _print_table():
    for step in (*SHORT, *LONG, SPLIT):
        report = measure(step)
        sizes = [report[part] / 1e9 for part in ("weights", "gradient", "scratch")]
        names = step.model, f"{step.cards} × {compiler.CARDS[step.sm][0]}", f"{step.batch} × {step.length:,}"
        figures = *(f"{size:.2f}" for size in (*sizes, sum(sizes))), f"{report['seconds']:.0f}"
        print("|", " | ".join((*names, *figures)), "|", flush=True)


if __name__ == "__main__":
    print(json.dumps(_report(Step(*json.loads(sys.argv[1]))))) if sys.argv[1:] else _print_table()
