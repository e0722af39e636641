"""Products with dense weights, in a model's precision."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from tljax.ops.groups import sort_into_groups
from tljax.ops.half import half_linear
from tljax.ops.products import matmul


def linear(x: Array, w: Array, half: Any = None) -> Array:
    """`x @ w.mT`, with the operands in the 16-bit type `half` if there is one."""
    return half_linear(x, w, half) if half else matmul(x, w.mT)


def through_experts(x: Array, stacks: Sequence[Array], experts: Array, half: Any = None) -> Array:
    """x [..., k] through its `experts` [..., used] of each stack [count, n, k] in turn, as [..., used, n].

    An index outside the stacks gives zeros.
    """
    groups, used = sort_into_groups(experts.ravel(), len(stacks[0])), experts.shape[-1]
    # Spare rows are zeros, so that a token that is not finite spoils no other expert's gradient.
    owned = groups.places[groups.choices] == jnp.arange(groups.choices.size).reshape(groups.choices.shape)
    rows = jnp.where(owned[..., None], x.reshape(-1, x.shape[-1])[groups.choices // used], 0)
    for stack in stacks:
        rows = linear(rows, stack[groups.experts], half)
    return groups.by_choice(rows).reshape(*experts.shape, rows.shape[-1])
