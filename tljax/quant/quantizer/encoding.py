"""Check a matrix, and encode it in chunks on several threads."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tljax.quant.formats import Format, lookup
from tljax.quant.quantizer import points, threads, trained
from tljax.quant.quantizer.packing import write_fields
from tljax.quant.quantizer.schemes import SCHEMES, GridScheme
from tljax.quant.quantizer.search import search

# Large enough that threads seldom wait for the interpreter lock, small enough to stay in cache.
_CHUNK = 1 << 18
_LEAST_SHARE = 1 << 16  # weights that are worth another thread
_FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
WRITABLE = (*_FLOATS, *SCHEMES)


def encode(w: ArrayLike, type: str) -> np.ndarray:
    """The bytes of the float matrix `w` [n, k] in a ggml format, as uint8 [n, bytes a row]."""
    fmt, w = lookup(type), _as_matrix(w)
    if fmt.name not in WRITABLE:
        raise ValueError(f"tljax reads {fmt.name} but cannot quantize to it; it writes {', '.join(WRITABLE)}")
    out = np.empty((len(w), fmt.row_bytes(w.shape[1])), np.uint8)
    weights, blocks = w.reshape(-1, fmt.block_size), out.reshape(-1, fmt.block_bytes)
    with np.errstate(all="ignore"):
        is_trained = fmt.name == trained.TYPE and trained.seems_trained(weights)

    def fill(part: slice) -> None:
        # Bad weights show as a result that is not finite, which costs less to check than the input.
        with np.errstate(all="ignore"):
            own = weights[part], blocks[part], fmt
            if not (_encode_floats(*own) if fmt.is_float else _encode_blocks(*own, is_trained)):
                raise _refusal(weights[part], fmt)

    threads.each(fill, threads.shares(len(weights), _LEAST_SHARE // fmt.block_size, _CHUNK // fmt.block_size))
    return out


def _as_matrix(w: ArrayLike) -> np.ndarray:
    if isinstance(w, jax.core.Tracer):
        raise TypeError("quantize needs concrete weights: call it outside jit, vmap and grad")
    w = np.asarray(w)
    if not jnp.issubdtype(w.dtype, jnp.floating):
        raise TypeError(f"quantize takes float weights, got {w.dtype}")
    if w.ndim != 2:
        raise ValueError(f"quantize takes a matrix [n, k], got shape {w.shape}")
    return w


def _refusal(weights: np.ndarray, fmt: Format) -> ValueError:
    if not np.isfinite(weights).all():
        return ValueError("cannot quantize weights that contain NaN or infinity")
    return ValueError(f"a weight of {float(np.abs(weights).max()):.3g} is too large for {fmt.name}")


def _encode_floats(weights: np.ndarray, out: np.ndarray, fmt: Format) -> bool:
    values = weights.astype(_FLOATS[fmt.name], order="C")
    out[:] = values.view(np.uint8)
    return bool(np.isfinite(values).all())


def _encode_blocks(weights: np.ndarray, out: np.ndarray, fmt: Format, is_trained: bool) -> bool:
    scheme = SCHEMES[fmt.name]
    columns = weights.T.astype(np.float32, order="C")
    groups = columns.reshape(-1, scheme.group_size, len(weights))
    found = points.search(groups, scheme) if isinstance(scheme, GridScheme) else search(groups, scheme)
    write_fields(scheme.pack(trained.restored(columns, found) if is_trained else found), out)
    return bool(np.isfinite(found.d).all() and np.isfinite(found.dmin).all())
