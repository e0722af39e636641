"""LFM2 and the Mamba hybrids: their published forms, their refusals, and their states in the cache."""

import math
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.llm.architectures.seeded import TOKENS, write_stored
from tests.llm.refusals import refused
from tests.llm.tiny_checkpoints import change_json, write_json
from tljax import llm
from tljax.llm.families import FAMILIES
from tljax.llm.families.gguf_keys import Keys
from tljax.llm.files import ModelFile, Tensor, open_model, write_gguf
from tljax.llm.files.loading import read_config
from tljax.llm.files.pretrained.folder import read_config_json
from tljax.llm.files.summary import describe
from tljax.llm.model.config import model_slots

# The settings of published config.json files that bear on the model, and the hub's counts of parameters.
# fmt: off
LFM2 = {
    "model_type": "lfm2", "block_auto_adjust_ff_dim": True, "block_ff_dim": 12288, "block_multiple_of": 256,
    "block_ffn_dim_multiplier": 1.0, "conv_L_cache": 3, "conv_bias": False, "hidden_size": 2048,
    "full_attn_idxs": [2, 5, 8, 10, 12, 14], "max_position_embeddings": 128000, "norm_eps": 1e-5,
    "num_attention_heads": 32, "num_hidden_layers": 16, "num_key_value_heads": 8, "rope_theta": 1e6,
    "vocab_size": 65536,
}
LFM2_MOE = {
    "model_type": "lfm2_moe", "conv_L_cache": 3, "conv_bias": False, "hidden_size": 2048,
    "intermediate_size": 7168, "max_position_embeddings": 128000, "moe_intermediate_size": 1792,
    "layer_types": ["full_attention" if i in (2, 6, 10, 14, 18, 21) else "conv" for i in range(24)],
    "norm_eps": 1e-5, "norm_topk_prob": True, "num_attention_heads": 32, "num_dense_layers": 2,
    "num_experts": 32, "num_experts_per_tok": 4, "num_hidden_layers": 24, "num_key_value_heads": 8,
    "rope_theta": 1e6, "routed_scaling_factor": 1.0, "use_expert_bias": True, "vocab_size": 65536,
}
GRANITE = {
    "model_type": "granitemoehybrid", "attention_multiplier": 0.0078125, "embedding_multiplier": 12,
    "hidden_act": "silu", "hidden_size": 1536, "intermediate_size": 512, "logits_scaling": 6,
    "layer_types": ["attention" if i % 10 == 5 else "mamba" for i in range(40)], "mamba_conv_bias": True,
    "mamba_d_conv": 4, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_expand": 2, "mamba_n_groups": 1,
    "mamba_n_heads": 48, "mamba_proj_bias": False, "max_position_embeddings": 131072,
    "normalization_function": "rmsnorm", "num_attention_heads": 12, "num_experts_per_tok": 6,
    "num_hidden_layers": 40, "num_key_value_heads": 4, "num_local_experts": 64,
    "position_embedding_type": "nope", "residual_multiplier": 0.22, "rms_norm_eps": 1e-5,
    "rope_scaling": None, "rope_theta": 10000, "shared_intermediate_size": 1024, "tie_word_embeddings": True,
    "vocab_size": 100352,
}
NEMOTRON = {
    "model_type": "nemotron_h", "attention_head_dim": 128, "conv_kernel": 4, "expand": 2, "hidden_size": 4096,
    "hybrid_override_pattern": "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-",
    "intermediate_size": 21504, "layer_norm_epsilon": 1e-5, "mamba_head_dim": 64, "mamba_hidden_act": "silu",
    "mamba_num_heads": 128, "max_position_embeddings": 8192, "mlp_hidden_act": "relu2", "n_groups": 8,
    "num_attention_heads": 32, "num_hidden_layers": 52, "num_key_value_heads": 8, "sliding_window": None,
    "ssm_state_size": 128, "tie_word_embeddings": False, "time_step_limit": [0.0, math.inf],
    "vocab_size": 131072,
}
NEMOTRON_MOE = NEMOTRON | {
    "attention_head_dim": None, "head_dim": 128, "hidden_size": 2688, "intermediate_size": 1856,
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME", "mamba_num_heads": 64,
    "max_position_embeddings": 262144, "moe_intermediate_size": 1856, "n_group": 1, "n_routed_experts": 128,
    "moe_shared_expert_intermediate_size": 3712, "n_shared_experts": 1, "norm_topk_prob": True,
    "num_experts_per_tok": 6, "num_key_value_heads": 2, "partial_rotary_factor": 1.0, "rope_theta": 10000,
    "routed_scaling_factor": 2.5, "topk_group": 1,
}
PUBLISHED = {
    "LFM2-1.2B": (LFM2, "lfm2", 1_170_340_608),
    "LFM2-8B-A1B": (LFM2_MOE, "lfm2moe", 8_339_929_856),
    "granite-4.0-h-tiny": (GRANITE, "granitehybrid", 6_939_037_248),
    "Nemotron-H-8B-Base-8K": (NEMOTRON, "nemotron_h", 8_100_852_736),
    "NVIDIA-Nemotron-3-Nano-30B-A3B": (NEMOTRON_MOE, "nemotron_h_moe", 31_577_937_344),
}
# Keys as llama.cpp's loader lists them in public reports. Any that a report cuts off are config.json's.
LFM2_KEYS = {
    "block_count": 16, "context_length": 128000, "embedding_length": 2048, "feed_forward_length": 8192,
    "attention.head_count": 32, "rope.freq_base": 1e6, "attention.layer_norm_rms_epsilon": np.float32(1e-5),
    "attention.head_count_kv": np.int32([0, 0, 8, 0, 0, 8, 0, 0, 8, 0, 8, 0, 8, 0, 8, 0]),
    "vocab_size": 65536, "shortconv.l_cache": 3,
}
NEMOTRON_KEYS = {
    "block_count": 52, "context_length": 262144, "embedding_length": 2688, "attention.head_count": 32,
    "feed_forward_length": np.int32([1856 * (c == "E") for c in NEMOTRON_MOE["hybrid_override_pattern"]]),
    "attention.head_count_kv": np.int32([2 * (c == "*") for c in NEMOTRON_MOE["hybrid_override_pattern"]]),
    "rope.freq_base": 1e4, "attention.layer_norm_rms_epsilon": np.float32(1e-5),
    "attention.layer_norm_epsilon": 1e-5, "expert_used_count": 6, "expert_group_count": 1,
    "expert_group_used_count": 1, "vocab_size": 131072, "rope.dimension_count": 84, "ssm.conv_kernel": 4,
    "ssm.state_size": 128, "ssm.group_count": 8, "ssm.inner_size": 4096, "ssm.time_step_rank": 64,
    "rope.scaling.finetuned": False, "attention.key_length": 128, "attention.value_length": 128,
    "expert_feed_forward_length": 1856, "expert_shared_feed_forward_length": 3712, "expert_count": 128,
    "expert_shared_count": 1, "expert_weights_norm": True, "expert_weights_scale": 2.5,
}
# fmt: on


