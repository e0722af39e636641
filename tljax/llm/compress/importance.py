"""Rounding weighted by an importance matrix."""

import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tljax.llm.compress.calibration.objective import fit_rows
from tljax.llm.files import ModelFile, Tensor
from tljax.llm.files.imatrix import read_imatrix
from tljax.llm.files.values import matrices_of, naming
from tljax.llm.model.config import Config
from tljax.quant.formats import FORMATS
from tljax.quant.quantizer.feedback import Fitter

# An input that was idle on the matrix's text may not be on another. This is a share of the median.
_FLOOR = 0.1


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
