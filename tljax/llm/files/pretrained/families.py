"""The table of transformers' model types: the architecture of each, and the settings that are its own."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tljax.llm.files.model_file import ModelFile, shown
from tljax.llm.files.pretrained.rope import RopeSettings

Keys = dict[str, Any]
_IMAGE_ROPE = ("mrope_section", "mrope_interleaved")


class Family(NamedTuple):
    architecture: str
    groups: tuple[Callable[[ModelFile, RopeSettings], Keys], ...] = ()
    defaults: Mapping[str, Any] = {}  # transformers' own, which config.json may leave out
    rope_keys: tuple[str, ...] = ()
    partial_rope: bool = False


def _layers_of_type(config: ModelFile, wanted: str, usual: Callable[[int], bool]) -> np.ndarray:
    layers = config.setting("num_hidden_layers", int)
    types = config.metadata.get("layer_types")
    if types is None:
        return np.array([usual(index) for index in range(layers)], bool)
    if not isinstance(types, list) or len(types) != layers:
        raise ValueError(f"{config.path}: layer_types should name the type of each of {layers} layers")
    if others := [kind for kind in types if kind not in (wanted, "full_attention")]:
        raise ValueError(f"{config.path}: the layer type {shown(others[0])} is not supported")
    return np.array([kind == wanted for kind in types], bool)


def _all_but_every(config: ModelFile, key: str, period: int) -> Callable[[int], bool]:
    period = max(config.setting(key, int, period), 1)
    return lambda index: (index + 1) % period > 0


def _window(config: ModelFile, rope: RopeSettings) -> Keys:
    size = config.setting("sliding_window", int, rope.context)
    return {"attention.sliding_window": size} if size < rope.context else {}


def _optional_window(config: ModelFile, rope: RopeSettings) -> Keys:
    if not config.setting("use_sliding_window", bool, False) or not _window(config, rope):
        return {}
    first = (
        0 if config.metadata["model_type"] == "qwen3_moe" else config.setting("max_window_layers", int, 28)
    )
    slides = _layers_of_type(config, "sliding_attention", lambda index: index >= first)
    return _window(config, rope) | {"attention.sliding_window_pattern": slides}


def _phi3(config: ModelFile, rope: RopeSettings) -> Keys:
    """llama.cpp asks for both keys."""
    keys = {"attention.sliding_window": 0, "rope.scaling.original_context_length": rope.original_context}
    return keys | _window(config, rope)


def _rope_pattern(config: ModelFile, rope: RopeSettings) -> Keys:
    layers, turns = (
        range(config.setting("num_hidden_layers", int)),
        _all_but_every(config, "no_rope_layer_interval", 4),
    )
    pattern = config.metadata.get("no_rope_layers") or list(map(turns, layers))
    if pattern != [(index + 1) % 4 > 0 for index in layers]:
        raise ValueError(f"{config.path}: no_rope_layers other than every fourth layer is not supported")
    return {}


def _query_growth(config: ModelFile, rope: RopeSettings) -> Keys:
    if not (rate := rope.given.setting("llama_4_scaling_beta", float, 0.0)):
        return {}
    return {
        "attention.temperature_scale": rate,
        "rope.scaling.original_context_length": rope.original_context,
    }


def _scales(config: ModelFile, rope: RopeSettings) -> Keys:
    names = {
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "attention.scale": "attention_multiplier",
        "logit_scale": "logits_scaling",
    }
    return {key: config.setting(name, float, 1.0) for key, name in names.items()}


def _experts(config: ModelFile, rope: RopeSettings) -> Keys:
    def either(name: str, other: str) -> int:
        return config.setting(name if name in config.metadata else other, int)

    keys = {
        "expert_count": either("num_local_experts", "num_experts"),
        "expert_used_count": either("top_k_experts", "num_experts_per_tok"),
        "expert_feed_forward_length": either("moe_intermediate_size", "intermediate_size"),
    }
    shared = config.setting("shared_expert_intermediate_size", int, 0)
    return keys | {"expert_shared_feed_forward_length": shared} if shared else keys


def _image_rope(config: ModelFile, rope: RopeSettings) -> Keys:
    """Text does not use the sections, but llama.cpp asks for them."""
    sections = rope.given.metadata.get("mrope_section", [11, 11, 10])
    if not isinstance(sections, list) or not all(
        type(size) is int and 0 <= size < 2**31 for size in sections
    ):
        raise ValueError(f"{config.path}: mrope_section should be a list of sizes, got {shown(sections)}")
    return {"rope.dimension_sections": np.array([*sections, 0, 0, 0, 0][:4], np.int32)}


def _recurrence(config: ModelFile, rope: RopeSettings) -> Keys:
    usual, value_heads = (
        _all_but_every(config, "full_attention_interval", 4),
        config.setting("linear_num_value_heads", int),
    )
    return {
        "ssm.conv_kernel": config.setting("linear_conv_kernel_dim", int, 4),
        "ssm.state_size": config.setting("linear_key_head_dim", int),
        "ssm.group_count": config.setting("linear_num_key_heads", int),
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * config.setting("linear_value_head_dim", int),
        "attention.recurrent_layers": _layers_of_type(config, "linear_attention", usual),
        "full_attention_interval": config.setting("full_attention_interval", int, 4),
    }


def _gemma(config: ModelFile, rope: RopeSettings) -> Keys:
    local = RopeSettings(config, layer_type="sliding_attention")
    if local.type != "default" or local.share != 1:
        raise ValueError(f"{config.path}: scaled or partial rope in sliding layers is not supported")
    slides = _layers_of_type(config, "sliding_attention", _all_but_every(config, "sliding_window_pattern", 6))
    return {
        "attention.sliding_window": config.setting("sliding_window", int),
        "attention.sliding_window_pattern": slides,
        "rope.freq_base_swa": local.base,
        # Without the key, llama.cpp caps Gemma 4's logits at 30.
        "final_logit_softcapping": config.setting("final_logit_softcapping", float, 0.0),
    }


def _of_full_layers(config: ModelFile, slides: np.ndarray, name: str, default: int) -> int:
    """transformers 5 lists Gemma 4's sizes layer by layer."""
    listed = config.metadata.get("per_layer_config", {})
    if not isinstance(listed, dict) or not all(isinstance(own, dict) for own in listed.values()):
        raise ValueError(f"{config.path}: per_layer_config should hold an object for each layer")
    if unknown := {key for own in listed.values() for key in own} - {"head_dim", "num_key_value_heads"}:
        raise ValueError(f"{config.path}: {shown(min(unknown))} in per_layer_config is not supported")
    first: Keys = listed.get(str(slides.argmin())) or next(iter(listed.values()), {})
    return ModelFile(config.path, first, {}).setting(name, int, default)


