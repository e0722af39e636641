import json
import os

import jax.numpy as jnp
import numpy as np
import pytest

from tests.llm.refusals import refused
from tests.llm.tiny_checkpoints import checkpoint_weights, write_checkpoint
from tests.llm.tiny_models import ARCHITECTURES, tiny_model, write_tiny_model
from tljax.llm.files import open_model, write_gguf
from tljax.llm.files.loading import read_config
from tljax.llm.model.config import Window

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# In a head of 16, transformers rotates row i with row i + 8.
PAIRED_ROWS = [0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("dtype", "type", "shards"), [(np.float32, "F32", 1), (np.float16, "F16", 3), (jnp.bfloat16, "BF16", 2)]
)
def test_checkpoint_opens_as_its_gguf(tmp_path, architecture, dtype, type, shards):
    file = open_model(write_checkpoint(tmp_path, architecture, dtype=dtype, shards=shards))
    expected = tiny_model(architecture)[1]
    assert file.tensors.keys() == expected.keys()
    for name, tensor in file.tensors.items():
        values = expected[name].to_array().astype(dtype).astype(np.float32)
        if architecture == "llama" and name.endswith(("attn_q.weight", "attn_k.weight")):
            values = values.reshape(-1, 16, 64)[:, PAIRED_ROWS].reshape(values.shape)
        np.testing.assert_array_equal(tensor.to_array(), values)
        assert tensor.type == (type if values.ndim == 2 else "F32")
    write_gguf(tmp_path / "written.gguf", file.metadata, file.tensors)
    paths = (tmp_path, tmp_path / "written.gguf", write_tiny_model(tmp_path / "tiny.gguf", architecture))
    assert len({read_config(open_model(path)) for path in paths}) == 1


def test_biases_of_q_and_k_are_paired_like_their_rows(tmp_path):
    weights = checkpoint_weights() | {"model.layers.0.self_attn.k_proj.bias": np.arange(32.0)}
    bias = open_model(write_checkpoint(tmp_path, weights=weights)).tensors["blk.0.attn_k.bias"]
    assert bias.to_array().tolist() == PAIRED_ROWS + [16 + row for row in PAIRED_ROWS]


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 4}},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
    ],
)
def test_rope_settings_of_old_and_new_transformers(tmp_path, settings):
    config = read_config(open_model(write_checkpoint(tmp_path, **settings)))
    assert (config.rope_base, config.rope_scale) == (500, 0.25)


def test_llama3_scaling_becomes_a_factor_for_each_frequency(tmp_path):
    file = open_model(write_checkpoint(tmp_path, rope_scaling={"rope_type": "llama3", **LLAMA3}))
    factors = file.tensors["rope_freqs.weight"].to_array()
    # The wavelengths are 6.3, 19.9, 62.8, 199 and up, against limits of 64 / 4 and 64 / 1.
    assert factors[0] == 1 < factors[1] < factors[2] < 8
    assert factors[3:].tolist() == [8] * 5


@pytest.mark.parametrize(
    ("settings", "window"),
    [
        ({"model_type": "mistral", "sliding_window": 100}, Window(100, (True, True))),
        ({"model_type": "mistral", "sliding_window": None}, None),
        ({"model_type": "qwen2", "sliding_window": 100, "use_sliding_window": False}, None),
        (
            {
                "model_type": "qwen2",
                "sliding_window": 100,
                "use_sliding_window": True,
                "max_window_layers": 1,
            },
            Window(100, (False, True)),
        ),
    ],
)
def test_the_context_goes_past_a_sliding_window(tmp_path, settings, window):
    config = read_config(open_model(write_checkpoint(tmp_path, **settings)))
    assert (config.window, config.context_length) == (window, 256)


def test_json_with_a_bom_and_crlf_and_stored_rope_frequencies(tmp_path):
    plain = read_config(open_model(write_checkpoint(tmp_path / "plain")))
    weights = checkpoint_weights() | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8)}
    folder = write_checkpoint(tmp_path / "edited", weights=weights)
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    assert read_config(open_model(folder)) == plain


BAD_SETTINGS = {
    "architecture 'mamba' is not supported": {"model_type": "mamba"},
    "quantization_config": {"quantization_config": {"quant_method": "gptq"}},
    "hidden_act = 'gelu'": {"hidden_act": "gelu"},
    "partial_rotary_factor = 0.5": {"partial_rotary_factor": 0.5},
    "partial_rotary_factor = 0.25": {"rope_parameters": {"partial_rotary_factor": 0.25}},
    "norm_topk_prob = False": {"model_type": "qwen3_moe"},
    "layer type 'chunked_attention'": {"model_type": "gemma3_text", "layer_types": ["chunked_attention"] * 2},
    "no_rope_layers other than": {"model_type": "smollm3", "no_rope_layers": [0, 1]},
    "rope scaling 'dynamic'": {"rope_scaling": {"type": "dynamic", "factor": 4}},
    "rope setting 'mrope_section'": {"rope_scaling": {"mrope_section": [2, 3, 3]}},
    "high_freq_factor over low": {"rope_scaling": {"type": "llama3", **LLAMA3, "high_freq_factor": 1}},
    "'rope_freqs.weight' is not supported": {
        "model_type": "qwen2",
        "rope_scaling": {"type": "llama3", **LLAMA3},
    },
    "no lm_head.weight": {"tie_word_embeddings": False},
    "lacks the setting hidden_size": {"hidden_size": None},
    "hidden_size should be an integer, got str": {"hidden_size": "64"},
    "1000000000 rows of its vocab_size": {"vocab_size": 10**9},
    "head size should be from 1": {"head_dim": 10**12},
    "do not make heads of 24": {"head_dim": 24},
    "claims 1,000,000,000 layers": {"num_hidden_layers": 10**9},
}


@pytest.mark.parametrize("message", BAD_SETTINGS)
def test_bad_setting(tmp_path, message):
    write_checkpoint(tmp_path, **BAD_SETTINGS[message])
    with refused(message):
        read_config(open_model(tmp_path))


def test_bad_weights(tmp_path):
    with refused("unsupported tensor 'score.weight'"):
        open_model(write_checkpoint(tmp_path, weights=checkpoint_weights() | {"score.weight": np.ones(2)}))
    with refused("is 'I8'; expected F32, F16 or BF16"):
        open_model(write_checkpoint(tmp_path, dtype=np.int8))
    path = write_checkpoint(tmp_path) / "model.safetensors"
    for size in (path.stat().st_size - 1, 100, 3):
        os.truncate(path, size)
        with refused("model.safetensors is truncated"):
            open_model(tmp_path)
    path.write_bytes(b"\xff" * 16)
    with refused("claims a header of"):
        open_model(tmp_path)
    path.rename(tmp_path / "pytorch_model.bin")
    with refused("pickled PyTorch weights are not read"):
        open_model(tmp_path)


def test_bad_shards(tmp_path):
    first, second, _ = sorted(write_checkpoint(tmp_path, shards=3).glob("*.safetensors"))
    second.write_bytes(first.read_bytes())
    with refused("in two shards"):
        open_model(tmp_path)
    second.unlink()
    with refused(f"shard 2 of 3 is missing: .*{second.name}"):
        open_model(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with refused("not a file beside it"):
        open_model(tmp_path)
