"""The forward pass, from top to bottom, and then the `Model` whose methods call it.

`model(tokens)` is `forward` and then `head`. `model.extend(tokens, cache)` is the same, through `advance`.
"""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from tljax import ops
from tljax.llm.model.adapter import Adapter, Targets, check_adapter
from tljax.llm.model.block import Block, Slot, WiredBlock
from tljax.llm.model.cache import Cache, check_cache, empty_cache, most_at_once
from tljax.llm.model.config import Config, by_layer, model_slots, targets_among
from tljax.llm.model.context import Context, Updates, Weights
from tljax.llm.model.hooks import Hook, Hooks, apply_hooks, is_tracing, jit_unless_hooked, listed, matching
from tljax.llm.model.mesh import check_mesh, replicated, split_like
from tljax.llm.model.padding import (
    as_given,
    checked_ids,
    checked_inputs,
    marked,
    marked_again,
    order_of,
    padding_last,
    real_tokens,
)
from tljax.llm.model.partition import layer_on_mesh, on_own_mesh, rows_on_mesh
from tljax.llm.model.shards import copied, gathered, placed
from tljax.ops.precision import precision_of
from tljax.ops.recomputation import checkpoint
from tljax.quant import QTensor

ENCODER = "{} is an encoder, which predicts no tokens: it embeds texts, and model.features gives its output"

# Runs one layer. It takes and gives what `run_block` does.
Runner = Callable[[Block, Context, Array, Any], tuple[Any, Any, dict[str, Array]]]


def forward(
    model: "Model",
    tokens: Any,
    embeddings: Any = None,
    cache: Cache | None = None,
    *,
    recorded: Collection[str] = (),
    text_lengths: Array | None = None,
    remat: bool = False,
    donate: bool = False,
    start: int = 0,
    added: Mapping[str, Array] | None = None,
) -> tuple[Array, Any, dict[str, Array]]:
    """Token ids [..., seq], or their embeddings, through all the layers and after what `cache` holds.

    Gives the features [..., seq, width] after the final norm, the longer cache, and the `recorded` sites.
    `text_lengths` [...] tell LongRoPE how long the whole texts are, if these tokens are only their starts.
    With `start`, `embeddings` are the stream before that layer. `added` arrays are added to their sites.
    """
    x, outer, layers, cache = embed_and_place(
        model, tokens, embeddings, cache, recorded, text_lengths, start, added or {}
    )
    states = list(cache.layers if cache else [None] * model.config.layers)
    run = functools.partial(_compiled_block, remat=remat, donate=donate)
    x, seen = run_layers(model.config.blocks, layers, x, states, run)
    named = outer.seen | {f"blk.{i}.{site}": value for i, own in seen.items() for site, value in own.items()}
    x = outer.site("final_norm", final_norm(model, x))
    cache = None if cache is None else replace(cache, layers=tuple(states))
    return as_given(outer.like_tokens(x), outer.order), cache, outer.like_tokens(named | outer.seen)


