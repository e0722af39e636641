"""A checkpoint's config.json as GGUF keys, for the groups of settings that several families have.

A `config` here is config.json, with the same typed look-ups as a GGUF's metadata.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tljax.llm.families.gguf_keys import all_but_every
from tljax.llm.files.model_file import ModelFile, shown
from tljax.llm.model.rope import yarn_magnitude

Written = dict[str, Any]  # GGUF keys, without the architecture's prefix

_MOST_HEAD_DIM = _MOST_LAYERS = 1 << 16
_LONG_KEYS = {"factor", "attention_factor", "short_factor", "long_factor"}
_YARN_KEYS = {"factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"}
_YARN_KEYS |= {"attn_factor"}  # DeepSeek's Qwen 3 has it, and both transformers and llama.cpp ignore it.
_KEYS = {
    "default": set(),
    "mrope": set(),  # Qwen2-VL's name for the default. A text token has one position on all axes.
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
    "yarn": _YARN_KEYS,
    "longrope": _LONG_KEYS,
    "su": _LONG_KEYS,
    "proportional": set(),
}
_COMMON_KEYS = {"type", "rope_type", "rope_theta", "max_position_embeddings"}
# These may also stand at the top of config.json.
_INHERITED = ("rope_theta", "original_max_position_embeddings", "partial_rotary_factor")


class RopeSettings:
    """Those of one kind of layer, from the layout of transformers 4 or of 5. `also` names keys to allow."""

    def __init__(
        self, config: ModelFile, also: tuple[str, ...] = (), layer_type: str = "full_attention"
    ) -> None:
        given = config.metadata.get("rope_scaling") or config.metadata.get("rope_parameters") or {}
        if isinstance(given, dict) and "full_attention" in given:
            given = given.get(layer_type) or {}
        elif layer_type != "full_attention":
            given = {"rope_theta": config.setting("rope_local_base_freq", float, 1e4)}
        if not isinstance(given, dict):
            raise ValueError(f"{config.path}: the rope settings should be an object, got {shown(given)}")
        given = {key: value for key, value in given.items() if value is not None}
        inherited = {key: config.metadata[key] for key in _INHERITED if key in config.metadata}
        self.given = ModelFile(config.path, inherited | given, {})
        self.type = self.given.setting("rope_type", str, self.given.setting("type", str, "default"))
        if self.type not in _KEYS:
            raise ValueError(
                f"{config.path}: rope scaling {shown(self.type)} is not supported, only {', '.join(_KEYS)}"
            )
        if unknown := given.keys() - _KEYS[self.type] - _COMMON_KEYS - {*_INHERITED, *also}:
            raise ValueError(f"{config.path}: the rope setting {shown(min(unknown))} is not supported")
        self.base, self.share = self.positive("rope_theta", 1e4), self.positive("partial_rotary_factor", 1.0)
        self.context = config.setting("max_position_embeddings", int)

    def positive(self, key: str, default: float | None = None) -> float:
        if not 0 < (value := self.given.setting(key, float, default)) < math.inf:
            raise ValueError(f"{self.given.path}: the rope setting {key} should be positive, got {value}")
        return value

    def dims(self, head_dim: int) -> int:
        """Proportional rope spans the whole head, and its factors hold the later pairs still."""
        return head_dim if self.type == "proportional" else int(head_dim * min(self.share, 2))

    def keys(self, head_dim: int) -> dict[str, Any]:
        keys: dict[str, Any] = {"dimension_count": self.dims(head_dim), "freq_base": self.base}
        if self.type in ("linear", "yarn"):
            keys |= {"scaling.type": self.type, "scaling.factor": self.positive("factor")}
        if self.type == "yarn":
            keys |= self._yarn_keys()
        if self.type in ("longrope", "su"):
            stretch = max(self.positive("factor", max(self.context, 1) / self.original_context), 1)
            usual = math.sqrt(1 + math.log(stretch) / math.log(max(self.original_context, 2)))
            keys["scaling.attn_factor"] = self.positive("attention_factor", usual)
            keys["scaling.original_context_length"] = self.original_context
        return {f"rope.{key}": value for key, value in keys.items()}

    def tensors(self, head_dim: int) -> dict[str, np.ndarray]:
        if self.type == "llama3":
            return {"rope_freqs.weight": self._llama3_factors(self.dims(head_dim))}
        if self.type == "proportional":
            turning = np.arange(head_dim // 2) < int(head_dim * min(self.share, 1) / 2)
            return {"rope_freqs.weight": np.where(turning, 1, 1e30)}
        if self.type in ("longrope", "su"):
            return {
                f"rope_factors_{kind}.weight": self._numbers(f"{kind}_factor") for kind in ("long", "short")
            }
        return {}

    @property
    def original_context(self) -> int:
        return math.ceil(self.positive("original_max_position_embeddings", self.context))

    def _yarn_keys(self) -> dict[str, Any]:
        """llama.cpp always applies YaRN's usual magnitude, so any other is written as a multiple of that."""
        factor, given = self.positive("factor"), self.given
        keys: dict[str, Any] = {"scaling.original_context_length": self.original_context}
        keys |= {f"scaling.yarn_{key}": given.metadata[key] for key in ("truncate",) if key in given.metadata}
        keys |= {
            f"scaling.yarn_{key}": self.positive(key)
            for key in ("beta_fast", "beta_slow")
            if key in given.metadata
        }
        magnitude = usual = yarn_magnitude(factor)
        if given.metadata.get("mscale") and given.metadata.get("mscale_all_dim"):
            magnitude = yarn_magnitude(factor, self.positive("mscale")) / yarn_magnitude(
                factor, self.positive("mscale_all_dim")
            )
        magnitude = self.positive("attention_factor", magnitude)
        return keys if magnitude == usual else keys | {"scaling.attn_factor": magnitude / usual}

    def _llama3_factors(self, dims: int) -> np.ndarray:
        """The divisor of each frequency: 1 for fast ones, `factor` for slow ones, a blend between."""
        factor, low, high = map(self.positive, ("factor", "low_freq_factor", "high_freq_factor"))
        if high <= low:
            raise ValueError(f"{self.given.path}: llama3 rope needs high_freq_factor over low")
        frequencies = self.base ** -(np.arange(0, dims, 2) / dims)
        turns = self.given.setting("original_max_position_embeddings", int) * frequencies / (2 * np.pi)
        unscaled_share = np.clip((turns - low) / (high - low), 0, 1)
        return 1 / (unscaled_share + (1 - unscaled_share) / factor)

    def _numbers(self, key: str) -> np.ndarray:
        values = self.given.metadata.get(key)
        if not isinstance(values, list) or not all(type(value) in (int, float) for value in values):
            raise ValueError(f"{self.given.path}: the rope setting {key} should be a list of numbers")
        return np.array(values, float)


