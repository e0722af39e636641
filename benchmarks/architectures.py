"""Experts and recurrent layers beside llama.cpp: the same Q4_K_M file and threads, and int8 activations."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import command, lora, peers
from benchmarks.shaped import Shaped
from benchmarks.timing import Row, interleave
from tljax import llm
from tljax.llm.decoding import Decoder
from tljax.llm.speed import decode_speed, prompt_speed

GRANITE, SMOLLM3 = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"
# The sizes of Qwen 3.5 0.8B.
QWEN = Shaped(
    "Qwen-shaped",
    "qwen35",
    {
        "block_count": 24,
        "context_length": 262144,
        "embedding_length": 1024,
        "feed_forward_length": 3584,
        "attention.head_count": 8,
        "attention.head_count_kv": 2,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 16,
        "ssm.inner_size": 2048,
    },
    "qwen35",
    248320,
)


def run() -> Iterator[Row]:
    granite, qwen = peers.hub_model_file(GRANITE, "Q4_K_M"), QWEN.file("Q4_K_M")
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