def embed_and_place(
    model: "Model",
    tokens: Any,
    embeddings: Any = None,
    cache: Cache | None = None,
    recorded: Collection[str] = (),
    text_lengths: Array | None = None,
    start: int = 0,
    added: Mapping[str, Array] = MappingProxyType({}),
) -> tuple[Array, Context, dict[int, Context], Any]:
    """The first layer's input, a `Context` for the model and for each layer, and the cache's new lengths."""
    config, real = model.config, real_tokens(embeddings if tokens is None else tokens)
    model = on_own_mesh(model, tokens, embeddings)
    if cache is None and (seq := real.shape[-1]) > config.context_length:
        raise ValueError(f"{seq:,} tokens do not fit the model's context of {config.context_length:,}")
    if len(model.layers) != config.layers:
        raise ValueError(
            f"the model has {len(model.layers)} layers, but its config describes {config.layers}: "
            "replace the config too"
        )
    order = order_of(real)  # From here on, a sequence's padding comes after its tokens.
    tokens, embeddings = padding_last(tokens, order), padding_last(embeddings, order)
    real = None if cache is None and isinstance(real, np.ndarray) and real.all() else real
    counted = None if cache is None else replace(cache, layers=())
    x, place, rotations, ends = _start(without_layers(model), tokens, embeddings, real, counted, text_lengths)

    place |= {"order": order, "capacity": None if cache is None else cache.capacity}
    outer = _outer(model, hooks=model.hooks, recorded=frozenset(recorded), added=dict(added), **place)
    x = first = x if start else outer.site("embed", x)
    own_embeddings: Any = [None] * config.layers
    if config.ends.embeds_each_layer:
        if tokens is None:
            raise ValueError(
                "this model's layers look up embeddings, so it needs token ids and not embeddings alone: "
                'give ids and change their embeddings with a hook on "embed", or pass tokens= to '
                "hidden_states"
            )
        first = outer.site("embed", by_rows(_embedded, model, tokens.ndim - 1, tokens)) if start else first
        given = first, tokens, *(config.ends.remembered(cache.layers) if cache else ())
        own_embeddings = by_rows(_layer_embeddings, without_layers(model), tokens.ndim - 1, *given)

    updates, hooks, wanted = by_layer(model.updates), by_layer(model.hooks), by_layer(dict.fromkeys(recorded))
    additions = by_layer(added)
    layers = {
        i: replace(
            outer,
            weights=weights,
            updates=updates.get(i, {}),
            hooks=hooks.get(i, {}),
            recorded=frozenset(wanted.get(i, ())),
            added=additions.get(i, {}),
            rotation=rotations[config.ropes.index(block.mixer.rope)] if block.mixer.rope else None,
            embedding=own_embeddings[i],
        )
        for i, (block, weights) in enumerate(zip(config.blocks, model.layers, strict=True))
        if i >= start
    }
    return x, outer, layers, None if cache is None else replace(cache, lengths=ends)


@jax.jit
def _start(model: "Model", tokens: Any, x: Any, real: Any, cache: Cache | None, text_lengths: Any) -> Any:
    """The embeddings, where the tokens lie, each rope's tables, and the cache's new lengths."""
    given = x if tokens is None else tokens
    x = by_rows(_embedded, model, tokens.ndim - 1, tokens) if x is None else x
    *batch, seq, _ = x.shape
    counts: Any = None if real is None else real.sum(-1, dtype=jnp.int32)
    positions: Any = np.arange(seq, dtype=np.int32)
    starts = ends = None
    if cache:
        starts, ends = cache.lengths, cache.lengths + counts
        positions = starts[..., None] + lax.broadcast(positions, batch)
        # A sequence that does not fit writes nothing, and `checked_logits` gives it NaN from then on.
        fits = (starts >= 0) & (ends <= cache.capacity)
        counts, ends = jnp.where(fits, counts, 0), jnp.where(fits, ends, cache.capacity + 1)
        text_lengths = np.int32(cache.capacity) if cache.planned is None else cache.planned
    elif text_lengths is None:
        text_lengths = np.int32(seq) if counts is None else counts
    place = {"positions": jnp.broadcast_to(positions, (*batch, seq)), "counts": counts, "starts": starts}
    if model.mesh is not None:
        place = split_like(replicated(place, model.mesh), given, len(batch))
        ends = replicated(ends, model.mesh)
    return x, place, [rope.rotation(positions, text_lengths) for rope in model.config.ropes], ends


def _embedded(model: "Model", ids: Array) -> Array:
    return marked(model.config.ends.embed(_outer(model), ids), ids)


@jax.jit
def _layer_embeddings(model: "Model", *given: Array) -> tuple[Any, ...]:
    return model.config.ends.layer_embeddings(_outer(model), *given)


def run_layers(
    blocks: Sequence[Block], layers: Mapping[int, Context], x: Array, states: list[Any], run: Runner
) -> tuple[Array, dict[int, dict[str, Array]]]:
    """The stream after some layers, and what each recorded. Their `states` are replaced in the list."""
    seen = {}
    for i, ctx in layers.items():
        block, source = blocks[i], blocks[i].mixer.source
        # The site "out" lies between layers, so that steering there changes no layer's program.
        inner = replace(
            ctx,
            hooks={site: chain for site, chain in ctx.hooks.items() if site != "out"},
            recorded=ctx.recorded - {"out"},
            added={site: value for site, value in ctx.added.items() if site != "out"},
            shared=None if source is None else states[source],
        )
        x, states[i], inside = run(block, inner, x, states[i])
        x = ctx.site("out", x)
        seen[i] = {site: inside[site] for site in block.sites if site in inside} | inside | ctx.seen
    return x, seen


