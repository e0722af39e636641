"""The KV cache: what a model remembers of earlier tokens."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from tljax.llm.model.block import Mixer
from tljax.llm.model.config import Config
from tljax.llm.model.mesh import TENSOR, batch_spec, is_shared_out, locally, replicated
from tljax.ops import kv_cache
from tljax.ops._rule import match_varying


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Cache:
    """A pytree from `Model.init_cache`. Every leaf starts with the batch axes.

    `lengths` counts each sequence's tokens. It exceeds `capacity` for one that was given too many.
    """

    layers: tuple[Any, ...]  # each layer's keys and values or recurrent state, or None
    lengths: Array
    capacity: int = field(metadata={"static": True})
    planned: Array | None = None  # each sequence's final length, for LongRoPE, if that is not the capacity

    def __repr__(self) -> str:
        size = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(self.layers))
        return f"Cache(lengths={self.lengths}, capacity={self.capacity:,}, {size / 1e6:,.1f} MB)"


def state_types(
    config: Config, batch_shape: tuple[int, ...], capacity: int, dtype: DTypeLike
) -> tuple[Any, ...]:
    return tuple(block.mixer.state_types(batch_shape, capacity, dtype) for block in config.blocks)


def state_spec(mixer: Mixer, mesh: Any, batch_shape: tuple[int, ...], cached: bool = True) -> Any:
    """How a layer's state is split. Without a cache, keys and values have their tokens before their heads."""

    def spec(axis: int) -> jax.P:
        heads = [*[None] * axis, TENSOR] if axis >= 0 and is_shared_out(mesh, mixer.kv_heads) else []
        return jax.P(*batch_spec(mesh, batch_shape), *heads)

    return jax.tree.map(spec, mixer.head_axes if cached else 1)


def empty_cache(
    config: Config, capacity: int, batch_shape: int | Sequence[int], dtype: DTypeLike, mesh: Any
) -> Cache:
    capacity = operator.index(capacity)
    shape = tuple(map(operator.index, batch_shape if isinstance(batch_shape, Sequence) else [batch_shape]))
    if capacity < 1 or min(shape, default=0) < 0:
        raise ValueError(
            f"a cache needs a capacity of at least 1 and a batch shape, got {capacity} and {shape}"
        )
    return _empty(config, min(capacity, config.context_length), shape, dtype, mesh)


@functools.partial(jax.jit, static_argnums=range(5))
def _empty(config: Config, capacity: int, batch_shape: tuple[int, ...], dtype: DTypeLike, mesh: Any) -> Cache:
    def zeros(types: Any) -> Any:
        leaves, structure = jax.tree.flatten(types)
        return jax.tree.unflatten(structure, kv_cache.zeros(leaves))

    def own_part(spec: jax.P, types: Any) -> Any:
        part = jax.NamedSharding(mesh, spec).shard_shape
        return jax.tree.map(lambda kind: kind.update(shape=part(kind.shape)), types)

    types = state_types(config, batch_shape, capacity, dtype)
    if mesh is None:
        layers = zeros(types)
    else:
        specs = tuple(state_spec(block.mixer, mesh, batch_shape) for block in config.blocks)
        layers = locally(lambda: zeros(jax.tree.map(own_part, specs, types)), mesh, (), specs)
    return Cache(layers, replicated(jnp.zeros(batch_shape, jnp.int32), mesh), capacity)


def grown(config: Config, cache: Cache, capacity: int) -> Cache:
    """With a larger capacity. A layer that gains slots has not yet reused any, so its contents stay put."""

    def pad(leaf: Array, kind: jax.ShapeDtypeStruct) -> Array:
        widths = [(0, new - old) for old, new in zip(leaf.shape, kind.shape, strict=True)]
        return leaf if leaf.shape == kind.shape else jnp.pad(leaf, widths)

    types = state_types(config, cache.lengths.shape, capacity, jnp.float32)
    return replace(cache, layers=jax.tree.map(pad, cache.layers, types), capacity=capacity)


def repeated(config: Config, cache: Cache, rows: Array, mesh: Any) -> Cache:
    """From a cache of a list of sequences, one in which sequence i is a copy of `rows[i]`."""
    longest = cache.lengths.max()
    pairs = zip(config.blocks, cache.layers, strict=True)
    layers = tuple(_repeated(block.mixer, mesh, state, rows, longest) for block, state in pairs)
    lengths, planned = replicated(jax.tree.map(lambda x: x[rows], (cache.lengths, cache.planned)), mesh)
    return Cache(layers, lengths, cache.capacity, planned)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _repeated(mixer: Mixer, mesh: Any, state: Any, rows: Array, longest: Array) -> Any:
    def copy(state: Any, rows: Array, longest: Array) -> Any:
        if not isinstance(state, kv_cache.KVCache):
            return jax.tree.map(lambda x: x[rows], state)
        room = kv_cache.zeros([jax.ShapeDtypeStruct((len(rows), *x.shape[1:]), x.dtype) for x in state])
        return kv_cache.copy_rows(state, rows, longest, kv_cache.KVCache(*match_varying(*room, *state)[:2]))

    if mesh is None:
        return copy(state, rows, longest)
    specs = state_spec(mixer, mesh, (1,)), batch_spec(mesh, rows.shape), jax.P()
    return locally(copy, mesh, specs, state_spec(mixer, mesh, rows.shape), state, rows, longest)


def check_cache(config: Config, cache: Cache) -> None:
    if not isinstance(cache, Cache):
        raise TypeError(f"the cache should come from model.init_cache, got {type(cache).__name__}")
    expected = state_types(config, jnp.shape(cache.lengths), cache.capacity, jnp.float32)
    wanted, got = ([leaf.shape for leaf in jax.tree.leaves(own)] for own in (expected, cache.layers))
    if wanted != got:
        raise ValueError("the cache does not fit this model: make one with its init_cache")


def most_at_once(config: Config, capacity: int) -> int | None:
    """The most tokens that one pass may add, if any layer has a limit."""
    return min(filter(None, (block.mixer.most_at_once(capacity) for block in config.blocks)), default=None)
