"""From a file's keys to a Config."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tljax.llm.files.inventory import check_tensors, read_factors
from tljax.llm.files.keys import Keys
from tljax.llm.files.model_file import HAS_TOWER, OWN_YARN_BETAS, ModelFile, shown
from tljax.llm.model.architectures import ARCHITECTURES
from tljax.llm.model.config import Config, Mixture, Origin, Recurrence, Window
from tljax.llm.model.rope import LongRope, Yarn, yarn_magnitude

Changes = dict[str, Any]

# The architectures in which llama.cpp applies YaRN's betas and log multiplier.
READS_YARN_KEYS = ("mistral3",)
_GEMMA3_27B_LAYERS = 62


def read_config(file: ModelFile) -> Config:
    keys = Keys(file)
    config = _common(keys)
    for group in (_rope_scaling, *(_GROUPS[name] for name in ARCHITECTURES[keys.architecture].settings)):
        config = replace(config, **group(keys, config))
    _check_heads(keys, config)
    keys.refuse_unread()
    check_tensors(file, config)
    return config


def _common(keys: Keys) -> Config:
    file, architecture = keys.file, ARCHITECTURES[keys.architecture]
    embedding = file.tensors.get("token_embd.weight")
    if embedding is None:
        raise ValueError(f"{file.path} lacks the tensor token_embd.weight")
    # Blocks that predict further tokens come last. They serve only to draft, so they are skipped.
    layers = keys.positive("block_count", int) - keys.optional("nextn_predict_layers", int)
    if not 0 < layers <= len(file.tensors):
        raise ValueError(f"{file.path} claims {layers:,} layers but holds {len(file.tensors)} tensors")
    width, heads = keys.positive("embedding_length", int), keys.positive("attention.head_count", int)
    head_dim = keys.positive("attention.key_length", int, width // heads)
    kv_heads = keys.by_layer("attention.head_count_kv", layers, default=heads)
    expert_width = (
        keys.optional("expert_feed_forward_length", int) if "experts" in architecture.settings else 0
    )
    ffn_widths = keys.by_layer("feed_forward_length", layers, default=expert_width or None)
    rope_dims = keys.positive("rope.dimension_count", int, head_dim)
    return Config(
        architecture=keys.architecture,
        vocab_size=keys.positive("vocab_size", int, embedding.shape[0]),
        width=width,
        ffn_width=max(ffn_widths),
        layers=layers,
        heads=heads,
        kv_heads=max(kv_heads),
        head_dim=head_dim,
        context_length=keys.positive("context_length", int),
        norm_eps=keys.positive("attention.layer_norm_rms_epsilon", float),
        rope_base=keys.positive("rope.freq_base", float, 10000.0),
        rope_interleaved=architecture.rope_interleaved,
        rope_dims=None if rope_dims == head_dim else rope_dims,
        layer_kv_heads=kv_heads if len(set(kv_heads)) > 1 else None,
        layer_ffn_widths=ffn_widths if len(set(ffn_widths)) > 1 else None,
        origin=Origin(file.origin(), file.setting(HAS_TOWER, bool) if HAS_TOWER in file.metadata else None),
    )


def _check_heads(keys: Keys, config: Config) -> None:
    for kv_heads in config.layer_kv_heads or [config.kv_heads]:
        if config.heads % kv_heads or config.head_dim % 2 or (config.window and config.window.head_dim % 2):
            raise keys.refuse(
                f"attention with {config.heads} heads of size {config.head_dim} on {kv_heads} key heads",
                "the size must be even and the heads a multiple of the key heads",
            )
    if (size := keys.get("attention.value_length", int, config.width // config.heads)) != config.head_dim:
        raise keys.refuse(f"attention.value_length = {size} with heads of size {config.head_dim}")
    smallest = min(config.head_dim, (config.window and config.window.head_dim) or config.head_dim)
    if config.rope_dims and (config.rope_dims % 2 or config.rope_dims > smallest):
        raise keys.refuse(f"rope.dimension_count = {config.rope_dims} with heads of size {smallest}")


def _rope_scaling(keys: Keys, config: Config) -> Changes:
    kind = keys.get("rope.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn") and not (kind == "longrope" and _has_long_rope(keys)):
        raise keys.refuse(f"rope scaling {shown(kind)}", "linear, YaRN, Llama 3's and Phi-3's LongRoPE are")
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0.0))
    if not 0 <= factor < math.inf:
        raise keys.refuse(f"the rope scaling factor {factor}")
    factor = factor if factor and kind in ("linear", "yarn") else 1.0
    magnitude, yarn = keys.positive("rope.scaling.attn_factor", float, 1.0), None
    if kind == "yarn":
        if config.rope_base <= 1:
            raise keys.invalid("rope.freq_base", f"should be above 1 for YaRN, got {config.rope_base}")
        fast, slow = (
            keys.positive(f"rope.scaling.yarn_beta_{end}", float, usual)
            for end, usual in (("fast", 32.0), ("slow", 1.0))
        )
        rate = keys.optional("rope.scaling.yarn_log_multiplier", float)
        if keys.architecture not in READS_YARN_KEYS:
            rate = 0.0
            if not keys.file.setting(OWN_YARN_BETAS, bool, False):
                fast, slow = 32.0, 1.0
        yarn = Yarn(_original_context(keys, config), fast, slow)
        magnitude *= yarn_magnitude(factor) / yarn_magnitude(factor, rate)
    return {"rope_scale": 1 / factor, "rope_magnitude": magnitude, "yarn": yarn}


def _original_context(keys: Keys, config: Config) -> int:
    return keys.positive("rope.scaling.original_context_length", int, config.context_length)


def _has_long_rope(keys: Keys) -> bool:
    return "rope_factors_long.weight" in keys.file.tensors


def _long_rope(keys: Keys, config: Config) -> Changes:
    if not _has_long_rope(keys):
        return {}
    short, long = (
        read_factors(keys.file, f"rope_factors_{kind}.weight", config) for kind in ("short", "long")
    )
    return {"long_rope": LongRope(_original_context(keys, config), short, long)}


def _all_but_every(period: int, layers: int) -> tuple[bool, ...]:
    return tuple(not period or (index + 1) % period > 0 for index in range(layers))


def _sliding(keys: Keys, config: Config, period: int) -> Window | None:
    """Unless the file says which, all layers slide but every `period`th."""
    size, name = keys.optional("attention.sliding_window", int), "attention.sliding_window_pattern"
    if keys.is_array(name):
        layers = tuple(map(bool, keys.by_layer(name, config.layers, least=0)))
    else:
        layers = _all_but_every(keys.optional(name, int) or period, config.layers)
    return Window(min(size, config.context_length), layers) if size and any(layers) else None


def _window(keys: Keys, config: Config) -> Changes:
    window = _sliding(keys, config, 0)
    return {"window": window if window and window.size < config.context_length else None}


def _gemma(keys: Keys, config: Config) -> Changes:
    window, base = _sliding(keys, config, 6), keys.positive("rope.freq_base_swa", float, 10000.0)
    return {
        "window": window and window._replace(rope_base=base),
        "embedding_scale": config.width**0.5,
        "logit_softcap": keys.optional("final_logit_softcapping", float) or None,
    }


def gemma3_query_size(layers: int, width: int, heads: int, head_dim: int) -> int:
    """Scores are divided by its square root. No key holds it, so llama.cpp tells the 27B by its depth."""
    return width // heads if layers == _GEMMA3_27B_LAYERS else head_dim


def _gemma3(keys: Keys, config: Config) -> Changes:
    size = gemma3_query_size(config.layers, config.width, config.heads, config.head_dim)
    return _gemma(keys, config) | {"attention_scale": max(size, 1) ** -0.5}


def _gemma4(keys: Keys, config: Config) -> Changes:
    changes, shared = _gemma(keys, config), keys.optional("attention.shared_kv_layers", int)
    head_dim = keys.positive("attention.key_length_swa", int, config.head_dim)
    for name, usual in (
        ("attention.value_length_swa", head_dim),
        ("rope.dimension_count_swa", config.rope_dims or head_dim),
    ):
        if (size := keys.get(name, int, usual)) != usual:
            raise keys.refuse(f"{name} = {size} with sliding heads of size {head_dim}")
    window = changes["window"] and changes["window"]._replace(head_dim=head_dim)
    slides = window.layers if window else (False,) * config.layers
    if shared >= config.layers or set(slides[: config.layers - shared]) != set(slides):
        raise keys.invalid("attention.shared_kv_layers", f"= {shared} leaves a layer with no keys to share")
    return changes | {
        "window": window,
        "attention_scale": 1.0,
        "shared_kv_layers": shared,
        "per_layer_width": keys.optional("embedding_length_per_layer_input", int),
    }


def _experts(keys: Keys, config: Config) -> Changes:
    if not (count := keys.optional("expert_count", int)):
        return {}
    if (used := keys.positive("expert_used_count", int)) > count:
        raise keys.invalid("expert_used_count", f"is {used}, but there are only {count} experts")
    width = keys.positive("expert_feed_forward_length", int, config.ffn_width)
    return {"experts": Mixture(count, used, width, keys.optional("expert_shared_feed_forward_length", int))}


def _recurrence(keys: Keys, config: Config) -> Changes:
    layers = _all_but_every(keys.positive("full_attention_interval", int, 4), config.layers)
    if keys.is_array("attention.recurrent_layers"):
        layers = tuple(map(bool, keys.by_layer("attention.recurrent_layers", config.layers, least=0)))
    names = ("group_count", "time_step_rank", "state_size", "conv_kernel", "inner_size")
    key_heads, value_heads, dim, kernel_size, inner = (keys.positive(f"ssm.{name}", int) for name in names)
    if value_heads % key_heads or inner != value_heads * dim:
        raise keys.refuse(
            f"a recurrent layer of {key_heads} key heads of size {dim} and {value_heads} value heads of size "
            f"{inner / value_heads:g}",
            "the sizes must be equal and the value heads a multiple of the key heads",
        )
    return {"recurrence": Recurrence(layers, key_heads, value_heads, dim, kernel_size)}


def _scales(keys: Keys, config: Config) -> Changes:
    if not keys.get("rope.scaling.finetuned", bool, True):  # Granite's switch for rope as a whole.
        raise keys.refuse("a Granite model without rope")
    # Granite 4 writes these even where no layer uses them. Any tensors of such layers are refused.
    for name in [name for name in keys.unread if name.startswith("ssm.")]:
        del keys.unread[name]
    if not keys.file.metadata.get(f"{keys.architecture}.expert_count"):
        keys.unread.pop("expert_shared_feed_forward_length", None)
    return {
        "embedding_scale": keys.optional("embedding_scale", float) or 1.0,
        "residual_scale": keys.optional("residual_scale", float) or 1.0,
        "attention_scale": keys.optional("attention.scale", float) or None,
        "logit_scale": 1 / (keys.optional("logit_scale", float) or 1.0),
    }


def _query_growth(keys: Keys, config: Config) -> Changes:
    rate = keys.optional("attention.temperature_scale", float)
    return {"query_growth": (rate, _original_context(keys, config))} if rate else {}


def _rope_pattern(keys: Keys, config: Config) -> Changes:
    name = "attention.rope_pattern"
    if keys.is_array(name) and keys.by_layer(name, config.layers, least=0) != _all_but_every(
        4, config.layers
    ):
        raise keys.refuse(f"{name} other than every fourth layer without rope")
    return {}


def _image_rope(keys: Keys, config: Config) -> Changes:
    """A text token has one position on all of an image's axes, so their shares of a head do not matter."""
    for name in ("rope.dimension_sections", "n_deepstack_layers"):
        keys.unread.pop(name, None)
    return {}


_GROUPS: dict[str, Callable[[Keys, Config], Changes]] = {
    "experts": _experts,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "image rope": _image_rope,
    "long rope": _long_rope,
    "query growth": _query_growth,
    "recurrence": _recurrence,
    "rope pattern": _rope_pattern,
    "scales": _scales,
    "window": _window,
}
