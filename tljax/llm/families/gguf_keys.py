"""A GGUF's settings as a `Config`. Each key is either read or refused.

The functions that give `Changes` read groups of keys that several families have.
"""

import math
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from tljax.llm.files.model_file import OWN_YARN_BETAS, ModelFile, T, shown
from tljax.llm.model.config import Config, Mixture, Routing, Window
from tljax.llm.model.rope import Yarn, yarn_magnitude

Number = TypeVar("Number", int, float)
Changes = dict[str, Any]  # new values for fields of the Config

POOLING_TYPES = {"mean": 1, "cls": 2, "last": 3}
_RANK = 4
# Settings that cannot change the result of a model that passes the other checks.
_WITHOUT_EFFECT = {
    "attention.layer_norm_epsilon",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    # Converters fill it from two settings of different meanings, and llama.cpp ignores it.
    "rope.scaling.yarn_attn_factor",
    "tensor_data_layout",
}
# Settings of which only one value is implemented.
_FIXED = {
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_group_count": 0,
    "expert_group_used_count": 0,
    "expert_gating_func": 1,  # softmax
    "norm_top_k_prob": True,  # Ollama's
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.sliding_window": 0,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_truncate": True,
}


class Keys:
    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self.architecture = file.setting("general.architecture", str)
        self.read_tensors: set[str] = set()  # those that hold settings, not weights
        prefix = f"{self.architecture}."
        self.unread = {
            key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)
        }

    def refuse(self, what: str, hint: str = "") -> ValueError:
        return ValueError(f"{self.file.path}: {what} is not supported{'; ' + hint if hint else ''}")

    def invalid(self, name: str, fault: str) -> ValueError:
        return ValueError(f"{self.file.path}: {self.architecture}.{name} {fault}")

    def is_array(self, name: str) -> bool:
        return isinstance(self.file.metadata.get(f"{self.architecture}.{name}"), np.ndarray)

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        key = f"{self.architecture}.{name}"
        self.unread.pop(name, None)
        if not self.is_array(name):
            return self.file.setting(key, kind, default)
        if np.unique(self.file.metadata[key]).size != 1:
            raise self.refuse(f"{key} with a value for each layer")
        return replace(self.file, metadata={key: self.file.metadata[key][0]}).setting(key, kind)

    def positive(self, name: str, kind: type[Number], default: Number | None = None) -> Number:
        value = self.get(name, kind, default)
        if not 0 < value < math.inf:
            raise self.invalid(name, f"should be positive, got {value}")
        return value

    def optional(self, name: str, kind: type[Number]) -> Number:
        """A positive number, or 0 where the key is absent or 0."""
        return self.positive(name, kind) if self.get(name, kind, kind(0)) else kind(0)

    def by_layer(self, name: str, layers: int, least: int = 1, default: int | None = None) -> tuple[int, ...]:
        """An integer for each layer, from an array or from one value for all."""
        if not self.is_array(name):
            return (self.positive(name, int, default),) * layers
        values = self.unread.pop(name)
        if values.dtype.kind not in "biu" or len(values) < layers or values[:layers].min() < least:
            raise self.invalid(
                name, f"should hold an integer of at least {least} for each of {layers} layers"
            )
        return tuple(map(int, values[:layers]))

    def factors(self, name: str, config: Config) -> tuple[float, ...]:
        """A divisor for each of rope's frequencies, which a tensor holds."""
        if (tensor := self.file.tensors.get(name)) is None:
            raise ValueError(f"{self.file.path} lacks the tensor {name}")
        if tensor.shape != (shape := ((config.rope_dims or config.head_dim) // 2,)):
            raise ValueError(
                f"{self.file.path}: {name} has the shape {tensor.shape}, but the settings imply {shape}"
            )
        if not ((factors := tensor.to_array()) > 0).all():
            raise ValueError(f"{self.file.path}: {name} should hold positive factors")
        self.read_tensors.add(name)
        return tuple(factors.tolist())

    def refuse_unread(self) -> None:
        for name, value in self.unread.items():
            is_fixed = name in _FIXED and np.isscalar(value) and value == _FIXED[name]
            if not is_fixed and name not in _WITHOUT_EFFECT:
                stated = f" = {shown(np.asarray(value).item())}" if np.isscalar(value) else ""
                raise self.refuse(f"the setting {shown(f'{self.architecture}.{name}')}{stated}")
        # The one family of keys outside the architecture's own that changes how weights are applied.
        if any(key.startswith("prism.hadamard.") for key in self.file.metadata):
            raise self.refuse("a model with Hadamard-rotated weights")


def sizes(keys: Keys, eps_key: str, least: int, **given: Any) -> Config:
    """What every family has. A layer has at `least` so many key heads and hidden units."""
    file = keys.file
    embedding = file.tensors.get("token_embd.weight")
    if embedding is None:
        raise ValueError(f"{file.path} lacks the tensor token_embd.weight")
    # Blocks that predict further tokens come last. They serve only to draft, so they are skipped.
    layers = keys.positive("block_count", int) - keys.optional("nextn_predict_layers", int)
    if not 0 < layers <= len(file.tensors):
        raise ValueError(f"{file.path} claims {layers:,} layers but holds {len(file.tensors)} tensors")
    width, heads = keys.positive("embedding_length", int), keys.positive("attention.head_count", int)
    head_dim = keys.positive("attention.key_length", int, width // heads)
    kv_heads = keys.by_layer("attention.head_count_kv", layers, least, heads)
    expert_width = file.setting(f"{keys.architecture}.expert_feed_forward_length", int, 0)
    ffn_widths = keys.by_layer("feed_forward_length", layers, least, expert_width or None)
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
        norm_eps=keys.positive(eps_key, float),
        pooling=_pooling(keys),
        rope_base=keys.positive("rope.freq_base", float, 10000.0),
        rope_dims=None if rope_dims == head_dim else rope_dims,
        layer_kv_heads=kv_heads if len(set(kv_heads)) > 1 else None,
        layer_ffn_widths=ffn_widths if len(set(ffn_widths)) > 1 else None,
        **given,
    )


def _pooling(keys: Keys) -> str | None:
    names = {0: None} | {number: name for name, number in POOLING_TYPES.items()}
    if (number := keys.get("pooling_type", int, 0)) not in names:
        what = "a reranker (pooling_type = 4)" if number == _RANK else f"pooling_type = {number}"
        raise keys.refuse(what, "mean, CLS and last-token pooling are")
    return names[number]


def encoder(keys: Keys) -> Changes:
    if keys.get("attention.causal", bool, False):
        raise keys.refuse(f"{keys.architecture} with attention.causal = True")
    return {"causal": False}


def check_heads(keys: Keys, config: Config) -> None:
    for kv_heads in filter(None, config.layer_kv_heads or [config.kv_heads]):
        if config.heads % kv_heads or config.head_dim % 2 or (config.window and config.window.head_dim % 2):
            raise keys.refuse(
                f"attention with {config.heads} heads of size {config.head_dim} on {kv_heads} key heads",
                "the size must be even and the heads a multiple of the key heads",
            )
    cached = config.latent.rank if config.latent else config.head_dim
    if (size := keys.get("attention.value_length", int, config.width // config.heads)) != cached:
        raise keys.refuse(f"attention.value_length = {size} with heads of size {cached}")
    smallest = min(config.head_dim, (config.window and config.window.head_dim) or config.head_dim)
    if config.rope_dims and (config.rope_dims % 2 or config.rope_dims > smallest):
        raise keys.refuse(f"rope.dimension_count = {config.rope_dims} with heads of size {smallest}")


def rope_scaling(keys: Keys, config: Config, reads_yarn_keys: bool) -> Changes:
    kind = keys.get("rope.scaling.type", str, "linear")
    if kind not in ("none", "linear", "yarn") and not (
        kind == "longrope" and "rope_factors_long.weight" in keys.file.tensors
    ):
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
        if not reads_yarn_keys:
            rate = 0.0
            if not keys.file.setting(OWN_YARN_BETAS, bool, False):
                fast, slow = 32.0, 1.0
        yarn = Yarn(original_context(keys, config), fast, slow)
        magnitude *= yarn_magnitude(factor) / yarn_magnitude(factor, rate)
    return {"rope_scale": 1 / factor, "rope_magnitude": magnitude, "yarn": yarn}


def rope_factors(keys: Keys, config: Config) -> Changes:
    name = "rope_freqs.weight"
    return {"rope_factors": keys.factors(name, config)} if name in keys.file.tensors else {}


def original_context(keys: Keys, config: Config) -> int:
    return keys.positive("rope.scaling.original_context_length", int, config.context_length)


def all_but_every(period: int, layers: int) -> tuple[bool, ...]:
    return tuple(not period or (index + 1) % period > 0 for index in range(layers))


def sliding(keys: Keys, config: Config, period: int, size: int = 0) -> Window | None:
    """Unless the file says which, all layers slide but every `period`th."""
    size, name = keys.optional("attention.sliding_window", int) or size, "attention.sliding_window_pattern"
    if keys.is_array(name):
        layers = tuple(map(bool, keys.by_layer(name, config.layers, least=0)))
    else:
        layers = all_but_every(keys.optional(name, int) or period, config.layers)
    return Window(min(size, config.context_length), layers) if size and any(layers) else None


def window(keys: Keys, config: Config) -> Changes:
    found = sliding(keys, config, 0)
    return {"window": found if found and found.size < config.context_length else None}


def experts(keys: Keys, config: Config) -> Changes:
    if not (count := keys.optional("expert_count", int)):
        return {}
    if (used := keys.positive("expert_used_count", int)) > count:
        raise keys.invalid("expert_used_count", f"is {used}, but there are only {count} experts")
    width = keys.positive("expert_feed_forward_length", int, config.ffn_width)
    return {"experts": Mixture(count, used, width, keys.optional("expert_shared_feed_forward_length", int))}


def routing(keys: Keys, config: Config, usual: Routing) -> Changes:
    """`experts`, with a router that the file describes. `usual` has llama.cpp's values for absent keys."""
    dense_layers = keys.optional("leading_dense_block_count", int)
    if (gating := keys.optional("expert_gating_func", int)) not in (0, 1, 2):
        raise keys.refuse(f"expert_gating_func = {gating}", "softmax and sigmoid are")
    how = usual._replace(
        sigmoid=gating == 2 if gating else usual.sigmoid,
        normalized=keys.get("expert_weights_norm", bool, usual.normalized),
        scale=keys.optional("expert_weights_scale", float) or usual.scale,
        groups=keys.optional("expert_group_count", int) or 1,
        used_groups=keys.optional("expert_group_used_count", int) or 1,
    )
    if not (changes := experts(keys, config)):
        return {}
    count, used, *_ = changes["experts"]
    size, rest = divmod(count, how.groups)
    if how.groups > 1 and (rest or size < how.group_by or not used <= how.used_groups * size <= count):
        raise keys.refuse(f"choosing {used} of {count} experts in {how.used_groups} of {how.groups} groups")
    return changes | {"routing": how, "dense_layers": dense_layers}