def sizes(config: ModelFile, rope: RopeSettings) -> Written:
    """What every family has."""
    if (layers := config.setting("num_hidden_layers", int)) > _MOST_LAYERS:
        raise ValueError(f"{config.path} claims {layers:,} layers, over the limit of {_MOST_LAYERS:,}")
    width, heads = config.setting("hidden_size", int), config.setting("num_attention_heads", int)
    head_dim = checked_head_dim(config, config.setting("head_dim", int, width // max(heads, 1)))
    keys: Written = {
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
    return keys | rope.keys(head_dim)


def checked_head_dim(config: ModelFile, head_dim: int) -> int:
    if not 0 < head_dim <= _MOST_HEAD_DIM:
        raise ValueError(f"{config.path}: the head size should be from 1 to {_MOST_HEAD_DIM}, got {head_dim}")
    return head_dim


def layers_of_type(config: ModelFile, wanted: str, usual: Sequence[bool]) -> np.ndarray:
    layers = config.setting("num_hidden_layers", int)
    types = config.metadata.get("layer_types")
    if types is None:
        return np.array(usual, bool)
    if not isinstance(types, list) or len(types) != layers:
        raise ValueError(f"{config.path}: layer_types should name the type of each of {layers} layers")
    if others := [kind for kind in types if kind not in (wanted, "full_attention")]:
        raise ValueError(f"{config.path}: the layer type {shown(others[0])} is not supported")
    return np.array([kind == wanted for kind in types], bool)


def periodic_layers(config: ModelFile, key: str, period: int) -> tuple[bool, ...]:
    """All layers but every nth, where `key` may give another n than `period`."""
    layers = config.setting("num_hidden_layers", int)
    return all_but_every(max(config.setting(key, int, period), 1), layers)


def window(config: ModelFile, rope: RopeSettings) -> Written:
    size = config.setting("sliding_window", int, rope.context)
    return {"attention.sliding_window": size} if size < rope.context else {}


def optional_window(config: ModelFile, rope: RopeSettings, first: int | None = None) -> Written:
    """A window that config.json switches on, from the layer `first` or from the one that it names."""
    if not config.setting("use_sliding_window", bool, False) or not window(config, rope):
        return {}
    start = config.setting("max_window_layers", int, 28) if first is None else first
    usual = [index >= start for index in range(config.setting("num_hidden_layers", int))]
    slides = layers_of_type(config, "sliding_attention", usual)
    return window(config, rope) | {"attention.sliding_window_pattern": slides}


def experts(config: ModelFile) -> Written:
    def either(name: str, other: str) -> int:
        return config.setting(name if name in config.metadata else other, int)

    keys = {
        "expert_count": either("num_local_experts", "num_experts"),
        "expert_used_count": either("top_k_experts", "num_experts_per_tok"),
        "expert_feed_forward_length": either("moe_intermediate_size", "intermediate_size"),
    }
    shared = config.setting("shared_expert_intermediate_size", int, 0)
    return keys | {"expert_shared_feed_forward_length": shared} if shared else keys
