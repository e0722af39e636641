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
    heads: tuple[Array, Array, Array],
    rotation: tuple[Array, Array],
    interleaved: bool,
    places: tuple[Array, Array],
    cache: tuple[Array, Array],
) -> tuple[Array, tuple[Array, Array]]:
    """Turns q and k by rope, adds k and v to the cache in place, and gives the attention and the cache."""
    results = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (heads[0], *cache)]
    call = jax.ffi.ffi_call("tljax_attend", results, input_output_aliases={7: 1, 8: 2})
    mixed, keys, values = call(*heads, *rotation, *places, *cache, interleaved=interleaved)
    return mixed, (keys, values)
