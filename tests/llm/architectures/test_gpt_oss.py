"""gpt-oss's MXFP4 checkpoints, its clamp, and the forms in which it is published."""

import math
import subprocess
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.llm.architectures import originals
from tests.llm.architectures.seeded import TOKENS, write_stored
from tests.llm.architectures.test_references import TEXT, convert  # noqa: F401
from tests.llm.lora.runs import random_adapter
from tests.llm.refusals import refused
from tests.llm.tiny_checkpoints import change_json
from tljax import llm
from tljax.llm.families import FAMILIES
from tljax.llm.files import ModelFile, Tensor, open_model, write_gguf
from tljax.llm.files.loading import read_config
from tljax.llm.model.rope import Yarn

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture
def packed(tmp_path):
    """A checkpoint with its experts in MXFP4, and large enough to reach the clamp."""
    folder, random = write_stored(tmp_path / "packed", "gpt-oss"), np.random.default_rng(0)
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj")]:
        count, inputs, outputs = weights.pop(name).shape
        blocks, least = (count, outputs, inputs // 32), 124 if "gate_up" in name else 118
        weights[f"{name}_blocks"] = random.integers(0, 256, (*blocks, 16), np.uint8)
        weights[f"{name}_scales"] = random.integers(least, least + 3, blocks, np.uint8)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    change_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder


def stored_bytes(path, part=""):
    return {
        name: (t.type, t.read().tobytes()) for name, t in open_model(path).tensors.items() if part in name
    }


def test_mxfp4_experts_keep_their_values_and_no_mix_rounds_them(packed, tmp_path):
    weights, tensors = load_file(packed / "model.safetensors"), open_model(packed).tensors
    blocks, scales = (weights[f"{EXPERTS}.gate_up_proj_{part}"] for part in ("blocks", "scales"))
    codes = np.stack([blocks & 15, blocks >> 4], -1).reshape(*scales.shape, 32)
    values = np.ldexp(np.concatenate([FP4, -FP4])[codes], scales[..., None] - np.int32(127)).reshape(
        5, -1, 64
    )
    for first, part in enumerate(("gate", "up")):
        raw = tensors[f"blk.0.ffn_{part}_exps.weight"].read().reshape(5, 96, -1)
        np.testing.assert_array_equal(
            gguf.dequantize(raw, gguf.GGMLQuantizationType.MXFP4), values[:, first::2]
        )
    for mix in ("Q4_K_M", "F16"):
        llm.quantize_file(packed, tmp_path / "out.gguf", mix)
        assert stored_bytes(tmp_path / "out.gguf", "_exps.") == stored_bytes(packed, "_exps.")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"down_proj_scales": None}, "down_proj_blocks' is no MXFP4 matrix"),
        ({"down_proj_scales": np.zeros((5, 64, 2), np.uint8)}, "down_proj_blocks' is no MXFP4 matrix"),
        ({"down_proj_blocks": None}, "down_proj_scales' is 'U8'"),
        ({"gate_up_proj_bias": np.zeros((5, 191), np.float32)}, "gate_up_proj_bias is no stack"),
    ],
)
def test_damaged_experts_are_refused(packed, change, message):
    weights = load_file(packed / "model.safetensors") | {f"{EXPERTS}.{k}": v for k, v in change.items()}
    save_file({name: own for name, own in weights.items() if own is not None}, packed / "model.safetensors")
    with refused(message):
        open_model(packed)


@pytest.mark.parametrize(
    "setting", [{"swiglu_limit": 10.0}, {"quantization_config": {"quant_method": "awq"}}]
)
def test_other_settings_are_refused(packed, setting):
    change_json(packed / "config.json", **setting)
    with refused(next(iter(setting))):
        open_model(packed)


@pytest.mark.reference
@pytest.mark.slow
def test_an_mxfp4_checkpoint_in_transformers_and_llama_cpp(packed, convert, llama_cpp, tmp_path):  # noqa: F811
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    theirs, weights = (
        originals.build("gpt-oss, narrow", tmp_path / "floats"),
        load_file(packed / "model.safetensors"),
    )
    for name, parameter in theirs.named_parameters():
        if name.endswith("_proj"):
            parts = (torch.tensor(weights[f"{name}_{part}"]) for part in ("blocks", "scales"))
            parameter.data = convert_moe_packed_tensors(*parts, dtype=torch.float32)
    logits, seen = llm.load(packed)[0].record(TOKENS, "blk.0.ffn_hidden")
    np.testing.assert_allclose(logits, originals.run(theirs, TOKENS).logits[0], atol=1e-3, rtol=0)
    assert seen["blk.0.ffn_hidden"].max() == pytest.approx(7 * 8, rel=1e-4)

    converted, ours, out = convert(packed), tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    assert stored_bytes(converted) == stored_bytes(packed)
    llm.quantize_file(converted, ours, "Q8_0")
    subprocess.run(
        [llama_cpp("llama-quantize"), converted, out, "MXFP4_MOE", "1"], check=True, capture_output=True
    )
    assert stored_bytes(ours, "_exps.") == stored_bytes(out, "_exps.")
    assert {k: v[0] for k, v in stored_bytes(ours).items()} == {k: v[0] for k, v in stored_bytes(out).items()}


