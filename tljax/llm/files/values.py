"""The numbers in a file's tensors, whatever their type. NumPy does the work, so nothing is compiled."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tljax._extras import require
from tljax.llm.files.model_file import FLOAT_DTYPES, ModelFile, Tensor

_MOST_AT_ONCE = 1 << 22


def stored_rows(tensor: Tensor) -> np.ndarray:
    """Its bytes as [matrices, rows, bytes a row]. A stack of experts has several matrices."""
    return tensor.read().reshape(math.prod(tensor.shape[:-2]), math.prod(tensor.shape[-2:-1]), -1)


def row_blocks(tensor: Tensor) -> Iterator[tuple[int, slice]]:
    """Indices that cover `stored_rows`, each small enough to hold as floats."""
    step = max(_MOST_AT_ONCE // tensor.shape[-1], 1)
    for matrix in range(math.prod(tensor.shape[:-2])):
        for first in range(0, math.prod(tensor.shape[-2:-1]), step):
            yield matrix, slice(first, first + step)


def decoded(rows: np.ndarray, type: str) -> np.ndarray:
    """The float32 values of rows of bytes."""
    if type in FLOAT_DTYPES:
        return rows.view(FLOAT_DTYPES[type]).astype(np.float32)
    gguf = require("gguf")
    with np.errstate(all="ignore"):
        return gguf.dequantize(rows, gguf.GGMLQuantizationType[type])


def matrices_of(tensor: Tensor) -> Iterator[np.ndarray]:
    """The matrix [n, k], or each of a stack. Floats keep their precision, which may be half."""
    for rows in stored_rows(tensor):
        yield (
            rows.view(FLOAT_DTYPES[tensor.type])
            if tensor.type in FLOAT_DTYPES
            else decoded(rows, tensor.type)
        )


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Says which tensor an error is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"tensor {name}: {error}") from error


def first_not_finite(file: ModelFile) -> str | None:
    """The name of a tensor that holds NaN or infinity."""
    for tensor in file.tensors.values():
        rows = stored_rows(tensor)
        if not all(np.isfinite(decoded(rows[block], tensor.type)).all() for block in row_blocks(tensor)):
            return tensor.name
    return None
