"""A cache driven from Python. Two fixed shapes serve every length, so nothing compiles twice."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tljax.llm.model.cache import Cache, grown, most_at_once
from tljax.llm.model.extension import advance
from tljax.llm.model.forward import mode_of
from tljax.llm.model.linear import Mode
from tljax.llm.model.transformer import Model
from tljax.native import library

# Tokens that each matrix should meet at a time: enough to hide the unpacking of weights.
_ROWS = 128
_MOST_ROWS = 256
# The native cache costs only what is filled. The other is read whole on every step, so it starts small.
_FIRST_CAPACITY = {True: 8192, False: 512}


class Decoder:
    """A model and the cache of some sequences. `tokens[row]` lists what the cache holds for each."""

    tokens: list[list[int]]
    cache: Cache
    _mark: tuple[int, dict[int, Any]] | None

    def __init__(self, model: Model, rows: int = 1) -> None:
        self.model, self.device = model, next(iter(jnp.asarray(model.norm).devices()))
        sites = {name.rpartition(".")[2] for name in model.hooks}
        self._hooks_inside_blocks = bool(sites - {"embed", "out"})
        native = self.device.platform == "cpu" and library.wanted() and "attn_pattern" not in sites
        long_rope = model.config.long_rope
        self._start_empty(
            rows, min(_FIRST_CAPACITY[native], long_rope.original_context if long_rope else 1 << 30)
        )

    def read(self, tokens: Sequence[Sequence[int]]) -> Iterator[Array]:
        """Append tokens to each sequence, yielding the last layer's states for each padded chunk."""
        self.make_room(max(len(held) + len(new) for held, new in zip(self.tokens, tokens, strict=True)))
        size, hidden = self._chunk_size(), None
        for first in range(0, max(map(len, tokens)), size):
            chunk = np.full((len(tokens), size), -1, np.int32)
            for row, new in zip(chunk, tokens, strict=True):
                row[: len(new[first : first + size])] = new[first : first + size]
            # Waiting lets Ctrl-C through. The last chunk runs on while the decode step is compiled.
            jax.block_until_ready(hidden)
            with self._appending(chunk):
                if self._hooks_inside_blocks:
                    hidden, self.cache = _read_whole(mode_of(self.model), self.model, chunk, self.cache)
                else:  # Layer by layer, there are only as many programs to compile as kinds of layer.
                    hidden, self.cache = advance(self.model, jax.device_put(chunk), self.cache, donate=True)
            yield hidden

    def prefill(self, tokens: Sequence[Sequence[int]]) -> None:
        for _ in self.read(tokens):
            pass

    def step(self, tokens: Sequence[int]) -> Array:
        """Append a token to each sequence, or none for -1, and give the logits [rows, vocab] of the next."""
        self.make_room(max(len(held) + (token >= 0) for held, token in zip(self.tokens, tokens, strict=True)))
        column = np.array(tokens, np.int32)[:, None]
        with self._appending(column):
            logits, self.cache = decode_step(mode_of(self.model), self.model, column, self.cache)
        return logits

    def mark(self) -> None:
        """Make this a point that `rewind` can return to, by copying the states that tokens overwrite."""
        states = {i: jax.tree.map(jnp.copy, self.cache.layers[i]) for i in self.overwritten_layers()}
        self._mark = (max(map(len, self.tokens)), states)

    def rewind(self, length: int) -> None:
        """Keep at most `length` tokens. A model that overwrites its states goes back to the mark, or to 0."""
        if length >= max(map(len, self.tokens)):
            return
        layers = self.cache.layers
        if self.overwritten_layers():
            if self._mark is None or self._mark[0] > length:
                self._start_empty(len(self.tokens), self.cache.capacity)
                return
            length, states = self._mark
            layers = tuple(
                jax.tree.map(jnp.copy, states[i]) if i in states else own for i, own in enumerate(layers)
            )
        tokens = [held[:length] for held in self.tokens]
        lengths = jax.device_put(np.array(list(map(len, tokens)), np.int32), self.device)
        self.tokens, self.cache = tokens, replace(self.cache, layers=layers, lengths=lengths)

    def make_room(self, length: int) -> None:
        config, old = self.model.config, self.cache.capacity
        if length <= old:
            return
        capacity, held = min(old << (-(-length // old) - 1).bit_length(), config.context_length), self.tokens
        if config.long_rope and length <= config.long_rope.original_context:
            capacity = min(capacity, config.long_rope.original_context)
        if config.long_rope and old <= config.long_rope.original_context < capacity:
            self._start_empty(len(held), capacity)  # All keys change with the rope's factors.
            self.prefill(held)
        else:
            self.cache, self._mark = grown(config, self.cache, capacity), None

    def _chunk_size(self) -> int:
        config = self.model.config
        wanted = _ROWS * config.experts.count // config.experts.used if config.experts else _ROWS
        size = min(wanted, max(_MOST_ROWS // len(self.tokens), 16))
        return min(size, most_at_once(config, self.cache.capacity) or size)

    def overwritten_layers(self) -> list[int]:
        config = self.model.config
        reuses_slots = most_at_once(config, self.cache.capacity) is not None
        return [
            i
            for i, block in enumerate(config.blocks)
            if (config.recurrence and config.recurrence.layers[i]) or (block.mixer.window and reuses_slots)
        ]

    def _start_empty(self, rows: int, capacity: int) -> None:
        self.tokens = [[] for _ in range(rows)]
        self._mark = None
        with jax.default_device(self.device):
            self.cache = jax.device_put(self.model.init_cache(capacity, rows), self.device)

    @contextlib.contextmanager
    def _appending(self, chunk: np.ndarray) -> Iterator[None]:
        """Ctrl-C or a failing hook can come after the old cache is donated and before the new one is kept."""
        try:
            yield
            for held, new in zip(self.tokens, chunk.tolist(), strict=True):
                held += [token for token in new if token >= 0]
        except BaseException:
            self._start_empty(len(self.tokens), self.cache.capacity)
            raise


@functools.partial(jax.jit, static_argnums=0, donate_argnames="cache")
def _read_whole(_: Mode, model: Model, tokens: Array, cache: Cache) -> tuple[Array, Cache]:
    return advance(model, tokens, cache)


@functools.partial(jax.jit, static_argnums=0, donate_argnames="cache")
def decode_step(_: Mode, model: Model, tokens: Array, cache: Cache) -> tuple[Array, Cache]:
    hidden, cache = advance(model, tokens, cache)
    return model.logits(hidden[:, 0]), cache
