"""What the default mode of `finetune` costs in accuracy, and what padding costs in speed."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from benchmarks import peers
from benchmarks.timing import Row, interleave, seconds
from tljax import llm
from tljax.llm.data.examples import Example
from tljax.llm.lora import batches
from tljax.llm.lora.trainer import Trainer, first_state

WINDOW, BATCH = 256, 2


def gradient_cosine(path: Path) -> Row:
    """On prose, with an adapter whose two halves both get gradients. int8 has the same forward pass."""
    model, tokenizer = llm.load(path)
    tokens = np.array(tokenizer.encode(peers.perplexity_text().read_text()[:5000])[: WINDOW + 1])
    random, adapter = np.random.default_rng(0), llm.lora.init(model, jax.random.key(0))
    adapter = jax.tree.map(lambda w: w + 1e-3 * random.standard_normal(w.shape, np.float32), adapter)
    rounded, exact = (
        np.float64(ravel_pytree(jax.grad(llm.lora.loss)(adapter, model.with_activations(mode), tokens))[0])
        for mode in ("integer", "int8")
    )
    gap = 1 - rounded @ exact / np.linalg.norm(rounded) / np.linalg.norm(exact)
    return Row(
        "1 - the cosine of the integer gradient with the unrounded", "", gap, "the limit", 1e-3, "<= 1"
    )


def held_out_loss(path: Path) -> Row:
    def after_training(mode: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            options = {"steps": 100, "lr": 1e-3, "max_length": 64, "batch_size": 2, "save_every": 100}
            llm.finetune(
                path,
                peers.perplexity_text(),
                Path(folder, "a.gguf"),
                activations=mode,
                progress=False,
                **options,
            )
            return json.loads(Path(folder, "a.metrics.jsonl").read_text().splitlines()[-1])["held_out_loss"]

    return Row(
        "135M held-out loss after 100 steps",
        "",
        after_training("integer"),
        "f32",
        after_training("f32"),
        "<= 1.01",
    )


def mixed_lengths(path: Path) -> Row:
    """Generated conversations of log-normal lengths, from 16 tokens to a window. Two thirds are learned."""
    random = np.random.default_rng(0)
    lengths = np.clip(random.lognormal(np.log(WINDOW / 3), 0.7, 1000), 16, WINDOW + 1).astype(int)
    mixed = [Example(random.integers(1000, size=n), np.arange(n) >= n // 3) for n in lengths]
    full = [Example(random.integers(1000, size=WINDOW + 1), np.ones(WINDOW + 1, bool))] * BATCH
    model, _ = llm.load(path, "integer")
    trainer = Trainer(model, adapter := llm.lora.init(model, jax.random.key(0)))
    state = trainer.replicate(first_state(adapter))

    def speed(examples: list[Example], steps: int) -> Callable[[], float]:
        """Of the first steps that `finetune` would take."""
        buckets = batches.choose_buckets(examples, WINDOW)
        taken = [
            step
            for step, _ in zip(batches.step_order(examples, buckets, BATCH, 0, 0), range(steps), strict=False)
        ]
        padded = [batch for step in taken for batch in batches.Packing(buckets, BATCH).padded(step)]
        trainer.gradient(state, {batch.tokens.shape: batch for batch in padded}.values())
        tokens = sum(len(example.tokens) - 1 for step in taken for example in step)
        return lambda: tokens / seconds(lambda: trainer.gradient(state, padded))

    ours, peer = interleave(speed(mixed, 10), speed(full, 2), rounds=1)
    return Row("1.7B training on mixed lengths", "real tokens/s", ours, "full windows", peer, ">= 0.85")
