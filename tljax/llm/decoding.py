"""Running the model against a cache. Two fixed shapes serve every length, so nothing compiles twice."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tljax.llm.model import cache
from tljax.llm.model.layer import Rotation, Settings, cached_layer
from tljax.llm.model.low_rank import Adapter
from tljax.llm.model.transformer import Model, rotation_at, settings_of, updates_by_layer
from tljax.quant import kernels

# Tokens read at a time: enough to hide the unpacking of weights. Padding embeds as zeros.
CHUNK = 64
# The native cache costs only what is filled. The other is read whole on every step, so it starts small.
_FIRST_CAPACITY = {True: 8192, False: 512}


class Decoder:
    """A model and the caches of some sequences. `tokens[slot]` lists what a slot's cache holds."""

    def __init__(self, model: Model, slots: int = 1, adapter: Adapter | None = None) -> None:
        self.model, self.adapter = model, adapter
        self._settings, self._updates = settings_of(model), updates_by_layer(model, adapter)
        self._cache: list[cache.LayerCache] = []
        self._start_empty(slots)

    def rewind(self, slot: int, length: int) -> None:
        """Forget all but the first `length` tokens."""
        del self.tokens[slot][length:]

    def read(self, slot: int, tokens: Sequence[int]) -> Iterator[Array]:
        """Append tokens, yielding the last layer's states [1, CHUNK, width] for each padded chunk."""
        for first in range(0, len(tokens), CHUNK):
            yield self._read_chunk(slot, tokens[first : first + CHUNK]).block_until_ready()

    def step(self, tokens: Sequence[int]) -> Array:
        """Append one token to each sequence, and give the logits [slots, vocab] of the next."""
        starts = [len(held) for held in self.tokens]
        self.make_room(max(starts) + 1)
        inputs = np.array([tokens, starts], np.int32)
        with self._emptied_if_interrupted():
            logits, self._cache = decode_step(self._settings, self.model, self.adapter, self._cache, inputs)
            for held, token in zip(self.tokens, tokens, strict=True):
                held.append(token)
        return logits

    def make_room(self, length: int) -> None:
        while self._capacity < length:
            with self._emptied_if_interrupted():
                for i, past in enumerate(self._cache):
                    self._cache[i] = cache.doubled(past)
                self._capacity *= 2

    def _read_chunk(self, slot: int, tokens: Sequence[int]) -> Array:
        start = len(self.tokens[slot])
        self.make_room(start + CHUNK)
        places = jax.device_put(cache.Places(*np.array([[slot], [start]], np.int32)))
        padded = np.array([[*tokens, *[-1] * (CHUNK - len(tokens))]], np.int32)
        x, rotation = _inputs(self.model, self.adapter, padded, places)
        real = jax.device_put(padded >= 0)
        # Layer by layer, there are only as many programs to compile as there are kinds of layer.
        with self._emptied_if_interrupted():
            for i, layer in enumerate(zip(self.model.layers, self._updates, strict=True)):
                x, self._cache[i] = cached_layer(
                    self._settings, *layer, x, rotation, self._cache[i], places, real
                )
            self.tokens[slot] += tokens
        return x

    def _start_empty(self, slots: int) -> None:
        config, device = self.model.config, next(iter(self.model.norm.devices()))
        paged = (
            device.platform == "cpu" and kernels.for_platform("cpu", self._settings.kernel) is kernels.native
        )
        dtype = jnp.float16 if self.model.activations == "int8" else jnp.float32
        self.tokens: list[list[int]] = [[] for _ in range(slots)]
        self._capacity = min(_FIRST_CAPACITY[paged], -(-config.context_length // CHUNK) * CHUNK) + CHUNK
        with jax.default_device(device):
            self._cache = cache.allocate(config, slots, self._capacity, dtype, paged)

    @contextlib.contextmanager
    def _emptied_if_interrupted(self) -> Iterator[None]:
        """Ctrl-C can come after the old cache is donated and before the new one is kept."""
        try:
            yield
        except KeyboardInterrupt:
            self._start_empty(len(self.tokens))
            raise


@jax.jit
def _inputs(
    model: Model, adapter: Adapter | None, tokens: Array, places: cache.Places
) -> tuple[Array, Rotation]:
    positions = places.starts[:, None] + jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
    return model.embed(tokens, adapter), rotation_at(model, positions)


@functools.partial(jax.jit, static_argnums=0, donate_argnames="caches")
def decode_step(
    settings: Settings, model: Model, adapter: Adapter | None, caches: list[cache.LayerCache], inputs: Array
) -> tuple[Array, list[cache.LayerCache]]:
    """One token for every slot. `inputs` holds the tokens and, as its second row, their positions."""
    tokens, starts = inputs
    places = cache.Places(jnp.arange(len(starts), dtype=jnp.int32), starts)
    x, rotation = _inputs(model, adapter, tokens[:, None], places)
    updated = []
    for weights, updates, past in zip(model.layers, updates_by_layer(model, adapter), caches, strict=True):
        x, past = cached_layer(settings, weights, updates, x, rotation, past, places)
        updated.append(past)
    return model.logits(x[:, 0], adapter), updated
