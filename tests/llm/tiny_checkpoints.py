"""Small transformers checkpoints, written without PyTorch."""

import json

import gguf
import numpy as np
from safetensors.numpy import save_file

from tests.llm.tiny_models import CHATML, CONTROL_TOKENS, VOCAB_SIZE, tiny_model, tiny_vocabulary

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def added_token(index, text, special=True):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": index, "content": text, "special": special, **flags}


def tokenizer_json(**changes):
    tokens, merges = tiny_vocabulary()
    return {
        "version": "1.0",
        "added_tokens": [added_token(index, text) for index, text in enumerate(CONTROL_TOKENS)],
        "normalizer": None,
        "pre_tokenizer": BYTE_LEVEL,
        "post_processor": None,
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": {text: i for i, text in enumerate(tokens)}, "merges": merges},
    } | changes


def write_json(path, value):
    path.write_text(json.dumps(value))


def change_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def write_tokenizer(folder):
    write_json(folder / "tokenizer.json", tokenizer_json())
    options = {"bos_token": "<|endoftext|>", "eos_token": {"content": "<|im_end|>"}, "chat_template": CHATML}
    write_json(folder / "tokenizer_config.json", options)


def checkpoint_weights(architecture="llama"):
    """Random weights under transformers' names, which are found with the gguf package's table."""
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 2)
    parts = [f"self_attn.{part}" for part in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")]
    parts += ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", "input_layernorm", "post_attention_layernorm"]
    stems = ["model.embed_tokens", "model.norm", "lm_head"]
    stems += [f"model.layers.{layer}.{part}" for layer in range(2) for part in parts]
    stem_of = {table.get_name(stem): stem for stem in stems}
    weights = {}
    for name, tensor in tiny_model(architecture)[1].items():
        stem, suffix = name.rsplit(".", 1)
        weights[f"{stem_of[stem]}.{suffix}"] = tensor.to_array()
    return weights


def write_checkpoint(folder, architecture="llama", *, weights=None, shards=1, dtype=np.float32, **settings):
    folder.mkdir(exist_ok=True)
    config = {
        "model_type": architecture,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 256,
        "rms_norm_eps": 1e-5,
        "rope_scaling": None,
        "tie_word_embeddings": True,
        "vocab_size": VOCAB_SIZE,
    }
    write_json(folder / "config.json", config | settings)
    write_tokenizer(folder)
    weights = weights or checkpoint_weights(architecture)
    names = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    names = names if shards > 1 else ["model.safetensors"]
    placement = {name: names[index % shards] for index, name in enumerate(weights)}
    for shard in names:
        save_file({n: w.astype(dtype) for n, w in weights.items() if placement[n] == shard}, folder / shard)
    if shards > 1:
        write_json(folder / "model.safetensors.index.json", {"weight_map": placement})
    return folder