def config_of(architecture, keys):
    """From keys alone, with stand-ins for the tensors."""
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    table = Tensor("token_embd.weight", "F32", (keys["vocab_size"], keys["embedding_length"]), None)
    tensors = dict.fromkeys([table.name, *map(str, range(keys["block_count"]))], table)
    file = ModelFile(Path("published.gguf"), metadata | {"general.architecture": architecture}, tensors)
    return FAMILIES[architecture].config(Keys(file))


def from_json(folder, settings):
    write_json(folder / "config.json", settings)
    config, family = read_config_json(folder / "config.json")
    return config_of(family.architecture, family.gguf_settings(config)[0])


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_settings_give_the_published_count_of_parameters(tmp_path, name):
    settings, architecture, count = PUBLISHED[name]
    config = from_json(tmp_path, settings)
    present = ("ssm_conv1d.bias", *["output.weight"] * (settings.get("tie_word_embeddings") is False))
    slots = [slot for own, slot in model_slots(config, ()).items() if slot.required or own.endswith(present)]
    assert (config.architecture, sum(math.prod(slot.shape) for slot in slots)) == (architecture, count)


@pytest.mark.parametrize(("settings", "keys"), [(LFM2, LFM2_KEYS), (NEMOTRON_MOE, NEMOTRON_KEYS)])
def test_a_published_gguf_has_its_checkpoint_s_settings(tmp_path, settings, keys):
    expected = from_json(tmp_path, settings)
    assert config_of(expected.architecture, keys) == expected


