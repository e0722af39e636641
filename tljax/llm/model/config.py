"""A model's sizes and settings, checked against everything that its file holds."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from tljax.llm.files import ModelFile
from tljax.llm.files.model_file import FLOAT_DTYPES, T, shown

__all__ = ["Config"]

Number = TypeVar("Number", int, float)
Shapes = dict[str, tuple[int, ...]]


class _Architecture(NamedTuple):
    rope_interleaved: bool  # rope pairs 2i with 2i + 1, rather than i with i + head_dim / 2
    rope_factors: bool  # may have rope_freqs.weight
    head_norms: bool  # has an RMS norm on each head of q and k


_ARCHITECTURES = {
    "llama": _Architecture(rope_interleaved=True, rope_factors=True, head_norms=False),
    "qwen2": _Architecture(rope_interleaved=False, rope_factors=False, head_norms=False),
    "qwen3": _Architecture(rope_interleaved=False, rope_factors=False, head_norms=True),
}
# Settings that cannot change the result of a model that passes the other checks.
_WITHOUT_EFFECT = {
    "attention.layer_norm_epsilon",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "tensor_data_layout",
}
# Settings of which only the value that switches them off is implemented.
_SWITCHED_OFF = {
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_group_count": 0,
    "expert_group_used_count": 0,
    "pooling_type": 0,
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "rope.scaling.attn_factor": 1,
}


@dataclass(frozen=True)
class Config:
    architecture: str
    vocab_size: int
    width: int
    ffn_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context_length: int
    norm_eps: float = 1e-5
    rope_base: float = 10000.0
    rope_scale: float = 1.0  # positions are multiplied by it
    rope_interleaved: bool = True

    @classmethod
    def from_file(cls, file: ModelFile) -> "Config":
        """Read the settings, and refuse any setting or tensor that the model would not honour."""
        settings = _Settings(file)
        embedding = file.tensors.get("token_embd.weight")
        if embedding is None:
            raise ValueError(f"{file.path} lacks the tensor token_embd.weight")
        width, heads = (
            settings.positive("embedding_length", int),
            settings.positive("attention.head_count", int),
        )
        context = settings.positive("context_length", int)
        window = settings.get("attention.sliding_window", int, 0)
        config = cls(
            architecture=settings.architecture,
            vocab_size=settings.positive("vocab_size", int, embedding.shape[0]),
            width=width,
            ffn_width=settings.positive("feed_forward_length", int),
            layers=settings.positive("block_count", int),
            heads=heads,
            kv_heads=settings.positive("attention.head_count_kv", int, heads),
            head_dim=settings.positive("attention.key_length", int, width // heads),
            # Full attention equals sliding-window attention up to the window.
            context_length=window if 0 < window < context else context,
            norm_eps=settings.positive("attention.layer_norm_rms_epsilon", float),
            rope_base=settings.positive("rope.freq_base", float, 10000.0),
            rope_scale=_rope_scale(settings),
            rope_interleaved=_ARCHITECTURES[settings.architecture].rope_interleaved,
        )
        _check_settings(config, settings)
        _check_tensors(config, file)
        return config


class _Settings:
    """Reads the architecture's keys and remembers which, so that the rest can be refused."""

    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self.architecture = file.setting("general.architecture", str)
        if self.architecture not in _ARCHITECTURES:
            raise self.refuse(
                f"the architecture {shown(self.architecture)}",
                f"the supported ones are {', '.join(_ARCHITECTURES)}",
            )
        prefix = f"{self.architecture}."
        self.unread = {
            key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)
        }

    def refuse(self, what: str, hint: str = "") -> ValueError:
        return ValueError(f"{self.file.path}: {what} is not supported{'; ' + hint if hint else ''}")

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        key, value = f"{self.architecture}.{name}", self.unread.pop(name, None)
        if not isinstance(value, np.ndarray):
            return self.file.setting(key, kind, default)
        if np.unique(value).size != 1:
            raise self.refuse(f"{key} with a value for each layer")
        return replace(self.file, metadata={key: value[0]}).setting(key, kind)

    def positive(self, name: str, kind: type[Number], default: Number | None = None) -> Number:
        value = self.get(name, kind, default)
        if not 0 < value < math.inf:
            raise ValueError(f"{self.file.path}: {self.architecture}.{name} should be positive, got {value}")
        return value


