"""What each block format can express, and how widely to search it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tljax.quant.formats import IQ4_LEVELS
from tljax.quant.quantizer import packing


@dataclass(frozen=True)
class Scheme:
    """A block is cut into groups, and a group's weights decode to `scale * level + offset`."""

    pack: Callable[[packing.Blocks], list[np.ndarray]]
    levels: range | tuple[int, ...]
    # Least and greatest overshoot, in levels, of a group's extreme weight past the outermost level.
    reach: tuple[float, float]
    tries: int  # overshoots tried within that reach, at each end
    group_size: int = 32
    has_offset: bool = False
    # The integers that multiply the block's float16 scale, where a block has several groups.
    multipliers: range | None = None


_IQ4 = tuple(int(level) for level in IQ4_LEVELS)

SCHEMES = {
    "Q4_0": Scheme(packing.q4_0, range(-8, 8), (-1.0, 1.0), 12),
    "Q4_1": Scheme(packing.q4_1, range(16), (-0.4, 0.7), 5, has_offset=True),
    "Q5_0": Scheme(packing.q5_0, range(-16, 16), (-2.0, 0.8), 16),
    "Q5_1": Scheme(packing.q5_1, range(32), (-0.6, 0.6), 5, has_offset=True),
    # ggml's integer kernels negate these weights, which -128 would not survive.
    "Q8_0": Scheme(packing.q8_0, range(-127, 128), (-3.0, 0.3), 12),
    "Q2_K": Scheme(packing.q2_k, range(4), (0.0, 0.7), 4, 16, True, range(16)),
    "Q3_K": Scheme(packing.q3_k, range(-4, 4), (-1.0, 0.8), 10, 16, False, range(-32, 32)),
    "Q4_K": Scheme(packing.q4_k, range(16), (-0.4, 0.7), 5, 32, True, range(64)),
    "Q5_K": Scheme(packing.q5_k, range(32), (-0.6, 0.6), 5, 32, True, range(64)),
    "Q6_K": Scheme(packing.q6_k, range(-32, 32), (-5.0, 0.5), 24, 16, False, range(-128, 128)),
    "IQ4_NL": Scheme(packing.q4_0, _IQ4, (-20.0, 20.0), 8),
    "IQ4_XS": Scheme(packing.iq4_xs, _IQ4, (-20.0, 20.0), 8, 32, False, range(-32, 32)),
}
