"""Files as Google, Ollama, DeepSeek and Microsoft publish them."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
import tokenizers

from tests.llm.architectures.seeded import write_stored
from tests.llm.architectures.test_long_positions import build, logits_of, read_first_chunk, rope
from tests.llm.files.test_checkpoint_tokenizer import SPACES, with_byte_fallback
from tests.llm.llama_reports import reported
from tests.llm.refusals import refused
from tests.llm.text.samples import generated_texts
from tests.llm.text.tiny_tokenizers import NORMAL, sentencepiece_metadata
from tests.llm.tiny_checkpoints import added_token, write_checkpoint, write_json, write_tokenizer
from tests.llm.tiny_models import tiny_model
from tljax import llm
from tljax.llm.files import ModelFile, Tensor, open_model, write_gguf
from tljax.llm.files.loading import read_config
from tljax.llm.files.pretrained.tokenizer import tokenizer_metadata

VISION = {"gemma3.mm.tokens_per_image": 256, "gemma3.vision.block_count": 27, "gemma3.vision.image_size": 896}
YARN = {"type": "yarn", "factor": 8.0, "original_context_length": 64}


def reopened(path, metadata, tensors):
    write_gguf(path, {key: value for key, value in metadata.items() if value is not None}, tensors)
    return open_model(path)


def gemma3(folder, layers):
    """As llama.cpp's converter writes it, with copies of one layer."""
    file = open_model(write_stored(folder / "checkpoint", "gemma3"))
    tensors = [tensor for name, tensor in file.tensors.items() if not name.startswith("blk.")]
    first = [tensor for name, tensor in file.tensors.items() if name.startswith("blk.0.")]
    tensors += [replace(t, name=t.name.replace(".0.", f".{i}.")) for i in range(layers) for t in first]
    keys = {"block_count": layers, "attention.sliding_window_pattern": None, "final_logit_softcapping": None}
    if layers == 34:
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    return file.metadata | {f"gemma3.{key}": value for key, value in keys.items()}, tensors


def test_googles_gemma3_describes_a_tower_that_it_does_not_hold(tmp_path):
    metadata, tensors = gemma3(tmp_path, 6)
    expected = read_config(reopened(tmp_path / "plain.gguf", metadata, tensors))
    config = read_config(reopened(tmp_path / "qat.gguf", metadata | VISION, tensors))
    assert config == expected and config.origin.has_vision_tower


def as_ollama_writes(metadata, tensors, layers):
    absent = [
        "rope.freq_base",
        "rope.freq_base_swa",
        "rope.scaling.type",
        "rope.scaling.factor",
        "vocab_size",
    ]
    metadata = metadata | {f"gemma3.{key}": None for key in absent}
    if layers == 26:
        own = {"rope.global.freq_base": 1e6, "rope.local.freq_base": 1e4, "final_logit_softcapping": 30.0}
        return metadata | {f"gemma3.{key}": value for key, value in own.items()}, tensors
    metadata |= VISION | {"gemma3.attention.layer_norm_rms_epsilon": None}
    metadata["tokenizer.ggml.tokens"] = [*metadata["tokenizer.ggml.tokens"], "<image_soft_token>"]
    metadata["tokenizer.ggml.token_type"] = np.append(metadata["tokenizer.ggml.token_type"], np.int32(3))
    tower = [Tensor.from_array(name, np.ones((4, 8), np.float16)) for name in ("v.blk.0.up", "mm.projection")]
    return metadata, tensors + tower


@pytest.mark.parametrize("layers", [26, 34])
def test_ollamas_gemma3_is_the_same_model(tmp_path, layers):
    metadata, tensors = gemma3(tmp_path, layers)
    expected = reopened(tmp_path / "plain.gguf", metadata, tensors)
    file = reopened(tmp_path / "ollama.gguf", *as_ollama_writes(metadata, tensors, layers))
    assert read_config(file) == read_config(expected) and file.tensors.keys() == expected.tensors.keys()
    assert file.metadata["gemma3.rope.freq_base"] == 1e6


def test_gemma3_files_that_leave_their_tokenizer_unsaid():
    metadata = sentencepiece_metadata() | {"general.architecture": "gemma3"}
    metadata["tokenizer.ggml.tokens"][-1], metadata["tokenizer.ggml.token_type"][-1] = (
        "<start_of_turn>",
        NORMAL,
    )
    metadata.pop("tokenizer.ggml.add_space_prefix", None)
    tokenizer = llm.Tokenizer.from_file(ModelFile(Path("qat.gguf"), metadata, {}))
    ids = tokenizer.encode("<start_of_turn>user", special=True, bos=False)
    assert "".join(metadata["tokenizer.ggml.tokens"][index] for index in ids[1:]) == "user"


def test_ollamas_head_size(tmp_path):
    metadata, tensors = tiny_model(head_dim=32)
    expected = read_config(reopened(tmp_path / "a.gguf", metadata, tensors))
    own = {"llama.attention.head_dim": 32, "llama.rope.dimension_count": 16}
    absent = dict.fromkeys(["llama.attention.key_length", "llama.attention.value_length"])
    for changes in (own, own | absent):
        assert read_config(reopened(tmp_path / "a.gguf", metadata | changes, tensors)) == expected
    with refused("head_dim is 8, but llama.attention.key_length is 32"):
        reopened(tmp_path / "a.gguf", metadata | {"llama.attention.head_dim": 8}, tensors)


