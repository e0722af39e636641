"""A checkpoint's MXFP4 matrices, whose codes and scales are two tensors of bytes, in ggml's blocks."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tljax.llm.files.model_file import Tensor, shown

BYTES = "U8"
_CODE_BYTES = 16  # of a block of 32 values


def joined(folder: Path, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With NAME in place of each pair NAME_blocks and NAME_scales. No other tensor may be bytes."""
    found = dict(tensors)
    for name in tensors:
        if name.endswith("_blocks") and tensors[name].type == BYTES:
            stem = name.removesuffix("_blocks")
            codes, scales = found.pop(name), found.pop(f"{stem}_scales", None)
            fits = scales and scales.type == BYTES and codes.shape == (*scales.shape, _CODE_BYTES)
            if not scales or not fits or len(scales.shape) < 2 or stem in tensors:
                raise ValueError(f"{folder}: {shown(name)} is no MXFP4 matrix with a scale for each block")
            found[stem] = _matrix(stem, codes, scales)
    for name, tensor in found.items():
        if tensor.type == BYTES:
            raise ValueError(f"{folder}: tensor {shown(name)} is {BYTES!r}; expected F32, F16 or BF16")
    return found


def _matrix(name: str, codes: Tensor, scales: Tensor) -> Tensor:
    def read() -> np.ndarray:
        """A checkpoint's byte holds two neighbours, and ggml's the values i and i + 16."""
        given = codes.read().reshape(-1, 2, _CODE_BYTES // 2)
        first, second = given[:, 0], given[:, 1]
        blocks = np.empty((len(given), 1 + _CODE_BYTES), np.uint8)
        blocks[:, 0] = scales.read()
        blocks[:, 1::2] = first & 0x0F | second << 4
        blocks[:, 2::2] = first >> 4 | second & 0xF0
        return blocks.ravel()

    return Tensor(name, "MXFP4", (*scales.shape[:-1], scales.shape[-1] * 2 * _CODE_BYTES), read)
