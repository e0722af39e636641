"""What every model source opens as: metadata, and tensors that are read on demand."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from tljax.quant.formats import lookup

T = TypeVar("T", int, float, str, bool)

FLOAT_DTYPES = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": np.dtype(jnp.bfloat16)}
# Keys that a converted checkpoint gets beside the architecture's. llama.cpp reads none of them.
REPOSITORY = "general.source.huggingface.repository"
HAS_TOWER = "general.has_vision_tower"
OWN_YARN_BETAS = "tljax.applies_yarn_betas"  # even where llama.cpp ignores them
_HUB = "https://huggingface.co/"
_KINDS: dict[type, tuple[str, tuple[type, ...]]] = {
    int: ("an integer", (int,)),
    float: ("a number", (int, float)),
    str: ("a string", (str,)),
    bool: ("true or false", (bool,)),
}


@dataclass(frozen=True)
class Tensor:
    """A tensor under its GGUF name. `read()` returns ggml's bytes as a fresh, flat uint8 array."""

    name: str
    type: str
    shape: tuple[int, ...]  # NumPy's order; ggml lists the same sizes in reverse
    read: Callable[[], np.ndarray] = field(repr=False, compare=False)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * lookup(self.type).row_bytes(self.shape[-1])

    @classmethod
    def from_array(cls, name: str, array: Any) -> "Tensor":
        """Wrap a float32, float16 or bfloat16 array."""
        values = np.ascontiguousarray(array)
        for type_name, dtype in FLOAT_DTYPES.items():
            if values.dtype == dtype:
                return cls(name, type_name, values.shape, lambda: values.flatten().view(np.uint8))
        raise TypeError(f"tensor {name} is {values.dtype}; expected float32, float16 or bfloat16")

    def to_array(self) -> np.ndarray:
        """The values of an F32, F16 or BF16 tensor, as float32."""
        if self.type not in FLOAT_DTYPES:
            raise ValueError(f"tensor {self.name} is {self.type}; expected F32, F16 or BF16")
        return self.read().view(FLOAT_DTYPES[self.type]).reshape(self.shape).astype(np.float32, copy=False)


def transposed(tensor: Tensor) -> Tensor:
    """A matrix of floats, or each of a stack."""
    *stack, n, k = tensor.shape

    def read() -> np.ndarray:
        values = tensor.read().view(f"u{FLOAT_DTYPES[tensor.type].itemsize}").reshape(tensor.shape)
        return values.swapaxes(-1, -2).flatten().view(np.uint8)

    return replace(tensor, shape=(*stack, k, n), read=read)


@dataclass(frozen=True)
class ModelFile:
    """Metadata and tensors by their GGUF names.

    In `metadata`, uint32 is `int`, float32 is `float`, other numbers are NumPy scalars, arrays of
    numbers are NumPy arrays and arrays of strings are lists, so writing it back keeps every type.
    """

    path: Path
    metadata: dict[str, Any] = field(repr=False)
    tensors: dict[str, Tensor] = field(repr=False)

    def setting(self, key: str, kind: type[T], default: T | None = None) -> T:
        """The value of `key` as a Python `kind`. Without a default the key must be present."""
        value = self.metadata.get(key, default)
        if value is None:
            raise ValueError(f"{self.path} lacks the setting {key}")
        if isinstance(value, np.generic):
            value = value.item()
        description, accepted = _KINDS[kind]
        if type(value) not in accepted:
            raise ValueError(f"{self.path}: {key} should be {description}, got {type(value).__name__}")
        return kind(value)

    def origin(self) -> str:
        """The model's hub id or folder, as transformers would load it, or else the file's name."""
        if REPOSITORY in self.metadata:  # It is empty in a merged model, which no repository holds.
            return self.setting(REPOSITORY, str) or self.path.name
        if self.path.is_dir():
            return str(self.path.resolve())
        url = self.setting("general.source.repo_url", str, "")
        # A base model may be the one that was converted, or its parent. The names tell which.
        base = self.setting("general.base_model.0.repo_url", str, "")
        if _letters(base.rpartition("/")[2]) == _letters(self.setting("general.name", str, "")):
            url = url or base
        return url.removeprefix(_HUB) if url.startswith(_HUB) else self.path.name


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def shown(text: object) -> str:
    """Text from a file, made safe for a one-line message."""
    quoted = repr(text)
    return quoted if len(quoted) <= 80 else quoted[:77] + "..."
