"""Quantize a small model, ask it a question, train a LoRA through its packed weights, and ask again.

pirate.jsonl is generated from a list of countries. France, which the question is about, is not among them.
"""

import json
import os
import sys
from pathlib import Path

import jax
import numpy as np
import optax

import tljax
from tljax import llm
from tljax.llm import lora

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tljax")
DATA = Path(__file__).with_name("pirate.jsonl")
QUESTION = "What is the capital of France?"
STEPS, BATCH_SIZE = 16, 3


def quantized_model() -> Path:
    path = CACHE / "SmolLM2-135M-Instruct-Q4_K_M.gguf"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        llm.quantize_file(SOURCE, path, "Q4_K_M", progress=True)
    return path


def ask(model, tokenizer, adapter=None) -> None:
    print(f"\n> {QUESTION}", flush=True)
    for piece in llm.stream(model, tokenizer, QUESTION, adapter=adapter, temp=0, max_tokens=48):
        print(piece, end="", flush=True)
    print(flush=True)


def read_examples(tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """Token ids [examples, longest], padded on the right, and which of them are the assistant's."""
    lines = DATA.read_text(encoding="utf-8").splitlines()
    encoded = [tokenizer.encode_chat_with_mask(json.loads(line)["messages"]) for line in lines]
    longest = max(len(ids) for ids, _ in encoded)
    tokens, mask = np.stack([np.pad(pair, ((0, 0), (0, longest - len(pair[0])))) for pair in encoded], axis=1)
    return tokens.astype(np.int32), mask.astype(bool)


def train(model, tokens, mask):
    optimizer = optax.adam(1e-3)

    @jax.jit
    def step(adapter, state, model, tokens, mask):
        loss, gradient = jax.value_and_grad(lora.loss)(adapter, model, tokens, mask)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(adapter, updates), state, loss

    adapter = lora.init(model, jax.random.key(0), rank=8, targets=["attn_v", "ffn_down"])
    state = optimizer.init(adapter)
    count = sum(leaf.size for leaf in jax.tree.leaves(adapter))
    print(
        f"\nTraining {count:,} LoRA weights on {len(tokens)} examples. The first step compiles.", flush=True
    )
    for index in range(STEPS):
        rows = (index * BATCH_SIZE + np.arange(BATCH_SIZE)) % len(tokens)
        adapter, state, loss = step(adapter, state, model, tokens[rows], mask[rows])
        print(f"step {index + 1:2}/{STEPS}  loss {loss:.3f}  {'#' * round(15 * float(loss))}", flush=True)
    return adapter


def main() -> None:
    path = quantized_model()
    model, tokenizer = llm.load(path, activations="int8" if jax.default_backend() == "cpu" else "f32")
    print(f"{path}\n{model}\nkernel: {tljax.kernel_name()}")
    ask(model, tokenizer)
    adapter = train(model, *read_examples(tokenizer))
    ask(model, tokenizer, adapter)


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
