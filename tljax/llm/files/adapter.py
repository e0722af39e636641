"""Adapters as the GGUF files that llama.cpp takes with --lora."""

import math
import os
import re
from pathlib import Path

import jax
import numpy as np

from tljax.llm.files import ModelFile, Tensor, read_gguf, write_gguf
from tljax.llm.files.model_file import FLOAT_DTYPES, shown
from tljax.llm.model.low_rank import Adapter, LowRank, Targets, check_adapter
from tljax.llm.model.transformer import Model, targets_of
from tljax.quant import QTensor, dequantize

VERSION = 1
_VERSION_KEY = "tljax.adapter.version"
_FACTOR_NAME = re.compile(r"(.+)\.weight\.lora_[ab]")


def save(path: str | os.PathLike[str], adapter: Adapter, model: Model) -> None:
    """Write an adapter for `model` as a GGUF file, which appears only when it is whole."""
    if not adapter:
        raise ValueError("the adapter is empty, so there is nothing to save")
    check_adapter(adapter, targets_of(model))
    # The file has one alpha. Where that cannot serve, an alpha of 0 means a scale of 1, and b takes the rest.
    alphas = {update.scale * update.b.shape[-1] for update in adapter.values()}
    alpha = float(alphas.pop()) if len(alphas) == 1 else 0.0
    tensors = []
    for name, update in sorted(adapter.items()):
        a, b = (np.asarray(factor, np.float32) for factor in (update.a, update.b))
        _check_finite(name, a, b)
        tensors += [
            Tensor.from_array(f"{name}.weight.lora_a", _flip_embedding(name, a)),
            Tensor.from_array(f"{name}.weight.lora_b", b if alpha else b * np.float32(update.scale)),
        ]
    metadata = {
        "general.architecture": model.config.architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": alpha,
        _VERSION_KEY: VERSION,
    }
    write_gguf(Path(path).expanduser(), metadata, tensors)


def load(path: str | os.PathLike[str], model: Model) -> dict[str, LowRank]:
    """Read a GGUF adapter, from `save` or from llama.cpp's converter, and check that it fits `model`."""
    return read_adapter(path, model.config.architecture, targets_of(model))


def read_adapter(path: str | os.PathLike[str], architecture: str, targets: Targets) -> dict[str, LowRank]:
    path = Path(path).expanduser()
    if path.suffix == ".safetensors" or (path / "adapter_config.json").exists():
        raise ValueError(f"{path} is not a GGUF adapter: convert it with llama.cpp's convert_lora_to_gguf.py")
    file = read_gguf(path)
    _check_kind(file, architecture)
    alpha = file.setting("adapter.lora.alpha", float, 0.0)
    if not math.isfinite(alpha):
        raise ValueError(f"{path} has an alpha of {alpha}")
    try:
        adapter = {name: _read_update(file, name, alpha) for name in _updated_weights(file)}
        check_adapter(adapter, targets)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return jax.device_put(adapter)


def is_adapter(file: ModelFile) -> bool:
    return file.setting("general.type", str, "model") == "adapter"


def _check_kind(file: ModelFile, architecture: str) -> None:
    if not is_adapter(file) or file.setting("adapter.type", str, "") != "lora":
        raise ValueError(f"{file.path} is a GGUF file, but not a LoRA adapter")
    if (version := file.setting(_VERSION_KEY, int, VERSION)) > VERSION:
        raise ValueError(
            f"{file.path} is an adapter of version {version}, newer than {VERSION}: update tljax"
        )
    if "adapter.alora.invocation_tokens" in file.metadata:
        raise ValueError(f"{file.path} is an activated LoRA (aLoRA), which is not supported")
    if (own := file.setting("general.architecture", str)) != architecture:
        raise ValueError(f"{file.path} is an adapter for a {shown(own)} model, but this is {architecture!r}")


def _updated_weights(file: ModelFile) -> list[str]:
    names = set()
    for tensor in file.tensors.values():
        match = _FACTOR_NAME.fullmatch(tensor.name)
        if match is None or len(tensor.shape) not in (2, 3) or 0 in tensor.shape:
            raise ValueError(f"the tensor {shown(tensor.name)} is not a matrix NAME.weight.lora_a or lora_b")
        names.add(match[1])
    if not names:
        raise ValueError("the adapter holds no tensors")
    return sorted(names)


def _read_update(file: ModelFile, name: str, alpha: float) -> LowRank:
    a, b = (_read_factor(file, f"{name}.weight.lora_{factor}") for factor in "ab")
    _check_finite(name, a, b)
    factors = _flip_embedding(name, a), b
    return LowRank(*factors, alpha / b.shape[-1] if alpha else 1.0)  # type: ignore[arg-type]


def _read_factor(file: ModelFile, name: str) -> np.ndarray:
    if (tensor := file.tensors.get(name)) is None:
        raise ValueError(f"the adapter has half a pair: {shown(name)} is missing")
    if tensor.type in FLOAT_DTYPES:
        return tensor.to_array()
    return np.asarray(dequantize(QTensor.from_bytes(tensor.read(), tensor.type, tensor.shape)))


def _flip_embedding(name: str, a: np.ndarray) -> np.ndarray:
    """llama.cpp looks up rows of the embedding's `a`, so the file holds it as [vocab, rank]."""
    return np.ascontiguousarray(a.T) if name == "token_embd" else a


def _check_finite(name: str, *factors: np.ndarray) -> None:
    if not all(np.isfinite(factor).all() for factor in factors):
        raise ValueError(f"the adapter's {shown(name)} holds NaN or infinity")
