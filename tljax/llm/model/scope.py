"""What the parts of a block compute with: their weights, adapters and hooks, by name."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from tljax.llm.model.hooks import Hooks, apply_hooks
from tljax.llm.model.linear import Mode, Updates, project
from tljax.llm.model.rope import Rotation
from tljax.ops.norms import rms_norm_by_row

# Tensors by their names within the layer: "attn_q.weight", "attn_q.bias", "ffn_norm.weight".
Weights = Mapping[str, Any]
# Each matrix that may stand for several, with their stems and rows in order.
Fusions = dict[str, dict[str, int]]


class Span(NamedTuple):
    """Where the tokens of a pass lie. Without a cache they have no `starts`, and start at 0."""

    positions: Array  # [..., seq]
    starts: Array | None = None  # [...]
    counts: Array | None = None  # [...], of the tokens that are not padding

    @property
    def real(self) -> Array | None:
        """Which tokens [..., seq] are not padding."""
        if self.counts is None:
            return None
        return self.positions < (self.counts if self.starts is None else self.starts + self.counts)[..., None]


class Inputs(NamedTuple):
    """All of a block's arrays, apart from the residual stream and its state."""

    weights: Weights
    updates: Updates
    hooks: Hooks
    span: Span
    rotation: Rotation | None
    shared: Any  # the keys and values of the layer that it reads, if any
    embedding: Array | None  # the tokens' embeddings for this layer alone, if any


class Call(NamedTuple):
    """All that a compiled block depends on, apart from its description and arrays."""

    mode: Mode
    recorded: frozenset[str] = frozenset()
    capacity: int | None = None  # of the cache, where a hook needs all its positions


class Scope:
    def __init__(self, call: Call, inputs: Inputs, eps: float, fusions: Fusions) -> None:
        self.call, self.inputs, self.eps, self._fusions = call, inputs, eps, fusions
        self.weights, self.span = inputs.weights, inputs.span
        self.seen: dict[str, Array] = {}

    def watches(self, site: str) -> bool:
        return site in self.inputs.hooks or site in self.call.recorded

    def site(self, site: str, value: Array) -> Array:
        """`value` after the site's hooks, which is also what is recorded."""
        value = apply_hooks(self.inputs.hooks.get(site, ()), value, self.span.positions)
        if site in self.call.recorded:
            self.seen[site] = value
        return value

    def without_padding(self, x: Array, fill: float = 0) -> Array:
        """x [..., seq, n] with `fill` for padding. The native kernel skips rows of zeros."""
        real = self.span.real
        return x if real is None else jnp.where(real[..., None], x, fill)

    def norm(self, x: Array, stem: str) -> Array:
        return rms_norm_by_row(x, self.weights[f"{stem}.weight"], self.eps)

    def has(self, stem: str) -> bool:
        return f"{self._stored_as(stem)}.weight" in self.weights

    def project(self, x: Array, *stems: str, experts: Array | None = None) -> list[Array]:
        """x through each of the named linear maps, in one kernel call.

        For calibration, each stored matrix has the unlisted sites STEM.in, STEM.experts and STEM.out.
        """
        stored = list(dict.fromkeys(map(self._stored_as, stems)))
        for stem in stored:
            x = self.site(f"{stem}.in", x)
            if experts is not None:
                experts = self.site(f"{stem}.experts", experts)
        outputs = project(self.call.mode, self.weights, self.inputs.updates, x, stored, experts)
        results = {stem: self.site(f"{stem}.out", y) for stem, y in zip(stored, outputs, strict=True)}
        for fused in {self._stored_as(stem) for stem in stems if self._stored_as(stem) != stem}:
            ends = np.cumsum(list(self._fusions[fused].values()))
            results |= zip(self._fusions[fused], jnp.split(results[fused], ends[:-1], -1), strict=True)
        return [results[stem] for stem in stems]

    def _stored_as(self, stem: str) -> str:
        if f"{stem}.weight" in self.weights:
            return stem
        return next((fused for fused, parts in self._fusions.items() if stem in parts), stem)
