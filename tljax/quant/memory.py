"""Host memory for packed weights."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import numpy as np

_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20


def reserve(shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    """Uninitialised uint32 arrays, side by side, that JAX's CPU device adopts without a copy.

    Decoding streams through every weight for each token, so huge pages save a TLB miss every 4 KB.
    Each shape must hold a whole number of cache lines, as tiles do.
    """
    sizes = [4 * math.prod(shape) for shape in shapes]
    total = sum(sizes)
    if total >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        alignment = _HUGE_PAGE
        pages = mmap.mmap(-1, total + 2 * alignment, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # The kernel may be built without huge pages.
            pages.madvise(mmap.MADV_HUGEPAGE)
        memory = np.frombuffer(pages, np.uint8)
    else:
        alignment = _CACHE_LINE
        memory = np.empty(total + alignment, np.uint8)
    starts = np.cumsum([-memory.ctypes.data % alignment, *sizes])
    return [
        memory[start : start + size].view(np.uint32).reshape(shape)
        for start, size, shape in zip(starts, sizes, shapes, strict=False)
    ]
