"""Latent attention's cache and adapters, and the forms in which its models are published."""

import math
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.llm.architectures import originals
from tests.llm.architectures.rows.deepseek import experts, latent
from tests.llm.architectures.seeded import TOKENS, write_stored
from tests.llm.architectures.sizes import COMMON, SIZES, YARN, rope
from tests.llm.architectures.test_files import assert_same_model
from tests.llm.architectures.variants import VARIANTS
from tests.llm.refusals import refused
from tests.llm.tiny_checkpoints import change_json
from tests.quant.reference import relative_error
from tljax import llm
from tljax.llm.compress.writing import converted
from tljax.llm.families import FAMILIES
from tljax.llm.files import ModelFile, Tensor, open_model, write_gguf
from tljax.llm.files.loading import read_config
from tljax.llm.files.values import decoded, stored_rows
from tljax.llm.model.cache import state_types
from tljax.llm.model.config import Routing
from tljax.llm.model.forward import targets_of

# From the loader's logs in ggml-org/llama.cpp#7979 and #7652: DeepSeek-V2-Lite, with 377 tensors.
V2_LITE = {
    "block_count": 27,
    "context_length": 163840,
    "embedding_length": 2048,
    "feed_forward_length": 10944,
    "attention.head_count": 16,
    "attention.head_count_kv": 16,
    "rope.freq_base": 10000.0,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "expert_used_count": 6,
    "leading_dense_block_count": 1,
    "vocab_size": 102400,
    "attention.kv_lora_rank": 512,
    "attention.key_length": 192,
    "attention.value_length": 128,
    "expert_feed_forward_length": 1408,
    "expert_count": 64,
    "expert_shared_count": 2,
    "expert_weights_scale": 1.0,
    "rope.dimension_count": 64,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 40.0,
    "rope.scaling.original_context_length": 4096,
    "rope.scaling.yarn_log_multiplier": 0.0707,
}
# From those in ggml-org/llama.cpp#19169 and ik_llama.cpp#1173: GLM-4.7-Flash, with 844 tensors.
GLM = {
    "block_count": 47,
    "context_length": 202752,
    "embedding_length": 2048,
    "feed_forward_length": 10240,
    "attention.head_count": 20,
    "attention.head_count_kv": 1,
    "rope.freq_base": 1e6,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "expert_used_count": 4,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_gating_func": 2,
    "leading_dense_block_count": 1,
    "vocab_size": 154880,
    "attention.q_lora_rank": 768,
    "attention.kv_lora_rank": 512,
    "attention.key_length": 576,
    "attention.value_length": 512,
    "attention.key_length_mla": 256,
    "attention.value_length_mla": 256,
    "expert_feed_forward_length": 1536,
    "expert_count": 64,
    "expert_shared_count": 1,
    "expert_weights_scale": 1.8,
    "expert_weights_norm": True,
    "rope.dimension_count": 64,
}


def published(keys, attention, biases=()):
    def mlp(hidden, suffix="", *stack):
        shapes = {"gate": (hidden, 2048), "up": (hidden, 2048), "down": (2048, hidden)}
        return {f"ffn_{name}{suffix}": (*stack, *shape) for name, shape in shapes.items()}

    hidden, table = keys["expert_feed_forward_length"], (keys["vocab_size"], 2048)
    usual = {
        "attn_norm": (2048,),
        "ffn_norm": (2048,),
        "attn_kv_a_mqa": (576, 2048),
        "attn_kv_a_norm": (512,),
    }
    sparse = (
        {"ffn_gate_inp": (64, 2048)}
        | mlp(hidden, "_exps", 64)
        | mlp(hidden * keys["expert_shared_count"], "_shexp")
    )
    shapes = {"token_embd.weight": table, "output.weight": table, "output_norm.weight": (2048,)}
    for i in range(keys["block_count"]):
        layer = usual | attention | (sparse if i else mlp(keys["feed_forward_length"]))
        shapes |= {f"blk.{i}.{stem}.weight": shape for stem, shape in layer.items()}
        shapes |= {f"blk.{i}.{stem}.bias": (64,) for stem in biases if i}
    metadata = {"general.architecture": "deepseek2"} | {f"deepseek2.{key}": own for key, own in keys.items()}
    return ModelFile(
        Path("published"), metadata, {name: Tensor(name, "F32", own, None) for name, own in shapes.items()}
    )