def test_ollamas_switch_for_normalizing_the_experts_weights(tmp_path):
    file = open_model(write_stored(tmp_path, "qwen3moe"))
    on, off = (replace(file, metadata=file.metadata | {"qwen3moe.norm_top_k_prob": x}) for x in (True, False))
    assert read_config(on) == read_config(file)
    with refused("norm_top_k_prob' = False"):
        read_config(off)


def assert_llama_cpp_agrees(llama_cpp, path, *flags):
    (path.parent / "text").write_bytes(("".join(generated_texts(30)) + ".").encode())
    command = [
        llama_cpp("llama-perplexity"),
        "-m",
        path,
        "-f",
        "text",
        "-c",
        "128",
        "--chunks",
        "1",
        "-t",
        "1",
    ]
    reported(
        [*command, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--save-all-logits", "logits", *flags],
        cwd=path.parent,
    )
    tokens, expected = read_first_chunk(path.parent / "logits")
    ours = jax.nn.log_softmax(llm.load(path)[0](tokens))[64:-1]
    np.testing.assert_allclose(ours, expected, atol=3e-3, rtol=0)


def with_yarn(architecture, **keys):
    metadata, tensors = tiny_model("qwen3" if architecture == "qwen3" else "llama")
    metadata = {key.replace("llama.", f"{architecture}."): value for key, value in metadata.items()}
    scaling = {f"{architecture}.rope.scaling.{key}": value for key, value in (YARN | keys).items()}
    return metadata | scaling | {"general.architecture": architecture}, tensors


UNUSUAL_YARN = {
    "yarn_attn_factor": 0.878,
    "yarn_beta_fast": 2.0,
    "yarn_beta_slow": 0.1,
    "yarn_log_multiplier": 0.5,
}


def test_yarn_keys_that_llama_cpp_ignores_have_no_effect():
    plain, unusual = (ModelFile(Path("a.gguf"), *with_yarn("qwen3", **keys)) for keys in ({}, UNUSUAL_YARN))
    assert read_config(unusual) == read_config(plain)


@pytest.mark.reference
@pytest.mark.parametrize("architecture", ["qwen3", "mistral3"])
def test_yarn_keys_act_as_in_llama_cpp(llama_cpp, tmp_path, architecture):
    write_gguf(tmp_path / "a.gguf", *with_yarn(architecture, attn_factor=1.1, **UNUSUAL_YARN))
    assert_llama_cpp_agrees(llama_cpp, tmp_path / "a.gguf")


@pytest.mark.reference
@pytest.mark.parametrize("own", [{"attention_factor": 0.9}, {"attn_factor": 0.878}, {"beta_fast": 2.0}])
def test_a_checkpoint_s_yarn_is_that_of_transformers_in_both_programs(llama_cpp, tmp_path, recwarn, own):
    theirs = build(
        "qwen3", {"head_dim": 16} | rope("yarn", factor=8.0, original_max_position_embeddings=256, **own)
    )
    theirs.save_pretrained(tmp_path / "model")
    write_tokenizer(tmp_path / "model")
    llm.quantize_file(tmp_path / "model", tmp_path / "a.gguf", "F32")
    tokens = np.arange(128)
    np.testing.assert_allclose(llm.load(tmp_path / "a.gguf")[0](tokens), logits_of(theirs, tokens), atol=1e-3)
    # No key makes llama.cpp apply these betas, so a warning names its flags.
    flags = [flag for w in recwarn for flag in str(w.message).partition("run it with ")[2].split()]
    assert bool(flags) == ("beta_fast" in own)
    assert_llama_cpp_agrees(llama_cpp, tmp_path / "a.gguf", *flags)


@pytest.mark.reference
def test_what_is_written_from_ollamas_gemma3_opens_in_llama_cpp(llama_cpp, tmp_path):
    reopened(tmp_path / "a.gguf", *as_ollama_writes(*gemma3(tmp_path, 6), 6))
    llm.quantize_file(tmp_path / "a.gguf", tmp_path / "b.gguf", "F32")
    command = [
        llama_cpp("llama-completion"),
        "-m",
        tmp_path / "b.gguf",
        "-p",
        "the",
        "-n",
        "1",
        "-no-cnv",
        "-t",
        "1",
    ]
    subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL)


@pytest.mark.parametrize("strips", [True, False])
@pytest.mark.parametrize("name", ["Phi-3-mini", "phi3", "my-model"])
def test_the_folder_s_name_does_not_change_the_ids(tmp_path, name, strips):
    described = with_byte_fallback(normalizer=SPACES)
    first = len(described["model"]["vocab"])
    texts = ["<unk>", "<s>", "</s>", "<|user|>"]
    described["added_tokens"] += [
        added_token(first + at, text) | {"rstrip": strips and at > 1} for at, text in enumerate(texts)
    ]
    write_json(tmp_path / "tokenizer.json", described)
    ours = llm.Tokenizer.from_file(ModelFile(tmp_path, tokenizer_metadata(tmp_path, {}, 600, name), {}))
    theirs = tokenizers.Tokenizer.from_str(json.dumps(described))
    theirs = theirs.compile() if hasattr(theirs, "compile") else theirs
    text = "<s> the<|user|> is</s> of"
    assert ours.encode(text, special=True) == list(theirs.encode(text).ids)


def test_a_folder_named_after_phi3_keeps_its_spaces(tmp_path):
    ids = [
        llm.Tokenizer.from_file(open_model(write_checkpoint(tmp_path / name))).encode("<|im_end|> is", True)
        for name in ("phi3-distilled", "other")
    ]
    assert ids[0] == ids[1]
