"""LFM2 and a Mamba hybrid beside llama.cpp: the same Q4_K_M file and threads, and int8 activations."""

from collections.abc import Iterator

from benchmarks.architectures import speeds
from benchmarks.shaped import Shaped, linear_memory
from benchmarks.timing import Row

# The sizes of LFM2 1.2B, with half as many layers of each kind.
LFM2 = Shaped(
    "LFM2-shaped",
    "lfm2",
    {
        "block_count": 8,
        "context_length": 128000,
        "embedding_length": 2048,
        "feed_forward_length": 8192,
        "attention.head_count": 32,
        "attention.head_count_kv": [0, 0, 8, 0, 0, 8, 0, 8],
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 1e6,
        "shortconv.l_cache": 3,
    },
    "gpt-2",
    65536,
)
# The same for Granite 4.0 H 1B.
GRANITE = Shaped(
    "Granite-H-shaped",
    "granitehybrid",
    {
        "block_count": 20,
        "context_length": 131072,
        "embedding_length": 1536,
        "feed_forward_length": 4096,
        "attention.head_count": 12,
        "attention.head_count_kv": [0, 0, 0, 0, 0, 4, 0, 0, 0, 0] * 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.scale": 1 / 128,
        "embedding_scale": 12.0,
        "residual_scale": 0.22,
        "logit_scale": 6.0,
        "rope.scaling.finetuned": False,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 1,
        "ssm.time_step_rank": 48,
        "ssm.inner_size": 3072,
    },
    "gpt-2",
    100352,
    optional=("ssm_conv1d.bias",),
)


def run() -> Iterator[Row]:
    for model in LFM2, GRANITE:
        yield from speeds(model.name, path := model.file("Q4_K_M"), decode_target=">= 1.1")
        yield linear_memory(model.name, path)
