"""The settings of a generation, and the choice of each next token."""

import functools
import math
import operator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tljax import ops

DAMAGED = "the model gave NaN logits: its file or its adapter is damaged"


@dataclass(frozen=True)
class Sampling:
    """The keyword arguments of `generate`, `stream` and `Chat`."""

    max_tokens: int = 256
    temp: float = 0.8
    top_p: float = 0.95
    top_k: int = 40
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("max_tokens", "top_k", "seed"):
            if not 0 <= operator.index(getattr(self, name)) < 2**32:
                raise ValueError(f"{name} must be from 0 to {2**32 - 1}, got {getattr(self, name)}")
        if not math.isfinite(self.temp):
            raise ValueError(f"temp must be a finite number, got {self.temp}")
        if not 0 <= self.top_p <= 1:
            raise ValueError(f"top_p must be from 0 to 1, got {self.top_p}")

    def choose(self, logits: Array, positions: list[int]) -> list[int]:
        """A token for each row of logits. The draw depends on the seed, the row and its position."""
        counters = np.array([self.seed, *positions], np.uint32)
        tokens = _choose(logits, counters, self.temp, self.top_p, self.top_k).tolist()
        if min(tokens) < 0:
            raise ValueError(DAMAGED)
        return tokens


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _choose(logits: Array, counters: Array, temp: float, top_p: float, top_k: int) -> Array:
    def draw(row: Array, index: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(counters[0]), index), position)
        return ops.where(ops.sum(row != row) > 0, -1, ops.sample(row, temp, top_p, top_k, key=key))

    return jax.vmap(draw)(logits, jnp.arange(len(logits), dtype=np.uint32), counters[1:])
