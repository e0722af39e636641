"""What each block format can express, and how widely to search it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tljax.quant.blocks import FP4_LEVELS, IQ4_LEVELS
from tljax.quant.grids import grid
from tljax.quant.quantizer import packing
from tljax.quant.quantizer.lines import Levels, nearest_code

SIGNS = 8  # A grid format stores the signs of so many weights together.


@dataclass(frozen=True)
class Scheme:
    """A block is cut into groups, and a group's weights decode to `scale * level + offset`."""

    pack: Callable[[packing.Blocks], list[np.ndarray]]
    levels: Levels
    # Where to try putting a group's extreme weights, counted in levels. Without an offset these are
    # places for the weight of greatest magnitude; with one, pairs of places for the least and greatest.
    ends: tuple[float, ...] | tuple[tuple[float, float], ...]
    group_size: int = 32
    # The integers that multiply the block's float16 scale, where a block has several groups.
    multipliers: range | None = None
    has_exponent: bool = False  # The scale is a power of two, in place of a float16.

    run = 1  # weights that must stay side by side

    @property
    def has_offset(self) -> bool:
        return isinstance(self.ends[0], tuple)

    def codes(self, levels: np.ndarray) -> np.ndarray:
        return nearest_code(levels, self.levels)


@dataclass(frozen=True)
class GridScheme:
    """A run of weights decodes to a signed point of a grid, times an odd multiple of the block's float16."""

    pack: Callable[[packing.Blocks], list[np.ndarray]]
    name: str
    divisor: int  # of the grid's integers
    group_size: int
    has_parity: bool  # An even number of each eight weights is negative.
    reach: float  # where a block's largest weight lies at its largest scale, as a share of the top level

    run, has_exponent, has_offset = SIGNS, False, False

    @functools.cached_property
    def points(self) -> np.ndarray:
        return grid(self.name) / np.float32(self.divisor)

    @functools.cached_property
    def halves(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct halves of the points, and the two that each point is made of."""
        patterns, pairs = np.unique(
            self.points.reshape(2 * len(self.points), -1), axis=0, return_inverse=True
        )
        return patterns, pairs.reshape(-1, 2).astype(np.float32)

    def codes(self, levels: np.ndarray) -> np.ndarray:
        return (levels * self.divisor).astype(np.int8)


def _steps(first: float, step: float, count: int = 16) -> tuple[float, ...]:
    return tuple(first + step * index for index in range(count))


def _pairs(top: int, overshoots: tuple[float, ...] = (-0.8, -0.4, 0, 0.4)) -> tuple[tuple[float, float], ...]:
    return tuple((-below, top + above) for below in overshoots for above in overshoots)


_IQ4_ENDS = _steps(-139, 4, 10) + _steps(101, 4, 6)

_FP4 = (*(-level for level in FP4_LEVELS[:0:-1]), *FP4_LEVELS)

SCHEMES: dict[str, Scheme | GridScheme] = {
    "Q4_0": Scheme(packing.q4_0, range(-8, 8), _steps(-8.75, 0.125)),
    "Q4_1": Scheme(packing.q4_1, range(16), _pairs(15)),
    "Q5_0": Scheme(packing.q5_0, range(-16, 16), _steps(-16.6, 0.15)),
    "Q5_1": Scheme(packing.q5_1, range(32), _pairs(31)),
    # ggml's integer kernels negate these weights, which -128 would not survive.
    "Q8_0": Scheme(packing.q8_0, range(-127, 128), _steps(127, -0.75, 8)),
    "Q2_K": Scheme(packing.q2_k, range(4), _pairs(3, (-0.25, 0, 0.25, 0.5)), 16, range(16)),
    "Q3_K": Scheme(packing.q3_k, range(-4, 4), _steps(-4.75, 0.125), 16, range(-32, 32)),
    "Q4_K": Scheme(packing.q4_k, range(16), _pairs(15), 32, range(64)),
    "Q5_K": Scheme(packing.q5_k, range(32), _pairs(31), 32, range(64)),
    "Q6_K": Scheme(packing.q6_k, range(-32, 32), _steps(-32.4, 0.4), 16, range(-128, 128)),
    "IQ4_NL": Scheme(packing.q4_0, IQ4_LEVELS, _IQ4_ENDS),
    "IQ4_XS": Scheme(packing.iq4_xs, IQ4_LEVELS, _IQ4_ENDS, 32, range(-32, 32)),
    "MXFP4": Scheme(packing.mxfp4, _FP4, (16, 8, 4), has_exponent=True),
    "IQ3_S": GridScheme(packing.iq3_s, "IQ3_S", 1, 32, False, 0.94),
    "IQ3_XXS": GridScheme(packing.iq3_xxs, "IQ3_XXS", 4, 32, True, 0.94),
    "IQ2_S": GridScheme(packing.iq2_s, "IQ2_S", 8, 16, False, 1.1),
    "IQ2_XS": GridScheme(packing.iq2_xs, "IQ2_XS", 8, 16, True, 1.1),
    "IQ2_XXS": GridScheme(packing.iq2_xxs, "IQ2_XXS", 8, 32, True, 1.1),
}
