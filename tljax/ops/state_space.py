"""Mamba 2's selective scan: linear attention in which each head's state decays at a rate that tokens set."""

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
from tljax.ops.recurrence import CHUNK, LEAST_LOG_DECAY

# Its letters: tokens i and j, group g, head r within its group, p within a head, and n within b and c.
_einsum = functools.partial(jnp.einsum, precision="highest")
_dot = functools.partial(jnp.matmul, precision="highest")


def selective_scan(
    x: ArrayLike, dt: ArrayLike, a: ArrayLike, b: ArrayLike, c: ArrayLike, state: ArrayLike | None = None
) -> tuple[Array, Array]:
    """The outputs, like `x`, and the last state of Mamba 2's recurrence, which each head runs on its own:

    `S ← exp(dt · a) · S + dt · b xᵀ`, then `out = cᵀS`.

    `x` is [..., seq, heads, dim], the step sizes `dt` are [..., seq, heads], and the negative rates `a` are
    [heads]. `b` and `c` are [..., seq, groups, state_size], where consecutive heads share a group. `state` is
    [..., heads, state_size, dim], or zeros. A token whose `dt` is 0 leaves the state as it was. A float32
    `state` stays float32 beside narrower inputs. The gradient is the true derivative, found from one state
    for every 64 tokens.
    """
    return _selective_scan(x, dt, a, b, c, state, library.wanted())


def _result_specs(x: Array, dt: Array, a: Array, b: Array, c: Array, state: Any) -> list[Spec]:
    tokens = merged(*(spec_of(own)[: dt.ndim - 1] for own in (x, dt, b, c)))
    heads = merged(spec_of(x)[-2:-1], spec_of(dt)[-1:], spec_of(a))
    sizes = merged(spec_of(b)[-1:], spec_of(c)[-1:])
    *batch, head, size, dim = merged((*tokens[:-1], *heads, *sizes, spec_of(x)[-1]), spec_of(state))
    return [(*batch, tokens[-1], head, dim), (*batch, head, size, dim)]


@op("native")
@sharded(_result_specs)
def _selective_scan(x: Any, dt: Any, a: Any, b: Any, c: Any, state: Any, native: bool) -> Any:
    x, dt, a, b, c = given = [as_float(own) for own in (x, dt, a, b, c)]
    fits = x.ndim >= 3 and (dt.shape, a.shape, b.shape[:-2]) == (x.shape[:-1], x.shape[-2:-1], x.shape[:-2])
    if not fits or b.shape != c.shape:
        raise ValueError(
            "expected x [..., seq, heads, dim], dt [..., seq, heads], a [heads], and b and c "
            f"[..., seq, groups, state_size], got {', '.join(str(own.shape) for own in given)}"
        )
    (*batch, _, heads, dim), (groups, size) = x.shape, b.shape[-2:]
    if not groups or heads % groups:
        raise ValueError(f"{heads} heads do not make {groups} equal groups")
    shape, dtype = (*batch, heads, size, dim), jnp.result_type(*given)
    state = jnp.zeros(shape, dtype) if state is None else as_float(state)
    if state.shape != shape:
        raise ValueError(f"the state must be [..., heads, state_size, dim] = {shape}, got {state.shape}")
    if x.size == 0 or b.size == 0:
        return jnp.zeros(x.shape, dtype), state
    wide = jnp.result_type(*map(widen, (*given, state)))
    run = _fast if native and wide == jnp.float32 else _plain

    def forward(x: Array, dt: Array, a: Array, *others: Array) -> tuple[Any, Any]:
        return tuple(run(x, dt, dt * lax.broadcast(a, dt.shape[:-1]), *others)), (x, dt, a, *others)

    out, last = apply_rule(forward, _backward, *(own.astype(wide) for own in (*given, state)))
    return out.astype(dtype), last.astype(jnp.result_type(dtype, state))


class _Decays(NamedTuple):
    """How much of each thing is left, within a chunk."""

    kept: Array  # [g, r, 1, i]: of the chunk's first state, at each token
    between: Array  # [g, r, j, i]: of token j's write at token i, 0 for an earlier i
    lasting: Array  # [g, r, 1, j]: of each write, at the chunk's end
    whole: Array  # [g, r, 1, 1]: of the first state, at the chunk's end

    @classmethod
    def of(cls, log_decay: Array) -> "_Decays":
        total = jnp.cumsum(jnp.maximum(log_decay, LEAST_LOG_DECAY), -1)
        between, kept = jnp.triu(jnp.exp(jnp.triu(total - total.mT))), jnp.exp(total)
        return cls(kept, between, jnp.exp(total[..., -1:] - total), kept[..., -1:])

    def next_state(self, writes: Array, b: Array, state: Array) -> Array:
        return self.whole * state + _written(b, self.lasting * writes)


def _read(keys: Array, state: Array) -> Array:
    return _einsum("...grpn,...gni->...grpi", state, keys[..., 0, :, :])


def _written(keys: Array, values: Array) -> Array:
    return _einsum("...grpi,...gni->...grpn", values, keys[..., 0, :, :])


