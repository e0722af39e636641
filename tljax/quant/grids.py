"""The grids of the IQ formats, from the bitmaps that the native kernel is built with."""

import functools
import re
from importlib import resources

import numpy as np

_IQ2_LEVELS = (8, 25, 43)
# The coordinates of a point, and the levels that each may take.
_LATTICES = {
    "IQ1_S": (8, (-1, 0, 1)),
    "IQ2_XXS": (8, _IQ2_LEVELS),
    "IQ2_XS": (8, _IQ2_LEVELS),
    "IQ2_S": (8, _IQ2_LEVELS),
    "IQ3_XXS": (4, (4, 12, 20, 28, 36, 44, 52, 62)),
    "IQ3_S": (4, (1, 3, 5, 7, 9, 11, 13, 15)),
}


@functools.cache
def grid(name: str) -> np.ndarray:
    """A format's points in the order of their indices, as int8 [points, coordinates]."""
    coordinates, levels = _LATTICES[name]
    header = (resources.files("tljax.native") / "src" / "grid_bits.h").read_text(encoding="ascii")
    (literal,) = re.findall(rf"\b{name}\[\] =([^;]*);", header)
    digits = np.array([int(digit, 16) for digit in re.findall("[0-9a-f]", literal)])
    numbers = np.flatnonzero(digits[:, None] >> np.arange(4) & 1)
    return np.array(levels, np.int8)[numbers[:, None] // len(levels) ** np.arange(coordinates) % len(levels)]
