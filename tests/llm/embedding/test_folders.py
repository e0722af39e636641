"""What sentence-transformers' folders and published GGUF files say, honoured or refused."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.llm.embedding.tiny_encoders import PIECES, write_folder
from tests.llm.refusals import refused
from tests.llm.tiny_checkpoints import added_token, change_json, write_json
from tljax import llm
from tljax.llm.embedding import embedding_ids, text_ids
from tljax.llm.files import ModelFile, Tensor, open_model, write_gguf
from tljax.llm.files.loading import read_config

POOLING, DENSE = "1_Pooling/config.json", "2_Dense/config.json"
TRANSFORMER, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
REFUSED = {
    "pooling 'mean with max_tokens'": ("bert", POOLING, {"pooling_mode_max_tokens": True}),
    "pooling 'weightedmean'": ("qwen3", POOLING, {"pooling_mode": "weightedmean"}),
    "include_prompt = False": ("bert", POOLING, {"include_prompt": False}),
    "bias = True": ("gemma-embedding", DENSE, {"bias": True}),
    "activation_function = 'torch.nn.Tanh'": ("gemma-embedding", DENSE, {"activation_function": None}),
    "dense_2_feat_out is 7, but the tensors imply 128": ("gemma-embedding", DENSE, {"out_features": 7}),
    "truncate_dim = 32": ("bert", MODEL, {"truncate_dim": 32}),
    "default_prompt_name is 'query'": ("bert", MODEL, {"default_prompt_name": "query"}),
    "do_lower_case = True": ("qwen3", TRANSFORMER, {"do_lower_case": True}),
    "tokenize_chinese_chars = False": ("bert", "tokenizer_config.json", {"tokenize_chinese_chars": False}),
    "position_embedding_type = 'alibi'": ("bert", "config.json", {"position_embedding_type": "alibi"}),
    "hidden_act = 'relu'": ("bert", "config.json", {"hidden_act": "relu"}),
    "moe_every_n_layers = 2": ("nomic-bert", "config.json", {"moe_every_n_layers": 2}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_setting_is_refused_by_name(tmp_path, message):
    kind, name, changes = REFUSED[message]
    path = write_folder(tmp_path, kind, layers=1) / name
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)
    with refused(message):
        open_model(tmp_path)


@pytest.mark.parametrize(
    ("message", "module"),
    [
        ("'Transformer, Pooling, Dense' are not supported", {"type": "sentence_transformers.models.Dense"}),
        ("'Transformer, Pooling, own.Normalize' are not supported", {"type": "own.Normalize"}),
        ("each with a type and a folder beside it", {"path": "../other"}),
    ],
)
def test_other_modules_are_refused(tmp_path, message, module):
    *first, last = json.loads((path := write_folder(tmp_path, layers=1) / "modules.json").read_text())
    write_json(path, [*first, last | module])
    with refused(message):
        open_model(tmp_path)


def test_prompts_and_the_usual_length_are_kept_in_a_gguf(tmp_path):
    folder = write_folder(tmp_path / "folder", layers=1)
    write_json(
        folder / MODEL, {"prompts": {"query": "the ", "document": "a "}, "default_prompt_name": "query"}
    )
    write_json(folder / TRANSFORMER, {"max_seq_length": 8, "do_lower_case": True})
    write_gguf(tmp_path / "model.gguf", (file := open_model(folder)).metadata, file.tensors)
    tokenizer = llm.Tokenizer.from_file(file := open_model(tmp_path / "model.gguf"))
    assert text_ids(tokenizer, "cat") == tokenizer.encode("the cat")
    assert text_ids(tokenizer, "cat", tokenizer.prompts["document"]) == tokenizer.encode("a cat")
    with pytest.warns(UserWarning, match="1 of 2 texts are read whole.*`max_length` to 8"):
        assert list(map(len, embedding_ids(read_config(file), tokenizer, ["cat " * 5, "cat " * 6]))) == [8, 9]


def test_the_first_bert_checkpoints_open(tmp_path):
    """They have vocab.txt, TensorFlow's names, a head for masked tokens, and no modules."""
    expected = open_model(write_folder(tmp_path / "new", layers=1))
    folder = write_folder(tmp_path / "old", layers=1)
    weights = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for name, value in load_file(folder / "model.safetensors").items()
    }
    weights |= {
        "bert.embeddings.position_ids": np.arange(128)[None],
        "cls.predictions.bias": np.zeros(3, "f"),
    }
    save_file(weights, folder / "model.safetensors")
    for name in ("tokenizer.json", "tokenizer_config.json", "modules.json"):
        (folder / name).unlink()
    (folder / "vocab.txt").write_text("\n".join(PIECES) + "\n", encoding="utf-8")
    file = open_model(folder)
    assert file.tensors == expected.tensors
    assert read_config(file).embeds
    ours, theirs = (llm.Tokenizer.from_file(own).encode("The Café [MASK]", True) for own in (file, expected))
    assert ours == theirs


