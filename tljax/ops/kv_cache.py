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
from tljax.native.calls import PAGE
from tljax.ops._lowering import with_cpu_lowering
from tljax.ops._rows import is_native
from tljax.ops.causal_attention import Watch, masked_attention
from tljax.ops.rotary import Rotation, rotate

# Tokens that each matrix should meet in a chunk of a prompt: enough to hide the unpacking of weights.
_CHUNK_ROWS, _MOST_CHUNK_ROWS = 128, 256


class KVCache(NamedTuple):
    """In the native kernel's layout on every device, so that a cache can move between them."""

    keys: Any  # [..., kv_heads, slots / PAGE, dim, PAGE], after rope
    values: Any  # [..., kv_heads, slots, dim padded to a multiple of PAGE]


def types(
    batch_shape: tuple[int, ...], heads: int, dim: int, capacity: int, window: int, dtype: DTypeLike
) -> KVCache:
    pages = -(-(min(capacity, window + _slack(window)) if window else capacity) // PAGE)
    shapes = (heads, pages, dim, PAGE), (heads, pages * PAGE, -(-dim // PAGE) * PAGE)
    return KVCache(*(jax.ShapeDtypeStruct((*batch_shape, *shape), dtype) for shape in shapes))


def zeros(kinds: Sequence[jax.ShapeDtypeStruct]) -> list[Array]:
    """Arrays of zeros, which on a CPU take memory only as they are written."""

    def plain() -> list[Array]:
        arrays = {kind: jnp.zeros(kind.shape, kind.dtype) for kind in dict.fromkeys(kinds)}
        return [arrays[kind] for kind in kinds]

    if not library.wanted():
        return plain()
    return lax.platform_dependent(cpu=lambda: calls.lazy_zeros(kinds), default=plain)


def first_capacity(device: Any, watched: bool) -> int:
    """For a cache that can grow. The native kernel reads only what is filled, and XLA reads all of it."""
    return 8192 if device.platform == "cpu" and library.wanted() and not watched else 512


def chunk_size(sequences: int, share: float) -> int:
    """How many tokens of each prompt to read at once, where a matrix meets this `share` of the tokens."""
    return min(int(_CHUNK_ROWS / share), max(_MOST_CHUNK_ROWS // sequences, 16))


def most_at_once(window: int, capacity: int) -> int | None:
    """The most tokens that one call may write, or None if the layer never reuses a slot."""
    return _slack(window) if window and capacity > window + _slack(window) else None


def _slack(window: int) -> int:
    """The slots that a sliding layer has beyond its window."""
    return min(max(window // 128 * PAGE, 64), 256)


def cached_attention(
    q: Array,
    new: Sequence[Array],
    cache: KVCache,
    rotation: Rotation,
    starts: Array,
    counts: Array,
    *,
    capacity: int,
    watch: Watch = None,
    half: Any = None,
    **settings: Any,
) -> tuple[Array, KVCache | None]:
    """Apply rope, write any `new` k and v from the positions `starts` on, and attend causally.

    Tokens past `counts` are padding, which writes nothing and gives zeros. The `settings` are `interleaved`,
    `scale`, `window` and `softcap`. The cache comes back only if something was written.
    """
    operands: Any = (q, *rotation, starts, counts, *cache, *new)
    if watch:
        mixed, *updated = _in_xla(*operands, **settings, watch=watch, capacity=capacity)
    elif is_native(q):
        mixed, *updated = (_write_and_attend if new else _attend)(*operands, **settings)
    else:
        mixed, *updated = _in_xla(*operands, **settings)
    return mixed, KVCache(*updated) if new else None


def _in_xla(
    *operands: Array,
    interleaved: bool,
    scale: float,
    window: int,
    softcap: float | None,
    watch: Watch = None,
    capacity: int | None = None,
) -> list[Array]:
    """With a `capacity`, the pattern has a column for each position and not for each slot."""
    q, cos, sin, starts, counts, keys, values, *new = operands
    slots, dim = values.shape[-2], q.shape[-1]

    def counting(size: int) -> Array:
        return jnp.arange(size, dtype=jnp.int32).reshape((1,) * starts.ndim + (size,))

    positions, ends = starts[..., None] + counting(q.shape[-3]), (starts + counts)[..., None]
    if new:
        write = _write
        for _ in range(starts.ndim):
            write = jax.vmap(write)
        targets = jnp.where(positions < ends, positions % slots, slots)
        keys, values = write(keys, values, rotate(new[0], (cos, sin), interleaved), new[1], targets)
    k = jnp.moveaxis(keys, (-4, -2), (-2, -1)).reshape(*starts.shape, slots, keys.shape[-4], dim)
    v = values[..., :dim].swapaxes(-2, -3)
    if capacity is None:
        held = ends - 1 - (ends - 1 - counting(slots)) % slots  # the latest position of each slot
    else:
        held, (k, v) = counting(capacity), (jnp.take(x, jnp.arange(capacity) % slots, -3) for x in (k, v))
    back = positions[..., None] - held[..., None, :]
    visible = (back >= 0) & (held >= 0)[..., None, :] & (positions < ends)[..., None]
    visible = visible & (back < window) if window else visible
    q = rotate(q, (cos, sin), interleaved)
    k, v, visible = k.astype(q.dtype), v.astype(q.dtype), visible[..., None, :, :]
    mixed = masked_attention(q, k, v, visible, scale, softcap, watch)
    return [mixed, keys, values] if new else [mixed]


def _write(keys: Array, values: Array, k: Array, v: Array, slots: Array) -> tuple[Array, Array]:
    keys = keys.at[:, slots // PAGE, :, slots % PAGE].set(k.astype(keys.dtype), mode="drop")
    v = jnp.pad(v.swapaxes(0, 1), ((0, 0), (0, 0), (0, values.shape[-1] - v.shape[-1])))
    return keys, values.at[:, slots].set(v.astype(values.dtype), mode="drop")


_write_and_attend = with_cpu_lowering("write_and_attend", _in_xla, calls.attend, like=(0, 5, 6))
_attend = with_cpu_lowering("attend", _in_xla, calls.attend, like=(0,))
