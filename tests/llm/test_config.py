from dataclasses import FrozenInstanceError, replace
from pathlib import Path

import numpy as np
import pytest

from tests.llm.refusals import refused
from tests.llm.tiny_models import ARCHITECTURES, tiny_model
from tljax.llm.families import FAMILIES
from tljax.llm.files import ModelFile, Tensor
from tljax.llm.files.loading import read_config
from tljax.llm.model.config import Config, Window


def config_of(architecture="llama", settings=None, tensors=None, **options):
    """`settings` and `tensors` change a tiny model; None removes an entry, and a shape makes a tensor."""
    metadata, present = tiny_model(architecture, **options)
    for key, value in (settings or {}).items():
        metadata[key if key.startswith(("general.", "tokenizer.", "prism.")) else f"{architecture}.{key}"] = (
            value
        )
    for name, value in (tensors or {}).items():
        present[name] = (
            Tensor.from_array(name, np.ones(value, np.float32)) if isinstance(value, tuple) else value
        )
    kept = [{key: value for key, value in part.items() if value is not None} for part in (metadata, present)]
    return read_config(ModelFile(Path("tiny.gguf"), *kept))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sizes_and_rope_pairing(architecture):
    config = config_of(architecture, head_dim=32, tied=False)
    own = {"rope_interleaved": architecture == "llama", "family": FAMILIES[architecture]}
    expected = Config(architecture, 320, 64, 96, 2, 4, 2, 32, 256, 1e-5, 10000.0, 1.0, **own)
    assert {config} == {expected}
    with pytest.raises(FrozenInstanceError):
        config.layers = 3


def test_defaults_of_old_files():
    absent = ["attention.head_count_kv", "attention.key_length", "attention.value_length", "rope.freq_base"]
    assert config_of(settings=dict.fromkeys(absent), kv_heads=4) == replace(config_of(), kv_heads=4)


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        ({"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}, {"rope_scale": 0.25}),
        ({"rope.scale_linear": 2.0}, {"rope_scale": 0.5}),
        ({"rope.scaling.type": "none", "rope.scaling.factor": 4.0}, {}),
        ({"rope.scaling.factor": 0.0, "rope.scaling.finetuned": True}, {}),
        ({"attention.sliding_window": 100}, {"window": Window(100, (True, True))}),
        ({"rope.dimension_count": 8}, {"rope_dims": 8}),
        ({"rope.scaling.attn_factor": 1.5}, {"rope_magnitude": 1.5}),
        ({"attention.sliding_window": 0, "expert_count": 0, "attention.causal": True}, {}),
        ({"block_count": np.uint64(2), "attention.head_count_kv": np.array([2, 2])}, {}),
    ],
)
def test_understood_settings(settings, changes):
    config = config_of(settings=settings)
    assert config == replace(config_of(), **changes)
    assert type(config.layers) is type(config.kv_heads) is int


def test_optional_tensors():
    optional = {"rope_freqs.weight": (8,), "blk.0.attn_output.bias": (64,), "blk.1.ffn_gate.bias": (96,)}
    assert config_of(tensors=optional) == replace(config_of(), rope_factors=(1.0,) * 8)


BAD_SETTINGS = {
    "architecture 'mamba' is not supported; the supported ones are bert": {"general.architecture": "mamba"},
    "lacks the setting general.architecture": {"general.architecture": None},
    "lacks the setting llama.block_count": {"block_count": None},
    "block_count should be an integer, got str": {"block_count": "2"},
    "claims 4,000,000,000 layers": {"block_count": 4_000_000_000},
    "head_count should be positive": {"attention.head_count": 0},
    "epsilon should be positive, got nan": {"attention.layer_norm_rms_epsilon": float("nan")},
    "4 heads of size 16 on 3 key heads": {"attention.head_count_kv": 3},
    "head_count with a value for each layer": {"attention.head_count": np.array([2, 4])},
    "for each of 2 layers": {"attention.head_count_kv": np.array([2])},
    "value_length = 8": {"attention.value_length": 8},
    "rope.dimension_count = 18": {"rope.dimension_count": 18},
    "rope scaling 'longrope'": {"rope.scaling.type": "longrope"},
    "rope scaling factor -1": {"rope.scaling.factor": -1.0},
    "yarn_truncate' = False": {"rope.scaling.yarn_truncate": False},
    "lacks the setting llama.expert_used_count": {"expert_count": 8},
    "causal' = False": {"attention.causal": False},
    r"a reranker \(pooling_type = 4\)": {"pooling_type": 4},
    "'llama.final_logit_softcapping' = 30": {"final_logit_softcapping": 30.0},
    "'llama.rope.dimension_sections' is not": {"rope.dimension_sections": np.array([2, 3, 3])},
    "Hadamard": {"prism.hadamard.version": 1},
    "has 2 tokens but an embedding of 320 rows": {"tokenizer.ggml.tokens": ["a", "b"]},
}


@pytest.mark.parametrize("message", BAD_SETTINGS)
def test_bad_setting(message):
    with refused(message):
        config_of(settings=BAD_SETTINGS[message])


@pytest.mark.parametrize(
    ("architecture", "name", "value", "message"),
    [
        ("llama", "token_embd.weight", None, "lacks the tensor token_embd.weight"),
        ("llama", "blk.1.ffn_up.weight", None, "lacks the tensor blk.1.ffn_up.weight"),
        ("qwen3", "blk.0.attn_k_norm.weight", None, "lacks the tensor blk.0.attn_k_norm.weight"),
        ("llama", "blk.0.attn_k.weight", (64, 32), r"shape \(64, 32\), but the settings imply \(32, 64\)"),
        ("llama", "blk.2.attn_norm.weight", (64,), "'blk.2.attn_norm.weight' is not supported"),
        ("llama", "blk.0.attn_q_norm.weight", (16,), "is not supported in this llama model"),
        ("qwen2", "rope_freqs.weight", (8,), "is not supported in this qwen2 model"),
        ("qwen2", "output.bias", (320,), "'output.bias' is not supported"),
        ("llama", "output_norm.weight", Tensor("n", "Q8_0", (64,), None), "must be F32, F16 or BF16"),
        ("llama", "rope_freqs.weight", Tensor.from_array("r", np.zeros(8, np.float32)), "positive factors"),
    ],
)
def test_bad_tensor(architecture, name, value, message):
    with refused(message):
        config_of(architecture, tensors={name: value})