def run_block(block: Block, ctx: Context, x: Array, state: Any) -> tuple[Array, Any, dict[str, Array]]:
    """The stream [..., seq, width] after one layer, the mixer's new state, and the recorded sites."""
    ctx = ctx if ctx.mesh is None else replace(ctx, weights=gathered(ctx.weights, x))
    slots = block.slots(x.shape[-1], ctx.weights)
    if unknown := [name for name in ctx.weights if name not in slots]:
        raise ValueError(f"{unknown[0]!r} is no weight of this layer; its weights are {listed(slots)}")
    if isinstance(block, WiredBlock):
        return *block(ctx, x, state), ctx.seen

    def normed(y: Array, stems: tuple[str, str] | None, half: int) -> Array:
        return ctx.norm(y, stems[half]) if stems else y

    def scaled(y: Array) -> Array:
        return y if block.residual_scale == 1 else y * block.residual_scale

    y, state = block.mixer(ctx, ctx.site("attn_in", normed(x, block.norms, 0)), state)
    x += ctx.site("attn_out", scaled(normed(y, block.post_norms, 0)))
    y = block.ffn(ctx, ctx.site("ffn_in", normed(x, block.norms, 1)), stream=x)
    x += ctx.site("ffn_out", scaled(normed(y, block.post_norms, 1)))
    return block.last(ctx, x, stream=x) if block.last else x, state, ctx.seen


def final_norm(model: "Model", x: Array) -> Array:
    """The features, from a layer's output."""
    return by_rows(_final_norm, without_layers(on_own_mesh(model, x)), x.ndim - 1, x)


@jax.jit
def _final_norm(model: "Model", x: Array) -> Array:
    return model.config.ends.final_norm(_outer(model), x)


def head(model: "Model", x: Array) -> Array:
    """The logits, from the features. On a mesh it runs inside `by_rows`."""
    if not model.config.causal:
        raise ValueError(ENCODER.format(model.config.architecture))
    config, (logits,) = model.config, _outer(model).linear(x, "output")
    logits = logits if config.logit_scale == 1 else logits * config.logit_scale
    return ops.tanh(logits / config.logit_softcap) * config.logit_softcap if config.logit_softcap else logits


def logits_of(model: "Model", features: Array) -> Array:
    """`head`, on any mesh."""
    batch_axes = features.ndim - 1
    return split_like(by_rows(head, on_own_mesh(model, features), batch_axes, features), features, batch_axes)


def record(
    model: "Model", inputs: ArrayLike, sites: Sequence[str], added: Mapping[str, Array] | None = None
) -> tuple[Array, dict[str, Array]]:
    """The logits, or an encoder's features, and the activations at the sites that some names match."""
    recorded = {site for name in sites for site in matching(name, model.config.sites)}
    features, _, seen = forward(model, *_ids_or_embeddings(model, inputs), recorded=recorded, added=added)
    return logits_of(model, features) if model.config.causal else features, seen


def _ids_or_embeddings(model: "Model", inputs: ArrayLike) -> tuple[Any, Any]:
    checked = checked_inputs(inputs, model.config.ends.stream_width)
    return (checked, None) if checked.dtype == np.int32 else (None, jnp.asarray(checked))


def _compiled_block(block: Block, ctx: Context, x: Array, state: Any, *, remat: bool, donate: bool) -> Any:
    """`run_block` inside `jax.jit` and a checkpoint. Outside `jit`, each kind of layer is one program."""
    if ctx.mesh is not None:
        return layer_on_mesh(_checkpointed, block, ctx, x, state, remat, donate)
    # A hook may hold traced values or have effects, so a layer with one is left to the caller's `jit`.
    run = _checkpointed if ctx.hooks else _in_place if donate else _copying
    return run(block, ctx, x, state, remat)


def _checkpointed(block: Block, ctx: Context, x: Array, state: Any, remat: bool) -> Any:
    """Without a cache, a gradient keeps x and the matmul outputs, or with `remat` only x."""
    if ctx.capacity is not None or (ctx.hooks and not remat):
        return run_block(block, ctx, x, state)
    layer, arguments = checkpoint(
        functools.partial(run_block, block),
        ctx,
        x,
        state,
        keep_matmuls=not remat,
        closes_over=bool(ctx.hooks),
        half=ctx.half,
    )
    return layer(*arguments)


_copying = jax.jit(_checkpointed, static_argnums=(0, 4))
_in_place = jax.jit(_checkpointed, static_argnums=(0, 4), donate_argnames="state")


