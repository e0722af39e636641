"""Checkpoints with seeded random weights, and the logits that transformers gave for them.

`python -m tests.llm.architectures.originals` writes them to the folder `stored`.
"""

import functools
import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.llm.tiny_checkpoints import change_json, tokenizer_json, write_json, write_tokenizer
from tests.llm.tiny_models import VOCAB_SIZE

# Longer than every window, than the delta rule's chunk, and than a sliding layer's cache.
TOKENS = np.random.default_rng(0).integers(3, VOCAB_SIZE, size=150)
STORED_PART = np.s_[29::30, :12]


def seeded_weight(name, shape, model_type):
    """transformers starts with unit norms and faint layers, which would hide most mistakes."""
    if isinstance(shape, dict):  # constants, and no weights
        return np.array(shape["integers"], np.int64)
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    if len(shape) > 1:
        return values * np.float32(shape[-1] ** -0.5)
    centred = (
        model_type.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next", "qwen4"))
        and "linear_attn.norm" not in name
    )
    middle = -2 if name.endswith("A_log") else 0 if centred or name.endswith("bias") else 1
    return values * np.float32(0.2) + np.float32(middle)


def write_seeded(folder, config, shapes):
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    weights = {name: seeded_weight(name, shape, config["model_type"]) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    write_tokenizer(folder)
    # The converter cuts Gemma's embedding to the tokens that exist, so every row gets one.
    tokenizer = tokenizer_json()
    vocab = tokenizer["model"]["vocab"]
    vocab |= {f"spare{index}": index for index in range(len(vocab), VOCAB_SIZE)}
    write_json(folder / "tokenizer.json", tokenizer)
    change_json(
        folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", eos_token="<|im_end|>"
    )
    return folder


def stored_path(name):
    return Path(__file__).with_name("stored") / f"{name.replace(' ', '_')}.json"


@functools.cache
def stored(name):
    return json.loads(stored_path(name).read_text())


def write_stored(folder, name):
    return write_seeded(folder, stored(name)["config"], stored(name)["shapes"])