def test_the_published_v2_lite_is_accepted_and_its_cache_holds_576_values_a_token():
    file = published(V2_LITE, {"attn_q": (3072, 2048), "attn_kv_b": (4096, 512), "attn_output": (2048, 2048)})
    config = read_config(FAMILIES["deepseek2"].standardized(file))
    assert len(file.tensors) == 377 and config.routing == Routing(normalized=False)
    assert config.attention_scale == pytest.approx(0.114721, rel=1e-5) and config.rope_magnitude == 1
    states = jax.tree.leaves(state_types(config, (), 4096, np.float16))
    assert sum(math.prod(state.shape) for state in states) == 27 * 4096 * 576


@pytest.mark.parametrize("absent", ["", "expert_gating_func"])
def test_the_published_glm_is_accepted_and_has_a_sigmoid_even_if_it_does_not_say(absent):
    attention = {"attn_q_a": (768, 2048), "attn_q_a_norm": (768,), "attn_q_b": (5120, 768)}
    attention |= {"attn_k_b": (20, 512, 192), "attn_v_b": (20, 256, 512), "attn_output": (2048, 5120)}
    file = published({key: own for key, own in GLM.items() if key != absent}, attention, ["exp_probs_b"])
    assert len(file.tensors) == 844 and read_config(file).routing == Routing(sigmoid=True, scale=1.8)


@pytest.mark.parametrize(("type", "tolerance"), [("F32", 0), ("Q8_0", 5e-4)])
def test_an_older_file_has_one_matrix_for_keys_and_values(tmp_path, type, tolerance):
    file = open_model(folder := write_stored(tmp_path / "folder", "deepseek2"))
    tensors = [t for name, t in file.tensors.items() if "_k_b." not in name and "_v_b." not in name]
    for i in range(2):
        weight = load_file(folder / "model.safetensors")[f"model.layers.{i}.self_attn.kv_b_proj.weight"]
        tensors.append(fused := converted(Tensor.from_array(f"blk.{i}.attn_kv_b.weight", weight), type))
    metadata = {key: value for key, value in file.metadata.items() if not key.endswith("_mla")}
    older = {"head_count_kv": 4, "key_length": 40, "value_length": 16}
    write_gguf(
        tmp_path / "a.gguf", metadata | {f"deepseek2.attention.{k}": v for k, v in older.items()}, tensors
    )
    opened = open_model(tmp_path / "a.gguf")
    assert read_config(opened) == read_config(file)
    k, v = (decoded(stored_rows(t := opened.tensors[f"blk.1.attn_{x}_b.weight"]), t.type) for x in "kv")
    expected = decoded(stored_rows(fused), type).reshape(4, 48, 64)
    np.testing.assert_allclose(np.concatenate([k.mT, v], 1), expected, rtol=tolerance)


def test_a_checkpoints_layer_that_drafts_further_tokens_is_skipped(stored_model, tmp_path):
    path = write_stored(tmp_path, "deepseek2") / "model.safetensors"
    weights = load_file(path) | {"model.layers.2.eh_proj.weight": np.ones((64, 128), np.float32)}
    save_file(weights | {name.replace("layers.1.", "layers.2."): own for name, own in weights.items()}, path)
    assert_same_model(llm.load(tmp_path)[0], stored_model("deepseek2")[0])
    change_json(tmp_path / "config.json", num_nextn_predict_layers=0)
    with refused("layers.2"):
        open_model(tmp_path)


