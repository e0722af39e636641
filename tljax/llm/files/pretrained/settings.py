"""A checkpoint's config.json as GGUF settings."""

from pathlib import Path
from typing import Any

import numpy as np

from tljax.llm.files.disk import read_json
from tljax.llm.files.model_file import ModelFile, shown
from tljax.llm.files.pretrained.families import FAMILIES, Family
from tljax.llm.files.pretrained.rope import RopeSettings

_MOST_HEAD_DIM = _MOST_LAYERS = 1 << 16
# Settings of which only these values are implemented.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu",),
    "hidden_activation": ("gelu_pytorch_tanh",),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False, "vision"),
    "attn_logit_softcapping": (),
    "attn_output_gate": (True,),
    "norm_topk_prob": (True,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
}


def read_settings(path: Path) -> tuple[ModelFile, Family]:
    """The language model's settings, with the same typed look-ups as a GGUF's metadata."""
    outer = _given(read_json(path))
    nested = outer.get("text_config")
    values = outer | _given(nested) if isinstance(nested, dict) else outer
    if values is not outer and values.get("model_type") == outer.get("model_type"):
        values["model_type"] = f"{outer.get('model_type')}_text"
    model_type = ModelFile(path, values, {}).setting("model_type", str)
    if model_type not in FAMILIES:
        raise ValueError(
            f"{path}: the architecture {shown(model_type)} is not supported; "
            f"the supported ones are {', '.join(FAMILIES)}"
        )
    if "quantization_config" in values:
        raise ValueError(
            f"{path} has a quantization_config (GPTQ, AWQ, bitsandbytes and the like), which is not "
            "supported: use the unquantized checkpoint or a GGUF"
        )
    family = FAMILIES[model_type]
    if outer.get("model_type") == "mistral3":  # The converter goes by the outer type.
        family = family._replace(architecture="mistral3")
    # transformers 5 goes by the outer setting, where Mistral 3's default is true, and 4 by the inner.
    if outer.get("tie_word_embeddings", outer.get("model_type") == "mistral3") is True:
        values["tie_word_embeddings"] = True
    config = ModelFile(path, {**family.defaults, **values}, {})
    for key, supported in _FIXED.items():
        applies = key != "hidden_act" or "hidden_activation" not in values
        if applies and key in config.metadata and config.metadata[key] not in supported:
            raise ValueError(f"{path}: {key} = {shown(config.metadata[key])} is not supported")
    return config, family


def model_settings(config: ModelFile, family: Family) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The architecture's keys, without its prefix, and the tensors that hold settings."""
    rope = RopeSettings(config, family.rope_keys)
    if rope.share != 1 and not family.partial_rope:
        raise ValueError(f"{config.path}: partial_rotary_factor = {rope.share} is not supported")
    if (layers := config.setting("num_hidden_layers", int)) > _MOST_LAYERS:
        raise ValueError(f"{config.path} claims {layers:,} layers, over the limit of {_MOST_LAYERS:,}")
    width, heads = config.setting("hidden_size", int), config.setting("num_attention_heads", int)
    head_dim = _checked_head_dim(config, config.setting("head_dim", int, width // max(heads, 1)))
    keys: dict[str, Any] = {
        "block_count": layers,
        "context_length": rope.context,
        "embedding_length": width,
        "feed_forward_length": config.setting(
            "intermediate_size", int, config.metadata.get("moe_intermediate_size")
        ),
        "vocab_size": config.setting("vocab_size", int),
        "attention.head_count": heads,
        "attention.head_count_kv": config.setting("num_key_value_heads", int, heads),
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": config.setting("rms_norm_eps", float, 1e-6),
    }
    keys |= rope.keys(head_dim)
    for group in family.groups:
        keys |= group(config, rope)
    factors = rope.tensors(_checked_head_dim(config, keys["attention.key_length"]))
    # Rounded as a GGUF would store them, so that a checkpoint and its GGUF give one Config.
    keys = {
        key: float(np.float32(value)) if isinstance(value, float) else value for key, value in keys.items()
    }
    return keys, {name: values.astype(np.float32) for name, values in factors.items()}


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _checked_head_dim(config: ModelFile, head_dim: int) -> int:
    if not 0 < head_dim <= _MOST_HEAD_DIM:
        raise ValueError(f"{config.path}: the head size should be from 1 to {_MOST_HEAD_DIM}, got {head_dim}")
    return head_dim
