"""Rotary position embeddings."""

from numbers import Integral
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tljax.ops import arithmetic, unary
from tljax.ops._arrays import (
    as_array,
    as_float,
    as_indices,
    as_scalar,
    broadcasts_to,
    cast_like,
    check_int,
    check_number,
    widen,
    with_rank,
)
from tljax.ops._op import op, saturated
from tljax.ops._rule import Gradients, apply_rule
from tljax.ops._sharding import Spec, merged, sharded, spec_of

# The cosines and sines [..., seq, pairs] of each token's angles.
Rotation = tuple[Array, Array]


def rope_tables(
    positions: ArrayLike, dim: int, base: float = 10000.0, factors: ArrayLike | None = None
) -> tuple[Array, Array]:
    """Float32 tables `(cos, sin)`, each `[..., dim / 2]`, of the angles `p · base^(-2i/dim) / factors[i]`.

    `positions` is an array of any shape, or a Python integer n for 0 to n - 1. At position 0 cos is 1
    and sin is 0. Float positions and factors get their gradients from `cos`, `sin`, `mul` and `div`.
    """
    if isinstance(positions, Integral):
        positions = np.arange(check_int(positions, "rope_tables: a count of positions", least=0))
    return _rope_tables(positions, dim, base, factors)


@op("dim", "base")
def _rope_tables(
    positions: ArrayLike, dim: int, base: float, factors: ArrayLike | None
) -> tuple[Array, Array]:
    if check_int(dim, "dim", least=0) % 2:
        raise ValueError(f"dim must be even, got {dim}")
    if check_number(base, "base") <= 0:
        raise ValueError(f"base must be above 0, got {base}")
    frequencies = jnp.asarray(float(base) ** (-np.arange(0, dim, 2) / dim), jnp.float32)
    if factors is not None:
        factors = as_array(factors)
        if not broadcasts_to(factors.shape, frequencies.shape):
            raise ValueError(
                f"factors must have shape {frequencies.shape} for dim {dim}, got {factors.shape}"
            )
        frequencies = arithmetic.div(frequencies, factors.astype(jnp.float32))
    angles = arithmetic.mul(as_array(positions).astype(jnp.float32)[..., None], frequencies)
    return unary.cos(angles), unary.sin(angles)


def rope(
    x: ArrayLike, cos: ArrayLike, sin: ArrayLike, pos: ArrayLike = 0, interleaved: bool = False
) -> Array:
    """Turn each pair `(u, v)` of `x` into `(u · cos - v · sin, u · sin + v · cos)`.

    `x` is `[seq, dim]` or `[..., seq, heads, dim]`. The tables are `[rows, dim / 2]`, with leading axes if
    sequences differ, and token j uses row `pos + j`. Element i pairs with i + dim/2, or with its neighbour if
    `interleaved`. The gradient of `x` is `g` turned back, and the tables get their true gradients too.
    Running off the tables is an error if `pos` is a Python integer, and gives NaN if it is an array.
    """
    x_shape, table_shape = getattr(x, "shape", ()), getattr(cos, "shape", ())
    if isinstance(pos, Integral) and len(x_shape) > 1 and len(table_shape) > 1:
        seq = x_shape[-3:][0]
        if not 0 <= int(pos) <= table_shape[-2] - seq:
            raise ValueError(f"rope: {seq} tokens from position {pos} do not fit in tables {table_shape}")
    return _rope(x, cos, sin, pos, interleaved)


def rotate(heads: Array, rotation: Rotation, interleaved: bool) -> Array:
    """`rope` on as much of each head of [..., seq, heads, dim] as the tables cover."""
    dims = 2 * rotation[0].shape[-1]
    if dims == 0:
        return heads
    turned = rope(heads[..., :dims], *rotation, interleaved=interleaved)
    return turned if dims == heads.shape[-1] else jnp.concatenate([turned, heads[..., dims:]], -1)


def _check_shapes(x: tuple[int, ...], cos: tuple[int, ...], sin: tuple[int, ...]) -> None:
    fits = len(x) > 1 and len(cos) > 1 and cos == sin and x[-1] == 2 * cos[-1] and x[-3:][0] <= cos[-2]
    if not fits or not broadcasts_to(cos[:-2], x[:-3]):
        raise ValueError(
            "expected x [seq, dim] or [..., seq, heads, dim] and two tables [at least seq, dim / 2], "
            f"got {x}, {cos} and {sin}"
        )


def _leading(table: Array) -> Spec:
    """The spec that a table's leading axes give to [..., seq, heads, dim]."""
    return (*spec_of(table)[:-2], None, None, None) if table.ndim > 2 else ()


@op("interleaved", pos=saturated)
@sharded(lambda x, cos, sin: merged(spec_of(x), _leading(cos), _leading(sin)))
def _rope(x: ArrayLike, cos: ArrayLike, sin: ArrayLike, pos: ArrayLike, interleaved: bool) -> Array:
    x, cos, sin, pos = as_float(x), as_float(cos), as_float(sin), as_indices(as_scalar(pos, "pos"), "pos")
    _check_shapes(x.shape, cos.shape, sin.shape)
    seq, half, rank = x.shape[-3:][0], cos.shape[-1], x.ndim
    pair_axis = -1 if interleaved else -2

    def rows_in_use(table: Array) -> Array:
        rows = lax.dynamic_slice_in_dim(table, pos, seq, table.ndim - 2)
        rows = jnp.where((pos >= 0) & (pos <= table.shape[-2] - seq), rows, jnp.nan)
        return rows if rank == 2 else with_rank(rows[..., None, :], rank)

    def split(x: Array) -> tuple[Array, ...]:
        pairs = widen(x).reshape(*x.shape[:-1], *((half, 2) if interleaved else (2, half)))
        return jnp.unstack(pairs, axis=pair_axis)

    def turn(x: Array, cos: Array, sin: Array) -> Array:
        u, v = split(x)
        return cast_like(jnp.stack([u * cos - v * sin, u * sin + v * cos], pair_axis).reshape(x.shape), x)

    def backward(saved: Any, g: Array) -> Gradients:
        x, cos, sin = saved
        (u, v), (gu, gv) = split(x), split(g)
        return turn(g, cos, -sin), gu * u + gv * v, gv * u - gu * v

    return apply_rule(lambda *saved: (turn(*saved), saved), backward, x, rows_in_use(cos), rows_in_use(sin))
