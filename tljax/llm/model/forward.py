"""The loop over the layers."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tljax.llm.model.block import Block
from tljax.llm.model.cache import Cache
from tljax.llm.model.hooks import apply_hooks
from tljax.llm.model.linear import Mode, look_up, project
from tljax.llm.model.recomputation import recomputed
from tljax.llm.model.rope import Rope, Rotation
from tljax.llm.model.scope import Call, Inputs, Span
from tljax.ops.norms import rms_norm_by_row
from tljax.quant import kernels

if TYPE_CHECKING:
    from tljax.llm.model.transformer import Model

T = TypeVar("T")


class Start(NamedTuple):
    """What is computed once before the layers."""

    x: Array
    span: Span
    rotations: tuple[Rotation, ...]  # one for each of `ropes_of`
    tokens: Array | None


class Pass(NamedTuple):
    streams: list[Array]  # the residual stream before the first layer and after each
    states: tuple[Any, ...]
    seen: dict[str, Array]


def mode_of(model: "Model") -> Mode:
    return Mode(model.activations, kernels.resolve(None))


def start_at(
    model: "Model", x: Array, tokens: Array | None, span: Span, positions: Any, longest: int
) -> Start:
    """`positions` broadcast to the span's, and `longest` bounds the length of the text."""
    rotations = tuple(rope.rotation(positions, model.rope_factors, longest) for rope in ropes_of(model))
    return Start(x, span, jax.device_put(rotations), tokens)


def run_sequence(
    model: "Model",
    x: Array,
    tokens: Array | None,
    recorded: Collection[str] = (),
    remat: bool = False,
    counts: Array | None = None,
) -> Pass:
    """The embeddings x [..., seq, width], with nothing before them. Those past `counts` [...] are padding."""
    if (seq := x.shape[-2]) > model.config.context_length:
        raise ValueError(f"{seq:,} tokens do not fit the model's context of {model.config.context_length:,}")
    positions = np.arange(seq, dtype=np.int32)
    span = Span(jax.device_put(np.broadcast_to(positions, x.shape[:-1])), None, counts)
    return run_layers(model, start_at(model, x, tokens, span, positions, seq), recorded=recorded, remat=remat)


def run_layers(
    model: "Model",
    start: Start,
    cache: Cache | None = None,
    *,
    recorded: Collection[str] = (),
    remat: bool = False,
    donate: bool = False,
) -> Pass:
    """Blocks are compiled one by one, so outside `jit` each kind of layer is one program."""
    mode, span = mode_of(model), start.span
    rotations: dict[Rope | None, Rotation] = dict(zip(ropes_of(model), start.rotations, strict=True))
    updates, hooks, wanted = (
        _by_layer(model.updates),
        _by_layer(model.hooks),
        _by_layer(dict.fromkeys(recorded)),
    )
    states, seen = list(cache.layers if cache else [None] * len(model.layers)), {}
    if len(states) < len(model.layers):
        raise ValueError(f"a cache for {len(model.layers)} layers needs a config with as many")

    def site(name: str, value: Array) -> Array:
        value = apply_hooks(model.hooks.get(name, ()), value, span.positions)
        if name in recorded:
            seen[name] = value
        return value

    streams = [site("embed", start.x)]
    embeddings = per_layer_embeddings(model, streams[0], start.tokens)
    for i, (block, weights) in enumerate(zip(blocks_of(model), model.layers, strict=True)):
        own_hooks = {name: chain for name, chain in hooks.get(i, {}).items() if name != "out"}
        capacity = cache.capacity if cache and "attn_pattern" in own_hooks else None
        call = Call(mode, frozenset(wanted.get(i, ())) - {"out"}, capacity)
        shared = None if block.mixer.source is None else states[block.mixer.source]
        rotation, embedding = rotations.get(block.mixer.rope), embeddings[i] if embeddings else None
        inputs = Inputs(weights, updates.get(i, {}), own_hooks, span, rotation, shared, embedding)
        # A hook may hold traced values or have effects, so a block with one is left to the caller's `jit`.
        run = _run_block if own_hooks else _in_place if donate else _compiled
        x, states[i], inside = run(block, call, remat, streams[-1], inputs, states[i])
        seen |= {f"blk.{i}.{name}": inside[name] for name in block.sites if name in inside}
        streams.append(site(f"blk.{i}.out", x))
    return Pass(streams, tuple(states), seen)


def _run_block(block: Block, call: Call, remat: bool, x: Array, inputs: Inputs, state: Any) -> Any:
    """Without a cache, a gradient keeps x and the matmul outputs, or with `remat` only x."""
    if inputs.span.starts is not None or (inputs.hooks and not remat):
        return block(call, x, inputs, state)
    return recomputed(
        functools.partial(block, call),
        x,
        inputs,
        state,
        keep_matmuls=not remat,
        closes_over=bool(inputs.hooks),
    )


_compiled = jax.jit(_run_block, static_argnums=(0, 1, 2))
_in_place = jax.jit(_run_block, static_argnums=(0, 1, 2), donate_argnames="state")


def blocks_of(model: "Model") -> tuple[Block, ...]:
    """Where all layers are of one kind, users may drop or repeat some by replacing `layers` alone."""
    blocks, count = model.config.blocks, len(model.layers)
    if count != len(blocks) and len(set(blocks)) > 1:
        raise ValueError(
            f"the model has {count} layers, but its config describes {len(blocks)}, of several kinds: "
            "replace the config too"
        )
    return blocks if count == len(blocks) else blocks[:1] * count


def ropes_of(model: "Model") -> list[Rope]:
    return [rope for rope in dict.fromkeys(block.mixer.rope for block in model.config.blocks) if rope]


def _by_layer(named: Mapping[str, T]) -> dict[int, dict[str, T]]:
    layers: dict[int, dict[str, T]] = {}
    for name, value in named.items():
        if name.startswith("blk."):
            _, index, own = name.split(".")
            layers.setdefault(int(index), {})[own] = value
    return layers


def per_layer_embeddings(model: "Model", x: Array, tokens: Array | None) -> tuple[Array, ...] | None:
    if not model.config.per_layer_width:
        return None
    if tokens is None:
        raise ValueError(
            "this model has an embedding for each layer, so it needs token ids and not embeddings alone: "
            'give ids and change their embeddings with a hook on "embed", or pass tokens= to hidden_states'
        )
    return _mixed_embeddings(mode_of(model), replace(model, layers=(), hooks={}, updates={}), x, tokens)


@functools.partial(jax.jit, static_argnums=0)
def _mixed_embeddings(mode: Mode, model: "Model", x: Array, tokens: Array) -> tuple[Array, ...]:
    """Each layer's own embedding of the tokens, mixed with a projection of the common one."""
    config, weights = model.config, model.per_layer
    shape = (*x.shape[:-1], config.layers, config.per_layer_width)
    own = look_up(weights["per_layer_token_embd.weight"], tokens).reshape(shape) * config.per_layer_width**0.5
    common = project(mode, weights, {}, x, ["per_layer_model_proj"])[0].reshape(shape) * config.width**-0.5
    common = rms_norm_by_row(common, weights["per_layer_proj_norm.weight"], config.norm_eps)
    return jnp.unstack((own + common) * 0.5**0.5, axis=-2)