def test_only_what_llama_cpp_adapts_is_a_target(stored_model):
    stems = {name.rpartition(".")[2] for name in targets_of(stored_model("deepseek2 lite")[0])}
    assert {stem for stem in stems if not stem.startswith("ffn_")} == {"attn_output", "token_embd"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rope_interleave": False}, "rope_interleave"),
        ({"topk_method": "greedy"}, "'sigmoid' with topk_method = 'greedy'"),
        ({"scoring_func": "softmax", "topk_method": "greedy"}, "norm_topk_prob"),
        ({"mlp_layer_types": ["sparse", "dense"]}, "mlp_layer_types"),
        ({"v_head_dim": 8}, "4 heads of 32 \\+ 8 rows"),
        (rope("yarn", **YARN, mscale=1.0, mscale_all_dim=0.7), "mscale_all_dim"),
        (rope("linear", factor=2.0), "'linear'"),
    ],
)
def test_other_settings_are_refused(tmp_path, settings, message):
    change_json(write_stored(tmp_path, "deepseek2") / "config.json", **settings)
    with refused(message):
        open_model(tmp_path)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("rope.scaling.yarn_log_multiplier", 0.0, "yarn_log_multiplier"),
        ("attention.head_count_kv", 4, "4 key heads"),
        ("attention.temperature_scale", 0.1, "temperature_scale"),
    ],
)
def test_other_keys_are_refused(tmp_path, key, value, message):
    file = open_model(write_stored(tmp_path, "deepseek2"))
    with refused(message):
        read_config(replace(file, metadata=file.metadata | {f"deepseek2.{key}": value}))


@pytest.mark.reference
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("glm4_moe_lite", {}),
        ("deepseek_v2", {"topk_method": "group_limited_greedy", "n_group": 3, "topk_group": 2}),
    ],
)
def test_glm_and_the_groups_of_v2_equal_transformers(tmp_path, monkeypatch, model_type, settings):
    sizes = COMMON | SIZES["narrow"] | latent(4, 32, 32, 24, 8, 32) | experts(9, 3, 32, 1)
    monkeypatch.setitem(VARIANTS, "own", (model_type, sizes | settings))
    expected = originals.run(originals.build("own", tmp_path), TOKENS).logits[0]
    np.testing.assert_allclose(llm.load(tmp_path)[0](TOKENS), expected, atol=1e-3, rtol=0)


@pytest.mark.reference
@pytest.mark.slow
def test_a_peft_adapter_on_attention_does_not_load_but_merges(tmp_path):
    import peft
    import torch

    torch.manual_seed(0)
    base, folder = originals.build("deepseek2, narrow", tmp_path / "model"), tmp_path / "peft"
    before = originals.run(base, TOKENS).logits[0].numpy()
    modules = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
    tuned = peft.get_peft_model(
        base, peft.LoraConfig(r=3, lora_alpha=2, target_modules=modules, init_lora_weights=False)
    )
    tuned.save_pretrained(folder)
    expected = originals.run(tuned, TOKENS).logits[0].detach().numpy()
    with pytest.raises(ValueError, match=r"llama.cpp cannot adapt.*tljax merge"):
        llm.lora.load(folder, llm.load(tmp_path / "model")[0])
    llm.merge(tmp_path / "model", folder, tmp_path / "out.gguf")
    assert relative_error(before, expected) > 0.1
    np.testing.assert_allclose(llm.load(tmp_path / "out.gguf")[0](TOKENS), expected, atol=1e-3, rtol=0)

    magnitude = {
        "base_model.model.model.layers.0.self_attn.kv_b_proj.lora_magnitude_vector": np.ones(192, np.float32)
    }
    save_file(load_file(path := folder / "adapter_model.safetensors") | magnitude, path)
    with pytest.raises(ValueError, match=r"DoRA.*kv_b_proj"):
        llm.merge(tmp_path / "model", folder, tmp_path / "out.gguf")
