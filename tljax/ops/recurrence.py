"""The gated delta rule: linear attention whose state is corrected towards each new value."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from tljax.native import calls, library
from tljax.ops._arrays import as_float, widen
from tljax.ops._lowering import with_cpu_lowering
from tljax.ops._op import op
from tljax.ops._rule import Gradients, apply_rule
from tljax.ops._sharding import Spec, merged, sharded, spec_of

# Tokens whose effects on one another are found at once. The backward pass keeps a state for each chunk.
CHUNK = 64
# A state that decays by this is gone in float32. The floor keeps sums of such terms finite and precise.
LEAST_LOG_DECAY = -104

_dot = functools.partial(jnp.matmul, precision="highest")


def gated_delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    log_decay: ArrayLike,
    beta: ArrayLike,
    state: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """The outputs, like `v`, and the last state of this recurrence, which each head runs on its own:

    `S ← exp(log_decay) · S`, then `S ← S + beta · k (v − kᵀS)ᵀ`, then `out = qᵀS`.

    `q` and `k` are [..., seq, heads, key_dim], `v` is [..., seq, heads, value_dim], `log_decay` and `beta`
    are [..., seq, heads], and `state` is [..., heads, key_dim, value_dim], or zeros. Nothing is scaled or
    normed. A token with both `log_decay` and `beta` 0 leaves the state as it was. A float32 `state`
    stays float32 beside narrower inputs. The gradient is the true derivative, found from one state for every
    64 tokens.
    """
    return _gated_delta_rule(q, k, v, log_decay, beta, state, library.wanted())


def _result_specs(q: Array, k: Array, v: Array, log_decay: Array, beta: Array, state: Any) -> list[Spec]:
    *batch, seq, heads = merged(*(spec_of(x)[: beta.ndim] for x in (q, k, v, log_decay, beta)))
    keys = merged(spec_of(q)[-1:], spec_of(k)[-1:])
    *batch, heads, key, value = merged((*batch, heads, *keys, spec_of(v)[-1]), spec_of(state))
    return [(*batch, seq, heads, value), (*batch, heads, key, value)]


@op("native")
@sharded(_result_specs)
def _gated_delta_rule(q: Any, k: Any, v: Any, log_decay: Any, beta: Any, state: Any, native: bool) -> Any:
    q, k, v, log_decay, beta = given = [as_float(x) for x in (q, k, v, log_decay, beta)]
    if q.ndim < 3 or q.shape != k.shape or {v.shape[:-1], log_decay.shape, beta.shape} != {q.shape[:-1]}:
        raise ValueError(
            "expected q and k [..., seq, heads, key_dim], v [..., seq, heads, value_dim], and log_decay "
            f"and beta [..., seq, heads], got {', '.join(str(x.shape) for x in given)}"
        )
    shape, dtype = (*q.shape[:-3], *q.shape[-2:], v.shape[-1]), jnp.result_type(*given)
    state = jnp.zeros(shape, dtype) if state is None else as_float(state)
    if state.shape != shape:
        raise ValueError(f"the state must be [..., heads, key_dim, value_dim] = {shape}, got {state.shape}")
    if q.size == 0 or v.size == 0:
        return jnp.zeros(v.shape, dtype), state
    wide = jnp.result_type(*map(widen, (*given, state)))
    run = _fast if native and wide == jnp.float32 else _plain

    def forward(*operands: Array) -> tuple[Any, Any]:
        return tuple(run(*operands)), operands

    out, last = apply_rule(forward, _backward, *(x.astype(wide) for x in (*given, state)))
    return out.astype(dtype), last.astype(jnp.result_type(dtype, state))


class _Chunk(NamedTuple):
    """What a chunk's tokens do to one another and to the state. Row i is token i."""

    kept: Array  # [c, 1]: how much of the chunk's first state is left at each token
    between: Array  # [c, c]: how much of token j's write is left at token i, 0 for a later j
    lasting: Array  # [c, 1]: how much of each write is left at the chunk's end
    overlaps: Array  # [c, c]: (k_i · k_j) · between, for earlier j only
    inverse: Array  # [c, c]: (I + beta · overlaps)⁻¹, which corrects each write for the earlier ones
    recalled: Array  # [c, value_dim]: what each key reads from the first state
    writes: Array  # [c, value_dim]: beta · (v − kᵀS), for the state S that each token meets

    @classmethod
    def of(cls, k: Array, v: Array, log_decay: Array, beta: Array, state: Array) -> "_Chunk":
        total = jnp.cumsum(jnp.maximum(log_decay, LEAST_LOG_DECAY), -2)
        between = jnp.tril(jnp.exp(jnp.tril(total - total.mT)))
        kept, overlaps, recalled = jnp.exp(total), jnp.tril(_dot(k, k.mT) * between, -1), _dot(k, state)
        inverse = _inverse(beta * overlaps)
        writes = _dot(inverse, beta * (v - kept * recalled))
        return cls(kept, between, between[..., -1, :, None], overlaps, inverse, recalled, writes)

    def next_state(self, k: Array, state: Array) -> Array:
        return self.kept[..., -1:, :] * state + _dot((k * self.lasting).mT, self.writes)


def _inverse(lower: Array) -> Array:
    """(I + lower)⁻¹ for a strictly lower triangle, from the inverses of ever larger diagonal blocks.

    Two of jaxlib's batched triangular solves at once can deadlock a CPU's thread pool.
    """
    row, column = (lax.broadcasted_iota(jnp.int32, lower.shape, lower.ndim - axis) for axis in (2, 1))

    def joining(level: Array | int) -> Array:
        """The entries between two blocks of size 2^level that make one of twice that."""
        return jnp.where((row ^ column) >> level == 1, lower, 0)

    def double(level: Array, inverse: Array) -> Array:
        return inverse - _dot(_dot(inverse, joining(level)), inverse)

    return lax.fori_loop(1, (lower.shape[-1] - 1).bit_length(), double, (row == column) - joining(0))


