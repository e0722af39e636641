"""How generation chooses each token: the settings, where they come from, and the draw."""

import math
import operator
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tljax.llm.model.sampling import Sampler
from tljax.llm.text import Tokenizer

FRESH_SEED = -1


class _Default:
    """Marks a value that the user did not give, so that a file's own setting may replace it."""


class _Float(_Default, float):
    pass


class _Int(_Default, int):
    pass


@dataclass(frozen=True)
class Sampling:
    """The settings of `generate`, `stream` and `Chat`."""

    max_tokens: int = 256
    temp: float = _Float(0.8)
    top_p: float = _Float(0.95)
    top_k: int = _Int(40)
    min_p: float = _Float(0.05)
    repeat_penalty: float = _Float(1.0)
    repeat_last_n: int = _Int(64)
    seed: int = 0
    stop: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, least in (("max_tokens", 0), ("top_k", 0), ("repeat_last_n", -1), ("seed", FRESH_SEED)):
            if not least <= operator.index(getattr(self, name)) < 2**32:
                raise ValueError(f"{name} must be from {least} to {2**32 - 1}, got {getattr(self, name)}")
        if not 0 < self.repeat_penalty < math.inf:
            raise ValueError(f"repeat_penalty must be a positive number, got {self.repeat_penalty}")
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        if not all(isinstance(text, str) and text for text in stop):
            raise ValueError(f"stop should be a string or a list of them, none empty, got {self.stop!r:.60}")
        object.__setattr__(self, "stop", stop)
        self.sampler()

    def sampler(self) -> Sampler:
        return Sampler.of(float(self.temp), self.top_k, float(self.top_p), float(self.min_p))

    def for_model(self, tokenizer: Tokenizer) -> "Sampling":
        """With the file's own settings in place of the defaults."""
        unset = {field.name for field in fields(self) if isinstance(getattr(self, field.name), _Default)}
        own: dict[str, Any] = {name: v for name, v in tokenizer.sampling_settings().items() if name in unset}
        try:
            return replace(self, **own)
        except ValueError as error:
            raise ValueError(f"the model's file has a bad general.sampling setting: {error}") from None


class Chooser:
    """Draws for one answer to each of some prompts. It follows llama.cpp: suppress, penalise, then sample."""

    def __init__(self, sampling: Sampling, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._sampling, self._sampler = sampling, jax.device_put(sampling.sampler())
        self._seed = secrets.randbits(32) if sampling.seed == FRESH_SEED else sampling.seed
        suppressed = np.isin(np.arange(vocab_size), list(tokenizer.suppressed_ids))
        self._suppressed = jax.device_put(suppressed) if suppressed.any() else None

    def __call__(self, logits: Array, texts: Sequence[Sequence[int]]) -> list[int]:
        """A token to follow each of `texts`, or -1 for NaN logits."""
        penalty, last_n, repeated = self._sampling.repeat_penalty, self._sampling.repeat_last_n, None
        if penalty != 1 and last_n:
            recent = np.zeros(logits.shape, bool)
            for row, ids in zip(recent, texts, strict=True):
                row[list(ids[-last_n:] if last_n > 0 else ids)] = True
            repeated = recent, float(penalty)
        counters = np.array([self._seed, *map(len, texts)], np.uint32)
        return _draw(self._sampler, logits, counters, self._suppressed, repeated).tolist()


@jax.jit
def _draw(sampler: Sampler, logits: Array, counters: Array, suppressed: Array | None, repeated: Any) -> Array:
    """A draw depends on the seed, the row and its position alone."""

    def draw(row: Array, index: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(counters[0]), index), position)
        allowed = row if suppressed is None else jnp.where(suppressed, -jnp.inf, row)
        return jnp.where(jnp.isnan(row).any(), -1, sampler.draw(allowed, key))

    if repeated is not None:
        recent, penalty = repeated
        logits = jnp.where(recent, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)
    return jax.vmap(draw)(logits, jnp.arange(len(logits), dtype=np.uint32), counters[1:])
