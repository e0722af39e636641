"""The Qwen architectures' published files, and what only Qwen3-Next and Qwen 4 have."""

import json
import math
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import tljax as tl
from tests.llm.architectures.seeded import TOKENS, stored, write_stored
from tests.llm.files.test_published import assert_llama_cpp_agrees, reopened
from tests.llm.lora.runs import products, random_adapter
from tests.llm.refusals import refused
from tests.llm.tiny_checkpoints import change_json, write_json
from tljax import llm
from tljax.llm.compress import writing
from tljax.llm.decoding import Decoder
from tljax.llm.files import ModelFile, Tensor, loading, open_model
from tljax.llm.files.loading import read_config
from tljax.llm.files.pretrained.folder import read_config_json
from tljax.llm.model.config import model_slots
from tljax.llm.model.forward import Model, fields_from, tensors_of

COMMON = {"attention.layer_norm_rms_epsilon": 1e-6, "context_length": 262144, "rope.freq_base": 1e7}
HYBRID = COMMON | {
    "block_count": 48,
    "attention.head_count_kv": 2,
    "attention.key_length": 256,
    "attention.value_length": 256,
    "rope.dimension_count": 64,
    "expert_count": 512,
    "expert_used_count": 10,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
}
# From loaders' logs in ggml-org/llama.cpp#17578 and #16095.
QWEN3_NEXT = HYBRID | {
    "embedding_length": 2048,
    "feed_forward_length": 5120,
    "attention.head_count": 16,
    "expert_feed_forward_length": 512,
    "expert_shared_feed_forward_length": 512,
    "ssm.time_step_rank": 32,
    "ssm.inner_size": 4096,
}
# From loaders' logs in ggml-org/llama.cpp#13394 and ollama/ollama#8907.
QWEN2_VL = COMMON | {
    "block_count": 28,
    "context_length": 32768,
    "embedding_length": 3584,
    "feed_forward_length": 18944,
    "attention.head_count": 28,
    "attention.head_count_kv": 4,
    "rope.freq_base": 1e6,
    "rope.dimension_sections": np.int32([16, 24, 24, 0]),
}
# Qwen3.8-Flash-Next's GGUF, as other public loaders of it record its header.
NGRAM_SIZES = 20_000_000 + np.uint64([3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171])
QWEN4 = HYBRID | {
    "embedding_length": 2560,
    "attention.head_count": 24,
    "expert_feed_forward_length": 640,
    "expert_shared_feed_forward_length": 640,
    "ssm.time_step_rank": 48,
    "ssm.inner_size": 6144,
    "full_attention_interval": 4,
    "rope.dimension_sections": np.int32([11, 11, 10, 0]),
    "hyper_connection.count": 4,
    "hyper_connection.low_rank": 320,
    "attention.indexer.head_count": 4,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 2048,
    "attention.compress_ratios": np.int32([0, 0, 0, 4] * 12),
    "ple.layers": np.int32([1]),
    "ple.ngram_size": 3,
    "ple.heads_per_ngram": 8,
    "ple.conv_kernel": 4,
    "ple.eos_token_id": 248044,
    "ple.image_token_id": 248056,
    "embedding_length_per_layer_input": 160,
    "ple.layer_multipliers": np.uint64([23703573157769, 20109073645365, 8052911324071]),
    "ple.head_offsets": np.cumsum(NGRAM_SIZES) - NGRAM_SIZES,
    "ple.head_vocab_sizes": NGRAM_SIZES,
}


def named(prefix="", **shapes):
    return {f"{prefix}{stem}.weight": shape for stem, shape in shapes.items()}


def by_layer(layers, shapes):
    return {f"blk.{i}.{name}": shape for i in layers for name, shape in shapes.items()}


def attention(width, queries, keys, gated=False, biased=False):
    maps = {"attn_q": queries * (1 + gated), "attn_k": keys, "attn_v": keys}
    shapes = named(**{stem: (rows, width) for stem, rows in maps.items()}, attn_output=(width, queries))
    return shapes | {f"{stem}.bias": (rows,) for stem, rows in maps.items() if biased}


def mlp(width, hidden, suffix="", *stack):
    shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    return {f"ffn_{stem}{suffix}.weight": (*stack, *shape) for stem, shape in shapes.items()}


