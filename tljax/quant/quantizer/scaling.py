"""Multiplying the rows of a packed matrix, which changes only its blocks' float16 scales."""

import numpy as np

from tljax.quant.formats import FORMATS
from tljax.quant.quantizer.schemes import SCHEMES

SCALABLE = frozenset(name for name, scheme in SCHEMES.items() if not scheme.has_exponent)
_ENDS_WITH_SCALES = ("Q2_K", "Q3_K", "Q6_K")  # The others' blocks start with them.


def scale_rows(rows: np.ndarray, type: str, factors: np.ndarray) -> np.ndarray:
    """The bytes `rows` [..., n, bytes a row], whose values are multiplied by `factors` [n]."""
    out, count = rows.copy(), 1 + SCHEMES[type].has_offset
    halves = out.view(np.float16).reshape(*rows.shape[:-1], -1, FORMATS[type].block_bytes // 2)
    scales = halves[..., -count:] if type in _ENDS_WITH_SCALES else halves[..., :count]
    most = np.finfo(np.float16).max
    scales[:] = np.clip(scales * factors[:, None, None].astype(np.float32), -most, most)
    return out
