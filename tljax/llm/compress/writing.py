"""What quantizing and merging share when they write a model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tljax._extras import require
from tljax.llm.files import ModelFile
from tljax.llm.files.reader import shard_names

_QUANTIZATION_VERSION = 2  # of ggml's block layouts
_CHECKPOINT_SUFFIXES = {".safetensors", ".json", ".jinja", ".model", ".txt"}


def metadata_for(file: ModelFile, file_type: int) -> dict[str, Any]:
    metadata = file.metadata | {
        "general.file_type": file_type,
        "general.quantization_version": _QUANTIZATION_VERSION,
    }
    metadata.pop("general.alignment", None)  # llama.cpp reads only some; the default suits every reader
    return metadata


def is_part_of(out: Path, source: Path) -> bool:
    """Whether writing `out` would replace one of the files of a GGUF or of a folder."""
    if source.is_dir():
        files = [path for path in source.iterdir() if path.suffix in _CHECKPOINT_SUFFIXES]
    else:
        files = [source.with_name(name) for name in shard_names(source.name)]
    return out.exists() and any(path.exists() and out.samefile(path) for path in files)


@contextmanager
def progress_bar(title: str, file: ModelFile, shown: bool) -> Iterator[Callable[[int], object]]:
    """It counts the bytes of the tensors of `file`."""
    if not shown:
        yield lambda count: None
        return
    total = sum(tensor.nbytes for tensor in file.tensors.values())
    with require("tqdm").tqdm(desc=title, total=total, unit="B", unit_scale=True, leave=False) as bar:
        yield bar.update
