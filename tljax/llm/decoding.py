"""A cache driven from Python. Two fixed shapes serve every length, so nothing compiles twice."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, make_single_device_sharding

from tljax.llm.model.cache import Cache, grown, most_at_once, repeated
from tljax.llm.model.forward import Model, advance
from tljax.llm.model.sampling import decode_step
from tljax.llm.model.shards import copied
from tljax.ops import kv_cache

DAMAGED = "the model gave NaN logits: its file or its adapter is damaged"

compiled_step = jax.jit(decode_step, donate_argnames="cache")
_compiled_chunk = jax.jit(advance, donate_argnames="cache")


Method = TypeVar("Method", bound=Callable[..., Any])


def own_devices(mesh: Any) -> Any:
    """A context in which work goes to a model's mesh or one device, whatever the caller's `jax.set_mesh`."""
    current = jax.sharding.get_mesh()
    return contextlib.nullcontext() if current.empty or current == mesh else jax.set_mesh(mesh)


def _on_own_devices(method: Method) -> Method:
    @functools.wraps(method)
    def call(decoder: "Decoder", *args: Any) -> Any:
        with own_devices(decoder.model.mesh):
            return method(decoder, *args)

    return cast(Method, call)


class Decoder:
    """A model and the cache of some sequences. `tokens[row]` lists what the cache holds for each.

    `planned` tells LongRoPE a length that the sequences will reach.
    """

    tokens: list[list[int]]
    cache: Cache
    _mark: tuple[list[int], dict[int, Any]] | None

    def __init__(self, model: Model, rows: int = 1, planned: int = 0) -> None:
        sharding: Any = jnp.asarray(model.embedding.data if model.norm is None else model.norm).sharding
        if model.mesh is None and isinstance(sharding, NamedSharding):  # The caller copied it to a mesh.
            model = replace(model, mesh=sharding.mesh)
        self.model, self.device, self._planned = model, next(iter(sharding.addressable_devices)), planned
        if model.mesh is None and model.updates:  # An adapter may have been trained on a mesh.
            self.model = replace(model, updates=self.put(model.updates))
        sites = {name.rpartition(".")[2] for name in model.hooks}
        self._hooks_inside_blocks = bool(sites - {"embed", "out", "final_norm"})
        self._is_long = [False] * rows
        self._start_empty(kv_cache.first_capacity(self.device, "attn_pattern" in sites))

    def read(self, tokens: Sequence[Sequence[int]]) -> Iterator[Array]:
        """Append tokens to each sequence, yielding the features of each padded chunk."""
        self._prepare_for(list(map(len, tokens)))
        return self._chunks(tokens)

    def prefill(self, tokens: Sequence[Sequence[int]]) -> None:
        for _ in self.read(tokens):
            pass

    def step(self, tokens: Sequence[int]) -> Array:
        """Append a token to each sequence, or none for -1, and give the logits [rows, vocab] of the next."""
        self._prepare_for([token >= 0 for token in tokens])
        column = np.array(tokens, np.int32)
        with self._appending(column[:, None]):
            logits, self.cache = compiled_step(self.model, column, self.cache)
        return logits

    @_on_own_devices
    def repeat(self, rows: Sequence[int]) -> None:
        """Make sequence i a copy of what `rows[i]` is now. The number of sequences may change."""
        cache = repeated(self.model.config, self.cache, self.put(np.array(rows, np.int32)), self.model.mesh)
        self.tokens, self._is_long = [[*self.tokens[row]] for row in rows], [self._is_long[r] for r in rows]
        self.cache, self._mark = cache, None

    def forked(self, rows: Sequence[int]) -> "Decoder":
        """`repeat`, into a new decoder."""
        other = copy.copy(self)
        other.repeat(rows)
        return other

    @_on_own_devices
    def mark(self) -> None:
        """Make this a point that `rewind` can return to, by copying the states that tokens overwrite."""
        states = {i: jax.tree.map(jnp.copy, self.cache.layers[i]) for i in self.overwritten_layers()}
        self._mark = (list(map(len, self.tokens)), states)

    @_on_own_devices
    def return_to_mark(self) -> None:
        """Each sequence goes back to its own length there. The cache must not have grown since."""
        assert self._mark is not None
        lengths, states = self._mark
        self._keep(lengths, jax.tree.map(jnp.copy, states))

    @_on_own_devices
    def rewind(self, length: int) -> None:
        """Keep at most `length` tokens. A model that overwrites its states goes back to the mark, or to 0."""
        if length >= max(map(len, self.tokens)):
            return
        if not self.overwritten_layers():
            self._keep([length] * len(self.tokens), {})
        elif self._mark is None or max(self._mark[0]) > length:
            self._start_empty(self.cache.capacity)
        else:
            self.return_to_mark()

    @_on_own_devices
    def make_room(self, length: int) -> None:
        config, old = self.model.config, self.cache.capacity
        if length > old:
            capacity = min(old << (-(-length // old) - 1).bit_length(), config.context_length)
            self.cache, self._mark = grown(config, self.cache, capacity), None

    def overwritten_layers(self) -> list[int]:
        blocks = self.model.config.blocks
        return [i for i, block in enumerate(blocks) if block.mixer.overwrites(self.cache.capacity)]

    @_on_own_devices
    def put(self, values: Any) -> Any:
        """Arrays on the model's device, or on all of its devices."""
        mesh = self.model.mesh
        return (
            jax.device_put(values, make_single_device_sharding(self.device))
            if mesh is None
            else copied(values, mesh)
        )

    def _keep(self, lengths: Sequence[int], states: dict[int, Any]) -> None:
        tokens = [held[:length] for held, length in zip(self.tokens, lengths, strict=True)]
        layers = tuple(states.get(i, own) for i, own in enumerate(self.cache.layers))
        counts = self.put(np.array(list(map(len, tokens)), np.int32))
        self.tokens, self.cache = tokens, replace(self.cache, layers=layers, lengths=counts)

    def _prepare_for(self, counts: Sequence[int]) -> None:
        lengths = [len(held) + count for held, count in zip(self.tokens, counts, strict=True)]
        self.make_room(max(lengths))
        if rope := self.model.config.long_rope:
            is_long = [max(length, self._planned) > rope.original_context for length in lengths]
            held = self.tokens
            if is_long != self._is_long:  # All of a sequence's keys change with LongRoPE's factors.
                self._is_long = is_long
                self._start_empty(self.cache.capacity)
                for _ in self._chunks(held):
                    pass

    def _chunks(self, tokens: Sequence[Sequence[int]]) -> Iterator[Array]:
        config, hidden = self.model.config, None
        share = config.experts.used / config.experts.count if config.experts else 1
        size = kv_cache.chunk_size(len(tokens), share, self.device)
        size = min(size, most_at_once(config, self.cache.capacity) or size)
        for first in range(0, max(map(len, tokens)), size):
            chunk = padded([new[first : first + size] for new in tokens], size)
            # Waiting lets Ctrl-C through. The last chunk runs on while the decode step is compiled.
            jax.block_until_ready(hidden)
            with self._appending(chunk):
                if self._hooks_inside_blocks:
                    hidden, self.cache = _compiled_chunk(self.model, chunk, self.cache)
                else:  # Layer by layer, there are only as many programs to compile as kinds of layer.
                    hidden, self.cache = advance(self.model, chunk, self.cache, donate=True)
            yield hidden

    @_on_own_devices
    def _start_empty(self, capacity: int) -> None:
        self.tokens, self._mark = [[] for _ in self._is_long], None
        with jax.default_device(self.device):
            cache = self.model.init_cache(capacity, len(self.tokens))
        if self.model.config.long_rope:
            planned: Any = np.array(self._is_long, np.int32) * self.model.config.context_length
            cache = replace(cache, planned=self.put(planned))
        self.cache = self.put(cache) if self.model.mesh is None else cache

    @contextlib.contextmanager
    def _appending(self, chunk: np.ndarray) -> Iterator[None]:
        """Ctrl-C or a failing hook can come after the old cache is donated and before the new one is kept."""
        try:
            with own_devices(self.model.mesh):
                yield
            for held, new in zip(self.tokens, chunk.tolist(), strict=True):
                held += [token for token in new if token >= 0]
        except BaseException:
            self._start_empty(self.cache.capacity)
            raise


def rows_for(model: Model, sequences: int) -> int:
    """A batch size that many counts share, since each size is compiled. A CPU skips the spare rows."""
    if model.hooks:  # A hook may hold an array with a row for each sequence.
        return sequences
    return 1 << (sequences - 1).bit_length() if sequences <= 16 else -(-sequences // 16) * 16


def padded(rows: Sequence[Any], length: int) -> Any:
    """Lists of ids as one array [rows, length], padded with -1."""
    ids = np.full((len(rows), length), -1, np.int32)
    for place, row in zip(ids, rows, strict=True):
        place[: len(row)] = row
    return ids
