"""llama.cpp's importance matrices, the mean square of each input of each matrix, and rounding by them."""

import math
import os
import struct
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from tljax.llm.compress.calibration.objective import fit_rows
from tljax.llm.files import ModelFile, Tensor
from tljax.llm.files.disk import check_downloaded
from tljax.llm.files.model_file import shown
from tljax.llm.files.reader import MAGIC, read_gguf
from tljax.llm.files.values import matrices_of, naming
from tljax.llm.model.config import Config
from tljax.quant.formats import FORMATS
from tljax.quant.quantizer.feedback import Fitter

# An input that was idle on the matrix's text may not be on another. This is a share of the median.
_FLOOR = 0.1
_SUMS = ".in_sum2"
_MOST_LEGACY_BYTES = 2 << 30


def read_imatrix(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Flat sums of squares by tensor name, from a GGUF or the older .dat. Only their proportions matter."""
    path = Path(path).expanduser()
    entries = _from_gguf(path) if check_downloaded(path).startswith(MAGIC) else _from_legacy(path)
    for name, sums in entries.items():
        if not (np.isfinite(sums) & (sums >= 0)).all():
            raise ValueError(
                f"{path} is damaged: the entry {shown(name)} holds a negative number or none at all"
            )
    return entries


def _from_gguf(path: Path) -> dict[str, np.ndarray]:
    tensors = read_gguf(path).tensors
    if not (names := [name for name in tensors if name.endswith(_SUMS)]):
        raise ValueError(f"{path} is a GGUF file, but no importance matrix: llama-imatrix writes those")
    return {name.removesuffix(_SUMS): tensors[name].to_array().ravel() for name in names}


def _from_legacy(path: Path) -> dict[str, np.ndarray]:
    """A count of entries, each of which is a name, a count of calls, and floats. Lengths are int32."""
    unreadable = ValueError(f"{path} is no importance matrix, or a truncated one: llama-imatrix writes those")
    if (size := path.stat().st_size) > _MOST_LEGACY_BYTES:
        raise unreadable
    with path.open("rb") as stream:

        def take(count: int) -> bytes:
            if not 0 < count <= size - stream.tell():
                raise unreadable
            return stream.read(count)

        def integer() -> int:
            return struct.unpack("<i", take(4))[0]

        entries = {}
        for _ in range(integer()):
            name, _ = take(integer()).decode(errors="replace"), integer()
            entries[name] = np.frombuffer(take(4 * integer()), "<f4")
    if not entries:
        raise unreadable
    return entries


def importances(
    path: str | os.PathLike[str], file: ModelFile, config: Config, types: Mapping[str, str]
) -> dict[str, np.ndarray]:
    """Arrays [matrices, k] for the tensors that get a block format and that the file has an entry for."""
    entries, found, lacking = read_imatrix(path), {}, []
    for index, block in enumerate(config.blocks):
        for fused, parts in block.fusions.items():  # Fused or apart, these have one input.
            names = [f"blk.{index}.{stem}.weight" for stem in (fused, *parts)]
            if known := [entries[name] for name in names if name in entries]:
                entries = dict.fromkeys(names, known[0]) | entries
    wanted = [tensor for name, tensor in file.tensors.items() if not FORMATS[types[name]].is_float]
    for tensor in wanted:
        shape = math.prod(tensor.shape[:-2]), tensor.shape[-1]
        if (sums := entries.get(tensor.name)) is None:
            lacking += [tensor.name] * tensor.name.startswith("blk.")
        elif sums.size == math.prod(shape):
            found[tensor.name] = sums.reshape(shape)
        elif tensor.name.startswith("blk."):
            raise ValueError(
                f"{path} is for another model: it has {sums.size:,} values for {tensor.name}, "
                f"which needs {math.prod(shape):,}"
            )
    if wanted and not found:
        raise ValueError(f"{path} is for another model: it has no entry for any matrix of {file.path}")
    if lacking:
        warnings.warn(
            f"{path} has no entry for {len(lacking)} matrices, such as {lacking[0]}, "
            "so those are rounded plainly",
            stacklevel=3,
        )
    return found


def weighted(tensor: Tensor, type: str, importance: np.ndarray) -> Tensor:
    """`tensor` in a block format. The work is done when it is read."""

    def read() -> np.ndarray:
        with naming(tensor.name):
            pairs = zip(matrices_of(tensor), importance, strict=True)
            return np.stack([fit_rows(w, type, Fitter(_floored(own), type)) for w, own in pairs]).ravel()

    return replace(tensor, type=type, read=read)


def _floored(sums: np.ndarray) -> np.ndarray:
    """An expert that no token chose has only zeros."""
    shares = sums / (sums.max() or 1)
    return (shares + (_FLOOR * np.median(shares) + 1e-9)).astype(np.float32)
