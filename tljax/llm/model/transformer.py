"""The language model: a pytree of packed weights that is also a function from tokens to logits."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from tljax.llm.model import extension
from tljax.llm.model.cache import Cache, cache_dtype, check_cache, empty_cache
from tljax.llm.model.config import Config
from tljax.llm.model.forward import blocks_of, mode_of, run_sequence
from tljax.llm.model.head import Head
from tljax.llm.model.hooks import Hook, Hooks, listed, matching
from tljax.llm.model.linear import Updates, look_up
from tljax.llm.model.low_rank import Adapter, Targets, check_adapter, targets_among
from tljax.llm.model.scope import Weights
from tljax.llm.model.tensors import Slot, model_slots
from tljax.ops.norms import rms_norm_by_row
from tljax.quant import QTensor
from tljax.quant.matmul import check_activations


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A language model, as `load` gives it. Pass it to jitted functions as an argument.

    `model(tokens)` is `model.logits(model.hidden_states(model.embed(tokens))[-1])`. An `adapter` argument is
    short for `with_adapter`.
    """

    embedding: QTensor
    layers: tuple[Weights, ...]
    norm: Array
    head: QTensor | None  # None where the embedding serves as the head
    rope_factors: tuple[float, ...] | None = field(metadata={"static": True})
    config: Config = field(metadata={"static": True})
    activations: str = field(default="f32", metadata={"static": True})
    per_layer: Weights = field(default_factory=dict)  # the tensors behind per-layer embeddings
    updates: Updates = field(default_factory=dict)
    hooks: Hooks = field(default_factory=dict)

    def __call__(self, tokens: ArrayLike, adapter: Adapter | None = None) -> Array:
        """The logits [..., seq, vocab] of the token that follows each of `tokens` [..., seq]."""
        return self.with_adapter(adapter).record(tokens)[0]

    def record(self, tokens: ArrayLike, *sites: str) -> tuple[Array, dict[str, Array]]:
        """The logits, and the activations at `sites` after any hooks. A * in a name stands for any text."""
        tokens, recorded = _ids(tokens), {site for name in sites for site in matching(name, self._sites())}
        done = run_sequence(self, self.embed(tokens), tokens, recorded)
        return self.logits(done.streams[-1]), done.seen

    def embed(self, tokens: ArrayLike, adapter: Adapter | None = None) -> Array:
        """The embeddings [..., seq, width]. An id outside the vocabulary gives zeros."""
        x = look_up(self.embedding, _ids(tokens), self.with_adapter(adapter).updates.get("token_embd", ()))
        return x if self.config.embedding_scale == 1 else x * self.config.embedding_scale

    def hidden_states(
        self,
        embeddings: ArrayLike,
        adapter: Adapter | None = None,
        *,
        remat: bool = False,
        tokens: ArrayLike | None = None,
    ) -> list[Array]:
        """The residual stream [..., seq, width] before the first layer and after each one.

        With `remat`, a gradient keeps only these arrays and computes each layer again. A model with
        per-layer embeddings needs the `tokens` too.
        """
        x, ids = jnp.asarray(embeddings), None if tokens is None else _ids(tokens)
        if x.ndim < 2 or x.shape[-1] != self.config.width:
            raise ValueError(f"embeddings must be [..., seq, {self.config.width}], got shape {x.shape}")
        if ids is not None and ids.shape != x.shape[:-1]:
            raise ValueError(
                f"tokens must have shape {x.shape[:-1]} to match the embeddings, got {ids.shape}"
            )
        return run_sequence(self.with_adapter(adapter), x, ids, remat=remat).streams

    def logits(self, hidden: ArrayLike, adapter: Adapter | None = None) -> Array:
        """A hidden state [..., width] of any layer, through the final norm and the head."""
        return head_of(self.with_adapter(adapter))(
            rms_norm_by_row(jnp.asarray(hidden), self.norm, self.config.norm_eps)
        )

    def init_cache(self, capacity: int, batch_shape: int | Sequence[int] = ()) -> Cache:
        """An empty cache for `capacity` tokens in each sequence, or for the context if that is less."""
        return empty_cache(self.config, capacity, batch_shape, cache_dtype(self.activations))

    def extend(self, tokens: ArrayLike, cache: Cache) -> tuple[Array, Cache]:
        """The logits [..., new, vocab] of tokens that follow those in `cache`, and a cache that holds both.

        `tokens` are ids [..., new], with negative ones as padding on the right, or embeddings
        [..., new, width]. `cache` stays usable, unless the caller donates it. Going past its capacity is an
        error, or gives NaN logits from then on where the lengths are traced.
        """
        check_cache(self.config, cache)
        inputs, shape, counts = extension.checked_inputs(self, tokens)
        if shape[:-1] != cache.lengths.shape:
            raise ValueError(
                f"the tokens have the batch shape {shape[:-1]}, but the cache has {cache.lengths.shape}"
            )
        if counts is not None and not isinstance(cache.lengths, jax.core.Tracer):
            longest = np.max(np.asarray(cache.lengths) + counts, initial=0)
            if longest > cache.capacity:
                raise ValueError(f"{longest:,} tokens do not fit the cache's capacity of {cache.capacity:,}")
        hidden, cache = extension.advance(self, inputs, cache)
        return extension.checked_logits(self, hidden, cache), cache

    def with_adapter(self, adapter: Adapter | None) -> "Model":
        """The model with a LoRA adapter, on top of any that it has."""
        if not adapter:
            return self
        check_adapter(adapter, targets_of(self))
        added = {name: (*self.updates.get(name, ()), update) for name, update in adapter.items()}
        return replace(self, updates={**self.updates, **added})

    def with_hooks(self, hooks: Mapping[str, Callable[..., Array]]) -> "Model":
        """The model with functions that replace the activations at named sites, after any that it has.

        A hook takes an array and returns one of the same shape. One that takes `positions=` also gets the
        tokens' positions [..., seq]. Arrays in a `jax.tree_util.Partial` become leaves of the model.
        """
        chains, sites = dict(self.hooks), self._sites()
        for name, function in hooks.items():
            for site in matching(name, sites):
                chains[site] = (*chains.get(site, ()), Hook.of(function, site))
        return replace(self, hooks=chains)

    def with_weights(self, weights: Mapping[str, QTensor | ArrayLike]) -> "Model":
        """The model with tensors replaced, by their GGUF names. A dense array gets gradients."""
        tensors = tensors_of(self)
        slots = model_slots(self.config, tensors)
        for name, weight in weights.items():
            if name not in slots:
                raise ValueError(f"{name!r} is no weight of this model; the weights are {listed(slots)}")
            tensors[name] = _checked_weight(name, weight, slots[name])
        return replace(self, **fields_from(tensors, len(self.layers)))

    def with_activations(self, activations: str) -> "Model":
        """The same weights, multiplied by "f32", "int8" or "integer" activations."""
        check_activations(activations)
        return replace(self, activations=activations)

    def _sites(self) -> list[str]:
        return [
            "embed",
            *(f"blk.{i}.{site}" for i, block in enumerate(blocks_of(self)) for site in block.sites),
        ]

    def __repr__(self) -> str:
        sizes: Counter[str] = Counter()
        for q in tensors_of(self).values():
            if isinstance(q, QTensor):
                sizes[q.type] += getattr(q.data, "nbytes", 0)
        mix = ", ".join(f"{name} {size / 1e6:,.1f} MB" for name, size in sizes.most_common())
        config = self.config
        shape = f"{config.layers} layers of width {config.width}, {config.vocab_size:,} tokens"
        changes = f"; {len(self.updates)} adapted" * bool(
            self.updates
        ) + f"; {len(self.hooks)} hooked" * bool(self.hooks)
        return f"Model({config.architecture}, {shape}; {mix}; {self.activations} activations{changes})"


