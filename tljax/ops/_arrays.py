"""Checks and conversions of an op's arguments. `op` adds the op's name to these errors."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Axes = int | Sequence[int] | None
Shape = int | Sequence[int]
Pair = int | Sequence[int]


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def is_packed(x: Any) -> bool:
    """Whether it is a QTensor, which the ops cannot import."""
    return hasattr(type(x), "_take_rows")


def as_array(x: Any) -> Array:
    if is_packed(x):
        raise TypeError(
            "expected an array, got a QTensor; tl.qmatmul(x, q) is x @ q.T, and tl.dequantize unpacks it"
        )
    if not isinstance(x, Array | np.ndarray | np.generic | int | float):
        raise TypeError(f"expected an array or a scalar, got {type(x).__name__}; convert it with tl.new")
    x = jnp.asarray(x)
    if not (is_float(x) or jnp.issubdtype(x.dtype, jnp.integer) or x.dtype == bool):
        raise TypeError(f"expected real numbers, got {x.dtype}")
    return x


def as_float(x: Any) -> Array:
    """Integers and booleans become the float type that `jax.numpy` would give them."""
    x = as_array(x)
    return x if is_float(x) else x.astype(jax.eval_shape(jnp.exp, x).dtype)


def as_indices(x: Any, name: str) -> Array:
    """As int32, with values that do not fit held at its limits."""
    x = as_array(x)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, got {x.dtype}; convert with tl.cast(..., 'int32')")
    own, target = jnp.iinfo(x.dtype), jnp.iinfo(jnp.int32)
    if own.max > target.max:
        x = jnp.clip(x, max(own.min, target.min), target.max)
    return x.astype(jnp.int32)


def as_scalar(x: Any, name: str) -> Array:
    x = as_array(x)
    if x.ndim:
        raise ValueError(f"{name} must be a scalar, got shape {x.shape}")
    return x


def widen(x: Array) -> Array:
    """In at least float32, for computing."""
    return x if is_float(x) and x.dtype.itemsize >= 4 else x.astype(jnp.float32)


def cast_like(result: Array, x: Array) -> Array:
    """Undo `widen`. Skipping a needless cast keeps the result of a Python scalar weakly typed."""
    return result if result.dtype == x.dtype else result.astype(x.dtype)


def with_rank(x: Array, rank: int) -> Array:
    """With leading axes of size 1 added, so that it broadcasts under strict rank promotion."""
    return jnp.expand_dims(x, range(rank - x.ndim)) if 0 < x.ndim < rank else x


def aligned(*arrays: Array) -> list[Array]:
    """The arrays at one rank, after checking that they broadcast together."""
    shapes = [x.shape for x in arrays]
    try:
        rank = len(np.broadcast_shapes(*shapes))
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ValueError(
            f"shapes {listed} do not broadcast: from the right, sizes must match or be 1"
        ) from None
    return [with_rank(x, rank) for x in arrays]


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def check_int(value: Any, name: str, least: int | None = None) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def check_number(value: Any, name: str, least: float = -np.inf, most: float = np.inf) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not least <= float(value) <= most:
        raise ValueError(f"{name} must lie in [{least}, {most}], got {value}")
    return float(value)


def check_ints(values: Any, name: str, least: int | None = None) -> tuple[int, ...]:
    """One integer or a sequence of them, as a tuple."""
    return tuple(check_int(v, name, least) for v in (values if isinstance(values, Sequence) else [values]))


def check_pair(value: Pair, name: str, least: int) -> tuple[int, ...]:
    """A setting for height and width, given once or for each."""
    values = check_ints(value, name, least)
    if len(values) not in (1, 2):
        raise ValueError(f"{name} must be an integer or a (height, width) pair, got {value}")
    return values[0], values[-1]


def check_axis(axis: Any, shape: Sequence[int], added: int = 0) -> int:
    """The axis counted from the front, in an array of `shape` with `added` more axes."""
    rank = len(shape) + added
    if not -rank <= check_int(axis, "axis") < rank:
        allowed = f"use {-rank} to {rank - 1}" if rank else "a scalar has no axes"
        raise ValueError(f"axis {axis} is out of range for shape {tuple(shape)}; {allowed}")
    return int(axis) % rank


def check_axes(axes: Axes, shape: Sequence[int], added: int = 0) -> tuple[int, ...]:
    """Distinct axes counted from the front. None means all."""
    if axes is None:
        return tuple(range(len(shape)))
    checked = tuple(check_axis(axis, shape, added) for axis in check_ints(axes, "axis"))
    if len(set(checked)) < len(checked):
        raise ValueError(f"axis {axes} names an axis of shape {tuple(shape)} twice")
    return checked


def check_vector(vector: Any, name: str, shape: Sequence[int], axis: int) -> Array | None:
    """An optional parameter with one value for each position along an axis of `shape`."""
    if vector is None:
        return None
    vector = as_float(vector)
    if vector.shape != (shape[axis],):
        raise ValueError(f"{name} must have shape {(shape[axis],)} to go with {shape}, got {vector.shape}")
    return vector


def along(vector: Array, axis: int, rank: int) -> Array:
    """A vector laid along one axis of an array of the given rank."""
    return jnp.expand_dims(vector, [i for i in range(rank) if i != axis % rank])
