"""A file's tensors, checked against those that its settings imply."""

import re

from tljax.llm.files.model_file import FLOAT_DTYPES, ModelFile, shown
from tljax.llm.model.architectures import ARCHITECTURES
from tljax.llm.model.config import Config
from tljax.llm.model.tensors import model_slots

ROPE_FACTORS = "rope_freqs.weight"


def check_tensors(file: ModelFile, config: Config) -> None:
    slots = model_slots(config, file.tensors)
    for name, tensor in file.tensors.items():
        if (slot := slots.get(name)) is None:
            if _is_no_weight(file, config, name):
                continue
            raise ValueError(
                f"{file.path}: the tensor {shown(name)} is not supported in this {config.architecture} model"
            )
        # Some converters write a vector as a matrix of one row.
        if tensor.shape != slot.shape and (slot.is_matrix or tensor.shape != (1, *slot.shape)):
            raise ValueError(
                f"{file.path}: {name} has the shape {tensor.shape}, but the settings imply {slot.shape}"
            )
        if not slot.is_matrix and tensor.type not in FLOAT_DTYPES:
            raise ValueError(
                f"{file.path}: {name} is {tensor.type}; norms and biases must be F32, F16 or BF16"
            )
    for name, slot in slots.items():
        if slot.required and name not in file.tensors:
            raise ValueError(f"{file.path} lacks the tensor {name}")
    if ROPE_FACTORS in file.tensors:
        read_factors(file, ROPE_FACTORS, config)
    tokens = file.metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list) and len(tokens) != config.vocab_size:
        raise ValueError(f"{file.path} has {len(tokens)} tokens but an embedding of {config.vocab_size} rows")


def read_factors(file: ModelFile, name: str, config: Config) -> tuple[float, ...]:
    """A divisor for each of rope's frequencies."""
    if (tensor := file.tensors.get(name)) is None:
        raise ValueError(f"{file.path} lacks the tensor {name}")
    if tensor.shape != (shape := ((config.rope_dims or config.head_dim) // 2,)):
        raise ValueError(f"{file.path}: {name} has the shape {tensor.shape}, but the settings imply {shape}")
    if not ((factors := tensor.to_array()) > 0).all():
        raise ValueError(f"{file.path}: {name} should hold positive factors")
    return tuple(factors.tolist())


def _is_no_weight(file: ModelFile, config: Config, name: str) -> bool:
    """Whether the tensor is a setting, or one that llama.cpp leaves unused too."""
    if name == ROPE_FACTORS:
        return ARCHITECTURES[config.architecture].rope_factors
    if name in ("rope_factors_short.weight", "rope_factors_long.weight"):
        return config.long_rope is not None
    if (match := re.fullmatch(r"blk\.(\d{1,9})\.(.+)", name)) is None:
        return False
    if (layer := int(match[1])) >= config.layers:
        return layer < config.layers + file.setting(f"{config.architecture}.nextn_predict_layers", int, 0)
    own_keys = ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")
    return config.blocks[layer].mixer.source is not None and match[2] in own_keys