def experts(width, count, hidden, shared=0):
    shapes = named(ffn_gate_inp=(count, width)) | mlp(width, hidden, "_exps", count)
    return shapes | mlp(width, shared, "_shexp") | named(ffn_gate_inp_shexp=(width,)) if shared else shapes


def hybrid(width, queries, value_heads, recurrent, full):
    heads = {"ssm_a": (value_heads,), "ssm_dt.bias": (value_heads,)}
    own = named(ssm_conv1d=(4096 + 128 * value_heads, 4), ssm_norm=(128,), ssm_out=(width, 128 * value_heads))
    full = full | attention(width, queries, 512, gated=True) | named(attn_q_norm=(256,), attn_k_norm=(256,))
    linear = by_layer([i for i in range(48) if i % 4 < 3], recurrent | heads | own)
    return linear | by_layer(range(3, 48, 4), full)


def header(architecture, keys, shapes):
    metadata = {"general.architecture": architecture} | {f"{architecture}.{k}": v for k, v in keys.items()}
    tensors = {name: Tensor(name, "F16", shape, None) for name, shape in shapes.items()}
    return ModelFile(Path("published.gguf"), metadata, tensors)


def ends(vocab, width):
    return named(token_embd=(vocab, width), output=(vocab, width), output_norm=(width,))


def parameters(shapes):
    return sum(map(math.prod, shapes.values()))


def from_config_json(folder, settings, shapes):
    write_json(folder / "config.json", settings)
    config, family = read_config_json(folder / "config.json")
    return header(family.architecture, family.gguf_settings(config)[0], shapes)


def flash_next():
    def streams(prefix):
        return named(prefix, norm=(10240,), down=(320, 10240), up=(10240, 320))

    each = streams("hc_attn_") | streams("hc_ffn_") | experts(2560, 512, 640, 640)
    each |= named(hc_attn_inject=(4, 10240), hc_ffn_inject=(4, 10240))
    linear = named(attn_qkv=(10240, 2560), attn_gate=(6144, 2560), ssm_alpha=(48, 2560), ssm_beta=(48, 2560))
    indexer = named("indexer.", q_proj=(512, 2560), k_proj=(128, 2560), q_norm=(128,), k_norm=(128,))
    shapes = named(token_embd=(248320, 2560), output=(248320, 2560), per_layer_token_embd=(320001536, 160))
    shapes |= streams("output_hc_") | by_layer(range(48), each) | hybrid(2560, 6144, 48, linear, indexer)
    shapes |= named("blk.1.ple_", key=(10240, 2560), value=(2560, 2560), conv1d=(10240, 4))
    return shapes | named("blk.1.ple_norm_", key=(10240,), query=(10240,), conv=(10240,))


def test_qwen15_moe_s_config_and_its_first_files(tmp_path):
    settings = {
        "model_type": "qwen2_moe",
        "decoder_sparse_step": 1,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "max_position_embeddings": 8192,
        "max_window_layers": 21,
        "moe_intermediate_size": 1408,
        "norm_topk_prob": False,
        "num_attention_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "num_hidden_layers": 24,
        "num_key_value_heads": 16,
        "rope_theta": 1e6,
        "shared_expert_intermediate_size": 5632,
        "use_sliding_window": False,
        "vocab_size": 151936,
    }
    layer = attention(2048, 2048, 2048, biased=True) | experts(2048, 60, 1408, 5632)
    shapes = ends(151936, 2048) | by_layer(range(24), layer | named(attn_norm=(2048,), ffn_norm=(2048,)))
    assert parameters(shapes) == 14_315_784_192
    file = from_config_json(tmp_path, settings, shapes)
    first = {key: value for key, value in file.metadata.items() if not key.endswith("_feed_forward_length")}
    assert read_config(replace(file, metadata=first)) == read_config(file)
    with refused("norm_topk_prob = True"):
        from_config_json(tmp_path, settings | {"norm_topk_prob": True}, shapes)


def test_qwen2_vl_s_gguf_and_flat_config(tmp_path):
    layer = attention(3584, 3584, 512, biased=True) | mlp(3584, 18944)
    shapes = ends(152064, 3584) | by_layer(range(28), layer | named(attn_norm=(3584,), ffn_norm=(3584,)))
    settings = {
        "model_type": "qwen2_5_vl",
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "max_position_embeddings": 32768,
        "num_attention_heads": 28,
        "num_hidden_layers": 28,
        "num_key_value_heads": 4,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "vocab_size": 152064,
        "rms_norm_eps": 1e-6,
    }
    config = read_config(from_config_json(tmp_path, settings, shapes))
    assert read_config(header("qwen2vl", QWEN2_VL, shapes)) == replace(config, norm_eps=1e-6)


