"""Weights that were trained for Q4_0 lie on its levels already, but for rounding to bfloat16.

A block need not use the outermost level, so its scale does not follow from its largest weight alone.
"""

import jax.numpy as jnp
import numpy as np

from tljax.quant.quantizer.lines import extreme, nonzero
from tljax.quant.quantizer.packing import Blocks

TYPE = "Q4_0"
BF16_ERROR = 2.0**-8  # the most that rounding to it changes a value, as a share
_LOWEST, _HIGHEST = -8, 7
_SAMPLED_BLOCKS = 32
_STEPS = np.array(sorted(range(-8, 9), key=abs), np.int16)[:, None]  # of a float16


def seems_trained(blocks: np.ndarray) -> bool:
    """By a few of a matrix's blocks [count, 32]. Others lie on no levels, unless nearly all is zero."""
    x = blocks[:: max(len(blocks) // _SAMPLED_BLOCKS, 1)].T.astype(np.float32)
    return bool((_levels(x)[1] & (np.count_nonzero(x, 0) > 8)).any())


def restored(x: np.ndarray, found: Blocks) -> Blocks:
    """`found`, with the levels and scale that they were trained for in those blocks of x that have them."""
    levels, lies_on = _levels(x)
    fitted = ((levels * x).sum(0) / nonzero(np.square(levels).sum(0))).astype(np.float16)
    d, least = fitted, np.inf
    for option in (fitted.view(np.int16) + _STEPS).view(np.float16):
        values = option.astype(np.float32) * levels
        errors = (np.square(own - x).sum(0) for own in (values, values.astype(jnp.bfloat16)))
        error = np.minimum(*errors)
        d, least = np.where(error < least, option, d), np.fmin(error, least)
    lies_on &= least <= BF16_ERROR**2 * np.square(x).sum(0)  # A float16 may be too coarse for the scale.
    codes = (levels - _LOWEST).astype(np.uint8)
    return found._replace(codes=np.where(lies_on, codes, found.codes), d=np.where(lies_on, d, found.d))


def _levels(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The levels [32, blocks], and which blocks have any. The widest spacing that fits is taken."""
    largest, levels, lies_on = extreme(x, 0), np.zeros_like(x), np.zeros(x.shape[1], bool)
    for end in range(-1, _LOWEST - 1, -1):
        places = x * (end / nonzero(largest))
        own = np.rint(places)
        fits = (np.abs(places - own) <= 2 * BF16_ERROR * np.abs(own)).all(0) & (own.max(0) <= _HIGHEST)
        levels, lies_on = np.where(fits & ~lies_on, own, levels), lies_on | fits
    return levels, lies_on