def _gemma4(config: ModelFile, rope: RopeSettings) -> Keys:
    keys = _gemma(config, rope) | (
        _experts(config, rope) if config.setting("enable_moe_block", bool, False) else {}
    )
    slides, shared = keys["attention.sliding_window_pattern"], config.setting("num_kv_shared_layers", int, 0)
    dim, kv_heads, ffn = (
        config.setting(name, int) for name in ("head_dim", "num_key_value_heads", "intermediate_size")
    )
    usual_dim = dim if "per_layer_config" in config.metadata else 512
    full_dim = _of_full_layers(config, slides, "head_dim", config.setting("global_head_dim", int, usual_dim))
    own_heads = config.setting("attention_k_eq_v", bool, False)
    full_heads = config.setting("num_global_key_value_heads", int, kv_heads) if own_heads else kv_heads
    full_heads = _of_full_layers(config, slides, "num_key_value_heads", full_heads)
    doubled = config.setting("use_double_wide_mlp", bool, False)
    for name in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {name: full_dim, f"{name}_swa": dim}
    return keys | {
        "attention.head_count_kv": np.array(
            [kv_heads if slide else full_heads for slide in slides], np.int32
        ),
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": config.setting("hidden_size_per_layer_input", int, 256),
        "feed_forward_length": np.array(
            [ffn * (1 + (doubled and i >= len(slides) - shared)) for i in range(len(slides))], np.int32
        ),
    }


_QWEN35 = {"head_dim": 256, "partial_rotary_factor": 0.25}
_GEMMA = {
    "head_dim": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
_GEMMA3 = _GEMMA | {"vocab_size": 262208, "sliding_window": 4096, "query_pre_attn_scalar": 256}
_GEMMA4_UNIFIED = _GEMMA | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}

FAMILIES = {
    "llama": Family("llama"),
    "mistral": Family("llama", (_window,)),
    "ministral3": Family("mistral3", (_window, _query_growth), {"head_dim": 128}, ("llama_4_scaling_beta",)),
    "smollm3": Family(
        "smollm3", (_optional_window, _rope_pattern), {"rope_theta": 2e6, "tie_word_embeddings": True}
    ),
    "granite": Family("granite", (_scales,)),
    "granitemoe": Family("granitemoe", (_scales, _experts)),
    "phi3": Family("phi3", (_phi3,), {"rms_norm_eps": 1e-5}, partial_rope=True),
    "qwen2": Family("qwen2", (_optional_window,)),
    "qwen3": Family("qwen3", (_optional_window,), {"head_dim": 128}),
    "qwen3_vl_text": Family("qwen3vl", (_image_rope,), {"head_dim": 128, "rope_theta": 5e5}, _IMAGE_ROPE),
    "qwen3_moe": Family("qwen3moe", (_optional_window, _experts), {"norm_topk_prob": False}),
    "qwen3_5_text": Family("qwen35", (_image_rope, _recurrence), _QWEN35, _IMAGE_ROPE, True),
    "qwen3_5_moe_text": Family("qwen35moe", (_image_rope, _recurrence, _experts), _QWEN35, _IMAGE_ROPE, True),
    "gemma3_text": Family("gemma3", (_gemma,), _GEMMA3),
    "gemma4_text": Family("gemma4", (_gemma4,), _GEMMA | {"sliding_window": 512}, partial_rope=True),
    "gemma4_unified_text": Family("gemma4", (_gemma4,), _GEMMA4_UNIFIED, partial_rope=True),
}