def by_rows(function: Callable[..., Any], model: "Model", batch_axes: int, *arrays: Array) -> Any:
    """`function(model, *arrays)`, where on a mesh each device takes some rows. It may use no layer."""
    if model.mesh is None:
        return function(model, *arrays)
    return rows_on_mesh(function, batch_axes, without_layers(model), *arrays)


def advance(model: "Model", inputs: Array, cache: Cache, donate: bool = False) -> tuple[Array, Cache]:
    """`forward` with a cache, for ids or embeddings, in as many chunks as its sliding layers need."""
    most, axis = most_at_once(model.config, cache.capacity), cache.lengths.ndim
    if most is not None and inputs.shape[axis] > most:
        return _in_chunks(model, inputs, cache, most=most)
    tokens, embeddings = (inputs, None) if inputs.ndim == axis + 1 else (None, inputs)
    return forward(model, tokens, embeddings, cache, donate=donate)[:2]


@functools.partial(jit_unless_hooked, static=["most"])
def _in_chunks(model: "Model", inputs: Array, cache: Cache, most: int) -> tuple[Array, Cache]:
    axis = cache.lengths.ndim
    count, rest = divmod(inputs.shape[axis], most)
    whole, last = jnp.split(inputs, [count * most], axis)
    chunks = jnp.moveaxis(whole.reshape(*whole.shape[:axis], count, most, *whole.shape[axis + 1 :]), axis, 0)
    cache, hidden = lax.scan(lambda cache, chunk: advance(model, chunk, cache)[::-1], cache, chunks)
    hidden = lax.collapse(jnp.moveaxis(hidden, 0, axis), axis, axis + 2)
    if rest:
        last, cache = advance(model, last, cache)
        hidden = jnp.concatenate([hidden, last], axis)
    return hidden, cache


