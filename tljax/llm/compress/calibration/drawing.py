"""Drawing a token from each row of probabilities, many times faster than with noise for every token."""

import jax.numpy as jnp
from jax import Array

_GROUP = 256


def drawn(p: Array, chances: Array) -> Array:
    """For p [rows, vocab] and uniform chances [rows, 2], which choose a group and then a token in it."""
    groups = jnp.pad(p, ((0, 0), (0, -p.shape[1] % _GROUP))).reshape(len(p), -1, _GROUP)
    group = _pick(groups.sum(-1), chances[:, :1])
    return group * _GROUP + _pick(groups[jnp.arange(len(p)), group], chances[:, 1:])


def _pick(weights: Array, chance: Array) -> Array:
    totals = jnp.cumsum(weights, -1)
    return (totals < chance * totals[:, -1:]).sum(-1)
