"""Tokens sorted by expert into groups of one size, so that a batched product does the work of a ragged one.

`lax.ragged_dot` would need no padding, but on a CPU XLA has it multiply every row by every expert.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

# Fetching a group's matrix costs about as much as multiplying it by this many rows.
_FETCH_ROWS = 256


class Groups(NamedTuple):
    """Each expert's choices fill as many groups as they need. Spare groups come last."""

    choices: Array  # [groups, rows]; any choice at all where a group has rows to spare
    experts: Array  # [groups]
    places: Array  # [choices], among all the groups' rows; past their end for an expert outside the stack
    filled: Array | int  # the number of groups that are not spare

    def by_choice(self, results: Array) -> Array:
        """[groups, rows, n] as [choices, n], with zeros for an expert outside the stack."""
        return results.reshape(-1, results.shape[-1]).at[self.places].get(mode="fill", fill_value=0)


def sort_into_groups(chosen: Array, count: int) -> Groups:
    """`chosen` [choices] are indices into a stack of `count` matrices."""
    total, inside = len(chosen), (chosen >= 0) & (chosen < count)
    if total <= count:  # Few would share a matrix.
        each = jnp.arange(total, dtype=jnp.int32)
        return Groups(each[:, None], jnp.clip(chosen, 0, count - 1), jnp.where(inside, each, total), total)
    rows = _group_rows(total / count)
    groups = (total + count * (rows - 1)) // rows
    chosen = jnp.where(inside, chosen, count)
    order = jnp.argsort(chosen).astype(jnp.int32)
    sizes = (chosen[None] == jnp.arange(count)[:, None]).sum(1, dtype=jnp.int32)
    shares = -(-sizes // rows)
    ends = jnp.cumsum(shares)
    # The spare rows that lie before each expert's first.
    gaps = (ends - shares) * rows - (jnp.cumsum(sizes) - sizes)
    experts = (jnp.arange(groups)[:, None] >= ends[None, :-1]).sum(1, dtype=jnp.int32)
    ranks = jnp.arange(groups * rows, dtype=jnp.int32).reshape(groups, rows) - gaps[experts][:, None]
    places = jnp.where(inside, jnp.argsort(order) + gaps.at[chosen].get(mode="clip"), groups * rows)
    return Groups(order.at[ranks].get(mode="clip"), experts, places, ends[-1])


def _group_rows(mean: float) -> int:
    """An expert wastes half a group on average, and each group fetches a matrix. This balances the two."""
    return 1 << int(math.log2(min(2 * mean, math.sqrt(2 * _FETCH_ROWS * mean))))
