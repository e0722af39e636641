"""What each block format can express, and how widely to search it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tljax.quant.formats import IQ4_LEVELS
from tljax.quant.quantizer import packing
from tljax.quant.quantizer.lines import Levels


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

    @property
    def has_offset(self) -> bool:
        return isinstance(self.ends[0], tuple)


def _steps(first: float, step: float, count: int = 16) -> tuple[float, ...]:
    return tuple(first + step * index for index in range(count))


def _pairs(top: int, overshoots: tuple[float, ...] = (-0.8, -0.4, 0, 0.4)) -> tuple[tuple[float, float], ...]:
    return tuple((-below, top + above) for below in overshoots for above in overshoots)


_IQ4_ENDS = _steps(-139, 4, 10) + _steps(101, 4, 6)

SCHEMES = {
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
}
