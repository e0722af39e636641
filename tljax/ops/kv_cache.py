"""One layer's cached keys and values: their layout, attention against them, and the sizes that suit them.

Position p lies in slot `p % slots`. Only a sliding layer has fewer slots than the cache has positions.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from tljax.native import calls, library
from tljax.native.attention import PAGE, attend
from tljax.ops._arrays import with_rank
from tljax.ops._lowering import Target, with_lowerings
from tljax.ops._rows import is_native
from tljax.ops.attention_kernels import blocked, dense
from tljax.ops.attention_kernels.blocked import Scaled, narrow
from tljax.ops.attention_kernels.dense import Watch
from tljax.ops.attention_kernels.scores import Settings, visible
from tljax.ops.dot_attention import each_sink
from tljax.ops.rotary import Rotation, rotate

# Tokens that each matrix should meet in a chunk of a prompt: enough to hide the unpacking of weights.
# Then the most in a chunk, of all sequences. A short prompt is padded to a whole chunk.
_CPU_CHUNK, _ACCELERATOR_CHUNK = (128, 256), (512, 2048)


class KVCache(NamedTuple):
    """In the native kernel's layout on every device, so that a cache can move between them."""

    keys: Any  # [..., kv_heads, slots / PAGE, dim, PAGE], after rope; with a dim of 0 if they are the values
    values: Any  # [..., kv_heads, slots, dim padded to a multiple of PAGE]


