"""One layer's keys and values, and attention against them.

Position p lies in slot `p % slots`. Only a sliding layer has fewer slots than the cache has positions.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from tljax.llm.model.rope import Rotation, rotate
from tljax.llm.model.scope import Scope
from tljax.llm.model.sequence_attention import Watch, masked_attention
from tljax.native import calls, library
from tljax.native.calls import PAGE
from tljax.ops._lowering import with_cpu_lowering


class KVCache(NamedTuple):
    """In the native kernel's layout on every device, so that a cache can move between them."""

    keys: Any  # [..., kv_heads, slots / PAGE, dim, PAGE], after rope
    values: Any  # [..., kv_heads, slots, dim padded to a multiple of PAGE]


class Settings(NamedTuple):
    interleaved: bool
    scale: float
    window: int


def slack(window: int) -> int:
    """The slots that a sliding layer has beyond its window. That many tokens can be written at once."""
    return min(max(window // 128 * PAGE, 64), 256)


def types(
    batch_shape: tuple[int, ...], heads: int, dim: int, capacity: int, window: int, dtype: DTypeLike
) -> KVCache:
    pages = -(-(min(capacity, window + slack(window)) if window else capacity) // PAGE)
    shapes = (heads, pages, dim, PAGE), (heads, pages * PAGE, -(-dim // PAGE) * PAGE)
    return KVCache(*(jax.ShapeDtypeStruct((*batch_shape, *shape), dtype) for shape in shapes))


def attend(
    scope: Scope,
    how: Settings,
    q: Array,
    new: Sequence[Array],
    rotation: Rotation,
    cache: KVCache,
    watch: Watch,
) -> tuple[Array, KVCache | None]:
    """Write any `new` k and v, and attend. Padding writes nothing and gives zeros."""
    operands: Any = (q, *rotation, scope.span.starts, scope.span.counts, *cache, *new)
    if watch:
        mixed, *updated = _in_xla(*operands, **how._asdict(), watch=watch, capacity=scope.call.capacity)
    elif scope.call.mode.kernel != "xla" and library.available() and q.dtype == jnp.float32 and q.size:
        mixed, *updated = (_write_and_attend if new else _attend)(*operands, **how._asdict())
    else:
        mixed, *updated = _in_xla(*operands, **how._asdict())
    return mixed, KVCache(*updated) if new else None


def _in_xla(
    *operands: Array,
    interleaved: bool,
    scale: float,
    window: int,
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
    mixed = masked_attention(q, k.astype(q.dtype), v.astype(q.dtype), visible[..., None, :, :], scale, watch)
    return [mixed, keys, values] if new else [mixed]


def _write(keys: Array, values: Array, k: Array, v: Array, slots: Array) -> tuple[Array, Array]:
    keys = keys.at[:, slots // PAGE, :, slots % PAGE].set(k.astype(keys.dtype), mode="drop")
    v = jnp.pad(v.swapaxes(0, 1), ((0, 0), (0, 0), (0, values.shape[-1] - v.shape[-1])))
    return keys, values.at[:, slots].set(v.astype(values.dtype), mode="drop")


_write_and_attend = with_cpu_lowering("write_and_attend", _in_xla, calls.attend, like=(0, 5, 6))
_attend = with_cpu_lowering("attend", _in_xla, calls.attend, like=(0,))
