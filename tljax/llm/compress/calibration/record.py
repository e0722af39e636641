"""One activation of all the calibration's tokens, kept in half the memory."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array


class Record:
    """It is written and read by batch. bfloat16 has the range for a sink, and errs less than Q8_0."""

    def __init__(self, batches: Sequence[np.ndarray] | np.ndarray) -> None:
        self._shapes = [ids.shape for ids in batches]
        self._ends = np.cumsum([ids.size for ids in batches])
        self._values = np.empty(0)

    def __setitem__(self, batch: int, values: Array) -> None:
        if not self._values.size:
            self._values = np.empty((self._ends[-1], *values.shape[2:]), jnp.bfloat16)
        self._view(batch)[:] = values.astype(jnp.bfloat16)

    def __getitem__(self, batch: int) -> Array:
        return jnp.asarray(self._view(batch)).astype(jnp.float32)

    @property
    def rows(self) -> np.ndarray:
        """[tokens, features], or [choices, features] where a token has several."""
        return self._values.reshape(-1, self._values.shape[-1])

    def _view(self, batch: int) -> np.ndarray:
        shape, end = self._shapes[batch], self._ends[batch]
        return self._values[end - shape[0] * shape[1] : end].reshape(*shape, *self._values.shape[1:])
