"""From a model file to its Config, with its tensors checked against what the settings imply."""

import re

from tljax.llm.families import family_of
from tljax.llm.families.gguf_keys import Keys
from tljax.llm.files.model_file import FLOAT_DTYPES, ModelFile, shown
from tljax.llm.model.config import Config, model_slots


def read_config(file: ModelFile) -> Config:
    """Read the settings, and refuse any setting or tensor that the model would not honour."""
    keys = Keys(file)
    config = family_of(file).config(keys)
    slots = model_slots(config, file.tensors)
    for name, tensor in file.tensors.items():
        if (slot := slots.get(name)) is None:
            if name in keys.read_tensors or _is_unused(file, config, name):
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
    tokens = file.metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list) and len(tokens) != config.vocab_size:
        raise ValueError(f"{file.path} has {len(tokens)} tokens but an embedding of {config.vocab_size} rows")
    return config


def _is_unused(file: ModelFile, config: Config, name: str) -> bool:
    """Whether llama.cpp leaves the tensor unused too."""
    if (match := re.fullmatch(r"blk\.(\d{1,9})\.(.+)", name)) is None:
        return False
    if (layer := int(match[1])) >= config.layers:
        return layer < config.layers + file.setting(f"{config.architecture}.nextn_predict_layers", int, 0)
    own_keys = ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")
    return config.blocks[layer].mixer.source is not None and match[2] in own_keys
