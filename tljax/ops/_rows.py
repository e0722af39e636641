"""Sums along the last axis whose last bits do not depend on how many rows there are.

XLA chooses its order by the array's size. A model that rounds to int8 turns that into other tokens, so on
a CPU it takes these native lowerings.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from tljax.native import calls, library
from tljax.ops._lowering import with_cpu_lowering


def is_native(x: Array) -> bool:
    return library.wanted() and x.dtype == jnp.float32 and x.size > 0


def rows_at_once() -> int:
    """A batch's tokens, where any number would do. A CPU wants their activations in its cache."""
    return 1024 if jax.default_backend() == "cpu" else 16384


def unit_rows(x: Array, eps: Array, centered: bool = False) -> Array:
    """Each row of float32 x, less its mean if `centered`, over its root mean square."""
    return _unit_rows(x, jnp.broadcast_to(eps.astype(x.dtype), (*x.shape[:-1], 1)), centered=centered)[0]


def row_dots(x: Array, vector: Array) -> Array:
    """`x @ vector`, as [..., 1]."""
    operands = x, jnp.broadcast_to(vector.astype(x.dtype), x.shape), x[..., :1]
    return (_row_dots if is_native(x) else _plain_dots)(*operands)[0]


def sum_in_order(x: Array, axis: int) -> Array:
    """Over a short axis, term by term. XLA would make a slow batched matmul of a weighted sum."""
    return functools.reduce(jnp.add, jnp.unstack(x, axis=axis))


def skip_padding(x: Array, real: Array | None) -> Array:
    """x [..., seq, ...], of which only the `real` rows [..., seq] matter.

    On a CPU the others become zeros, which the native matmul skips. That saves nothing in a decode step.
    """
    return x if real is None or real.shape[-1] == 1 else _filled(x, real, 0)


def skip_choices(experts: Array, real: Array | None) -> Array:
    """The same for each token's chosen experts. The native matmul skips negative ones."""
    return experts if real is None else _filled(experts, real, -1)


def _filled(x: Array, real: Array, fill: int) -> Array:
    return jnp.where(jnp.expand_dims(_wanted_rows(real)[0], range(real.ndim, x.ndim)), x, fill)


def _plain_unit_rows(x: Array, eps: Array, centered: bool) -> Sequence[Array]:
    x = x - x.mean(-1, keepdims=True) if centered else x
    return [x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)]


def _plain_dots(a: Array, b: Array, _like_result: Array) -> Sequence[Array]:
    return [(a * b).sum(-1, keepdims=True)]


_unit_rows = with_cpu_lowering("unit_rows", _plain_unit_rows, calls.unit_rows, like=(0,))
_row_dots = with_cpu_lowering("row_dots", _plain_dots, calls.row_dots, like=(2,))
_wanted_rows = with_cpu_lowering(
    "wanted_rows", lambda real: [jnp.ones_like(real)], lambda real: [real], (0,), native=False
)