def test_nemotron_s_epsilon_may_be_under_the_other_key(tmp_path):
    file = open_model(write_stored(tmp_path / "model", "nemotron_h"))
    metadata = {key: value for key, value in file.metadata.items() if "rms_epsilon" not in key}
    write_gguf(tmp_path / "a.gguf", metadata, file.tensors)
    assert read_config(open_model(tmp_path / "a.gguf")) == read_config(file)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("lfm2", {"conv_bias": True}, "conv_bias = True"),
        ("lfm2", {"block_ffn_dim_multiplier": math.inf}, "block_ffn_dim_multiplier"),
        ("lfm2moe", {"routed_scaling_factor": 2.0}, "routed_scaling_factor = 2"),
        ("granitehybrid", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("granitehybrid", {"mamba_n_groups": 3}, "4 heads in 3 groups"),
        ("granitehybrid", {"layer_types": ["mamba", "conv"]}, "layer type 'conv'"),
        ("granite 4", {"position_embedding_type": "nope"}, "without rope"),
        ("nemotron_h", {"layers_block_type": ["mamba", "moe", "mlp"]}, "both MLP layers and expert"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act = 'silu'"),
        ("nemotron_h_moe", {"moe_latent_size": 32}, "moe_latent_size = 32"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, name, settings, message):
    change_json(write_stored(tmp_path, name) / "config.json", **settings)
    with refused(message):
        open_model(tmp_path)


def test_a_file_may_turn_rope_on_beside_mamba_layers(tmp_path):
    file = open_model(write_stored(tmp_path, "granitehybrid"))
    with_rope = replace(file, metadata=file.metadata | {"granitehybrid.rope.scaling.finetuned": True})
    # Three rows of the convolution's 160 channels, and 4 heads of 16 by 32.
    assert "recurrent     1 layers, which keep 10.1 kB" in describe(file)
    assert "\nrope " not in describe(file) and "rope          base 10,000" in describe(with_rope)


@pytest.mark.parametrize(
    ("name", "stems"),
    [("lfm2", {"shortconv.in_proj", "shortconv.out_proj"}), ("nemotron_h", {"ssm_in"})],
)
def test_default_targets_of_a_recurrent_layer(stored_model, name, stems):
    adapter = jax.eval_shape(llm.lora.init, stored_model(name)[0], jax.random.key(0))
    assert {own[6:] for own in adapter if own.startswith("blk.0.s")} == stems


def test_an_adapter_that_peft_would_reject_is_not_written(stored_model, tmp_path):
    model = stored_model("nemotron_h")[0]
    with pytest.raises(ValueError, match=r"PEFT does not adapt blk\.0\.ssm_out.*tljax merge"):
        llm.lora.save_peft(
            tmp_path / "peft", llm.lora.init(model, jax.random.key(0), targets="ssm_out"), model
        )
    assert not (tmp_path / "peft").exists()


@pytest.mark.parametrize("name", ["lfm2", "nemotron_h"])
def test_padding_leaves_a_state_as_it_was(stored_model, name):
    @jax.jit
    def states(model, pieces):
        def read(cache, piece):
            cache = model.extend(piece, cache)[1]
            return cache, cache.layers[0]

        return jax.lax.scan(read, model.init_cache(8), pieces)[1]

    a, b, c, d = TOKENS[:4]
    texts = [[a, b, c, d], [-1] * 4], [[-1, a, -1, b], [c, d, -1, -1]]
    whole, padded = (jax.tree.leaves(states(stored_model(name)[0], np.array(own))) for own in texts)
    for (before, after), (_, in_pieces) in zip(whole, padded, strict=True):
        np.testing.assert_array_equal(after, before)
        np.testing.assert_allclose(in_pieces, before, atol=1e-6)
        assert np.abs(before).max() > 0.1
