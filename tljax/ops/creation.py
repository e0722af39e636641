"""Making arrays, and changing their type."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from tljax.ops._arrays import Shape, as_array, check_int, check_ints
from tljax.ops._op import op
from tljax.ops._rule import apply_rule
from tljax.ops.shapes import reshape


def _float_type(dtype: DTypeLike) -> Any:
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a float type, got {jnp.dtype(dtype)}")
    return dtype


def new(data: Any, shape: Shape | None = None, dtype: DTypeLike | None = None) -> Array:
    """An array from nested sequences or another array, laid out row by row in `shape` if that is given.

    Its dtype is the one that `jnp.asarray` picks, unless given. The gradient is `g` in the shape of `data`.

    >>> tl.new([1, 2, 3, 4], (2, 2), "float32").tolist()
    [[1.0, 2.0], [3.0, 4.0]]
    """
    try:
        array = as_array(jnp.asarray(data, dtype))
        return reshape(array, array.shape if shape is None else shape)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"new: {str(error).removeprefix('reshape: ')}") from error


@op("shape", "dtype")
def zeros(shape: Shape, dtype: DTypeLike = jnp.float32) -> Array:
    """An array of 0. It is a constant, with no gradient."""
    return jnp.zeros(check_ints(shape, "a size", least=0), dtype)


@op("shape", "dtype")
def ones(shape: Shape, dtype: DTypeLike = jnp.float32) -> Array:
    """An array of 1. It is a constant, with no gradient."""
    return jnp.ones(check_ints(shape, "a size", least=0), dtype)


@op("shape", "dtype")
def randn(shape: Shape, dtype: DTypeLike = jnp.float32, *, key: Array) -> Array:
    """Draws from the standard normal distribution, with no gradient. One key always gives the same draws."""
    return jax.random.normal(key, check_ints(shape, "a size", least=0), _float_type(dtype))


@op("size", "dtype")
def causal_mask(size: int, dtype: DTypeLike = jnp.float32) -> Array:
    """A `[size, size]` mask to add to scores: 0 on and below the diagonal, -inf above. It has no gradient."""
    visible = jnp.tri(check_int(size, "size", least=0), dtype=bool)
    return jnp.where(visible, 0, -jnp.inf).astype(_float_type(dtype))


@op("dtype")
def cast(x: ArrayLike, dtype: DTypeLike) -> Array:
    """`x` in another dtype. Between float types the gradient is `g` cast back, and otherwise there is none.

    A float becomes an integer by dropping its fraction. 64-bit types need JAX's x64 mode.
    """
    x = as_array(x)
    if not jnp.issubdtype(dtype, jnp.floating):
        return as_array(x.astype(dtype))
    return apply_rule(lambda x: (x.astype(dtype), None), lambda _, g: [g], x)


@op()
def detach(x: ArrayLike) -> Array:
    """`x` as a constant: the gradient through it is 0, at every order."""
    return lax.stop_gradient(as_array(x))
