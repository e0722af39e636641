"""The keys of a file's architecture. Each one is either read or refused."""

import math
from dataclasses import replace
from typing import TypeVar

import numpy as np

from tljax.llm.files.model_file import ModelFile, T, shown
from tljax.llm.model.architectures import ARCHITECTURES

Number = TypeVar("Number", int, float)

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
    "pooling_type": 0,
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
        if self.architecture not in ARCHITECTURES:
            raise self.refuse(
                f"the architecture {shown(self.architecture)}",
                f"the supported ones are {', '.join(ARCHITECTURES)}",
            )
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

    def refuse_unread(self) -> None:
        for name, value in self.unread.items():
            is_fixed = name in _FIXED and np.isscalar(value) and value == _FIXED[name]
            if not is_fixed and name not in _WITHOUT_EFFECT:
                stated = f" = {shown(np.asarray(value).item())}" if np.isscalar(value) else ""
                raise self.refuse(f"the setting {shown(f'{self.architecture}.{name}')}{stated}")
        # The one family of keys outside the architecture's own that changes how weights are applied.
        if any(key.startswith("prism.hadamard.") for key in self.file.metadata):
            raise self.refuse("a model with Hadamard-rotated weights")
