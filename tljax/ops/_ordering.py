"""Making XLA wait with work that it could do at the start of a program."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


def after(values: T, x: Array) -> T:
    """The same arrays, but as results of x, so that nothing is made of them before x exists.

    Otherwise XLA may decode or gather all layers' weights at once, and keep them for the backward pass.
    A barrier would not do, since the CPU's compiler drops those.
    """
    if x.size == 0:
        return values
    first = lax.stop_gradient(x)[(0,) * x.ndim]
    never = (first > 1) & (first < 0)
    return jax.tree.map(lambda value: jnp.where(never, jnp.zeros_like(value), value), values)
