"""A 64-bit hash of runs of token ids, in 32-bit words, since JAX has no wider integers by default."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from tljax.ops._arrays import with_rank


def hashed(ids: Sequence[Array], multipliers: Sequence[int], sizes: Sequence[int]) -> Array:
    """`(ids[0] · multipliers[0] xor ids[1] · multipliers[1] ...) % size`, as [..., sizes].

    Products wrap at 2^64. The ids are not negative, and each size is below 2^31.
    """
    high = low = jnp.zeros_like(ids[0], jnp.uint32)
    for own, multiplier in zip(ids, multipliers, strict=True):
        x, (upper, lower) = own.astype(jnp.uint32), divmod(multiplier, 1 << 32)
        high, low = high ^ (_carried(x, lower) + x * np.uint32(upper)), low ^ (x * np.uint32(lower))
    divisors = with_rank(jnp.array(sizes, jnp.uint32), high.ndim + 1)
    # Long division, by as many bits at a time as fit beside a remainder.
    rest, room = high[..., None] % divisors, 32 - max(sizes).bit_length()
    for left in range(32, 0, -room):
        bits = min(room, left)
        rest = (rest << bits | (low[..., None] >> (left - bits)) & np.uint32((1 << bits) - 1)) % divisors
    return rest.astype(jnp.int32)


def _carried(x: Array, factor: int) -> Array:
    """The upper word of a product of two words."""
    (a, b), (c, d) = (x >> 16, x & 0xFFFF), map(np.uint32, divmod(factor, 1 << 16))
    middle = (b * d >> 16) + (a * d & 0xFFFF) + (b * c & 0xFFFF)
    return a * c + (a * d >> 16) + (b * c >> 16) + (middle >> 16)