@pytest.mark.slow
def test_calibrating_and_merging_copy_the_experts_that_do_not_change(packed, tmp_path):
    out, model = tmp_path / "out.gguf", llm.load(packed)[0]
    llm.quantize_file(packed, out, "Q4_0", calibrate=[{"text": TEXT}], calibration_tokens=1024)
    assert stored_bytes(out, "_exps.") == stored_bytes(packed, "_exps.")
    adapter = {name: own for name, own in random_adapter(model).items() if name.startswith("blk.1.")}
    for type in (None, "Q8_0"):
        assert llm.merge(packed, adapter, out, type).survived > 0.9
        assert stored_bytes(out, "blk.0.ffn_up_exps") == stored_bytes(packed, "blk.0.ffn_up_exps")


# gpt-oss-120b, from the loader's logs in llama-swap#437 and ggml-org/llama.cpp#17609.
PUBLISHED = {
    "block_count": 36,
    "context_length": 131072,
    "embedding_length": 2880,
    "feed_forward_length": 2880,
    "attention.head_count": 64,
    "attention.head_count_kv": 8,
    "rope.freq_base": 150000.0,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "expert_count": 128,
    "expert_used_count": 4,
    "attention.key_length": 64,
    "attention.value_length": 64,
    "attention.sliding_window": 128,
    "expert_feed_forward_length": 2880,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 32.0,
    "rope.scaling.original_context_length": 4096,
}


def published(architecture, keys, output, norm, sinks):
    maps = {"attn_q": (4096, 2880), "attn_k": (512, 2880), "attn_v": (512, 2880), output: (2880, 4096)}
    maps |= {"ffn_gate_inp": (128, 2880)} | {
        f"ffn_{x}_exps": (128, 2880, 2880) for x in ("gate", "up", "down")
    }
    layer = {f"{stem}.weight": shape for stem, shape in maps.items()}
    layer |= {f"{stem}.bias": shape[:-1] for stem, shape in maps.items()}
    layer |= {"attn_norm.weight": (2880,), f"{norm}.weight": (2880,), sinks: (64,)}
    shapes = {f"blk.{i}.{name}": shape for i in range(36) for name, shape in layer.items()}
    shapes |= {
        "token_embd.weight": (201088, 2880),
        "output.weight": (201088, 2880),
        "output_norm.weight": (2880,),
    }
    metadata = {"general.architecture": architecture} | {f"{architecture}.{k}": v for k, v in keys.items()}
    return ModelFile(
        Path(architecture), metadata, {name: Tensor(name, "F32", own, None) for name, own in shapes.items()}
    )


def test_the_published_files_of_llama_cpp_and_of_ollama_are_accepted():
    file = published("gpt-oss", PUBLISHED, "attn_output", "post_attention_norm", "attn_sinks.weight")
    config = read_config(file)
    assert len(file.tensors) == 433 + 146 + 108  # by type, in the log of ollama/ollama#18373
    assert round(sum(math.prod(tensor.shape) for tensor in file.tensors.values()) / 1e9, 2) == 116.83
    assert [block.mixer.window for block in config.blocks] == [128, 0] * 18
    assert [rope.yarn for rope in config.ropes] == [Yarn(4096, truncate=True)]

    keys = {
        k: v for k, v in PUBLISHED.items() if k not in ("expert_feed_forward_length", "rope.scaling.type")
    }
    ollamas = published("gptoss", keys, "attn_out", "ffn_norm", "attn_sinks")
    assert read_config(FAMILIES["gpt-oss"].standardized(ollamas)) == config


def test_a_file_of_ollama_opens_by_its_name_unless_its_experts_are_fused(tmp_path):
    file, path = open_model(write_stored(tmp_path, "gpt-oss")), tmp_path / "ollama.gguf"
    metadata = {key.replace("gpt-oss", "gptoss"): value for key, value in file.metadata.items()}
    metadata |= {"general.architecture": "gptoss", "tokenizer.ggml.pre": "default"}
    write_gguf(path, metadata, file.tensors)
    opened = open_model(path)
    assert read_config(opened) == read_config(file) and opened.metadata["tokenizer.ggml.pre"] == "gpt-4o"
    write_gguf(
        path, metadata, [replace(t, name=n.replace("ffn_up", "ffn_gate_up")) for n, t in file.tensors.items()]
    )
    with refused("Ollama's first layout"):
        open_model(path)
