"""Attention within a whole sequence, in memory that does not grow with the number of heads."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tljax.ops._rows import skip_padding
from tljax.ops.arithmetic import where
from tljax.ops.dot_attention import attention
from tljax.ops.probabilities import softmax

# Up to this many tokens, all heads attend at once.
SHORT = 512
_QUERY_BLOCKS = 4

Heads = tuple[Array, Array, Array]
Settings = tuple[float, int, float | None]  # the scale, the window and the soft cap
# Takes the pattern [..., heads, queries, keys], and gives the one to use.
Watch = Callable[[Array], Array] | None


def causal_attention(
    q: Array,
    k: Array,
    v: Array,
    scale: float,
    window: int = 0,
    softcap: float | None = None,
    watch: Watch = None,
    real: Array | None = None,
    half: Any = None,
) -> Array:
    """Each query of [..., seq, heads, dim] sees the last `window` keys up to its own, or all of those.

    Only the results of the `real` queries [..., seq] matter.
    """
    seq = q.shape[-3]
    if seq > SHORT and not watch:
        return skip_padding(_long((scale, window, softcap), q, k, v), real)
    return skip_padding(masked_attention(q, k, v, _band(seq, seq, window), scale, softcap, watch), real)


def masked_attention(
    q: Array, k: Array, v: Array, visible: Array, scale: float, softcap: float | None, watch: Watch
) -> Array:
    """`attention`, taken apart where someone watches its pattern."""
    if not watch:
        return attention(q, k, v, visible, scale=scale, softcap=softcap)
    k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = jnp.einsum("...qhd,...khd->...hqk", q, k) * scale
    scores = jnp.tanh(scores / softcap) * softcap if softcap else scores
    return jnp.einsum("...hqk,...khd->...qhd", watch(softmax(where(visible, scores, -jnp.inf))), v)


def _band(queries: int, keys: int, window: int) -> Array:
    """What each query sees, where the last query and the last key are at one position."""
    visible = jnp.tri(queries, keys, keys - queries, dtype=bool)
    return visible & ~jnp.tri(queries, keys, keys - queries - window, dtype=bool) if window else visible


def _forward(settings: Settings, q: Array, k: Array, v: Array) -> tuple[Array, Heads]:
    return _overwrite_groups(lambda *group: [_in_blocks(settings, *group)], q, k, v)[0], (q, k, v)


def _backward(settings: Settings, heads: Heads, g: Array) -> tuple[Array, ...]:
    def gradients(q: Array, k: Array, v: Array, g: Array) -> Heads:
        return jax.vjp(functools.partial(_in_blocks, settings), q, k, v)[1](g)

    return _overwrite_groups(gradients, *heads, g)[:3]


_by_groups = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0,))
_by_groups.defvjp(_forward, _backward)
_long = jax.jit(lambda *arguments: _by_groups(*arguments), static_argnums=0)


def _overwrite_groups(function: Callable[..., Sequence[Array]], *arrays: Array) -> tuple[Array, ...]:
    """Call `function` on the heads of each key head in turn, and write its results over its first arguments.

    `lax.map` would fill fresh buffers, and XLA allocates those of all layers when the program starts.
    """
    groups, axis = arrays[1].shape[-2], arrays[1].ndim - 2
    sizes = [x.shape[axis] // groups for x in arrays]

    def visit(group: Array, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
        parts = (lax.dynamic_slice_in_dim(x, group * n, n, axis) for x, n in zip(arrays, sizes, strict=True))
        results = zip(arrays, function(*parts), sizes, strict=False)
        written = [lax.dynamic_update_slice_in_dim(x, result, group * n, axis) for x, result, n in results]
        return (*written, *arrays[len(written) :])

    return lax.fori_loop(0, groups, visit, arrays)


def _in_blocks(settings: Settings, q: Array, k: Array, v: Array) -> Array:
    """Each block of queries meets only the keys in its sight, which spares most of the masked scores."""
    (scale, window, softcap), seq, blocks = settings, q.shape[-3], []
    for index in range(_QUERY_BLOCKS):
        start, end = seq * index // _QUERY_BLOCKS, seq * (index + 1) // _QUERY_BLOCKS
        first = max(start + 1 - window, 0) if window else 0
        keys, values = (x[..., first:end, :, :] for x in (k, v))
        visible = _band(end - start, end - first, window)
        blocks.append(attention(q[..., start:end, :, :], keys, values, visible, scale=scale, softcap=softcap))
    return jnp.concatenate(blocks, -3)