def types(
    batch_shape: tuple[int, ...],
    heads: int,
    dim: int,
    capacity: int,
    window: int,
    dtype: DTypeLike,
    tied: bool = False,
) -> KVCache:
    """With `tied`, each position's key equals its value, needs no rope, and is stored once."""
    pages = -(-(min(capacity, window + _slack(window)) if window else capacity) // PAGE)
    shapes = (heads, pages, 0 if tied else dim, PAGE), (heads, pages * PAGE, -(-dim // PAGE) * PAGE)
    return KVCache(*(jax.ShapeDtypeStruct((*batch_shape, *shape), dtype) for shape in shapes))


def zeros(kinds: Sequence[jax.ShapeDtypeStruct]) -> list[Array]:
    """Arrays of zeros, which on a CPU take memory only as they are written."""

    def plain() -> list[Array]:
        arrays = {kind: jnp.zeros(kind.shape, kind.dtype) for kind in dict.fromkeys(kinds)}
        return [arrays[kind] for kind in kinds]

    if not library.wanted():
        return plain()
    return lax.platform_dependent(cpu=lambda: calls.lazy_zeros(kinds), default=plain)


def copy_rows(cache: KVCache, rows: Array, length: Array, into: KVCache) -> KVCache:
    """The sequences `rows` of `cache`, written over zeros. Pages past `length` tokens stay untouched."""

    def copy_page(page: Array, into: KVCache) -> KVCache:
        def copy(old: Array, new: Array, size: int) -> Array:
            part = lax.dynamic_slice_in_dim(old, page * size, size, 2)[rows]
            return lax.dynamic_update_slice_in_dim(new, part, page * size, 2)

        return KVCache(copy(cache.keys, into.keys, 1), copy(cache.values, into.values, PAGE))

    return lax.fori_loop(0, jnp.minimum(-(-length // PAGE), cache.keys.shape[2]), copy_page, into)


def first_capacity(device: Any, watched: bool) -> int:
    """For a cache that can grow. The native kernel reads only what is filled, and XLA may read all of it."""
    return 8192 if device.platform == "cpu" and library.wanted() and not watched else 512


def chunk_size(sequences: int, share: float, device: Any = None) -> int:
    """How many tokens of each prompt to read at once, where a matrix meets this `share` of the tokens."""
    rows, most = _CPU_CHUNK if (device or jax.local_devices()[0]).platform == "cpu" else _ACCELERATOR_CHUNK
    return min(int(rows / share), max(most // sequences, 16))


def most_at_once(window: int, capacity: int) -> int | None:
    """The most tokens that one call may write, or None if the layer never reuses a slot."""
    return _slack(window) if window and capacity > window + _slack(window) else None


def _slack(window: int) -> int:
    """The slots that a sliding layer has beyond its window. They bound the chunks of a prompt."""
    return 256 if window >= 128 else 64


def cached_attention(
    q: Array,
    new: Sequence[Array],
    cache: KVCache,
    rotation: Rotation,
    starts: Array,
    counts: Array,
    *,
    capacity: int,
    interleaved: bool,
    scale: float,
    window: int,
    softcap: float | None,
    watch: Watch = None,
    half: Any = None,
    sinks: Array | None = None,
) -> tuple[Array, KVCache | None]:
    """Apply rope, write any `new` k and v from the positions `starts` on, and attend causally.

    Tokens past `counts` are padding, which writes nothing and gives zeros. The cache comes back only if
    something was written.
    """
    operands: Any = (each_sink(sinks, q), q, *rotation, starts, counts, *cache, *new)
    how = Settings(scale, True, window, softcap, half, "highest")
    if watch:
        mixed, *updated = _dense(*operands, how=how, interleaved=interleaved, watch=watch, capacity=capacity)
    else:
        mixed, *updated = _attend(*operands, how=how, interleaved=interleaved, native=is_native(q))
    return mixed, KVCache(*updated) if new else None


def _lowered(
    target: Target, sinks: Array, *operands: Array, how: Settings, interleaved: bool, native: bool
) -> Sequence[Array]:
    if native and target.platform == "cpu" and target.takes_kernels:
        numbers: Any = {"scale": how.scale, "window": how.window, "softcap": how.softcap}
        return attend(*operands, sinks, interleaved=interleaved, **numbers)
    if operands[0].size == 0:
        return _dense(sinks, *operands, how=how, interleaved=interleaved)
    q, positions, ends, cache, written = _place(*operands, interleaved=interleaved)
    return [_in_blocks(q, positions, ends, cache, sinks, how, target.platform), *written]


def _in_blocks(
    q: Array, positions: Array, ends: Array, cache: KVCache, sinks: Array, how: Settings, platform: str
) -> Array:
    (length, _, dim), (groups, slots, _) = q.shape[-3:], cache.values.shape[-3:]
    side = blocked.block_side(q, how.window, platform)
    # A loop whose length depends on the data would make an accelerator's decode step wait for the host.
    size = slots if length == 1 and platform != "cpu" else blocked.block_length(slots, side)

    def read(block: Any) -> tuple[Scaled, Scaled, Array]:
        first = jnp.minimum(block * size, slots - size)  # The last block overlaps the one before it.
        keys = lax.dynamic_slice_in_dim(cache.keys, first // PAGE, size // PAGE, -3)
        values = lax.dynamic_slice_in_dim(cache.values, first, size, -2)
        k, v = (narrow(x[..., None, :, :], how.half) for x in _unpaged(KVCache(keys, values), dim))
        own = first + _counting(size, ends)
        return k, v, jnp.where(own >= block * size, _held(own, ends, slots), -1)

    def sight(places: Array) -> tuple[int, Any]:
        return 0, 1 if size == slots else jnp.minimum(places.max(), slots - 1) // size + 1

    return blocked.attend(q, positions, sinks, (groups, dim), read, sight, how, side)[0]


def _dense(
    sinks: Array,
    *operands: Array,
    how: Settings,
    interleaved: bool,
    watch: Watch = None,
    capacity: int | None = None,
    **_: Any,
) -> list[Array]:
    """With a `capacity`, the pattern has a column for each position and not for each slot."""
    q, positions, ends, cache, written = _place(*operands, interleaved=interleaved)
    slots = cache.values.shape[-2]
    k, v = (x.swapaxes(-2, -3).astype(q.dtype) for x in _unpaged(cache, q.shape[-1]))
    if capacity is None:
        held = _held(_counting(slots, ends), ends, slots)
    else:
        held = _counting(capacity, ends)
        k, v = (jnp.take(x, jnp.arange(capacity) % slots, -3) for x in (k, v))
    mask, in_mask = visible(positions, held, how)[..., None, :, :], how._replace(causal=False, window=0)
    return [dense.forward(q, k, v, sinks, mask, how=in_mask, watch=watch)[0], *written]


def _place(*operands: Array, interleaved: bool) -> tuple[Array, Array, Array, KVCache, Sequence[Array]]:
    """q after rope, its positions with -1 for padding, the lengths [..., 1], the cache, and it if written."""
    q, cos, sin, starts, counts, keys, values, *new = operands
    ends, slots = (starts + counts)[..., None], values.shape[-2]
    positions = starts[..., None] + _counting(q.shape[-3], ends)
    if new:
        write = _write
        for _ in range(starts.ndim):
            write = jax.vmap(write)
        targets = jnp.where(positions < ends, positions % slots, slots)
        keys, values = write(keys, values, rotate(new[0], (cos, sin), interleaved), new[1], targets)
    q, cache = rotate(q, (cos, sin), interleaved), KVCache(keys, values)
    return q, jnp.where(positions < ends, positions, -1), ends, cache, cache if new else ()


def _counting(size: int, like: Array) -> Array:
    return with_rank(jnp.arange(size, dtype=jnp.int32), like.ndim)


def _held(slot: Array, ends: Array, slots: int) -> Array:
    """The latest position in a slot, which is negative if there has been none."""
    return ends - 1 - (ends - 1 - slot) % slots


def _unpaged(cache: KVCache, dim: int) -> tuple[Array, Array]:
    """The keys and the values as [..., kv_heads, slots, dim]."""
    values = cache.values[..., :dim]
    return lax.collapse(cache.keys.swapaxes(-1, -2), -3, -1) if cache.keys.shape[-2] else values, values


def _write(keys: Array, values: Array, k: Array, v: Array, slots: Array) -> tuple[Array, Array]:
    if keys.shape[-2]:
        keys = keys.at[:, slots // PAGE, :, slots % PAGE].set(k.astype(keys.dtype), mode="drop")
    v = jnp.pad(v.swapaxes(0, 1), ((0, 0), (0, 0), (0, values.shape[-1] - v.shape[-1])))
    return keys, values.at[:, slots].set(v.astype(values.dtype), mode="drop")


def _result_types(_sinks: Any, q: Any, *operands: Any) -> list[Any]:
    keys, values, *new = operands[4:]
    return [q, keys, values] if new else [q]


_attend = with_lowerings("cached_attention", _dense, _lowered, _result_types)
