"""The kernel for NVIDIA GPUs: fused by Pallas for a few rows of x, and XLA's for the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from tljax.ops.half import rounded
from tljax.ops.precision import Precision
from tljax.quant import layout
from tljax.quant.kernels import xla
from tljax.quant.kernels.pallas import cards, proof, tiling
from tljax.quant.kernels.pallas.cards import Card
from tljax.quant.kernels.pallas.decoders import DECODERS
from tljax.quant.qtensor import Spec

__all__ = ["MOST_ROWS", "Fused"]

MOST_ROWS = 8
# Mosaic GPU computes some addresses in 32 bits.
_MOST_WORDS = 1 << 29
# Where six bfloat16 products on the tensor cores are rated faster than one in float32. Together they
# keep float32's precision, which tf32 would not.
_FAST_TENSOR_CORES = (80, 90)


@dataclass(frozen=True)
class Fused(xla.Decoding):
    """The Pallas kernel wherever it applies. `interpret` takes Pallas's InterpretGPUParams."""

    card: Card
    interpret: Any = None

    def describe(self) -> str:
        return f"pallas ({self.card.name}, sm_{self.card.capability})"

    def forward(
        self, x: Array, weights: Sequence[Array], specs: Sequence[Spec], precision: Precision
    ) -> list[Array]:
        return [
            (self._fused if self._applies(x, tiles, spec) else self._forward)(x, tiles, spec, precision)
            for tiles, spec in zip(weights, specs, strict=True)
        ]

    def experts_forward(
        self, x: Array, chosen: Array, stacks: Sequence[Array], specs: Sequence[Spec], precision: Precision
    ) -> list[Array]:
        if not all(self._applies(x, stack, spec) for stack, spec in zip(stacks, specs, strict=True)):
            return super().experts_forward(x, chosen, stacks, specs, precision)
        return [
            self._fused_experts(x, chosen, stack, spec, precision)
            for stack, spec in zip(stacks, specs, strict=True)
        ]

    def _fused_experts(
        self, x: Array, chosen: Array, stack: Array, spec: Spec, precision: Precision
    ) -> Array:
        """One launch, on the chosen matrices as a single tall one. Each choice then takes its own part."""
        experts, choices = chosen.ravel(), jnp.arange(chosen.size)
        inside = (experts >= 0) & (experts < len(stack))
        if chosen.size < len(stack):
            stack, experts = stack.at[experts].get(mode="clip"), choices
        tall = lax.collapse(stack, 0, 2)
        products = self._fused(x, tall, replace(spec, n=len(tall) * layout.TILE_ROWS), precision)
        own = products.reshape(len(x), len(stack), -1)[choices // chosen.shape[1], experts, : spec.n]
        return jnp.where(inside[:, None], own, 0)

    def _applies(self, x: Array, tiles: Array, spec: Spec) -> bool:
        fits = len(x) <= MOST_ROWS and spec.format.name in DECODERS and 0 < tiles.size < _MOST_WORDS
        return fits and self._is_trusted(spec.format.name)

    def _fused(self, x: Array, tiles: Array, spec: Spec, precision: Precision) -> Array:
        x = xla.round_to_int8(x, spec) if precision.int8 else rounded(x, precision.half)
        return self._matvec(x, tiles, spec)

    def _matvec(self, x: Array, tiles: Array, spec: Spec) -> Array:
        from tljax.quant.kernels.pallas.matvec import matvec

        chosen = tiling.choose(spec, self.card.multiprocessors)
        return matvec(x, tiles, spec, self.card, chosen, self.interpret)

    def _is_trusted(self, type: str) -> bool:
        """A card that is not in this machine cannot be asked."""
        device = cards.device_of(self.card)
        return device is None or proof.passes(self._matvec, type, device)

    def _float32_algorithm(self, rows: int) -> Any:
        if rows > MOST_ROWS and self.card.capability in _FAST_TENSOR_CORES:
            return lax.DotAlgorithmPreset.BF16_BF16_F32_X6
        return super()._float32_algorithm(rows)
