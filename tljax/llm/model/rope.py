"""Rotary position embeddings, with each way of stretching them to a longer context."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from tljax import ops

# The cosines and sines [..., seq, pairs] of each token's angles.
Rotation = tuple[Array, Array]


class Yarn(NamedTuple):
    """Only slow pairs are stretched: those that turn under `beta_slow` times in the original context."""

    original_context: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0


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
    uses_factors: bool = True  # the model's rope_freqs.weight, if it has one

    def rotation(self, positions: Any, factors: tuple[float, ...] | None, longest: int) -> Rotation:
        """NumPy positions give constants, whose sines XLA cannot repeat in every layer."""
        xp = positions.__array_namespace__()
        frequencies = np.float32(self._frequencies(factors, longest))
        angles = xp.multiply(*xp.broadcast_arrays(positions.astype("float32")[..., None], frequencies))
        return xp.cos(angles) * self.magnitude, xp.sin(angles) * self.magnitude

    def _frequencies(self, factors: tuple[float, ...] | None, longest: int) -> np.ndarray:
        frequencies = self.base ** (-np.arange(0, self.dims, 2) / self.dims)
        if factors and self.uses_factors:
            frequencies /= factors
        if self.long_rope:
            frequencies /= (
                self.long_rope.long if longest > self.long_rope.original_context else self.long_rope.short
            )
        stretched = self._yarn_ramp(self.yarn) if self.yarn else 1.0
        return frequencies * (1 - stretched + stretched * self.scale)

    def _yarn_ramp(self, yarn: Yarn) -> np.ndarray:
        def pair_that_turns(times: float) -> float:
            return self.dims / 2 * math.log(yarn.original_context / (2 * math.pi * times), self.base)

        first = max(math.floor(pair_that_turns(yarn.beta_fast)), 0)
        last = min(math.ceil(pair_that_turns(yarn.beta_slow)), self.dims - 1)
        return np.clip((np.arange(self.dims // 2) - first) / max(last - first, 1e-3), 0, 1)


def rotate(heads: Array, rotation: Rotation, interleaved: bool) -> Array:
    """Turn as much of each head of [..., seq, heads, dim] as the tables cover."""
    dims = 2 * rotation[0].shape[-1]
    if dims == 0:
        return heads
    turned = ops.rope(heads[..., :dims], *rotation, interleaved=interleaved)
    return turned if dims == heads.shape[-1] else jnp.concatenate([turned, heads[..., dims:]], -1)
