"""A transformers checkpoint folder in GGUF's form, as llama.cpp's converter would write it."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from tljax.llm.files.disk import read_json
from tljax.llm.files.model_file import ModelFile, Tensor, shown
from tljax.llm.files.pretrained.safetensors import read_weights
from tljax.llm.files.pretrained.settings import architecture_of, model_metadata, rope_factors
from tljax.llm.files.pretrained.tokenizer import tokenizer_metadata

_OUTER_NAMES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_FILE_TYPES = {"F32": 0, "F16": 1, "BF16": 32}


def read_checkpoint(folder: Path) -> ModelFile:
    if not (folder / "config.json").exists():
        raise FileNotFoundError(f"{folder} is not a model's folder: it has no config.json and no GGUF file")
    # Wrapping config.json gives it the same typed look-ups as a GGUF's metadata.
    values = read_json(folder / "config.json")
    config = ModelFile(folder / "config.json", {k: v for k, v in values.items() if v is not None}, {})
    metadata = {"general.architecture": architecture_of(config), "general.type": "model"}
    file = ModelFile(folder, metadata | {"general.name": _model_name(folder)} | model_metadata(config), {})
    for name, tensor in read_weights(folder).items():
        # Old checkpoints store the rope frequencies, which follow from the settings.
        if not name.endswith(".rotary_emb.inv_freq"):
            converted = _convert(file, tensor)
            file.tensors[converted.name] = converted
    embedding = file.tensors.get("token_embd.weight")
    vocab_size = config.setting("vocab_size", int)
    if embedding is None or embedding.shape[0] != vocab_size or not embedding.nbytes:
        raise ValueError(
            f"{folder} has no model.embed_tokens.weight with the {vocab_size} rows of its vocab_size"
        )
    if "output.weight" not in file.tensors and not config.setting("tie_word_embeddings", bool, False):
        raise ValueError(f"{folder} has no lm_head.weight, and its config.json does not tie the embeddings")
    if (factors := rope_factors(config)) is not None:
        file.tensors["rope_freqs.weight"] = Tensor.from_array("rope_freqs.weight", factors)
    file.metadata["general.file_type"] = _FILE_TYPES[embedding.type]
    file.metadata.update(tokenizer_metadata(folder, values, vocab_size))
    return file


def _model_name(folder: Path) -> str:
    folder = folder.resolve()
    in_hub_cache = folder.parent.name == "snapshots"
    return folder.parent.parent.name.split("--")[-1] if in_hub_cache else folder.name


def _convert(file: ModelFile, tensor: Tensor) -> Tensor:
    tensor = replace(tensor, name=_gguf_name(file.path, tensor.name))
    if len(tensor.shape) == 1:
        tensor = _as_float32(tensor)
    if file.metadata["general.architecture"] == "llama" and re.search(r"\.attn_[qk]\.", tensor.name):
        head_dim = file.metadata["llama.attention.key_length"]
        if head_dim % 2 or tensor.shape[0] % head_dim:
            raise ValueError(
                f"{file.path}: the rows of {tensor.name} do not make heads of {head_dim} in pairs"
            )
        tensor = _interleaved(tensor, head_dim)
    return tensor


def _gguf_name(folder: Path, name: str) -> str:
    stem, _, suffix = name.rpartition(".")
    if stem in _OUTER_NAMES:
        return f"{_OUTER_NAMES[stem]}.{suffix}"
    match = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", stem)
    if match is None or match[2] not in _LAYER_NAMES:
        raise ValueError(f"{folder} has the unsupported tensor {shown(name)}")
    return f"blk.{match[1]}.{_LAYER_NAMES[match[2]]}.{suffix}"


def _as_float32(tensor: Tensor) -> Tensor:
    return replace(tensor, type="F32", read=lambda: tensor.to_array().view(np.uint8))


def _interleaved(tensor: Tensor, head_dim: int) -> Tensor:
    """transformers rotates row i of a head with row i + head_dim / 2; a llama GGUF has them side by side."""
    halves = (tensor.shape[0] // head_dim, 2, head_dim // 2, -1)
    return replace(tensor, read=lambda: tensor.read().reshape(halves).swapaxes(1, 2).flatten())
