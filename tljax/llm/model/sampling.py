"""The generation loop: `decode_step` gives logits, and `choose` a token, as pure functions of a key.

`sample` runs the two in a `while_loop`. `generate` calls them from Python, so that it can stream text.
"""

import functools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tljax import ops
from tljax.llm.model.cache import Cache, repeated
from tljax.llm.model.forward import Model, advance, checked_logits
from tljax.llm.model.hooks import jit_unless_hooked
from tljax.llm.model.mesh import replicated, split_like
from tljax.llm.model.padding import checked_inputs, real_tokens
from tljax.llm.model.partition import on_own_mesh
from tljax.ops._arrays import with_rank
from tljax.ops._rule import match_varying


class Sample(NamedTuple):
    """Each is [..., max_tokens]. After a stop token the ids are -1 and the log-probabilities 0."""

    tokens: Array
    log_probs: Array  # the model's own, before temperature and truncation
    mask: Array  # true up to and including the first stop token


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Sampler:
    """llama.cpp's chain: suppress, penalise, top-k, top-p, min-p, temperature. None leaves a step out."""

    temp: Any
    top_p: Any
    min_p: Any
    top_k: int = field(metadata={"static": True})
    suppressed: Any = None  # [vocab], true for the tokens that are never drawn
    penalty: Any = None  # divides the logits of recent tokens

    @classmethod
    def of(cls, temp: ArrayLike, top_k: int, top_p: ArrayLike, min_p: ArrayLike) -> "Sampler":
        """The numbers become leaves, so that new values compile nothing."""
        if operator.index(top_k) < 0:
            raise ValueError(f"top_k must be at least 0, got {top_k}")
        if isinstance(temp, Real) and not math.isfinite(temp):
            raise ValueError(f"temp must be a finite number, got {temp}")
        for name, share in (("top_p", top_p), ("min_p", min_p)):
            if isinstance(share, Real) and not 0 <= float(share) <= 1:
                raise ValueError(f"{name} must be from 0 to 1, got {share}")

        def unless(value: Any, idle: float) -> Any:
            return (None if value == idle else float(value)) if isinstance(value, Real) else value

        if isinstance(temp, Real) and temp <= 0:
            return cls(None, None, None, 0)
        return cls(unless(temp, 0), unless(top_p, 1), unless(min_p, 0), int(top_k))

    def draw(self, logits: Array, key: Array) -> Array:
        """A token for each row of [..., vocab]."""
        if self.temp is None:
            return ops.sample(logits, 0)
        vocab, tokens = logits.shape[-1], None
        if 0 < self.top_k < vocab or self.top_p is not None:
            logits, tokens = lax.top_k(logits, min(self.top_k or vocab, vocab))
        peak = logits.max(-1, keepdims=True)
        kept = jnp.ones(logits.shape, bool)

        if self.top_p is not None:
            shares = jax.nn.softmax(logits)
            kept &= (jnp.cumsum(shares, -1) - shares < self.top_p) | (self.top_p >= 1)
        if self.min_p is not None:
            kept &= logits - peak >= jnp.log(self.min_p)
        # Slicing top_k's results would make XLA sort the whole vocabulary.
        kept |= (
            logits == peak if tokens is None else lax.broadcasted_iota(int, kept.shape, kept.ndim - 1) == 0
        )
        choice = ops.sample(jnp.where(kept, logits, -jnp.inf), self.temp, key=key)
        return choice if tokens is None else jnp.take_along_axis(tokens, choice[..., None], -1)[..., 0]


def decode_step(model: Model, tokens: Array, cache: Cache) -> tuple[Array, Cache]:
    """Add one token [...] to each sequence, or none for -1, and give the logits [..., vocab] of the next."""
    hidden, cache = advance(model, tokens[..., None], cache)
    return replicated(checked_logits(model, hidden[..., 0, :], cache), model.mesh), cache


def choose(sampler: Sampler, key: Array, logits: Array, lengths: Array, recent: Array | None = None) -> Array:
    """The next token of each sequence, or -1 for NaN logits. `recent` [..., vocab] marks those to penalise.

    A draw depends on the key, the sequence's place in the batch and its length, and on nothing else.
    """

    def draw(logits: Array, index: Array, length: Array, settings: Sampler) -> Array:
        return settings.draw(logits, jax.random.fold_in(jax.random.fold_in(key, index), length))

    lost = jnp.isnan(logits).any(-1)
    if recent is not None:
        lowered = jnp.where(logits > 0, logits / sampler.penalty, logits * sampler.penalty)
        logits = jnp.where(recent, lowered, logits)
    if sampler.suppressed is not None:
        logits = jnp.where(with_rank(sampler.suppressed, logits.ndim), -jnp.inf, logits)
    by_row = jax.tree.map(
        lambda setting: jnp.broadcast_to(setting, lost.shape).ravel(), replace(sampler, suppressed=None)
    )
    rows = logits.reshape(lost.size, logits.shape[-1])
    tokens = jax.vmap(draw)(rows, jnp.arange(lost.size, dtype=np.uint32), lengths.ravel(), by_row)
    return jnp.where(lost, -1, tokens.reshape(lost.shape))


