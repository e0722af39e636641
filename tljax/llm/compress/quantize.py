"""Quantizing a whole model into a GGUF file."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from tljax.llm.compress.mixes import find_mix, tensor_types
from tljax.llm.compress.writing import is_part_of, metadata_for, progress_bar
from tljax.llm.files import ModelFile, Tensor, open_model, write_gguf
from tljax.llm.files.model_file import FLOAT_DTYPES
from tljax.llm.model.config import Config
from tljax.quant.quantizer import encode

__all__ = ["quantize_file"]


def quantize_file(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    type: str = "Q4_K_M",
    progress: bool = False,
) -> None:
    """Write the model `source` to the GGUF file `out` in the mix `type`, such as "Q4_K_M" or "F16".

    `source` is a checkpoint folder, a hub id, or a GGUF in F16, BF16 or F32. One tensor is in memory at a
    time, and `out` appears only when it is whole. `progress` draws a bar on standard error.
    """
    mix, out = find_mix(type), Path(os.path.expanduser(out))
    file = open_model(source)
    _check_source(file, out)
    types = tensor_types(mix, file, Config.from_file(file))
    metadata = metadata_for(file, mix.file_type)
    with progress_bar("quantizing", file, progress) as advance:
        write_gguf(out, metadata, [_converted(t, types[t.name], advance) for t in file.tensors.values()])


def _check_source(file: ModelFile, out: Path) -> None:
    if is_part_of(out, file.path):
        raise ValueError(f"{out} is part of the model being quantized: choose another name for the output")
    for tensor in file.tensors.values():
        if tensor.type not in FLOAT_DTYPES:
            raise ValueError(
                f"{file.path} is already quantized ({tensor.name} is {tensor.type}): "
                "start from the checkpoint, or from a GGUF in F16, BF16 or F32"
            )


def _converted(tensor: Tensor, type: str, advance: Callable[[int], object]) -> Tensor:
    """`tensor` in another type. The work is done when it is read."""

    def read() -> np.ndarray:
        rows = tensor.read().view(FLOAT_DTYPES[tensor.type]).reshape(-1, tensor.shape[-1])
        try:
            encoded = encode(rows, type)
        except ValueError as error:
            raise ValueError(f"tensor {tensor.name}: {error}") from error
        advance(tensor.nbytes)
        return encoded.reshape(-1)

    return replace(tensor, type=type, read=read)
