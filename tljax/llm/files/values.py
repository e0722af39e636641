"""The numbers in a file's tensors, whatever their type. NumPy does the work, so nothing is compiled."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tljax._extras import require
from tljax.llm.files.model_file import FLOAT_DTYPES, ModelFile, Tensor
from tljax.quant.formats import FORMATS
from tljax.quant.quantizer import WRITABLE, encode

_MOST_AT_ONCE = 1 << 22
SAMPLED_WEIGHTS = 1 << 16
_BF16_ERROR = 0.002  # as a share of the values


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


def bits(type: str) -> float:
    """A format's size, for each weight."""
    return 8 * FORMATS[type].block_bytes / FORMATS[type].block_size


def usual_error(type: str) -> float:
    """About how large a format's rounding error is, as a share of the weights."""
    return 1.6 / 2 ** bits(type)


def differs_by_rounding(exact: Tensor, rounded: Tensor) -> bool:
    """Whether two matrices are the same one, but for rounding to the type of `rounded` or to bfloat16."""
    if exact.shape != rounded.shape:
        return False
    one, other = stored_rows(exact), stored_rows(rounded)
    sizes, errors = np.empty((2, exact.shape[0]))
    for block in row_blocks(exact):
        values = decoded(one[block], exact.type)
        sizes[block[1]] = np.linalg.norm(values, axis=-1)
        errors[block[1]] = np.linalg.norm(values - decoded(other[block], rounded.type), axis=-1)
    if not np.isfinite(sizes).all():
        return False
    share = 1.5 * usual_error(rounded.type)
    if rounded.type in WRITABLE:
        sample = decoded(one[0, :: max(math.prod(exact.shape) // SAMPLED_WEIGHTS, 1)], exact.type)
        error = decoded(encode(sample, rounded.type), rounded.type) - sample
        share = float(np.linalg.norm(error) / (np.linalg.norm(sample) or 1))
    expected = max(share, _BF16_ERROR) * np.maximum(sizes, 0.1 * sizes.mean())
    # Training may move every row a little, or a few rows far.
    return bool(np.linalg.norm(errors) <= 2 * np.linalg.norm(expected) and (errors <= 4 * expected).all())
