"""Drawing tokens from the model, as a pure function of a key."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tljax import ops
from tljax.llm.model.extension import advance, checked_inputs, checked_logits
from tljax.llm.model.forward import mode_of
from tljax.llm.model.hooks import jit_unless_hooked
from tljax.llm.model.linear import Mode
from tljax.llm.model.transformer import Model
from tljax.ops._arrays import with_rank


class Sample(NamedTuple):
    """Each is [..., max_tokens]. After a stop token the ids are -1 and the log-probabilities 0."""

    tokens: Array
    log_probs: Array  # the model's own, before temperature and truncation
    mask: Array  # true up to and including the first stop token


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Sampler:
    """llama.cpp's chain: top-k, top-p and min-p, and then the temperature. None leaves a step out."""

    temp: Any
    top_p: Any
    min_p: Any
    top_k: int = field(metadata={"static": True})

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

        def by_row(setting: Any) -> Array:
            return with_rank(jnp.asarray(setting)[..., None], logits.ndim)

        if self.top_p is not None:
            shares, top_p = jax.nn.softmax(logits), by_row(self.top_p)
            kept &= (jnp.cumsum(shares, -1) - shares < top_p) | (top_p >= 1)
        if self.min_p is not None:
            kept &= logits - peak >= jnp.log(by_row(self.min_p))
        # Slicing top_k's results would make XLA sort the whole vocabulary.
        kept |= (
            logits == peak if tokens is None else lax.broadcasted_iota(int, kept.shape, kept.ndim - 1) == 0
        )
        choice = ops.sample(jnp.where(kept, logits, -jnp.inf), self.temp, key=key)
        return choice if tokens is None else jnp.take_along_axis(tokens, choice[..., None], -1)[..., 0]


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
) -> Sample:
    """Continue `prompts`: ids [..., seq], padded on the right with negative ones, or embeddings.

    It works under `jit` and `vmap`, where `max_tokens` and `top_k` must be static. `temp=0` is greedy.
    For gradients, give the tokens to `log_probs`.
    """
    inputs, shape, counts = checked_inputs(model, prompts)
    if operator.index(max_tokens) < 0:
        raise ValueError(f"max_tokens must be at least 0, got {max_tokens}")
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
    return _sample(model, inputs, key, sampler, stops, max_tokens=int(max_tokens), mode=mode_of(model))


def _loop(
    model: Model, inputs: Array, key: Array, sampler: Sampler, stops: Array, max_tokens: int, mode: Mode
) -> Sample:
    *batch, seq = inputs.shape if inputs.dtype == jnp.int32 else inputs.shape[:-1]
    shape = (*batch, max_tokens)
    out = Sample(jnp.full(shape, -1, jnp.int32), jnp.zeros(shape, jnp.float32), jnp.zeros(shape, bool))
    if max_tokens == 0:
        return out

    def emit(step: Any, logits: Array, running: Array, out: Sample) -> tuple[Array, Sample]:
        """The next input, which is padding for a sequence that has stopped, and `out` with one more token."""
        token = jnp.where(running, sampler.draw(logits, jax.random.fold_in(key, step)), -1)
        chosen = jnp.take_along_axis(logits, token[..., None], -1)[..., 0]
        column = Sample(token, jnp.where(running, chosen - jax.nn.logsumexp(logits, -1), 0), running)
        out = jax.tree.map(lambda whole, new: whole.at[..., step].set(new), out, column)
        return jnp.where(ops.eq(token[..., None], stops).any(-1), -1, token), out

    def unfinished(state: Any) -> Array:
        step, token, *_ = state
        return (step < max_tokens) & (token >= 0).any()

    def decode(state: Any) -> Any:
        step, token, out, cache = state
        hidden, cache = advance(model, token[..., None], cache)
        return step + 1, *emit(step, checked_logits(model, hidden[..., 0, :], cache), token >= 0, out), cache

    hidden, cache = advance(model, inputs, model.init_cache(seq + max_tokens - 1, batch))
    # A traced prompt that is all padding has no last token, and gives NaN.
    last = jnp.where(cache.lengths > 0, cache.lengths - 1, seq)[..., None, None]
    logits = checked_logits(model, jnp.take_along_axis(hidden, last, -2, mode="fill")[..., 0, :], cache)
    return lax.while_loop(unfinished, decode, (1, *emit(0, logits, jnp.ones(batch, bool), out), cache))[2]


_sample = jit_unless_hooked(_loop, "max_tokens", "mode")