def checked_logits(model: "Model", features: Array, cache: Cache) -> Array:
    """The logits, which are NaN for a sequence that the cache could not hold."""
    fits = jnp.expand_dims(cache.lengths <= cache.capacity, range(cache.lengths.ndim, features.ndim))
    return logits_of(model, jnp.where(fits, features, jnp.nan))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A language model, as `load` gives it: a pytree, to pass to jitted functions as an argument.

    `model(tokens)` is `model.logits(model.hidden_states(model.embed(tokens))[-1])`. A negative id is
    padding wherever it lies, and the results at its place mean nothing. An `adapter` argument is short for
    `with_adapter`.
    """

    embedding: QTensor
    layers: tuple[Weights, ...]
    norm: Array | None  # None where the final norm is of another kind
    head: QTensor | None  # None where the embedding serves as the head
    config: Config = field(metadata={"static": True})
    activations: str = field(default="f32", metadata={"static": True})
    others: Weights = field(default_factory=dict)  # any further tensors outside the layers
    updates: Updates = field(default_factory=dict)
    hooks: Hooks = field(default_factory=dict)
    mesh: Any = field(default=None, metadata={"static": True})

    def __call__(self, tokens: ArrayLike, adapter: Adapter | None = None) -> Array:
        """The logits [..., seq, vocab] of the token that follows each of `tokens` [..., seq]."""
        model = self.with_adapter(adapter)
        return logits_of(model, forward(model, checked_ids(tokens))[0])

    def features(self, tokens: ArrayLike, adapter: Adapter | None = None, *, remat: bool = False) -> Array:
        """What the head reads, [..., seq, width]: the last layer's output after the final norm.

        `tokens` are ids or embeddings. `remat` saves memory in a gradient.
        """
        return forward(self.with_adapter(adapter), *_ids_or_embeddings(self, tokens), remat=remat)[0]

    def record(self, tokens: ArrayLike, *sites: str) -> tuple[Array, dict[str, Array]]:
        """The logits, and the activations at `sites` after any hooks. A * in a name stands for any text.

        `tokens` are ids or embeddings. An encoder has no logits, and gives its features in their place.
        """
        return record(self, tokens, sites)

    def embed(self, tokens: ArrayLike, adapter: Adapter | None = None) -> Array:
        """The embeddings [..., seq, width]. An id outside the vocabulary gives zeros.

        Those of padding are negative zeros, by which `hidden_states`, `extend` and `sample` know it.
        """
        ids = checked_ids(tokens)
        model = on_own_mesh(self.with_adapter(adapter), ids)
        return split_like(by_rows(_embedded, model, ids.ndim - 1, ids), ids, ids.ndim)

    def hidden_states(
        self,
        embeddings: ArrayLike,
        adapter: Adapter | None = None,
        *,
        remat: bool = False,
        tokens: ArrayLike | None = None,
        start: int = 0,
    ) -> list[Array]:
        """The residual stream [..., seq, width] before the first layer and after each one.

        With `start`, `embeddings` are the stream before that layer, and the earlier layers are left out.
        With `remat`, a gradient keeps only these arrays and computes each layer again. The `tokens` tell
        where the padding is if the embeddings were changed, and a model with per-layer embeddings needs them.
        """
        x, ids = jnp.asarray(embeddings), None if tokens is None else checked_ids(tokens)
        if x.ndim < 2 or x.shape[-1] != (width := self.config.ends.stream_width):
            raise ValueError(f"embeddings must be [..., seq, {width}], got shape {x.shape}")
        if ids is not None and ids.shape != x.shape[:-1]:
            raise ValueError(
                f"tokens must have shape {x.shape[:-1]} to match the embeddings, got {ids.shape}"
            )
        _check_start(self.config, start)
        sites = ["embed"] * (start == 0) + [f"blk.{i}.out" for i in range(start, len(self.layers))]
        given = marked_again(x) if start and ids is None else x
        seen = forward(self.with_adapter(adapter), ids, given, recorded=sites, remat=remat, start=start)[2]
        return [x] * (start > 0) + [seen[site] for site in sites]

    def logits(self, hidden: ArrayLike, adapter: Adapter | None = None) -> Array:
        """A hidden state [..., width] of any layer, through the final norm, its hooks and the head."""
        model, x = self.with_adapter(adapter), jnp.asarray(hidden)
        features = split_like(final_norm(model, x), x, x.ndim - 1)
        return logits_of(model, apply_hooks(self.hooks.get("final_norm", ()), features, None))

    def init_cache(self, capacity: int, batch_shape: int | Sequence[int] = ()) -> Cache:
        """An empty cache for `capacity` tokens in each sequence, or for the context if that is less."""
        if not self.config.causal:
            raise ValueError(ENCODER.format(self.config.architecture))
        dtype = precision_of(self.activations).cache_dtype
        return empty_cache(self.config, capacity, batch_shape, dtype, on_own_mesh(self).mesh)

    def extend(self, tokens: ArrayLike, cache: Cache) -> tuple[Array, Cache]:
        """The logits [..., new, vocab] of tokens that follow those in `cache`, and a cache that holds both.

        `tokens` are ids [..., new] or embeddings [..., new, width]. `cache` stays usable, unless the caller
        donates it. Going past its capacity is an error, or gives NaN logits from then on where the lengths
        are traced.
        """
        check_cache(self.config, cache)
        inputs = checked_inputs(tokens, self.config.ends.stream_width)
        if (real := real_tokens(inputs)).shape[:-1] != cache.lengths.shape:
            raise ValueError(
                f"the tokens have the batch shape {real.shape[:-1]}, but the cache has {cache.lengths.shape}"
            )
        if isinstance(real, np.ndarray) and not isinstance(cache.lengths, jax.core.Tracer):
            longest = np.max(np.asarray(cache.lengths) + real.sum(-1), initial=0)
            if longest > cache.capacity:
                raise ValueError(f"{longest:,} tokens do not fit the cache's capacity of {cache.capacity:,}")
        features, cache = advance(self, inputs, cache)
        return checked_logits(self, features, cache), cache

    def with_adapter(self, adapter: Adapter | None) -> "Model":
        """The model with a LoRA adapter, on top of any that it has."""
        if not isinstance(adapter, Mapping | None):
            hint = ": to use a cache, call model.extend(tokens, cache)" * isinstance(adapter, Cache)
            raise TypeError(f"an adapter is a dict of LowRank, got {type(adapter).__name__}{hint}")
        if not adapter:
            return self
        check_adapter(adapter, targets_of(self))
        if isinstance(self.mesh, Mesh) and not is_tracing():  # It may have been made on one device.
            adapter = dict(copied(adapter, self.mesh))
        added = {name: (*self.updates.get(name, ()), update) for name, update in adapter.items()}
        return replace(self, updates={**self.updates, **added})

    def with_hooks(self, hooks: Mapping[str, Callable[..., Array]]) -> "Model":
        """The model with functions that replace the activations at named sites, after any that it has.

        A hook takes an array and returns one of the same shape. One that takes `positions=` also gets the
        tokens' positions [..., seq], and one that takes `site=` its site's name. Arrays in a
        `jax.tree_util.Partial` become leaves of the model.
        """
        chains, sites = dict(self.hooks), self.config.sites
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
            tensors[name] = weight = _checked_weight(name, weight, slots[name])
            if isinstance(weight, QTensor) and (mesh := on_own_mesh(self).mesh) is not None:
                tensors[name] = placed(name, weight, mesh)
        return replace(self, **fields_from(tensors, len(self.layers)))

    def with_activations(self, activations: str) -> "Model":
        """The same weights, multiplied by "f32", "bf16", "f16", "int8" or "integer" activations."""
        precision_of(activations)
        return replace(self, activations=activations)

    def with_mesh(self, mesh: Mesh) -> "Model":
        """The model on a mesh with `data`, `fsdp` and `tensor` axes. `load(mesh=)` never holds all of it."""
        check_mesh(mesh)
        tensors = {name: placed(name, weight, mesh) for name, weight in tensors_of(self).items()}
        fields = fields_from(tensors, len(self.layers))
        return replace(self, **fields, updates=copied(self.updates, mesh), mesh=mesh)

    def __repr__(self) -> str:
        sizes: Counter[str] = Counter()
        for q in tensors_of(self).values():
            if isinstance(q, QTensor):
                sizes[q.type] += getattr(q.data, "nbytes", 0)
        mix = ", ".join(f"{name} {size / 1e6:,.1f} MB" for name, size in sizes.most_common())
        config = self.config
        shape = f"{config.layers} layers of width {config.width}, {config.vocab_size:,} tokens"
        counts = {"adapted": len(self.updates), "hooked": len(self.hooks)}
        changes = "".join(f"; {count} {how}" for how, count in counts.items() if count)
        if self.mesh is not None:
            changes += "; " + ",".join(f"{axis}={size}" for axis, size in self.mesh.shape.items())
        return f"Model({config.architecture}, {shape}; {mix}; {self.activations} activations{changes})"


_FIELDS = {"token_embd.weight": "embedding", "output_norm.weight": "norm", "output.weight": "head"}


def tensors_of(model: Model) -> dict[str, Any]:
    """The model's tensors by their GGUF names."""
    named = {name: getattr(model, field) for name, field in _FIELDS.items()} | dict(model.others)
    named |= {f"blk.{i}.{name}": w for i, weights in enumerate(model.layers) for name, w in weights.items()}
    return {name: tensor for name, tensor in named.items() if tensor is not None}


