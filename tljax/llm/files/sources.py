"""From what a user names to an open model."""

import os
from pathlib import Path

from tljax.llm.families import FAMILIES
from tljax.llm.files import hub
from tljax.llm.files.model_file import ModelFile, shown
from tljax.llm.files.pretrained.folder import read_checkpoint
from tljax.llm.files.reader import read_gguf, shard_names


def open_model(source: str | os.PathLike[str]) -> ModelFile:
    """Open a GGUF file, a checkpoint folder, `owner/repo` or `owner/repo:Q4_K_M`. No weight is read yet."""
    path = _locate(source)
    file = _open_folder(path) if path.is_dir() else _open_gguf(path)
    kind = file.setting("general.type", str, "model")
    if kind == "adapter" or "adapter.type" in file.metadata:
        raise _adapter_given(path)
    if kind != "model":
        raise ValueError(f"{path} is of the kind {shown(kind)}, not a language model")
    if not file.tensors:
        raise ValueError(f"{path} holds no weights, only metadata such as a vocabulary")
    return file


def _locate(source: str | os.PathLike[str]) -> Path:
    name = os.fspath(source)
    if not name:
        raise ValueError("the model's name is empty: give a GGUF file, a checkpoint folder or owner/repo")
    path = Path(os.path.expanduser(name))
    if path.exists():
        return path
    if isinstance(source, str) and hub.is_hub_id(name):
        return hub.fetch(name)
    raise FileNotFoundError(f"{name}: no such file or folder, and not a hub id of the form owner/repo")


def _open_folder(folder: Path) -> ModelFile:
    has_weights = any(folder.glob("model*.safetensors*"))
    if (folder / "adapter_config.json").exists() and not has_weights:
        raise _adapter_given(folder)
    ggufs = sorted({shard_names(path.name)[0] for path in folder.glob("*.gguf")})
    if has_weights or not ggufs:
        return read_checkpoint(folder)
    if len(ggufs) > 1:
        raise ValueError(f"{folder} holds {len(ggufs)} GGUF files: name one, such as {folder / ggufs[0]}")
    return _open_gguf(folder / ggufs[0])


def _open_gguf(path: Path) -> ModelFile:
    file = read_gguf(path)
    name = file.setting("general.architecture", str, "")
    family = next((own for own in FAMILIES.values() if name in (own.architecture, *own.other_names)), None)
    return family.standardized(file) if family else file


def _adapter_given(path: Path) -> ValueError:
    return ValueError(
        f"{path} is a LoRA adapter, not a model: give its base model, and the adapter with --lora"
    )
