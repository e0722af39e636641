"""A tiny model and data set that most fine-tuning tests share, so that they share compiles too."""

import json
import sys

import jax
import numpy as np

from tests.llm.tiny_models import write_tiny_model
from tljax.llm import LowRank
from tljax.llm.lora.run import Run
from tljax.llm.model.forward import targets_of

RECORDS = [{"prompt": f"Hello {n}", "completion": "the cat is" + " the" * (n % 5)} for n in range(12)]
OPTIONS = {"rank": 2, "targets": ("attn_v", "ffn_down"), "lr": 0.01, "steps": 6, "activations": "f32"}
FLAGS = [
    "--rank",
    "2",
    "--targets",
    "attn_v,ffn_down",
    "--lr",
    "0.01",
    "--steps",
    "6",
    "--activations",
    "f32",
]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_inputs(folder, **model_options):
    model = write_tiny_model(folder / "model.gguf", layers=1, type="Q8_0", **model_options)
    return model, write_lines(folder / "data.jsonl", RECORDS)


def planned(
    model, data, output, resume=False, overwrite=False, held_out_data=None, defaults=OPTIONS, **options
):
    options = options if resume else defaults | options
    return Run(model, data, output, options, held_out_data, resume, overwrite, say=lambda _: None)


def train(*files, devices=1, interrupted=lambda: False, mesh=None, **options):
    """Run in this process, and return the lines of the metrics file."""
    run = planned(*files, **options)
    run.train(jax.devices()[:devices], sys.stdout, interrupted, mesh)
    return read_metrics(run.metrics)


def read_metrics(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def curve(metrics, key="loss"):
    return [line[key] for line in metrics if key in line]


def random_adapter(model, rank=3, scale=1.5, seed=0):
    """An update to every target, with no factor zero."""
    random = np.random.default_rng(seed)

    def factor(*shape):
        return random.standard_normal(shape, np.float32) * np.float32(0.1)

    return {
        name: LowRank(factor(*stack, rank, k), factor(*stack, n, rank), scale)
        for name, (*stack, n, k) in targets_of(model).items()
    }


def assert_trees_close(got, expected, tolerance):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True):
        error = np.linalg.norm(np.asarray(ours) - np.asarray(theirs))
        assert error <= tolerance * np.linalg.norm(theirs), jax.tree_util.keystr(path)


def products(adapter):
    return {
        name: update.scale * np.asarray(update.b) @ np.asarray(update.a) for name, update in adapter.items()
    }
