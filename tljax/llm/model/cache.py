"""The keys and values of earlier tokens, and attention against them.

A layer's cache is a pair of arrays, with slots on axis 0 and positions on axis 2. A slot holds one sequence.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from tljax import ops
from tljax.llm.model.config import Config
from tljax.native import attention as native

LayerCache = tuple[Array, Array]


class Places(NamedTuple):
    """For each sequence of a batch, its slot and the position of its first new token."""

    slots: Array
    starts: Array


@functools.partial(jax.jit, static_argnums=range(5))
def allocate(config: Config, slots: int, capacity: int, dtype: DTypeLike, paged: bool) -> list[LayerCache]:
    """An empty cache for each layer. `paged` gives the native kernel's layout."""
    if paged:
        return native.reserve_cache(config.layers, slots, capacity, config.kv_heads, config.head_dim, dtype)
    shape = (slots, config.kv_heads, capacity, config.head_dim)
    return [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(config.layers)]


@jax.jit
def doubled(cache: LayerCache) -> LayerCache:
    keys, values = (jnp.concatenate([array, jnp.zeros_like(array)], axis=2) for array in cache)
    return keys, values


def attend(
    heads: tuple[Array, Array, Array],
    rotation: tuple[Array, Array],
    interleaved: bool,
    places: Places,
    cache: LayerCache,
) -> tuple[Array, LayerCache]:
    """Rope and causal attention for new q, k and v [batch, new, heads, dim], and the updated cache."""
    (q, k, v), (keys, values) = heads, cache
    if keys.ndim > values.ndim:
        return native.attend(heads, rotation, interleaved, places, cache)
    q, k = (ops.rope(x, *rotation, interleaved=interleaved) for x in (q, k))
    positions = places.starts[:, None] + jnp.arange(q.shape[1], dtype=jnp.int32)[None]
    keys = keys.at[places.slots[:, None], :, positions].set(k.astype(keys.dtype))
    values = values.at[places.slots[:, None], :, positions].set(v.astype(values.dtype))
    visible = jnp.arange(keys.shape[2])[None, None, None] <= positions[:, None, :, None]
    k, v = (array[places.slots].swapaxes(1, 2).astype(q.dtype) for array in (keys, values))
    return ops.attention(q, k, v, visible), (keys, values)
