"""Attention's operands in 16 bits. bfloat16 has float32's range, and float16 is scaled into its own."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from tljax.ops._arrays import widen

# Scaled operands lie below 2 to this power, which leaves float16 28 more powers at full precision.
_TOP = 14


class Scaled(NamedTuple):
    """Stands for `values * unit`."""

    values: Array
    unit: Any = 1.0


def gain(half: Any) -> float:
    """The bound on scaled values, and so the factor for weights between 0 and 1."""
    return 2.0**_TOP if half == jnp.float16 else 1.0


def narrow(x: Array, half: Any, axes: tuple[int, ...] = (-3, -2, -1)) -> Scaled:
    """In the type `half`, or else in at least float32. The values along `axes` share a power of two."""
    if half != jnp.float16:
        return Scaled(x.astype(half) if half else widen(x))
    x = x.astype(jnp.float32)
    largest = jnp.max(abs(x), axes, keepdims=True, initial=0)
    # The exponent's field in a float32, which is biased by 127.
    field = jnp.maximum((lax.bitcast_convert_type(largest, jnp.int32) >> 23) - (_TOP - 1), 1)
    unit, inverse = (lax.bitcast_convert_type(bits << 23, jnp.float32) for bits in (field, 254 - field))
    return Scaled((x * inverse).astype(half), unit)


def rounded(x: Array, half: Any) -> Array:
    """[..., seq, heads, dim] as a product would see it, in at least float32. Gradients pass unrounded."""
    x = widen(x)
    if not half:
        return x
    values, unit = narrow(lax.stop_gradient(x), half, (-3, -1))
    return x + lax.stop_gradient(values.astype(x.dtype) * unit - x)