def test_qwen3_vl_30b_s_config(tmp_path):
    text = {
        "model_type": "qwen3_vl_moe_text",
        "decoder_sparse_step": 1,
        "head_dim": 128,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "max_position_embeddings": 262144,
        "mlp_only_layers": [],
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
        "rope_scaling": {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"},
        "rope_theta": 5000000,
        "vocab_size": 151936,
    }
    layer = attention(2048, 4096, 512) | experts(2048, 128, 768)
    layer |= named(attn_norm=(2048,), ffn_norm=(2048,), attn_q_norm=(128,), attn_k_norm=(128,))
    shapes = ends(151936, 2048) | by_layer(range(48), layer)
    file = from_config_json(tmp_path, {"model_type": "qwen3_vl_moe", "text_config": text}, shapes)
    assert read_config(file).experts == (128, 8, 768, 0)


@pytest.mark.parametrize(
    ("maps", "count"),
    [(named(ssm_in=(12288, 2048)), 807), (named(attn_qkv=(8192, 2048), attn_gate=(4096, 2048)), 843)],
)
def test_both_published_forms_of_qwen3_next(maps, count):
    each = experts(2048, 512, 512, 512) | named(attn_norm=(2048,), post_attention_norm=(2048,))
    shapes = ends(151936, 2048) | by_layer(range(48), each)
    shapes |= hybrid(2048, 4096, 32, maps | named(ssm_ba=(64, 2048)), {})
    assert len(shapes) == count
    assert sum(read_config(header("qwen3next", QWEN3_NEXT, shapes)).recurrence.layers) == 36


def test_qwen38_flash_next_with_and_without_its_drafting_block():
    shapes = flash_next()
    assert round(parameters(shapes) / 1e9, 1) == 176.9
    config = read_config(header("qwen4exp", QWEN4, shapes))
    assert (config.ends.stream_width, config.blocks[3].mixer.budget) == (10240, 2048)
    shapes |= {name.replace(".47.", ".48."): shape for name, shape in shapes.items() if ".47." in name}
    shapes |= named("blk.48.nextn.", eh_proj=(2560, 5120), hc_head_norm=(10240,))
    ratios = np.append(QWEN4["attention.compress_ratios"], np.int32(4))
    keys = QWEN4 | {"block_count": 49, "nextn_predict_layers": 1, "attention.compress_ratios": ratios}
    assert read_config(header("qwen4exp", keys, shapes)) == config


def test_qwen38_flash_next_s_config_gives_the_model_of_its_gguf(tmp_path):
    rope = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
    text = {
        "model_type": "qwen4_exp_text",
        "eos_token_id": 248044,
        "hc_count": 4,
        "hc_lowrank": 320,
        "hidden_size": 2560,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "indexer_head_dim": 128,
        "indexer_kv_heads": 1,
        "indexer_n_heads": 4,
        "layer_types": [*["linear_attention"] * 3, "full_attention"] * 12,
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 262144,
        "moe_intermediate_size": 640,
        "num_attention_heads": 24,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "num_hidden_layers": 48,
        "num_key_value_heads": 2,
        "output_gate_type": "sigmoid",
        "ple_embed_dim": 2560,
        "ple_layer_ids": [2],
        "rope_parameters": rope | {"rope_theta": 10000000, "rope_type": "default"},
        "shared_expert_intermediate_size": 640,
        "vocab_size": 248320,
    }
    file = from_config_json(tmp_path, {"model_type": "qwen4_exp", "text_config": text}, flash_next())
    for name in ("ple.layer_multipliers", "ple.head_offsets", "ple.head_vocab_sizes"):  # from its tensors
        file.metadata[f"qwen4exp.{name}"] = QWEN4[name]
    assert replace(read_config(file), norm_eps=1e-6) == read_config(header("qwen4exp", QWEN4, flash_next()))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"hyper_connection.count": 1}, "count should be at least 2"),
        ({"attention.indexer.top_k": 2047}, "should divide the indexer's top_k"),
        ({"attention.indexer.key_length": 32}, "where rope turns 64"),
        ({"ple.layers": np.int32([1, 5])}, "n-gram embeddings in 2 layers"),
        ({"ple.layers": np.int32([3])}, "should name a recurrent layer"),
        ({"ple.ngram_size": 9}, "the limits are 2 to 8 tokens"),
        ({"ple.layer_multipliers": np.uint64([1, 3])}, "should hold 3 integers"),
        ({"ple.head_vocab_sizes": NGRAM_SIZES * 2}, r"per_layer_token_embd.weight has the shape"),
        ({"ple.head_vocab_sizes": NGRAM_SIZES << 8}, "the limit is 2,147,483,647"),
    ],
)
def test_qwen4_keys_that_cannot_be_honoured(keys, cause):
    file = header("qwen4exp", QWEN4 | keys, flash_next())
    with refused(cause):
        read_config(file)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"output_gate_type": None}, "output_gate_type = 'silu'"),
        ({"ple_layer_ids": [1, 2]}, "only one layer"),
    ],
)
def test_qwen4_settings_that_a_gguf_cannot_hold(tmp_path, settings, cause):
    change_json(write_stored(tmp_path, "qwen4exp") / "config.json", **settings)
    with refused(cause):
        open_model(tmp_path)


