"""What mixers with a state of fixed size keep in the cache."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array


class RecurrentState(NamedTuple):
    history: Any  # [..., kernel_size - 1, channels], the convolution's last inputs
    memory: Any  # [..., heads, rows, columns], all else that the mixer keeps of the text


def history_after(history: Array, new: Array, counts: Array) -> Array:
    """The last rows [..., kept, channels] of `history` and then the first `counts` [...] rows of `new`."""
    if new.shape[-2] == 1 and history.shape[-2]:  # A choice is much cheaper than a gather.
        moves = counts[..., None, None] > 0
        pairs = (history[..., 1:, :], history[..., :-1, :]), (new, history[..., -1:, :])
        return jnp.concatenate([jnp.where(moves, *pair) for pair in pairs], -2)
    rows = jnp.concatenate([history, new], -2)
    kept = counts[..., None] + jnp.arange(history.shape[-2]).reshape((1,) * counts.ndim + (-1,))
    return jnp.take_along_axis(rows, kept[..., None], -2, mode="promise_in_bounds")