def test_a_cased_wordpiece_and_an_added_token(tmp_path):
    folder = write_folder(tmp_path, layers=1)
    change_json(folder / "tokenizer_config.json", added_tokens_decoder={"5": added_token(5, "c++", False)})
    the, cat = PIECES.index("the"), PIECES.index("cat")
    assert llm.Tokenizer.from_file(open_model(folder)).encode("TheC++cat") == [2, the, 5, cat, 3]
    change_json(folder / "tokenizer_config.json", do_lower_case=False)
    assert llm.Tokenizer.from_file(open_model(folder)).encode("The thé the") == [2, 1, 1, the, 3]


def published(architecture, settings, outer, layer):
    """A file with these keys, and with tensors of these shapes that have no values."""
    layers = {
        f"blk.{i}.{name}": shape for i in range(settings["block_count"]) for name, shape in layer.items()
    }
    shapes = {
        name if name.endswith("bias") else f"{name}.weight": shape for name, shape in (outer | layers).items()
    }
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    tensors = {name: Tensor(name, "F32", shape, None) for name, shape in shapes.items()}
    return ModelFile(Path("published.gguf"), metadata | {"general.architecture": architecture}, tensors)


def test_ollama_s_nomic_embed_text():
    """The keys and the count of tensors are from a log of llama.cpp, and the names from its loader."""
    settings = {
        "block_count": 12,
        "context_length": 2048,
        "embedding_length": 768,
        "feed_forward_length": 3072,
    }
    settings |= {"attention.head_count": 12, "attention.layer_norm_epsilon": 1e-12, "attention.causal": False}
    settings |= {"pooling_type": 1, "rope.freq_base": 1000.0}
    outer = {"token_embd": (30522, 768), "token_types": (2, 768)}
    outer |= dict.fromkeys(["token_embd_norm", "token_embd_norm.bias"], (768,))
    layer = {"attn_qkv": (2304, 768), "attn_output": (768, 768), "ffn_down": (768, 3072)}
    layer |= dict.fromkeys(["ffn_up", "ffn_gate"], (3072, 768))
    layer |= {f"{half}_output_norm{part}": (768,) for half in ("attn", "layer") for part in ("", ".bias")}
    config = read_config(file := published("nomic-bert", settings, outer, layer))
    assert (len(file.tensors), config.pooling, config.causal, config.rope_base) == (112, "mean", False, 1000)


@pytest.mark.parametrize("has_maps", [True, False])
def test_embeddinggemma(has_maps):
    """Its keys are logged in Ollama's report 18123, and without the maps in llama.cpp's report 18677."""
    settings = {
        "block_count": 24,
        "context_length": 2048,
        "embedding_length": 768,
        "feed_forward_length": 1152,
    }
    settings |= {"attention.head_count": 3, "attention.head_count_kv": 1, "attention.sliding_window": 512}
    settings |= {"attention.key_length": 256, "attention.value_length": 256, "pooling_type": 1}
    settings |= {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    outer = {"token_embd": (262144, 768), "output_norm": (768,)}
    if has_maps:
        settings |= {"rope.freq_base_swa": 1e4, "dense_2_feat_in": 768, "dense_2_feat_out": 3072}
        outer |= {"dense_2": (3072, 768), "dense_3": (768, 3072)}
    layer = dict.fromkeys(["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"], (768,))
    layer |= dict.fromkeys(["attn_q", "attn_output"], (768, 768)) | dict.fromkeys(
        ["attn_k", "attn_v"], (256, 768)
    )
    layer |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], (256,)) | {"ffn_down": (768, 1152)}
    layer |= dict.fromkeys(["ffn_up", "ffn_gate"], (1152, 768))
    config = read_config(file := published("gemma-embedding", settings, outer, layer))
    assert len(file.tensors) == 314 + 2 * has_maps
    assert [block.mixer.window for block in config.blocks] == [257, 257, 257, 257, 257, 0] * 4
