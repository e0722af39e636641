"""What the parts of a layer compute with: its weights, adapters and hooks, and where the tokens lie."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tljax import ops
from tljax.llm.model.adapter import LowRank
from tljax.llm.model.hooks import Hooks, apply_hooks
from tljax.llm.model.mesh import all_shares, own_share, split_like
from tljax.llm.model.padding import along_tokens, as_given, padding_last
from tljax.llm.model.shards import Share, gathered, shared_rows
from tljax.ops._rows import skip_choices, skip_padding
from tljax.ops.linear import linear, through_experts
from tljax.ops.low_rank import add_experts_low_rank, add_low_rank
from tljax.ops.norms import rms_norm_by_row
from tljax.ops.precision import precision_of
from tljax.ops.recomputation import kept
from tljax.ops.rotary import Rotation
from tljax.quant import QTensor
from tljax.quant.dense import take_rows
from tljax.quant.matmul import qmatmul_each

# Tensors by their GGUF names within the layer: "attn_q.weight", "attn_q.bias". "attn_q" is their stem.
Weights = Mapping[str, Any]
# The updates of all adapters, by the stem of their weight.
Updates = Mapping[str, tuple[LowRank, ...]]
# Each matrix that a file may hold in place of several, with their stems and rows in order.
Fusions = dict[str, dict[str, int]]


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Context:
    """One layer's share of a forward pass. The embedding and the head have one too."""

    weights: Weights
    updates: Updates
    activations: str = field(metadata={"static": True})
    eps: float = field(metadata={"static": True})
    hooks: Hooks = field(default_factory=dict)
    recorded: frozenset[str] = field(default=frozenset(), metadata={"static": True})
    mesh: Any = field(default=None, metadata={"static": True})
    hooked: dict[str, Array] = field(default_factory=dict)  # on a mesh, what the hooks made of their sites
    added: dict[str, Array] = field(default_factory=dict)  # to sites after their hooks, for a gradient there

    positions: Any = None  # [..., seq]
    counts: Any = None  # [...], of the tokens that are not padding, which come first; None if all are
    order: Any = None  # [..., seq], where each token was given, if padding had to be moved
    starts: Any = None  # [...], of the tokens in the cache before these
    capacity: int | None = field(default=None, metadata={"static": True})  # None without a cache

    rotation: Rotation | None = None
    shared: Any = None  # the keys and values of an earlier layer, for one that has none of its own
    embedding: Any = None  # the tokens' embeddings for this layer alone

    def __post_init__(self) -> None:
        self.seen: dict[str, Array] = {}

    def linear(
        self,
        x: Array,
        *stems: str,
        fusions: Fusions | None = None,
        experts: Array | None = None,
        shared_out: bool = False,
    ) -> list[Array]:
        """x [..., k] through each named matrix, with its adapters and bias, in one kernel call.

        With `experts` [..., used] the matrices are stacks, and each gives [..., used, n]. With `shared_out`,
        the results are this device's share of the features, which x may be too. For calibration, each stored
        matrix has the unlisted sites STEM.in, STEM.experts and STEM.out.
        """
        fusions = fusions or {}
        wholes = {stem: whole for whole, parts in fusions.items() for stem in parts if not self.has(stem)}
        matrices = {own: self.weights[f"{own}.weight"] for own in (wholes.get(stem, stem) for stem in stems)}
        fused = {wholes[stem] for stem in stems if stem in wholes}
        shares = {stem for stem in matrices if shared_out and stem not in fused}
        experts = None if experts is None else skip_choices(experts, self.real)
        for stem in matrices:
            x = self.site(f"{stem}.in", x)
            experts = None if experts is None else self.site(f"{stem}.experts", experts)

        if self.mesh is None:
            results = self._products(x, matrices, self.updates, experts)
        else:
            own = gathered(matrices, x)
            results = {stem: self._on_mesh(x, stem, own[stem], experts, stem in shares) for stem in matrices}
        for stem, y in results.items():
            y = kept(y) if isinstance(matrices[stem], QTensor) else y
            if (bias := self.weights.get(f"{stem}.bias")) is not None:
                bias = own_share(bias, -1) if stem in shares else bias
                y = ops.add(y, bias if experts is None else ops.embedding(bias, experts))
            if (scales := self.weights.get(f"{stem}.scale")) is not None and experts is not None:
                y *= ops.embedding(scales[:, None], experts)
            results[stem] = self.site(f"{stem}.out", y)

        for whole in fused:
            parts = jnp.split(results[whole], np.cumsum(list(fusions[whole].values()))[:-1], -1)
            results |= zip(
                fusions[whole], [own_share(y, -1) if shared_out else y for y in parts], strict=True
            )
        return [results[stem] for stem in stems]

    def _products(self, x: Array, matrices: Weights, updates: Updates, experts: Any) -> dict[str, Array]:
        quantized = {stem: w for stem, w in matrices.items() if isinstance(w, QTensor)}
        products = (
            qmatmul_each(x, [*quantized.values()], self.activations, experts=experts) if quantized else []
        )
        results, half = dict(zip(quantized, products, strict=True)), self.half
        for stem, w in matrices.items():
            if stem in quantized:
                y = results[stem]
            else:
                y = linear(x, w, half) if experts is None else through_experts(x, [w], experts, half)
            for u in updates.get(stem, ()):
                if experts is None:
                    y = add_low_rank(y, x, u.a, u.b, u.scale, half)
                else:
                    y = add_experts_low_rank(y, x, u.a, u.b, u.scale, experts, half)
            results[stem] = y
        return results

    def _on_mesh(self, x: Array, stem: str, w: Any, experts: Any, shared_out: bool) -> Array:
        share = Share.of(w)
        updates = {stem: tuple(map(share.update, self.updates.get(stem, ())))}
        products = self._products(share.inputs(x), {stem: share.weight}, updates, share.choices(experts))
        return share.result(products[stem], shared_out)

    def look_up(self, ids: Array, stem: str) -> Array:
        """Rows of an embedding, with its adapters. An id outside it gives zeros."""
        table, take = self.weights[f"{stem}.weight"], take_rows if self.mesh is None else shared_rows
        x = take(table, ids) if isinstance(table, QTensor) else ops.embedding(table, ids)
        for update in self.updates.get(stem, ()):
            x += ops.matmul(ops.embedding(update.a.T, ids) * update.scale, update.b.T)
        return x.astype(jnp.float32)

    def norm(self, x: Array, stem: str | None) -> Array:
        """RMS norm, with no weight for None. Padding may become zeros, which the next matmul skips."""
        weight = self.weights[f"{stem}.weight"] if stem else None
        return skip_padding(rms_norm_by_row(x, weight, self.eps), self.real)

    def site(
        self, name: str, value: Array, token_axes: tuple[int, ...] | None = None, shared: int | None = None
    ) -> Array:
        """`value` after the site's hooks, which is also what is recorded.

        Both see the tokens as given, and all of an axis that is `shared` out.
        """
        if not self.watches(name):
            return value
        if shared is not None:
            return own_share(self.site(name, all_shares(value, shared), token_axes), shared)
        hooks, order, real = self.hooks.get(name, ()), self.order, self.real
        value = self.like_tokens(value)
        # Padding may be zeros, whose norm has no gradient. So users see ones there, and cannot change it.
        if real is not None:
            real = along_tokens(real, value, token_axes[0] if token_axes else real.ndim - 1)
        shown = as_given(value if real is None else jnp.where(real, value, 1), order, token_axes)
        shown = self.hooked[name] if name in self.hooked else self.through_hooks(name, shown)
        if name in self.added:
            shown += self.like_tokens(self.added[name])
        if name in self.recorded:
            self.seen[name] = shown
        if not hooks and name not in self.hooked and name not in self.added:
            return value
        changed = padding_last(shown, order, token_axes)
        return changed if real is None else jnp.where(real, changed, value)

    def through_hooks(self, name: str, shown: Array) -> Array:
        positions = as_given(self.positions, self.order)
        return self.like_tokens(apply_hooks(self.hooks.get(name, ()), self.like_tokens(shown), positions))

    def like_tokens(self, values: Any) -> Any:
        """On Explicit axes, split as the caller split the tokens."""
        return values if self.mesh is None else split_like(values, self.positions, self.positions.ndim - 1)

    def watches(self, site: str) -> bool:
        return any(site in own for own in (self.hooks, self.recorded, self.hooked, self.added))

    def has(self, stem: str) -> bool:
        return f"{stem}.weight" in self.weights

    @property
    def half(self) -> Any:
        """The 16-bit type of the products, or None."""
        return precision_of(self.activations).half

    @property
    def real(self) -> Any:
        """Which tokens [..., seq] are not padding, or None if all are."""
        if self.counts is None:
            return None
        return self.positions < (self.counts if self.starts is None else self.starts + self.counts)[..., None]
