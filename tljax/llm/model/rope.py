"""Rotary position embeddings, with each way of stretching them to a longer context."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from tljax.ops.rotary import Rotation


class Yarn(NamedTuple):
    """Only slow pairs are stretched: those that turn under `beta_slow` times in the original context."""

    original_context: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True  # the ramp between the two starts and ends at whole pairs


def yarn_magnitude(factor: float, rate: float = 1.0) -> float:
    return 1 + 0.1 * rate * math.log(max(factor, 1))


class LongRope(NamedTuple):
    """A divisor for each pair's frequency: `short` for texts within the original context, else `long`."""

    original_context: int
    short: tuple[float, ...]
    long: tuple[float, ...]


@dataclass(frozen=True)
class Rope:
    dims: int  # the leading part of a head that is turned
    base: float
    interleaved: bool
    scale: float = 1.0
    magnitude: float = 1.0
    yarn: Yarn | None = None
    long_rope: LongRope | None = None
    factors: tuple[float, ...] | None = None  # a divisor for each pair's frequency, as in Llama 3.1

    def rotation(self, positions: Any, lengths: Any) -> Rotation:
        """For `positions` [..., seq] in texts whose whole `lengths` are [...]."""
        if not self.long_rope:
            return self._tables(positions, self.factors)
        short, long = (self._tables(positions, own) for own in (self.long_rope.short, self.long_rope.long))
        is_long = (lengths > self.long_rope.original_context)[..., None, None]
        is_long, *tables = jnp.broadcast_arrays(is_long, *long, *short)
        return jnp.where(is_long, tables[0], tables[2]), jnp.where(is_long, tables[1], tables[3])

    def _tables(self, positions: Any, factors: tuple[float, ...] | None) -> Rotation:
        """NumPy positions give constants, whose sines XLA cannot repeat in every layer."""
        xp, frequencies = positions.__array_namespace__(), np.float32(self._frequencies(factors))
        angles = xp.multiply(*xp.broadcast_arrays(positions.astype("float32")[..., None], frequencies))
        return xp.cos(angles) * self.magnitude, xp.sin(angles) * self.magnitude

    def _frequencies(self, factors: tuple[float, ...] | None) -> np.ndarray:
        frequencies = self.base ** (-np.arange(0, self.dims, 2) / self.dims) / np.array(factors or 1)
        stretched = self._yarn_ramp(self.yarn) if self.yarn else 1.0
        return frequencies * (1 - stretched + stretched * self.scale)

    def _yarn_ramp(self, yarn: Yarn) -> np.ndarray:
        def pair_that_turns(times: float) -> float:
            return self.dims / 2 * math.log(yarn.original_context / (2 * math.pi * times), self.base)

        first, last = pair_that_turns(yarn.beta_fast), pair_that_turns(yarn.beta_slow)
        if yarn.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.dims - 1)
        return np.clip((np.arange(self.dims // 2) - first) / max(last - first, 1e-3), 0, 1)