def sample(
    model: Model,
    prompts: ArrayLike,
    key: Array,
    max_tokens: int = 32,
    temp: ArrayLike = 1.0,
    top_k: int = 0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
    stop_ids: Iterable[int] | Array | int = (),
    n: int | None = None,
) -> Sample:
    """Continue `prompts`: ids [..., seq], with negative ones as padding, or embeddings.

    With `n`, each prompt is read once and continued `n` times, and the results are [..., n, max_tokens].
    It works under `jit` and `vmap`, where `max_tokens`, `top_k` and `n` must be static. `temp=0` is greedy.
    For gradients, give the tokens to `log_probs`.
    """
    inputs = checked_inputs(prompts, model.config.ends.stream_width)
    real = real_tokens(inputs)
    shape, counts = real.shape, real.sum(-1) if isinstance(real, np.ndarray) else None
    if operator.index(max_tokens) < 0:
        raise ValueError(f"max_tokens must be at least 0, got {max_tokens}")
    if n is not None and operator.index(n) < 1:
        raise ValueError(f"n must be at least 1, got {n}")
    if shape[-1] == 0 or (counts is not None and not counts.all()):
        raise ValueError("a prompt is empty, so there is nothing to continue")
    longest = shape[-1] if counts is None else np.max(counts, initial=0)
    if longest + max_tokens - 1 > model.config.context_length:
        raise ValueError(
            f"a prompt of {longest:,} tokens and {max_tokens:,} more do not fit the model's context "
            f"of {model.config.context_length:,}"
        )
    stops = jnp.asarray(
        stop_ids if isinstance(stop_ids, Array | int | np.integer) else list(stop_ids), jnp.int32
    ).ravel()
    sampler = Sampler.of(temp, top_k, top_p, min_p)
    model, batch = on_own_mesh(model, inputs), shape[:-1] if n is None else (*shape[:-1], n)
    # Every device draws all the tokens.
    whole = replicated(inputs, model.mesh) if isinstance(inputs, Array) else inputs
    distinct, rows = _shared_prompts(whole, len(shape) - 1, n, hooked=bool(model.hooks))
    if rows is not None:  # A setting may have a value for each sequence.
        sampler = jax.tree.map(
            lambda own: jnp.broadcast_to(own, batch).ravel() if np.ndim(own) else own, sampler
        )
    drawn = _sample(model, distinct, rows, key, sampler, stops, max_tokens=int(max_tokens))
    drawn = drawn if rows is None else jax.tree.map(lambda x: x.reshape(*batch, max_tokens), drawn)
    return split_like(drawn, inputs, len(shape) - 1)


def _shared_prompts(inputs: Any, batch_axes: int, n: int | None, hooked: bool) -> tuple[Any, Any]:
    """The prompts to read, and if some serve several sequences, each sequence's prompt among them."""
    if hooked:  # A hook may treat each sequence in its own way.
        return inputs if n is None else jnp.repeat(jnp.expand_dims(inputs, batch_axes), n, batch_axes), None
    flat = inputs.reshape(math.prod(inputs.shape[:batch_axes]), *inputs.shape[batch_axes:])
    rows = np.arange(len(flat))
    if flat.ndim == 2 and not isinstance(flat, jax.core.Tracer):
        flat, rows = np.unique(np.asarray(flat), axis=0, return_inverse=True)
    rows = np.repeat(rows.ravel(), n or 1).astype(np.int32)
    return (inputs, None) if n is None and len(rows) == len(flat) else (flat, rows)


@functools.partial(jit_unless_hooked, static=["max_tokens"])
def _sample(
    model: Model, inputs: Array, rows: Any, key: Array, sampler: Sampler, stops: Array, max_tokens: int
) -> Sample:
    real, sampler = jnp.asarray(real_tokens(inputs)), replicated(sampler, model.mesh)
    *batch, seq = real.shape
    shape = (*(batch if rows is None else rows.shape), max_tokens)
    out = Sample(jnp.full(shape, -1, jnp.int32), jnp.zeros(shape, jnp.float32), jnp.zeros(shape, bool))
    if max_tokens == 0:
        return out

    def emit(step: Any, running: Array, out: Sample, logits: Array, cache: Cache) -> Any:
        """The loop's next state. Its input token is padding for a sequence that has stopped."""
        token = jnp.where(running, choose(sampler, key, logits, cache.lengths), -1)
        chosen = jnp.take_along_axis(logits, token[..., None], -1)[..., 0]
        column = Sample(token, jnp.where(running, chosen - jax.nn.logsumexp(logits, -1), 0), running)
        out = jax.tree.map(lambda whole, new: whole.at[..., step].set(new), out, column)
        return step + 1, jnp.where(ops.eq(token[..., None], stops).any(-1), -1, token), out, cache

    def unfinished(state: Any) -> Array:
        step, token, *_ = state
        return (step < max_tokens) & (token >= 0).any()

    def decode(state: Any) -> Any:
        step, token, out, cache = state
        return emit(step, token >= 0, out, *decode_step(model, token, cache))

    cache = model.init_cache(seq + max_tokens - 1, batch)
    if model.config.long_rope:
        cache = replace(cache, planned=real.sum(-1, dtype=jnp.int32) + max_tokens - 1)
    hidden, cache = advance(model, inputs, cache)
    # A traced prompt that is all padding has no last token, and gives NaN.
    last = jnp.where(real.any(-1), seq - 1 - real[..., ::-1].argmax(-1), seq)[..., None, None]
    logits = checked_logits(model, jnp.take_along_axis(hidden, last, -2, mode="fill")[..., 0, :], cache)
    if rows is not None:
        logits, cache = replicated(logits, model.mesh)[rows], repeated(model.config, cache, rows, model.mesh)
    running, *_ = match_varying(jnp.ones(shape[:-1], bool), logits)
    return replicated(lax.while_loop(unfinished, decode, emit(0, running, out, logits, cache))[2], model.mesh)
