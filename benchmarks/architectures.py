"""Experts and recurrent layers beside llama.cpp: the same Q4_K_M file and threads, and int8 activations."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import command, lora, peers
from benchmarks.timing import Row, interleave
from tljax import llm
from tljax.llm.decoding import Decoder
from tljax.llm.families import FAMILIES
from tljax.llm.files import Tensor, write_gguf
from tljax.llm.model.block import Slot
from tljax.llm.model.config import Recurrence, model_slots
from tljax.llm.speed import decode_speed, prompt_speed

GRANITE, SMOLLM3 = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"
# The sizes of Qwen 3.5 0.8B.
QWEN = llm.Config(
    "qwen35", vocab_size=248320, width=1024, ffn_width=3584, layers=24, heads=8, kv_heads=2, head_dim=256,
    context_length=262144, rope_dims=64, recurrence=Recurrence((True, True, True, False) * 6, 16, 16, 128, 4),
    family=FAMILIES["qwen35"],
)  # fmt: skip


def run() -> Iterator[Row]:
    granite, qwen = (
        peers.hub_model_file(GRANITE, "Q4_K_M"),
        peers.made_file("Qwen-shaped", "Q4_K_M", _write_qwen_shaped),
    )
    yield from experts()
    yield from speeds("Qwen-shaped", qwen, decode_target=">= 1.15")
    yield lora.peak_with_remat("Qwen-shaped", qwen)
    yield command.perplexity("granite", granite, 8)
    yield command.perplexity("SmolLM3", peers.hub_model_file(SMOLLM3, "Q4_K_M"), 4)


def experts() -> Iterator[Row]:
    return speeds("granite", peers.hub_model_file(GRANITE, "Q4_K_M"), decode_target=">= 1.25")


def speeds(name: str, path: Path, decode_target: str) -> Iterator[Row]:
    decoder = Decoder(llm.load(path, "int8")[0])
    prompt_speed(decoder, 2)
    ours, peer = interleave(
        lambda: decode_speed(decoder, 64), lambda: peers.llama_speed(path, decode=64), rounds=9
    )
    yield Row(f"{name} decode, 64 tokens", "tokens/s", ours, "llama.cpp", peer, decode_target)
    ours, peer = interleave(
        lambda: prompt_speed(decoder, 512), lambda: peers.llama_speed(path, prompt=512), rounds=3
    )
    yield Row(f"{name} prompt, 512 tokens", "tokens/s", ours, "llama.cpp", peer, ">= 1.5")


def _write_qwen_shaped(path: Path) -> None:
    """Random weights, with the vocabulary that llama.cpp keeps for its tests."""
    _, key_heads, value_heads, dim, kernel_size = QWEN.recurrence
    keys = {
        "block_count": QWEN.layers,
        "context_length": QWEN.context_length,
        "embedding_length": QWEN.width,
        "feed_forward_length": QWEN.ffn_width,
        "attention.head_count": QWEN.heads,
        "attention.head_count_kv": QWEN.kv_heads,
        "attention.key_length": QWEN.head_dim,
        "attention.value_length": QWEN.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": QWEN.rope_dims,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": kernel_size,
        "ssm.state_size": dim,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * dim,
    }
    vocabulary = llm.files.read_gguf(peers.LLAMA_CPP / "models" / "ggml-vocab-qwen35.gguf").metadata
    metadata = {key: value for key, value in vocabulary.items() if key.startswith("tokenizer.")}
    spare = [f"[PAD{i}]" for i in range(len(metadata["tokenizer.ggml.tokens"]), QWEN.vocab_size)]
    metadata["tokenizer.ggml.tokens"] += spare
    metadata["tokenizer.ggml.token_type"] = np.pad(
        metadata["tokenizer.ggml.token_type"], (0, len(spare)), constant_values=5
    )
    metadata |= {"general.architecture": "qwen35"} | {f"qwen35.{key}": value for key, value in keys.items()}
    random = np.random.default_rng(0)

    def tensor(name: str, slot: Slot) -> Tensor:
        def read() -> np.ndarray:
            values = random.standard_normal(slot.shape, np.float32) * np.float32(slot.shape[-1] ** -0.5)
            values = values + 1 if "norm" in name else -abs(values) if name.endswith("ssm_a") else values
            return values.astype(np.float16 if slot.is_matrix else np.float32).ravel().view(np.uint8)

        return Tensor(name, "F16" if slot.is_matrix else "F32", slot.shape, read)

    write_gguf(
        path, metadata, [tensor(name, slot) for name, slot in model_slots(QWEN, ()).items() if slot.required]
    )
