"""A checkpoint's config.json as GGUF settings."""

from typing import Any

import numpy as np

from tljax.llm.files.model_file import ModelFile, shown

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_ROPE_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
}
_COMMON_ROPE_KEYS = {
    "type",
    "rope_type",
    "rope_theta",
    "original_max_position_embeddings",
    "partial_rotary_factor",
}
_MAX_HEAD_DIM = 1 << 16
# Settings of which only one value is implemented.
_FIXED = {"hidden_act": "silu", "partial_rotary_factor": 1, "rope_interleaved": False, "is_causal": True}


def architecture_of(config: ModelFile) -> str:
    model_type = config.setting("model_type", str)
    if model_type not in _ARCHITECTURES:
        raise ValueError(
            f"{config.path}: the architecture {shown(model_type)} is not supported; "
            f"the supported ones are {', '.join(_ARCHITECTURES)}"
        )
    if "quantization_config" in config.metadata:
        raise ValueError(
            f"{config.path} has a quantization_config (GPTQ, AWQ, bitsandbytes and the like), which is not "
            "supported: use the unquantized checkpoint or a GGUF"
        )
    return _ARCHITECTURES[model_type]


def model_metadata(config: ModelFile) -> dict[str, Any]:
    rope, rope_type = _rope(config)
    for key, supported in _FIXED.items():
        for source in (config, rope):
            if source.metadata.get(key, supported) != supported:
                raise ValueError(f"{config.path}: {key} = {shown(source.metadata[key])} is not supported")
    heads = config.setting("num_attention_heads", int)
    settings: dict[str, Any] = {
        "block_count": config.setting("num_hidden_layers", int),
        "context_length": _context_length(config),
        "embedding_length": config.setting("hidden_size", int),
        "feed_forward_length": config.setting("intermediate_size", int),
        "vocab_size": config.setting("vocab_size", int),
        "attention.head_count": heads,
        "attention.head_count_kv": config.setting("num_key_value_heads", int, heads),
        "attention.key_length": _head_dim(config),
        "attention.value_length": _head_dim(config),
        "attention.layer_norm_rms_epsilon": _float32(config.setting("rms_norm_eps", float, 1e-6)),
        "rope.dimension_count": _head_dim(config),
        "rope.freq_base": _float32(rope.setting("rope_theta", float)),
    }
    if rope_type == "linear":
        settings |= {
            "rope.scaling.type": "linear",
            "rope.scaling.factor": _float32(rope.setting("factor", float)),
        }
    return {f"{architecture_of(config)}.{key}": value for key, value in settings.items()}


def rope_factors(config: ModelFile) -> np.ndarray | None:
    """Llama 3.1's divisor of each frequency: 1 for fast ones, `factor` for slow ones, a blend between."""
    rope, rope_type = _rope(config)
    if rope_type != "llama3":
        return None
    base, factor = rope.setting("rope_theta", float), rope.setting("factor", float)
    low, high = rope.setting("low_freq_factor", float), rope.setting("high_freq_factor", float)
    if not (base > 0 and factor > 0 and high > low):
        raise ValueError(f"{config.path}: llama3 rope needs positive factors, and high_freq_factor over low")
    frequencies = base ** -(np.arange(0, _head_dim(config), 2) / _head_dim(config))
    turns = rope.setting("original_max_position_embeddings", int) * frequencies / (2 * np.pi)
    unscaled_share = np.clip((turns - low) / (high - low), 0, 1)
    return (1 / (unscaled_share + (1 - unscaled_share) / factor)).astype(np.float32)


def _rope(config: ModelFile) -> tuple[ModelFile, str]:
    """The rope settings and their type, from the layout of transformers 4 or of 5."""
    given = config.metadata.get("rope_scaling") or config.metadata.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise ValueError(f"{config.path}: the rope settings should be an object, got {shown(given)}")
    given = {key: value for key, value in given.items() if value is not None}
    rope = ModelFile(config.path, {"rope_theta": config.setting("rope_theta", float, 1e4)} | given, {})
    rope_type = rope.setting("rope_type", str, rope.setting("type", str, "default"))
    if rope_type not in _ROPE_KEYS:
        raise ValueError(
            f"{config.path}: rope scaling {shown(rope_type)} is not supported, only linear and llama3"
        )
    if unknown := given.keys() - _ROPE_KEYS[rope_type] - _COMMON_ROPE_KEYS:
        raise ValueError(f"{config.path}: the rope setting {shown(min(unknown))} is not supported")
    return rope, rope_type


def _head_dim(config: ModelFile) -> int:
    shared_out = config.setting("hidden_size", int) // max(config.setting("num_attention_heads", int), 1)
    head_dim = config.setting("head_dim", int, 128 if architecture_of(config) == "qwen3" else shared_out)
    if not 0 < head_dim <= _MAX_HEAD_DIM:
        raise ValueError(f"{config.path}: the head size should be from 1 to {_MAX_HEAD_DIM}, got {head_dim}")
    return head_dim


def _context_length(config: ModelFile) -> int:
    """Full attention equals sliding-window attention up to the window, so the context ends there."""
    length = config.setting("max_position_embeddings", int)
    slides = config.metadata["model_type"] == "mistral" or config.setting("use_sliding_window", bool, False)
    return min(length, config.setting("sliding_window", int, length)) if slides else length


def _float32(value: float) -> float:
    """Rounded as a GGUF would store it, so that a checkpoint and its GGUF give one Config."""
    return float(np.float32(value))