def _rope_scale(settings: _Settings) -> float:
    kind = settings.get("rope.scaling.type", str, "linear")
    if kind not in ("none", "linear"):
        raise settings.refuse(f"rope scaling {shown(kind)}", "linear and Llama 3 scaling are")
    factor = settings.get("rope.scaling.factor", float, settings.get("rope.scale_linear", float, 0.0))
    if not 0 <= factor < math.inf:
        raise settings.refuse(f"the rope scaling factor {factor}")
    return 1 / factor if kind == "linear" and factor else 1.0


def _check_settings(config: Config, settings: _Settings) -> None:
    if config.heads % config.kv_heads or config.head_dim % 2:
        raise settings.refuse(
            f"attention with {config.heads} heads of size {config.head_dim} on {config.kv_heads} key heads",
            "the size must be even and the heads a multiple of the key heads",
        )
    for name, default in (
        ("attention.value_length", config.width // config.heads),
        ("rope.dimension_count", config.head_dim),
    ):
        if (size := settings.get(name, int, default)) != config.head_dim:
            raise settings.refuse(f"{name} = {size} with heads of size {config.head_dim}")
    for name, value in settings.unread.items():
        switched_off = name in _SWITCHED_OFF and np.isscalar(value) and value == _SWITCHED_OFF[name]
        if not switched_off and name not in _WITHOUT_EFFECT:
            stated = f" = {shown(np.asarray(value).item())}" if np.isscalar(value) else ""
            raise settings.refuse(f"the setting {shown(f'{config.architecture}.{name}')}{stated}")
    # The one family of keys outside the architecture's own that changes how weights are applied.
    if any(key.startswith("prism.hadamard.") for key in settings.file.metadata):
        raise settings.refuse("a model with Hadamard-rotated weights")


def _expected_tensors(config: Config) -> tuple[Shapes, Shapes]:
    """The shapes of the tensors that must be present, and of those that may be."""
    architecture = _ARCHITECTURES[config.architecture]
    width, ffn = config.width, config.ffn_width
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    matrices = {
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
        "ffn_gate": (ffn, width),
        "ffn_up": (ffn, width),
        "ffn_down": (width, ffn),
    }
    norms = {"attn_norm": (width,), "ffn_norm": (width,)}
    if architecture.head_norms:
        norms |= {"attn_q_norm": (config.head_dim,), "attn_k_norm": (config.head_dim,)}
    required: Shapes = {"token_embd.weight": (config.vocab_size, width), "output_norm.weight": (width,)}
    optional: Shapes = {"output.weight": (config.vocab_size, width)}
    if architecture.rope_factors:
        optional["rope_freqs.weight"] = (config.head_dim // 2,)
    for layer in range(config.layers):
        required |= {f"blk.{layer}.{stem}.weight": shape for stem, shape in {**norms, **matrices}.items()}
        optional |= {f"blk.{layer}.{stem}.bias": shape[:1] for stem, shape in matrices.items()}
    return required, optional


def _check_tensors(config: Config, file: ModelFile) -> None:
    if config.layers > len(file.tensors):
        raise ValueError(f"{file.path} claims {config.layers:,} layers but holds {len(file.tensors)} tensors")
    required, optional = _expected_tensors(config)
    for name, tensor in file.tensors.items():
        shape = required.get(name) or optional.get(name)
        if shape is None:
            raise ValueError(
                f"{file.path}: the tensor {shown(name)} is not supported in this {config.architecture} model"
            )
        if tensor.shape != shape:
            raise ValueError(
                f"{file.path}: {name} has the shape {tensor.shape}, but the settings imply {shape}"
            )
        if len(shape) == 1 and tensor.type not in FLOAT_DTYPES:
            raise ValueError(
                f"{file.path}: {name} is {tensor.type}; norms and biases must be F32, F16 or BF16"
            )
    for name in required:
        if name not in file.tensors:
            raise ValueError(f"{file.path} lacks the tensor {name}")
    if "rope_freqs.weight" in file.tensors and not (file.tensors["rope_freqs.weight"].to_array() > 0).all():
        raise ValueError(f"{file.path}: rope_freqs.weight should hold positive factors")
    tokens = file.metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list) and len(tokens) != config.vocab_size:
        raise ValueError(f"{file.path} has {len(tokens)} tokens but an embedding of {config.vocab_size} rows")
