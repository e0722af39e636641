"""gpt-oss beside llama.cpp: four layers of the 20B model's sizes, with experts in MXFP4 as published."""

from collections.abc import Iterator

from benchmarks.architectures import speeds
from benchmarks.shaped import Shaped, linear_memory
from benchmarks.timing import Row

_BIASED = (
    "attn_q",
    "attn_k",
    "attn_v",
    "attn_output",
    "ffn_gate_inp",
    "ffn_gate_exps",
    "ffn_up_exps",
    "ffn_down_exps",
)
GPT_OSS = Shaped(
    "gpt-oss-shaped",
    "gpt-oss",
    {
        "block_count": 4,
        "context_length": 131072,
        "embedding_length": 2880,
        "feed_forward_length": 2880,
        "expert_feed_forward_length": 2880,
        "expert_count": 32,
        "expert_used_count": 4,
        "attention.head_count": 64,
        "attention.head_count_kv": 8,
        "attention.key_length": 64,
        "attention.value_length": 64,
        "attention.sliding_window": 128,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 150000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    },
    "deepseek-coder",
    # A sixth of the vocabulary for a sixth of the layers, so that the head has its true share of the time.
    201088 // 6 // 32 * 32,
    ("output.weight", *(f"{stem}.bias" for stem in _BIASED)),
)


def run() -> Iterator[Row]:
    path = GPT_OSS.file("MXFP4_MOE")
    yield from speeds(GPT_OSS.name, path, decode_target=">= 1.1")
    yield linear_memory(GPT_OSS.name, path)
