"""Adapters as the GGUF files that llama.cpp takes with --lora."""

import math
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np

from tljax.llm.files import ModelFile, Tensor, read_gguf, write_gguf
from tljax.llm.files.model_file import FLOAT_DTYPES, shown
from tljax.llm.files.peft import EMBEDDING, HEAD, PeftFolder, check_finite, check_savable, peft_folder
from tljax.llm.files.peft_layout import is_unused
from tljax.llm.model.adapter import Adapter, LowRank, Targets, check_adapter
from tljax.llm.model.config import Config
from tljax.llm.model.forward import Model, targets_of
from tljax.quant import QTensor, dequantize

VERSION = 1
_VERSION_KEY = "tljax.adapter.version"
_FACTOR_NAME = re.compile(r"(.+)\.weight\.lora_[ab]")


def save(path: str | os.PathLike[str], adapter: Adapter, model: Model) -> None:
    """Write an adapter for `model` as a GGUF file, which appears only when it is whole.

    It replaces an earlier adapter at `path`, as a training loop needs, and refuses any other kind of file.
    """
    check_adapter(adapter, targets_of(model))
    write_adapter(Path(path).expanduser(), adapter, model.config.architecture)


def write_adapter(path: Path, adapter: Adapter, architecture: str) -> None:
    check_savable(adapter)
    # The file has one alpha. Where that cannot serve, an alpha of 0 means a scale of 1, and b takes the rest.
    alphas = {update.scale * update.b.shape[-1] for update in adapter.values()}
    alpha = float(alphas.pop()) if len(alphas) == 1 else 0.0
    tensors = []
    for name, update in sorted(adapter.items()):
        a, b = (np.asarray(factor, np.float32) for factor in (update.a, update.b))
        tensors += [
            Tensor.from_array(f"{name}.weight.lora_a", _flip_embedding(name, a)),
            Tensor.from_array(f"{name}.weight.lora_b", b if alpha else b * np.float32(update.scale)),
        ]
    metadata = {
        "general.architecture": architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": alpha,
        _VERSION_KEY: VERSION,
    }
    write_gguf(path, metadata, tensors)


def load(path: str | os.PathLike[str], model: Model) -> dict[str, LowRank]:
    """Read a GGUF adapter or a PEFT folder, and check that it fits `model`."""
    tables = {
        name: Tensor(name, table.type, table.shape, table.to_bytes)
        for name, table in ((EMBEDDING, model.embedding), (HEAD, model.head))
        if table is not None
    }
    return jax.device_put(read_adapter(path, model.config, targets_of(model), tables))


def read_adapter(
    path: str | os.PathLike[str], config: Config, targets: Targets, base: Mapping[str, Tensor]
) -> dict[str, LowRank]:
    """As NumPy arrays. `base` has the model's embedding and head, of which a PEFT folder may hold copies."""
    path = Path(path).expanduser()
    if folder := peft_folder(path):
        return PeftFolder(folder).adapter(config, targets, base)
    file = read_gguf(path)
    _check_kind(file, config.architecture)
    alpha = file.setting("adapter.lora.alpha", float, 0.0)
    if not math.isfinite(alpha):
        raise ValueError(f"{path} has an alpha of {alpha}")
    try:
        names = [name for name in _updated_weights(file) if not is_unused(name, config)]
        adapter = {name: _read_update(file, name, alpha) for name in names}
        check_finite(adapter)
        check_adapter(adapter, targets)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return adapter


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
    norms = [name for name in file.tensors if name.endswith("_norm.weight")]
    for tensor in (tensor for name, tensor in file.tensors.items() if name not in norms):
        match = _FACTOR_NAME.fullmatch(tensor.name)
        if match is None or len(tensor.shape) not in (2, 3) or 0 in tensor.shape:
            raise ValueError(f"the tensor {shown(tensor.name)} is not a matrix NAME.weight.lora_a or lora_b")
        names.add(match[1])
    if not names:
        raise ValueError("the adapter holds no tensors to apply")
    if norms:
        warnings.warn(
            f"{file.path}: skipped its norms ({len(norms)}, such as {shown(norms[0])}), as llama.cpp does",
            stacklevel=1,
        )
    return sorted(names)


def _read_update(file: ModelFile, name: str, alpha: float) -> LowRank:
    a, b = (_read_factor(file, f"{name}.weight.lora_{factor}") for factor in "ab")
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
