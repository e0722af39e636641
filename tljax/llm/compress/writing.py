"""What quantizing and merging share when they write a model."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tljax._extras import require
from tljax.llm.files import ModelFile, Tensor, write_gguf
from tljax.llm.files.model_file import FLOAT_DTYPES
from tljax.llm.files.values import decoded, naming, row_blocks, stored_rows
from tljax.quant.quantizer import encode

_QUANTIZATION_VERSION = 2  # of ggml's block layouts


def metadata_for(file: ModelFile, file_type: int) -> dict[str, Any]:
    metadata = file.metadata | {
        "general.file_type": file_type,
        "general.quantization_version": _QUANTIZATION_VERSION,
    }
    metadata.pop("general.alignment", None)  # llama.cpp reads only some; the default suits every reader
    return metadata


def converted(tensor: Tensor, type: str) -> Tensor:
    """`tensor` rounded to another type. The work is done when it is read."""

    def read() -> np.ndarray:
        stored = stored_rows(tensor)
        with naming(tensor.name):
            if tensor.type in FLOAT_DTYPES:
                return encode(
                    stored.view(FLOAT_DTYPES[tensor.type]).reshape(-1, tensor.shape[-1]), type
                ).ravel()
            parts = [encode(decoded(stored[block], tensor.type), type) for block in row_blocks(tensor)]
        return np.concatenate(parts).ravel()

    is_kept = type == tensor.type and type not in FLOAT_DTYPES
    return tensor if is_kept else replace(tensor, type=type, read=read)


def write_model(
    out: Path, file: ModelFile, file_type: int, tensors: Sequence[Tensor], title: str = ""
) -> None:
    """Write `tensors` with the metadata of `file`. With a `title`, a bar counts the bytes of `file`."""
    if not title:
        return write_gguf(out, metadata_for(file, file_type), tensors)
    total = sum(tensor.nbytes for tensor in file.tensors.values())
    with require("tqdm").tqdm(desc=title, total=total, unit="B", unit_scale=True, leave=False) as bar:

        def read(tensor: Tensor) -> np.ndarray:
            data = tensor.read()
            bar.update(file.tensors[tensor.name].nbytes)
            return data

        write_model(
            out, file, file_type, [replace(own, read=functools.partial(read, own)) for own in tensors]
        )
