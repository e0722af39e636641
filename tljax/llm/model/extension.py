"""Running new tokens against a cache."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tljax.llm.model.cache import Cache, most_at_once
from tljax.llm.model.forward import Start, run_layers, start_at
from tljax.llm.model.hooks import jit_unless_hooked
from tljax.llm.model.scope import Span

if TYPE_CHECKING:
    from tljax.llm.model.transformer import Model


def checked_inputs(model: "Model", inputs: Any) -> tuple[Array, tuple[int, ...], np.ndarray | None]:
    """Ids or embeddings as an array, their shape [..., new], and the count of real tokens if it is known."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(inputs))
    array = jnp.asarray(inputs) if traced or isinstance(inputs, Array) else _on_host(inputs)
    width = model.config.width
    if jnp.issubdtype(array.dtype, jnp.floating) and array.ndim > 1 and array.shape[-1] == width:
        return jnp.asarray(array, jnp.float32), array.shape[:-1], np.full(array.shape[:-2], array.shape[-2])
    if not jnp.issubdtype(array.dtype, jnp.integer) or array.ndim == 0:
        raise TypeError(
            f"expected integer ids [..., new] or embeddings [..., new, {width}], "
            f"got {array.dtype}{list(array.shape)}"
        )
    if traced:
        return jnp.asarray(array, jnp.int32), array.shape, None
    real = np.asarray(array) >= 0
    if (real[..., 1:] > real[..., :-1]).any():
        raise ValueError("a negative id is padding, which must come after all of a sequence's tokens")
    return jnp.asarray(array, jnp.int32), array.shape, real.sum(-1)


def _on_host(inputs: Any) -> np.ndarray:
    try:
        array = np.asarray(inputs)
    except ValueError:
        raise ValueError("the sequences differ in length: pad them on the right with -1") from None
    return array.astype(np.int32) if array.shape[-1:] == (0,) else array


def advance(model: "Model", inputs: Array, cache: Cache, donate: bool = False) -> tuple[Array, Cache]:
    """The last layer's output [..., new, width], and the cache with the new tokens."""
    most = most_at_once(model.config, cache.capacity)
    if most is not None and inputs.shape[cache.lengths.ndim] > most:
        return _in_chunks(model, inputs, cache, most=most)
    start, lengths = _start(replace(model, layers=(), hooks={}), inputs, cache.lengths, cache.capacity)
    done = run_layers(model, start, cache, donate=donate)
    return done.streams[-1], replace(cache, layers=done.states, lengths=lengths)


def checked_logits(model: "Model", hidden: Array, cache: Cache) -> Array:
    """The logits, which are NaN for a sequence that the cache could not hold."""
    fits = jnp.expand_dims(cache.lengths <= cache.capacity, range(cache.lengths.ndim, hidden.ndim))
    return model.logits(jnp.where(fits, hidden, jnp.nan))


@functools.partial(jax.jit, static_argnums=3)
def _start(model: "Model", inputs: Array, lengths: Array, capacity: int) -> tuple[Start, Array]:
    tokens, real = (
        (None, jnp.ones(inputs.shape[:-1], bool)) if inputs.ndim > lengths.ndim + 1 else (inputs, inputs >= 0)
    )
    offsets = lax.broadcasted_iota(jnp.int32, real.shape, real.ndim - 1)
    counts = real.sum(-1, dtype=jnp.int32)
    valid = (lengths >= 0) & (lengths + counts <= capacity) & (real == (offsets < counts[..., None])).all(-1)
    span = Span(lengths[..., None] + offsets, lengths, jnp.where(valid, counts, 0))
    x = inputs if tokens is None else model.embed(tokens)
    return start_at(model, x, tokens, span, span.positions, capacity), jnp.where(
        valid, lengths + counts, capacity + 1
    )


def _scan_chunks(model: "Model", inputs: Array, cache: Cache, most: int) -> tuple[Array, Cache]:
    axis = cache.lengths.ndim
    count, rest = divmod(inputs.shape[axis], most)
    whole, last = jnp.split(inputs, [count * most], axis)
    chunks = jnp.moveaxis(whole.reshape(*whole.shape[:axis], count, most, *whole.shape[axis + 1 :]), axis, 0)
    cache, hidden = lax.scan(lambda cache, chunk: advance(model, chunk, cache)[::-1], cache, chunks)
    hidden = lax.collapse(jnp.moveaxis(hidden, 0, axis), axis, axis + 2)
    if rest:
        last, cache = advance(model, last, cache)
        hidden = jnp.concatenate([hidden, last], axis)
    return hidden, cache


_in_chunks = jit_unless_hooked(_scan_chunks, "most")
