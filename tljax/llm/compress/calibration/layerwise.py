"""A model file that runs on fixed tokens with one layer in memory."""

import copy
from collections.abc import Iterable, Sequence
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
from tljax.llm.model.context import Context, Weights
from tljax.llm.model.forward import embed_and_place, final_norm, run_block, run_layers
from tljax.llm.model.hooks import Hook, Hooks


class Flow(NamedTuple):
    """One batch between two layers."""

    x: Array
    states: list[Any]  # by layer, any keys and values that later layers read


@dataclass
class Layerwise:
    """`batches` are ids [rows, length], with negative ones as padding on the right."""

    file: ModelFile
    config: Config
    batches: Sequence[np.ndarray] | np.ndarray
    activations: str = "f32"

    def __post_init__(self) -> None:
        outer = {name: tensor for name, tensor in self.file.tensors.items() if not name.startswith("blk.")}
        self.model = read_model(replace(self.file, tensors=outer), self.config, self.activations)
        self.ids = by_token(self.batches)
        self.real = self.ids >= 0
        # A text of one token shows only how that token becomes the attention sink.
        self.texts = [batch for batch, ids in enumerate(self.batches) if ids.shape[1] > 1]
        self.is_opening = by_token(np.full(ids.shape, ids.shape[1] == 1) for ids in self.batches)
        self._contexts = [embed_and_place(self.model, ids)[2] for ids in self.batches]

    def with_activations(self, activations: str) -> "Layerwise":
        other = copy.copy(self)
        other.activations = activations
        return other

    def embedded(self) -> list[Flow]:
        return [Flow(self.model.embed(ids), [None] * self.config.layers) for ids in self.batches]

    def read(self, layer: int) -> dict[str, Any]:
        """A layer's weights, by their names within it."""
        tensors = {name: t for name, t in self.file.tensors.items() if name.startswith(f"blk.{layer}.")}
        return {name.split(".", 2)[2]: w for name, w in read_weights(tensors, self.config).items()}

    def context(
        self, layer: int, weights: Weights, batch: int, sites: Iterable[str] = (), hooks: Hooks | None = None
    ) -> Context:
        """Padding is computed like any token, so that all batches share a program."""
        own = replace(
            self._contexts[batch][layer], weights=weights, activations=self.activations, counts=None
        )
        return replace(own, recorded=frozenset(sites), hooks=hooks or {})

    def through(self, layer: int, ctx: Context, flow: Flow, run: Any) -> tuple[Flow, dict[str, Array]]:
        """A batch after the layer, which `run` computes as `run_block` does, and the recorded sites."""
        states = list(flow.states)
        x, seen = run_layers(self.config.blocks, {layer: ctx}, flow.x, states, run)
        return Flow(x, states), seen[layer]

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
        flow, seen = self.through(layer, self.context(layer, weights, batch, sites, hooks), flow, _whole)
        if not np.isfinite(flow.x).all():
            cause = f"{name} holds" if (name := first_not_finite(self.file)) else f"layer {layer} gives"
            raise ValueError(f"{self.file.path} cannot be calibrated: {cause} NaN or infinity")
        return flow, seen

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
        return self.through(layer, self.context(layer, weights, batch, sites, hooks), flow, _sites_only)[1]

    def last_states(self) -> np.ndarray:
        """The features [tokens, width] that the head reads, without the padding."""
        flows = self.embedded()
        for layer in range(self.config.layers):
            weights = self.read(layer)
            flows = [self.step(layer, weights, batch, flow)[0] for batch, flow in enumerate(flows)]
        return by_token([final_norm(self.model, flow.x) for flow in flows])[self.real]

    def stages(self, layer: int, weights: Weights, flow: Flow) -> list[list[str]]:
        """The stems of the layer's matrices in the order that they run.

        Those in one list have one input, and either all or none of them are stacks of experts.
        """
        stems = [name.removesuffix(".weight") for name in weights if name.endswith(".weight")]
        found: dict[tuple[int, int], list[str]] = {}

        def trace(ctx: Context, flow: Flow) -> None:
            for site, value in self.through(layer, ctx, flow, run_block)[1].items():
                stem = site.removesuffix(".in")
                found.setdefault((id(value), len(weights[f"{stem}.weight"].shape)), []).append(stem)

        jax.eval_shape(trace, self.context(layer, weights, 0, [f"{stem}.in" for stem in stems]), flow)
        return list(found.values())


def by_token(batches: Iterable[Array | np.ndarray]) -> np.ndarray:
    """Arrays [rows, length, ...] as one [tokens, ...]."""
    return np.concatenate([np.asarray(batch).reshape(-1, *batch.shape[2:]) for batch in batches])


def hook(site: str, function: Any, value: Any) -> tuple[Hook]:
    """The chain that applies `function(value, activation)` at a site. A new value compiles nothing."""
    return (Hook(jax.tree_util.Partial(function, value), site),)


def _recorded(block: Block, ctx: Context, x: Array, state: Any) -> tuple[None, None, dict[str, Array]]:
    return None, None, run_block(block, ctx, x, state)[2]


_whole, _sites_only = (jax.jit(run, static_argnums=0) for run in (run_block, _recorded))
