"""A model file that runs on fixed tokens with one layer in memory."""

import copy
import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from tljax.llm.files import ModelFile
from tljax.llm.files.loading import read_model, read_weights
from tljax.llm.files.values import first_not_finite
from tljax.llm.model.block import Block
from tljax.llm.model.config import Config
from tljax.llm.model.forward import mode_of, per_layer_embeddings, ropes_of, start_at
from tljax.llm.model.hooks import Hook, Hooks
from tljax.llm.model.scope import Call, Inputs, Span, Weights


class Flow(NamedTuple):
    """One batch between two layers."""

    x: Array
    shared: dict[int, Any]  # keys and values that later layers read, by their layer


@dataclass
class Layerwise:
    """`batches` are ids [count, rows, length], with negative ones as padding on the right."""

    file: ModelFile
    config: Config
    batches: np.ndarray
    activations: str = "f32"

    def __post_init__(self) -> None:
        outer = {name: tensor for name, tensor in self.file.tensors.items() if not name.startswith("blk.")}
        self.model = read_model(replace(self.file, tensors=outer), self.config, self.activations)
        self.mode, self.real = mode_of(self.model), self.batches.ravel() >= 0
        length = self.batches.shape[-1]
        positions = np.arange(length, dtype=np.int32)
        self._span = Span(jax.device_put(np.broadcast_to(positions, self.batches.shape[1:])))
        start = start_at(self.model, self.model.norm, None, self._span, positions, length)
        self._rotations: dict[Any, Any] = dict(zip(ropes_of(self.model), start.rotations, strict=True))
        self._embeddings = [
            per_layer_embeddings(self.model, self.model.embed(ids), ids)
            if self.config.per_layer_width
            else None
            for ids in jax.device_put(list(self.batches))
        ]

    def with_activations(self, activations: str) -> "Layerwise":
        other = copy.copy(self)
        other.mode = self.mode._replace(activations=activations)
        return other

    def embedded(self) -> list[Flow]:
        return [Flow(self.model.embed(ids), {}) for ids in self.batches]

    def read(self, layer: int) -> dict[str, Any]:
        """A layer's weights, by their names within it."""
        tensors = {name: t for name, t in self.file.tensors.items() if name.startswith(f"blk.{layer}.")}
        return {name.split(".", 2)[2]: w for name, w in read_weights(tensors, self.config).items()}

    def inputs(
        self, layer: int, weights: Weights, batch: int, flow: Flow, hooks: Hooks | None = None
    ) -> Inputs:
        mixer, embeddings = self.config.blocks[layer].mixer, self._embeddings[batch]
        shared = None if mixer.source is None else flow.shared[mixer.source]
        rotation, embedding = self._rotations.get(mixer.rope), embeddings[layer] if embeddings else None
        return Inputs(weights, {}, hooks or {}, self._span, rotation, shared, embedding)

    def step(
        self,
        layer: int,
        weights: Weights,
        batch: int,
        flow: Flow,
        sites: Iterable[str] = (),
        hooks: Hooks | None = None,
    ) -> tuple[Flow, dict[str, Array]]:
        """A batch after the layer, and the activations at `sites`."""
        inputs = self.inputs(layer, weights, batch, flow, hooks)
        x, state, seen = _run(self.config.blocks[layer], Call(self.mode, frozenset(sites)), flow.x, inputs)
        if not np.isfinite(x).all():
            cause = f"{name} holds" if (name := first_not_finite(self.file)) else f"layer {layer} gives"
            raise ValueError(f"{self.file.path} cannot be calibrated: {cause} NaN or infinity")
        return Flow(x, flow.shared if state is None else flow.shared | {layer: state}), seen

    def peek(
        self,
        layer: int,
        weights: Weights,
        batch: int,
        flow: Flow,
        sites: Iterable[str],
        hooks: Hooks | None = None,
    ) -> dict[str, Array]:
        """The activations at `sites`, computing nothing after them."""
        inputs = self.inputs(layer, weights, batch, flow, hooks)
        return _sites_only(self.config.blocks[layer], Call(self.mode, frozenset(sites)), flow.x, inputs)

    def last_states(self) -> np.ndarray:
        """The last layer's output [tokens, width], without the padding."""
        flows = self.embedded()
        for layer in range(self.config.layers):
            weights = self.read(layer)
            flows = [self.step(layer, weights, batch, flow)[0] for batch, flow in enumerate(flows)]
        return by_token([flow.x for flow in flows])[self.real]

    def stages(self, layer: int, weights: Weights, flow: Flow) -> list[list[str]]:
        """The stems of the layer's matrices in the order that they run.

        Those in one list have one input, and either all or none of them are stacks of experts.
        """
        stems = [name.removesuffix(".weight") for name in weights if name.endswith(".weight")]
        call = Call(self.mode, frozenset(f"{stem}.in" for stem in stems))
        found: dict[tuple[int, int], list[str]] = {}

        def trace(x: Array, inputs: Inputs) -> None:
            for site, value in self.config.blocks[layer](call, x, inputs, None)[2].items():
                stem = site.removesuffix(".in")
                found.setdefault((id(value), len(weights[f"{stem}.weight"].shape)), []).append(stem)

        jax.eval_shape(trace, flow.x, self.inputs(layer, weights, 0, flow))
        return list(found.values())


def by_token(batches: Iterable[Array]) -> np.ndarray:
    """Arrays [rows, length, ...] as one [tokens, ...]."""
    return np.concatenate([np.asarray(batch).reshape(-1, *batch.shape[2:]) for batch in batches])


def hook(site: str, function: Any, value: Array) -> tuple[Hook]:
    """The chain that applies `function(value, activation)` at a site. A new value compiles nothing."""
    return (Hook(jax.tree_util.Partial(function, value), site, False),)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(block: Block, call: Call, x: Array, inputs: Inputs) -> tuple[Array, Any, dict[str, Array]]:
    return block(call, x, inputs, None)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sites_only(block: Block, call: Call, x: Array, inputs: Inputs) -> dict[str, Array]:
    return block(call, x, inputs, None)[2]