def tensors_of(model: Model) -> dict[str, Any]:
    """The model's tensors by their GGUF names."""
    named = {"token_embd.weight": model.embedding, "output_norm.weight": model.norm, **model.per_layer}
    named |= {} if model.head is None else {"output.weight": model.head}
    return named | {
        f"blk.{i}.{name}": w for i, weights in enumerate(model.layers) for name, w in weights.items()
    }


def fields_from(tensors: Mapping[str, Any], layers: int) -> dict[str, Any]:
    """The reverse of `tensors_of`."""
    by_layer: tuple[dict[str, Any], ...] = tuple({} for _ in range(layers))
    for name, tensor in tensors.items():
        if name.startswith("blk."):
            _, index, own = name.split(".", 2)
            by_layer[int(index)][own] = tensor
    return {
        "embedding": tensors["token_embd.weight"],
        "layers": by_layer,
        "norm": tensors["output_norm.weight"],
        "head": tensors.get("output.weight"),
        "per_layer": {name: tensor for name, tensor in tensors.items() if name.startswith("per_layer_")},
    }


def head_of(model: Model) -> Head:
    weight, config = model.embedding if model.head is None else model.head, model.config
    return Head(
        weight, model.updates.get("output", ()), mode_of(model), config.logit_scale, config.logit_softcap
    )


def targets_of(model: Model) -> Targets:
    return targets_among(model.config, tensors_of(model))


def _ids(tokens: ArrayLike) -> Array:
    tokens = jnp.asarray(tokens)
    if tokens.ndim == 0 or (tokens.size and not jnp.issubdtype(tokens.dtype, jnp.integer)):
        raise TypeError(f"tokens must be integer ids [..., seq], got {tokens.dtype}{list(tokens.shape)}")
    return tokens if tokens.size else tokens.astype(jnp.int32)


def _checked_weight(name: str, weight: Any, slot: Slot) -> Any:
    if not (slot.is_matrix and isinstance(weight, QTensor)):
        if not isinstance(weight, Array | np.ndarray) or not jnp.issubdtype(weight.dtype, jnp.floating):
            kinds = "a QTensor or an array of floats" if slot.is_matrix else "an array of floats"
            raise TypeError(
                f"{name} should be {kinds}, got {getattr(weight, 'dtype', type(weight).__name__)}"
            )
        weight = jnp.asarray(weight)
    if weight.shape != slot.shape:
        raise ValueError(f"{name} should have the shape {slot.shape}, got {weight.shape}")
    return weight
