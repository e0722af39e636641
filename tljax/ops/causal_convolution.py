"""A convolution over the past of a sequence."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from tljax.native import calls, library
from tljax.ops._arrays import as_float, widen
from tljax.ops._lowering import with_cpu_lowering
from tljax.ops._op import op
from tljax.ops._rule import Gradients, apply_rule
from tljax.ops._sharding import Spec, merged, sharded, spec_of


def causal_conv1d(x: ArrayLike, weight: ArrayLike, history: ArrayLike | None = None) -> Array:
    """Convolve each channel of `x [..., seq, channels]` with its own row of `weight [channels, size]`.

    `out[t, c] = Σ weight[c, j] · x[t − size + 1 + j, c]`, so the last tap meets the present. The rows before
    the first are `history [..., size − 1, channels]`, or zeros. The gradient of `x` and `history` is `g`
    convolved with the flipped kernel, and that of `weight` is `x` correlated with `g`.
    """
    return _causal_conv1d(x, weight, history, library.wanted())


def _result_spec(x: Array, weight: Array, history: Array | None) -> Spec:
    *batch, _, channels = spec_of(x if history is None else history)
    return merged(spec_of(x), spec_of(weight)[:1], (*batch, None, channels))


@op("native")
@sharded(_result_spec)
def _causal_conv1d(x: Any, weight: Any, history: Any, native: bool) -> Array:
    x, weight = as_float(x), as_float(weight)
    if x.ndim < 2 or weight.ndim != 2 or weight.shape[0] != x.shape[-1] or weight.shape[1] == 0:
        raise ValueError(
            f"expected x [..., seq, channels] and weight [channels, size], got {x.shape} and {weight.shape}"
        )
    (*batch, seq, channels), size = x.shape, weight.shape[1]
    past = (*batch, size - 1, channels)
    history = jnp.zeros(past, x.dtype) if history is None else as_float(history)
    if history.shape != past:
        raise ValueError(f"history must be [..., size - 1, channels] = {past}, got {history.shape}")
    dtype = jnp.result_type(x, weight, history)

    wide = jnp.promote_types(dtype, widen(x).dtype)
    run = _fast if native and wide == jnp.float32 and x.size else _plain

    def slide(x: Array, weight: Array, history: Array) -> Array:
        return run(x, lax.broadcast(weight, batch), history)[0]

    def backward(saved: Any, g: Array) -> Gradients:
        x, weight, history = saved
        nothing, rows = jnp.zeros_like(history), jnp.concatenate([history, x], -2)
        by_rows = slide(jnp.concatenate([g, nothing], -2), weight[:, ::-1], nothing)
        by_taps = [jnp.sum(g * rows[..., j : j + seq, :], range(g.ndim - 1)) for j in range(size)]
        return by_rows[..., size - 1 :, :], jnp.stack(by_taps, -1), by_rows[..., : size - 1, :]

    operands = (array.astype(wide) for array in (x, weight, history))
    return apply_rule(lambda *arrays: (slide(*arrays), arrays), backward, *operands).astype(dtype)


def _plain(x: Array, weight: Array, history: Array) -> Sequence[Array]:
    rows, seq = jnp.concatenate([history, x], -2), x.shape[-2]
    terms = (rows[..., j : j + seq, :] * weight[..., None, :, j] for j in range(weight.shape[-1]))
    return [functools.reduce(jnp.add, terms)]


_fast = with_cpu_lowering("causal_conv1d", _plain, calls.causal_conv1d, like=(0,))
