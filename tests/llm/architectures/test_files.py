"""Forms in which llama.cpp's files hold these architectures, and settings that are refused."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from tests.llm.architectures.seeded import write_stored
from tests.llm.refusals import refused
from tljax import llm
from tljax.llm.files import Tensor, loading, open_model, write_gguf
from tljax.llm.files.loading import read_config
from tljax.llm.model.forward import tensors_of


def assert_same_model(ours, expected):
    assert ours.config == expected.config
    jax.tree.map(np.testing.assert_array_equal, tensors_of(ours), tensors_of(expected))


def test_blocks_that_draft_further_tokens_are_skipped_and_quantized(stored_model, tmp_path):
    file = open_model(write_stored(tmp_path, "qwen35"))
    draft = [
        replace(t, name=name.replace("blk.1.", "blk.2."))
        for name, t in file.tensors.items()
        if "blk.1." in name
    ]
    draft += [Tensor.from_array("blk.2.nextn.eh_proj.weight", np.ones((64, 128), np.float32))]
    keys = {
        "block_count": 3,
        "nextn_predict_layers": 1,
        "attention.recurrent_layers": np.array([True, False, False]),
    }
    metadata = file.metadata | {f"qwen35.{key}": value for key, value in keys.items()}
    write_gguf(tmp_path / "a.gguf", metadata, [*file.tensors.values(), *draft])
    assert_same_model(llm.load(tmp_path / "a.gguf")[0], stored_model("qwen35")[0])
    llm.quantize_file(tmp_path / "a.gguf", tmp_path / "b.gguf", "F16")
    assert open_model(tmp_path / "b.gguf").tensors["blk.2.nextn.eh_proj.weight"].type == "F16"


def test_dense_granite_may_have_the_keys_of_hybrid_layers(stored_model, tmp_path):
    file = open_model(write_stored(tmp_path, "granite"))
    file.metadata.update({"granite.ssm.conv_kernel": 4, "granite.expert_shared_feed_forward_length": 96})
    assert read_config(file) == stored_model("granite")[0].config


def test_a_file_is_read_in_small_pieces(stored_model, tmp_path, monkeypatch):
    file, sizes = open_model(write_stored(tmp_path, "qwen35moe")), []
    write_gguf(tmp_path / "a.gguf", file.metadata, file.tensors)
    expected, repack = stored_model("qwen35moe")[0], loading.repack_into
    monkeypatch.setattr(loading, "_PIECE_BYTES", 4096)
    monkeypatch.setattr(
        loading, "repack_into", lambda room, raw, spec: sizes.append(raw.size) or repack(room, raw, spec)
    )
    assert_same_model(llm.load(tmp_path / "a.gguf")[0], expected)
    assert max(sizes) == 16 * 128 * 4  # one tile of the longest rows


@pytest.mark.parametrize(
    ("name", "stems"),
    [
        ("qwen35", "attn_gate attn_k attn_output attn_q attn_qkv attn_v ffn_down ffn_gate ffn_up ssm_out"),
        ("phi3", "attn_output attn_qkv ffn_down ffn_up"),
        ("granitemoe", "attn_k attn_output attn_q attn_v"),
    ],
)
def test_default_targets(stored_model, name, stems):
    adapter = jax.eval_shape(llm.lora.init, stored_model(name)[0], jax.random.key(0))
    assert sorted({target.split(".")[2] for target in adapter}) == stems.split()


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("qwen35", "ssm.inner_size", 192, "the sizes must be equal"),
        ("qwen35", "attention.recurrent_layers", np.array([True]), "for each of 2 layers"),
        ("qwen3moe", "expert_used_count", 7, "only 6 experts"),
        ("qwen3moe", "expert_gating_func", 2, "expert_gating_func' = 2"),
        ("qwen3moe", "expert_weights_scale", 2.5, "expert_weights_scale' = 2.5"),
        ("gemma3", "attn_logit_softcapping", 50.0, "attn_logit_softcapping' = 50"),
        ("gemma4", "attention.shared_kv_layers", 3, "no keys to share"),
        ("granite", "rope.scaling.finetuned", False, "without rope"),
        ("smollm3", "attention.rope_pattern", np.ones(4, bool), "every fourth layer"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, name, key, value, message):
    file = open_model(write_stored(tmp_path, name))
    with refused(message):
        read_config(replace(file, metadata=file.metadata | {f"{name}.{key}": value}))