def _cut(x: Array) -> Array:
    """[..., seq, heads, dim] as [chunks, ..., heads, c, dim]. Zeros, which do nothing, fill the last."""
    *batch, seq, heads, dim = x.shape
    size = min(seq, CHUNK)
    x = jnp.pad(x, [*[(0, 0)] * len(batch), (0, -seq % size), (0, 0), (0, 0)])
    return jnp.moveaxis(x.reshape(*batch, -1, size, heads, dim), -4, 0).swapaxes(-2, -3)


def _join(chunks: Array, seq: int) -> Array:
    x = jnp.moveaxis(chunks.swapaxes(-2, -3), 0, -4)
    return lax.collapse(x, -4, -2)[..., :seq, :, :]


def _plain(q: Array, k: Array, v: Array, log_decay: Array, beta: Array, state: Array) -> Sequence[Array]:
    if q.shape[-3] == 1:
        state, (q, k) = (
            state * jnp.exp(log_decay)[..., 0, :, None, None],
            (x[..., 0, :, :, None] for x in (q, k)),
        )
        state += k * (beta[..., None] * (v - (k * state).sum(-2)[..., None, :, :]))[..., 0, :, None, :]
        return (q * state).sum(-2)[..., None, :, :], state

    def visit(state: Array, tokens: Sequence[Array]) -> tuple[Array, Array]:
        q, k, *others = tokens
        chunk = _Chunk.of(k, *others, state)  # type: ignore[call-arg]
        out = _dot(chunk.kept * q, state) + _dot(_dot(q, k.mT) * chunk.between, chunk.writes)
        return chunk.next_state(k, state), out

    state, out = lax.scan(visit, state, [_cut(x) for x in (q, k, v, log_decay[..., None], beta[..., None])])
    return _join(out, q.shape[-3]), state


_fast = with_cpu_lowering("gated_delta_rule", _plain, calls.delta_rule, like=(2, 5))


def _backward(saved: Sequence[Array], cotangents: Sequence[Array]) -> Gradients:
    """The loops write over their inputs: XLA would allocate every layer's fresh buffers at the start."""
    q, k, v, log_decay, beta, state = saved
    chunks = [_cut(x) for x in (q, k, v, log_decay[..., None], beta[..., None])]
    g, count = _cut(cotangents[0]), len(chunks[0])

    def keep_state(i: Array, carried: Any) -> Any:
        (state, states), (k, v, log_decay, beta) = carried, (x[i] for x in chunks[1:])
        return _Chunk.of(k, v, log_decay, beta, state).next_state(k, state), states.at[i].set(state)

    room = jnp.broadcast_to(g[..., :1, :], (count, *state.shape))
    _, states = lax.fori_loop(0, count, keep_state, (state, room))

    def go_back(step: Array, carried: Any) -> Any:
        i, (by_state, arrays) = count - 1 - step, carried
        *gradients, by_state = _chunk_gradients([x[i] for x in (*arrays, states)], g[i], by_state)
        return by_state, [x.at[i].set(gradient) for x, gradient in zip(arrays, gradients, strict=True)]

    by_state, gradients = lax.fori_loop(0, count, go_back, (cotangents[1], chunks))
    *by_qkv, by_log_decay, by_beta = (_join(x, q.shape[-3]) for x in gradients)
    return *by_qkv, by_log_decay[..., 0], by_beta[..., 0], by_state


def _chunk_gradients(operands: Sequence[Array], g: Array, by_next: Array) -> Sequence[Array]:
    """From the gradients of a chunk's outputs and next state, those of its tokens and first state."""
    q, k, v, log_decay, beta, state = operands
    kept, between, lasting, overlaps, inverse, recalled, writes = _Chunk.of(k, v, log_decay, beta, state)

    def by_row(x: Array) -> Array:
        return x.sum(-1, keepdims=True)

    scores, by_scores = _dot(q, k.mT) * between, _dot(g, writes.mT)
    by_right = _dot(inverse.mT, _dot(scores.mT, g) + _dot(k * lasting, by_next))
    by_lower, by_recalled = -jnp.tril(_dot(by_right, writes.mT), -1), -beta * kept * by_right
    by_qk, by_kk = by_scores * between, beta * by_lower * between
    q_by_state, k_by_next = kept * _dot(g, state.mT), lasting * _dot(writes, by_next.mT)
    by_q = q_by_state + _dot(by_qk, k)
    by_k = k_by_next + _dot(by_recalled, state.mT) + _dot(by_qk.mT, q) + _dot(by_kk + by_kk.mT, k)
    by_beta = by_row(by_right * (v - kept * recalled)) + by_row(by_lower * overlaps)

    # Every decay is the exponential of a running total of log_decay, or of a difference of two.
    by_gaps, by_lasting = by_scores * scores + beta * by_lower * overlaps, by_row(k * k_by_next)
    by_total = (
        by_row(by_gaps - by_gaps.mT) + by_row(q * q_by_state) + by_row(by_recalled * recalled) - by_lasting
    )
    last = kept[..., -1:, :]
    by_last = by_lasting.sum(-2, keepdims=True) + last * (by_next * state).sum((-2, -1), keepdims=True)
    by_log_decay = lax.cumsum(by_total, by_total.ndim - 2, reverse=True) + by_last
    by_state = last * by_next + _dot((kept * q).mT, g) + _dot(k.mT, by_recalled)
    return by_q, by_k, beta * by_right, by_log_decay, by_beta, by_state