def test_the_table_s_shards_are_loaded_and_rounded_in_small_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_PIECE_BYTES", 5000)
    monkeypatch.setattr(writing, "_MOST_READ", 5000)
    arrays = load_file(write_stored(tmp_path, "qwen4exp") / "model.safetensors")
    table = np.concatenate([arrays[name] for name in sorted(arrays) if ".shard_" in name])
    file = open_model(tmp_path)
    tensor = file.tensors["per_layer_token_embd.weight"]
    np.testing.assert_array_equal(tensor.to_array(), table)

    whole, read = type(tensor.read).__call__, []
    monkeypatch.setattr(type(tensor.read), "__call__", lambda own: read.append(whole(own)) or read[-1])
    (loaded,) = loading.read_weights({tensor.name: tensor}, read_config(file)).values()
    np.testing.assert_array_equal(loaded.to_bytes().view(np.float32), table)
    rounded = writing.converted(Tensor.from_array("table", table), "BF16").read()
    np.testing.assert_array_equal(writing.converted(tensor, "BF16").read(), rounded)
    assert max(map(len, read)) <= 5000


def test_a_control_vector_is_refused_as_llama_cpp_would_ignore_it(stored_model, tmp_path):
    with refused("no control vector to a qwen4exp model"):
        llm.save_control_vector(tmp_path / "a.gguf", {1: np.ones(64)}, stored_model("qwen4exp")[0])


@pytest.fixture
def first_form(tmp_path):
    """Qwen3-Next's checkpoint, and a file of it with the checkpoint's own fused matrix as ssm_in."""
    folder = write_stored(tmp_path / "checkpoint", "qwen3next")
    file, fused = open_model(folder), "model.layers.0.linear_attn.in_proj_qkvz.weight"
    tensors = [t for name, t in file.tensors.items() if name.split(".")[-2] not in ("attn_qkv", "attn_gate")]
    tensors.append(Tensor.from_array("blk.0.ssm_in.weight", load_file(folder / "model.safetensors")[fused]))
    return folder, reopened(tmp_path / "first.gguf", file.metadata, tensors).path


@pytest.mark.reference
@pytest.mark.slow
def test_qwen3_next_s_first_form_is_the_same_model_and_takes_the_same_adapters(
    first_form, llama_cpp, tmp_path
):
    assert_llama_cpp_agrees(llama_cpp, first_form[1])
    later, first = (llm.load(path)[0] for path in first_form)
    assert "blk.0.ssm_in" in llm.lora.init(first, jax.random.key(0))
    adapter = {"blk.0.ssm_in": random_adapter(first, scale=0.8)["blk.0.ssm_in"]}
    llm.lora.save_peft(tmp_path / "peft", adapter, first)
    logits = jax.jit(lambda model, adapter: model(TOKENS[:20], adapter))
    apart = llm.lora.load(tmp_path / "peft", later)
    assert products(apart).keys() == {"blk.0.attn_qkv", "blk.0.attn_gate"}
    np.testing.assert_allclose(logits(later, apart), logits(first, adapter), atol=1e-4)


