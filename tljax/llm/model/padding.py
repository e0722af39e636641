"""A negative id is padding, wherever it lies.

The forward pass moves each sequence's tokens ahead of its padding, where causal layers cannot see that.
Results, hooks and records get the tokens back in the order given.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from tljax.llm.model.mesh import split_like
from tljax.ops._op import saturated


def checked_ids(tokens: ArrayLike) -> Any:
    ids = _as_array(tokens)
    if ids.ndim == 0 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"tokens must be integer ids [..., seq], got {ids.dtype}{list(ids.shape)}")
    ids = saturated(ids).astype(np.int32)
    return split_like(ids, ids, ids.ndim - 1) if isinstance(ids, Array) else ids  # Sequences stay whole.


def checked_inputs(inputs: ArrayLike, width: int) -> Any:
    """Ids as int32, or embeddings as float32."""
    array = _as_array(inputs)
    if jnp.issubdtype(array.dtype, jnp.floating) and array.ndim > 1 and array.shape[-1] == width:
        return array.astype(np.float32)
    if not jnp.issubdtype(array.dtype, jnp.integer) or array.ndim == 0:
        raise TypeError(
            f"expected integer ids [..., new] or embeddings [..., new, {width}], "
            f"got {array.dtype}{list(array.shape)}"
        )
    return checked_ids(array)


def _as_array(inputs: Any) -> Any:
    """What is on the host stays there, so that its padding is known even under `jit`."""
    if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(inputs)):
        return jnp.asarray(inputs)
    try:
        array = np.asarray(inputs)
    except ValueError:
        raise ValueError("the sequences differ in length: pad them with -1") from None
    return array.astype(np.int32) if array.shape[-1:] == (0,) else array


def marked(embeddings: Array, ids: Any) -> Array:
    """Padding's embedding is all -0.0. It equals zero, and tells `real_tokens` what the id would."""
    return jnp.where(ids[..., None] < 0, np.float32(-0.0), embeddings)


def real_tokens(inputs: Any) -> Any:
    """Which of some ids or embeddings are not padding, in NumPy if their values are known."""
    if not isinstance(inputs, jax.core.Tracer) and getattr(inputs, "is_fully_addressable", True):
        inputs = np.asarray(inputs)
    xp = inputs.__array_namespace__()
    if jnp.issubdtype(inputs.dtype, jnp.integer):
        return inputs >= 0
    return ~((inputs == 0) & xp.signbit(inputs)).all(-1)


def marked_again(stream: Array) -> Array:
    """A stream that a site showed, where padding is ones, with padding as `marked` leaves it."""
    ones = (stream == 1).all(-1, keepdims=True)
    return jnp.where(ones & ~ones.all(-2, keepdims=True), np.float32(-0.0), stream)


def order_of(real: Any) -> Array | None:
    """The places [..., seq] of the tokens and then of the padding, or None where nothing has to move."""
    if real.shape[-1] < 2 or (isinstance(real, np.ndarray) and (real[..., 1:] <= real[..., :-1]).all()):
        return None
    return jnp.argsort(~real, -1)


def along_tokens(by_token: Array, x: Array, axis: int) -> Array:
    """`by_token` [..., seq], shaped to broadcast against x, whose `axis` runs over the tokens."""
    return jnp.expand_dims(
        by_token, [own for own in range(by_token.ndim - 1, x.ndim) if own != axis % x.ndim]
    )


def padding_last(x: Any, order: Array | None, axes: tuple[int, ...] | None = None) -> Any:
    """x [..., seq, ...] with its tokens first. `axes` are those that run over tokens, if not the usual."""
    if order is None or x is None:
        return x
    for axis in axes or (order.ndim - 1,):
        x = jnp.take_along_axis(x, along_tokens(order, x, axis), axis, mode="promise_in_bounds")
    return x


def as_given(x: Any, order: Array | None, axes: tuple[int, ...] | None = None) -> Any:
    """The reverse of `padding_last`."""
    return x if order is None else padding_last(x, jnp.argsort(order, -1), axes)