def fields_from(tensors: Mapping[str, Any], layers: int) -> dict[str, Any]:
    """The reverse of `tensors_of`."""
    own, outer = by_layer(tensors), {name: t for name, t in tensors.items() if not name.startswith("blk.")}
    fields = {field: outer.pop(name, None) for name, field in _FIELDS.items()}
    return fields | {"layers": tuple(own.get(i, {}) for i in range(layers)), "others": outer}


def _outer(model: Model, **others: Any) -> Context:
    """The context of the weights that belong to no layer."""
    weights = {"output.weight": model.embedding} | tensors_of(replace(model, layers=()))
    return Context(
        weights, model.updates, model.activations, model.config.norm_eps, mesh=model.mesh, **others
    )


def without_layers(model: Model) -> Model:
    """The embedding and the head alone, which are a much smaller argument for a jitted function."""
    updates = {name: own for name, own in model.updates.items() if not name.startswith("blk.")}
    return replace(model, layers=(), hooks={}, updates=updates)


def targets_of(model: Model) -> Targets:
    return targets_among(model.config, tensors_of(model))


def _check_start(config: Config, start: int) -> None:
    if not 0 <= operator.index(start) <= config.layers:
        raise ValueError(f"`start` should be a layer from 0 to {config.layers}, got {start}")
    for i, block in enumerate(config.blocks[start:], start):
        if (source := block.mixer.source) is not None and source < start:
            raise ValueError(
                f"layer {i} reads the keys of layer {source}, so `start` can be at most {source}: "
                f'replace the stream with a hook on "blk.{start - 1}.out"'
            )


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
