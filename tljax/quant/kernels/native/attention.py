"""Attention against a cache in the native kernel's layout, which attention.h describes."""

import jax
from jax import Array
from jax.typing import DTypeLike

PAGE = 32


def reserve_cache(
    layers: int, slots: int, capacity: int, heads: int, dim: int, dtype: DTypeLike
) -> list[tuple[Array, Array]]:
    """Keys and values for each layer. They take memory only as they fill."""
    keys = jax.ShapeDtypeStruct((slots, heads, capacity // PAGE, dim, PAGE), dtype)
    values = jax.ShapeDtypeStruct((slots, heads, capacity, -(-dim // PAGE) * PAGE), dtype)
    arrays = jax.ffi.ffi_call("tljax_reserve", [keys, values] * layers)()
    return list(zip(arrays[::2], arrays[1::2], strict=True))


def attend(
    q: Array, k: Array, v: Array, slots: Array, starts: Array, keys: Array, values: Array
) -> tuple[Array, Array, Array]:
    """Writes k and v into the cache, in place, and gives the attention of q and the cache."""
    results = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (q, keys, values)]
    call = jax.ffi.ffi_call("tljax_attend", results, input_output_aliases={5: 1, 6: 2})
    mixed, keys, values = call(q, k, v, slots, starts, keys, values)
    return mixed, keys, values