def _cut(x: Array, groups: int) -> Array:
    """[..., seq, heads, dim] as [chunks, ..., g, r, dim, i]. Zeros, which do nothing, fill the last."""
    *batch, seq, heads, dim = x.shape
    size = min(seq, CHUNK)
    x = jnp.pad(x, [*[(0, 0)] * len(batch), (0, -seq % size), (0, 0), (0, 0)])
    return jnp.moveaxis(x.reshape(*batch, -1, size, groups, heads // groups, dim), (-5, -4), (0, -1))


def _join(chunks: Array, seq: int) -> Array:
    x = lax.collapse(jnp.moveaxis(chunks, (0, -1), (-5, -4)), -3, -1)
    return lax.collapse(x, -4, -2)[..., :seq, :, :]


def _chunks(x: Array, dt: Array, log_decay: Array, b: Array, c: Array) -> list[Array]:
    return [_cut(own, b.shape[-2]) for own in (x * dt[..., None], log_decay[..., None], b, c)]


def _by_group(state: Array, groups: int) -> Array:
    """As [..., g, r, p, n], so that one matmul serves all the heads of a group."""
    return state.reshape(*state.shape[:-3], groups, -1, *state.shape[-2:]).mT


def _by_head(state: Array) -> Array:
    return lax.collapse(state.mT, -4, -2)


def _plain(x: Array, dt: Array, log_decay: Array, b: Array, c: Array, state: Array) -> Sequence[Array]:
    *_, seq, heads, _ = x.shape
    if seq == 1:
        b, c = (jnp.repeat(own[..., 0, :, :, None], heads // own.shape[-2], -3) for own in (b, c))
        state = (
            state * jnp.exp(log_decay)[..., 0, :, None, None] + b * (x * dt[..., None])[..., 0, :, None, :]
        )
        return (c * state).sum(-2)[..., None, :, :], state

    def visit(state: Array, tokens: Sequence[Array]) -> tuple[Array, Array]:
        writes, log_decay, b, c = tokens
        decays = _Decays.of(log_decay)
        within = _dot(writes, _dot(b.mT, c) * decays.between)
        return decays.next_state(writes, b, state), decays.kept * _read(c, state) + within

    state, out = lax.scan(visit, _by_group(state, b.shape[-2]), _chunks(x, dt, log_decay, b, c))
    return _join(out, seq), _by_head(state)


_fast = with_cpu_lowering("selective_scan", _plain, calls.selective_scan, like=(0, 5))


def _backward(saved: Sequence[Array], cotangents: Sequence[Array]) -> Gradients:
    """The loops write over their inputs: XLA would allocate every layer's fresh buffers at the start."""
    x, dt, a, b, c, state = saved
    a, groups = lax.broadcast(a, dt.shape[:-1]), b.shape[-2]
    chunks, g = _chunks(x, dt, dt * a, b, c), _cut(cotangents[0], groups)
    state, by_state, count = _by_group(state, groups), _by_group(cotangents[1], groups), len(g)

    def keep_state(i: Array, carried: Any) -> Any:
        (state, states), (writes, log_decay, b) = carried, (own[i] for own in chunks[:3])
        return _Decays.of(log_decay).next_state(writes, b, state), states.at[i].set(state)

    room = jnp.broadcast_to(g[..., :1], (count, *state.shape))
    _, states = lax.fori_loop(0, count, keep_state, (state, room))

    def go_back(step: Array, carried: Any) -> Any:
        i, (by_state, arrays) = count - 1 - step, carried
        *gradients, by_state = _chunk_gradients([own[i] for own in (*arrays, states)], g[i], by_state)
        return by_state, [own.at[i].set(gradient) for own, gradient in zip(arrays, gradients, strict=True)]

    by_state, gradients = lax.fori_loop(0, count, go_back, (by_state, chunks))
    by_writes, by_log_decay, by_b, by_c = (_join(own, x.shape[-3]) for own in gradients)
    by_dt = (by_writes * x).sum(-1) + by_log_decay[..., 0] * a
    return by_writes * dt[..., None], by_dt, by_log_decay[..., 0] * dt, by_b, by_c, _by_head(by_state)


def _chunk_gradients(operands: Sequence[Array], g: Array, by_next: Array) -> Sequence[Array]:
    """From the gradients of a chunk's outputs and next state, those of its tokens and first state."""
    writes, log_decay, b, c, state = operands
    kept, between, lasting, whole = _Decays.of(log_decay)

    def keys_by(values: Array, state: Array) -> Array:
        return _einsum("...grpi,...grpn->...gin", values, state).mT[..., None, :, :]

    def by_token(x: Array) -> Array:
        return x.sum(-2, keepdims=True)

    scores, by_scores = _dot(b.mT, c), _dot(writes.mT, g) * between
    by_read, by_written = kept * g, lasting * _read(b, by_next)
    by_writes, shared = _dot(g, (scores * between).mT) + by_written, by_scores.sum(-3, keepdims=True)
    by_b = keys_by(lasting * writes, by_next) + _dot(c, shared.mT)
    by_c = keys_by(by_read, state) + _dot(b, shared)

    # A token's decay acts on all that crosses it: from the first state or an earlier token, to itself, a
    # later token or the next state. No term is subtracted, so a fast decay's small gradient stays precise.
    later = jnp.tri(g.shape[-1], dtype=g.dtype)

    def summed(x: Array, which: Array) -> Array:
        """Running sums over tokens, which on a CPU are faster as a matmul."""
        return _einsum("...i,ij->...j", x, which)

    within = by_token(jnp.triu(summed(by_scores * scores, later), 1))
    from_first = by_token(summed(by_read * _read(c, state), later))
    to_next = by_token(summed(writes * by_written, 1 - later))
    through = whole * (by_next * state).sum((-2, -1), keepdims=True)
    by_log_decay = within + from_first + to_next + through
    return by_writes, by_log_decay, by_b, by_c, whole * by_next + _written(c, by_read)
