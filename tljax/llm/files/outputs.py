"""The one rule for every file that tljax writes.

An output never replaces an input, or a file of another kind. The old file stays until the new one is whole,
and the next writer in a folder removes what a killed one left there.
"""

import json
import mmap
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from tljax._extras import require
from tljax.llm.files.disk import writing_to
from tljax.llm.files.reader import MAGIC, MAX_ENTRIES, Cursor, shard_names

KINDS = {
    "model": "a model",
    "adapter": "a GGUF adapter",
    "peft": "a PEFT adapter",
    "control vector": "a control vector",
    "checkpoint": "a training checkpoint",
    "answers": "a file of answers",
    "embeddings": "a file of embeddings",
    "metrics": "a file of training metrics",
}
_PEFT_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
# Of the files that a model's or an adapter's folder is read from.
_FOLDER_SUFFIXES = {".safetensors", ".json", ".jinja", ".model", ".txt"}
_ANSWER_KEYS = {"prompt", "expected", "answer", "match", "loss", "tokens", "preferred"}
_ANSWER_KEYS |= {"correct", "correct_by_length", "choices"}
_MOST_LINE_BYTES = 64 << 20
_NPY_OF_VECTORS = re.compile(
    rb"\x93NUMPY\x01\x00..\{'descr': '<f4', 'fortran_order': False, 'shape': \(\d+, \d+\)", re.DOTALL
)


def check_output(
    path: str | os.PathLike[str], kind: str, inputs: Iterable[object] = (), overwrite: bool = True
) -> None:
    """Refuse to write `path` if that would fail or destroy something. Call it before the work starts.

    Args:
        kind: what will be written, one of `KINDS`. A "peft" output is a folder, and the others are files.
        inputs: the files and folders that the work reads. Anything that is not a path is skipped.
        overwrite: whether a trained adapter may be replaced by another.
    """
    path = Path(path).expanduser()
    _check_place(path, is_folder=kind == "peft")
    written = [path, *(path / name for name in _PEFT_FILES)] if kind == "peft" else [path]
    for given in inputs:
        if isinstance(given, str | os.PathLike):
            source = Path(os.path.expanduser(given))
            if any(_belongs_to(own, source) for own in written):
                raise ValueError(f"{path} is an input, or part of one: choose another name for the output")
    found = _kind_at(path)
    if found not in (None, kind):
        wanted = KINDS.get(kind, "of the kind being written")
        what = f"is {KINDS[found]}, not {wanted}" if found in KINDS else f"exists and is not {wanted}"
        raise ValueError(f"{path} {what}: choose another name for the output, or remove it first")
    if found in ("adapter", "peft") and not overwrite:
        raise ValueError(f"{path} is a trained adapter: choose another name, or replace it with `overwrite`")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A stream whose bytes take the place of `path` only once they are all on the disk."""
    path = Path(path).expanduser()
    _check_place(path, is_folder=False)
    _remove_abandoned(path.parent)
    partial = path.with_name(f".tljax-{uuid.uuid4().hex[:12]}.partial")
    with ExitStack() as stack, writing_to(path, partial):
        with suppress(OSError):  # Where nothing can be locked, no other writer can claim the file either.
            stack.enter_context(locked(partial.with_suffix(".lock")))
        try:
            with partial.open("xb") as stream:
                with suppress(OSError):
                    shutil.copymode(path, partial)  # A private file stays private.
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the lock file `path`, or raise TimeoutError if it is taken. A killed process holds no lock."""
    try:
        held = require("filelock").FileLock(path).acquire(blocking=False)
    except NotImplementedError:
        raise OSError(f"the file system of {path.parent} has no locks") from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()


def gguf_kind(metadata: Mapping[str, Any]) -> str:
    """One of `KINDS`, or the file's own word for what it is, such as "imatrix"."""
    architecture, kind = str(metadata.get("general.architecture")), str(metadata.get("general.type", "model"))
    if str(metadata.get("split.count", 1)) not in ("0", "1"):
        return "shard"
    if "adapter.type" in metadata:
        return "adapter"
    by_architecture = {"controlvector": "control vector", "clip": "mmproj"}
    return by_architecture.get(architecture, "checkpoint" if kind == "tljax.checkpoint" else kind)


def _check_place(path: Path, is_folder: bool) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and not (path.is_dir() if is_folder else path.is_file()):
        raise ValueError(
            f"cannot write {path}: it exists and is not a {'folder' if is_folder else 'regular file'}"
        )


def _belongs_to(path: Path, source: Path) -> bool:
    if not os.path.isdir(source):
        names = shard_names(source.name) if os.path.exists(source) else []
        return any(_is_same(path, source.with_name(name)) for name in names)
    suffixes = _FOLDER_SUFFIXES if any(source.glob("*.safetensors")) else _FOLDER_SUFFIXES | {".gguf"}
    # A new file counts too: a folder's next reader would take a new chat_template.jinja for its own.
    if path.suffix in _FOLDER_SUFFIXES and _is_same(path.parent, source):
        return True
    own = [source, *(file for file in source.iterdir() if file.suffix in suffixes)]
    return any(_is_same(path, file) for file in own)


def _is_same(one: Path, other: Path) -> bool:
    return one.exists() and other.exists() and one.samefile(other)


def _kind_at(path: Path) -> str | None:
    """What `path` holds, by its contents. None if there is nothing to lose."""
    if path.is_dir():
        if (path / "config.json").exists() or any(path.glob("model*.safetensors")):
            return "model"
        return "peft" if any((path / name).exists() for name in _PEFT_FILES) else None
    if not path.exists() or not path.stat().st_size:
        return None
    with path.open("rb") as stream:
        if stream.read(len(MAGIC)) == MAGIC:
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _kind_of_header(Cursor(path, data))
        stream.seek(0)
        if _NPY_OF_VECTORS.match(stream.read(128)):
            return "embeddings"
        stream.seek(0)
        return _kind_of_line(stream.readline(_MOST_LINE_BYTES))


def _kind_of_header(cursor: Cursor) -> str:
    """Reads only the keys, so that a truncated file, or one with unsupported tensors, still has its kind."""
    metadata = {}
    try:
        cursor.take(16)  # the magic, the version and the count of tensors
        for _ in range(min(cursor.u64(), MAX_ENTRIES)):
            key = cursor.string()
            metadata[key] = cursor.value()
    except ValueError:
        if "general.type" not in metadata:
            return "unknown"
    return gguf_kind(metadata)


def _kind_of_line(line: bytes) -> str:
    try:
        keys = json.loads(line).keys()
    except (ValueError, AttributeError, RecursionError):
        return "unknown"
    if keys == {"text", "embedding"}:
        return "embeddings"
    if "step" in keys:
        return "metrics" if keys & {"held_out_loss", "tokens_per_second"} else "unknown"
    if keys == {"query", "nearest", "ranks"}:  # an embedding model's
        return "answers"
    return "answers" if {"loss", "tokens"} <= keys <= _ANSWER_KEYS else "unknown"


def _remove_abandoned(folder: Path) -> None:
    """A writer takes its lock before it makes its file, so a file whose lock is free has no writer."""
    for partial in folder.glob(".tljax-*.partial"):
        with suppress(OSError), locked(partial.with_suffix(".lock")):
            partial.unlink()