@pytest.mark.slow
def test_qwen4_s_ngrams_and_blocks_follow_each_sequence_through_padding_copies_and_rewinding(stored_model):
    model, text = stored_model("qwen4exp")[0], TOKENS[:60].copy()
    text[[21, 40]] = stored("qwen4exp")["config"]["eos_token_id"]
    expected, rows = np.asarray(model(text)), np.full((2, 70), -1)
    rows[0, 10:], rows[1, :30], rows[1, 37:67] = text, text[:30], text[30:]
    cache, pieces = model.init_cache(60, 2), []
    for piece in np.split(rows, 2, 1):
        logits, cache = model.extend(piece, cache)
        pieces.append(logits)
    np.testing.assert_allclose(np.concatenate(pieces, 1)[rows >= 0], [*expected, *expected], atol=1e-4)

    decoder = Decoder(model)
    decoder.prefill([text[:22].tolist()])
    decoder.mark()
    decoder.prefill([TOKENS[100:130].tolist()])
    decoder.rewind(22)
    decoder.repeat([0, 0])
    steps = [decoder.step([token, -1])[0] for token in text[22:].tolist()]
    np.testing.assert_allclose(steps, expected[22:], atol=1e-4)


@pytest.mark.slow
def test_a_compress_ratio_of_0_switches_the_indexer_off(tmp_path):
    file = open_model(write_stored(tmp_path, "qwen4exp"))

    def logits(key, value):
        own = replace(file, metadata=file.metadata | {f"qwen4exp.attention.{key}": value})
        model = loading.read_model(own, read_config(own), "f32")
        return jax.jit(lambda model: model.extend(TOKENS[:30], model.init_cache(30))[0])(model)

    np.testing.assert_allclose(
        logits("compress_ratios", np.int32([0, 0])), logits("indexer.top_k", 32), atol=1e-4
    )


@pytest.mark.reference
@pytest.mark.slow
def test_qwen4_s_ngrams_stop_at_the_end_of_a_text_as_in_transformers(tmp_path):
    from tests.llm.architectures import originals

    theirs, text = originals.build("qwen4exp, wide", tmp_path), TOKENS[:20].copy()
    text[[0, 5, 6, 9, 19]] = json.loads((tmp_path / "config.json").read_text())["text_config"]["eos_token_id"]
    ours = jax.jit(lambda model: model(text))(llm.load(tmp_path)[0])
    np.testing.assert_allclose(ours, originals.run(theirs, text).logits[0], atol=1e-3)


def abstract_flash_next(layers):
    """Its first layers at their real sizes, with no data."""
    kept = [f"blk.{i}." for i in range(layers)]
    shapes = {n: own for n, own in flash_next().items() if n.startswith(tuple(kept)) or "blk" not in n}
    config = read_config(header("qwen4exp", QWEN4 | {"block_count": layers}, shapes))
    tensors = {
        name: tl.QTensor.abstract("IQ4_NL", slot.shape)
        if slot.is_matrix
        else jax.ShapeDtypeStruct(slot.shape, np.float32)
        for name, slot in model_slots(config, shapes).items()
        if name in shapes
    }
    return Model(**fields_from(tensors, layers), config=config, activations="int8")


def working_memory(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.slow
@pytest.mark.optimised
def test_sampling_at_qwen4_s_real_sizes_copies_no_table():
    model = abstract_flash_next(2)
    assert tensors_of(model)["per_layer_token_embd.weight"].nbytes > 28e9
    assert working_memory(lambda own: llm.sample(own, TOKENS[:8], jax.random.key(0), 4), model) < 0.1e9


@pytest.mark.slow
@pytest.mark.optimised
def test_a_qwen4_training_step_s_memory_is_linear_in_the_length(stored_model):
    model = stored_model("qwen4exp")[0]
    model = replace(model, config=replace(model.config, context_length=1 << 15))
    adapter = llm.lora.init(model, jax.random.key(0), targets="attn_v")
    step = jax.grad(lambda *arguments: llm.lora.loss(*arguments, remat=True))
    short, long = (
        working_memory(step, adapter, model, np.zeros((1, n), np.int32)) for n in (1 << 14, 1 << 15)
    )
    assert long < 2.1 * short
