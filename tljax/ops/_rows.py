"""Sums along the last axis whose last bits do not depend on how many rows there are.

XLA chooses its order by the array's size. A model that rounds to int8 turns that into other tokens, so on
a CPU it takes these native lowerings.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from tljax.native import calls, library
from tljax.ops._lowering import with_cpu_lowering


def is_native(x: Array) -> bool:
    return library.wanted() and x.dtype == jnp.float32 and x.size > 0


def unit_rows(x: Array, eps: Array) -> Array:
    """Each row of float32 x over its root mean square."""
    return _unit_rows(x, jnp.broadcast_to(eps.astype(x.dtype), (*x.shape[:-1], 1)))[0]


def row_dots(x: Array, vector: Array) -> Array:
    """`x @ vector`, as [..., 1]."""
    operands = x, jnp.broadcast_to(vector.astype(x.dtype), x.shape), x[..., :1]
    return (_row_dots if is_native(x) else _plain_dots)(*operands)[0]


def add_low_rank(y: Array, narrow: Array, wide: Array) -> Array:
    """`y + narrow @ wide`, for `wide` [rank, n]."""
    operands = y, narrow, lax.broadcast(wide, y.shape[:-2])
    return (_add_low_rank if all(map(is_native, operands)) else _plain_low_rank)(*operands)[0]


def _plain_unit_rows(x: Array, eps: Array) -> Sequence[Array]:
    return [x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)]


def _plain_dots(a: Array, b: Array, _like_result: Array) -> Sequence[Array]:
    return [(a * b).sum(-1, keepdims=True)]


def _plain_low_rank(y: Array, narrow: Array, wide: Array) -> Sequence[Array]:
    return [y + narrow @ wide]


_unit_rows = with_cpu_lowering("unit_rows", _plain_unit_rows, calls.unit_rows, like=(0,))
_row_dots = with_cpu_lowering("row_dots", _plain_dots, calls.row_dots, like=(2,))
_add_low_rank = with_cpu_lowering("add_low_rank", _plain_low_rank, calls.add_low_rank, like=(0,))
