"""Check a matrix and feed it to the search in chunks of one size."""

import jax
import jax.numpy as jnp
import numpy as np

from tljax.quant.formats import Format, lookup
from tljax.quant.quantizer.packing import Blocks
from tljax.quant.quantizer.schemes import SCHEMES
from tljax.quant.quantizer.search import search

_CHUNK = 1 << 16
_FLOATS = {"F32": jnp.float32, "F16": jnp.float16, "BF16": jnp.bfloat16}


def encode(w: np.ndarray | jax.Array, type: str) -> np.ndarray:
    """The bytes of the float matrix `w` [n, k] in a ggml format, as uint8 [n, bytes a row]."""
    fmt = lookup(type)
    w = np.asarray(w)
    if not jnp.issubdtype(w.dtype, jnp.floating):
        raise TypeError(f"quantize: expected float weights, got {w.dtype}")
    if w.ndim != 2:
        raise ValueError(f"quantize: expected a matrix [n, k], got shape {w.shape}")
    out = np.empty((len(w), fmt.row_bytes(w.shape[1])), np.uint8)
    weights, blocks = w.reshape(-1), out.reshape(-1, fmt.block_bytes)
    for start in range(0, w.size, _CHUNK):
        packed = _encode_chunk(weights[start : start + _CHUNK], fmt)
        blocks[start // fmt.block_size :][: len(packed)] = packed
    return out


def _encode_chunk(weights: np.ndarray, fmt: Format) -> np.ndarray:
    if not np.isfinite(weights).all():
        raise ValueError("quantize: the weights contain NaN or infinity")
    if fmt.name in _FLOATS:
        return weights.astype(_FLOATS[fmt.name])[:, None].view(np.uint8)
    padded = np.zeros(_CHUNK, np.float32)
    padded[: len(weights)] = weights
    scheme = SCHEMES[fmt.name]
    count = len(weights) // fmt.block_size
    found = Blocks(*(np.asarray(v)[:count] for v in search(padded.reshape(-1, fmt.block_size), scheme)))
    if not (np.isfinite(found.d).all() and np.isfinite(found.dmin).all()):
        raise ValueError(f"quantize: the weights are too large for {fmt.name}")
    return np.concatenate([part.view(np.uint8) for part in scheme.pack(found)], axis=1)
