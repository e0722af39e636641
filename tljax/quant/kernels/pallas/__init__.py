"""The kernels for NVIDIA GPUs: a fused Pallas kernel for a few rows of x, and decoded tiles for the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax import Array, lax

from tljax.quant.kernels import xla
from tljax.quant.kernels.pallas import cards, proof, tiling
from tljax.quant.kernels.pallas.cards import Card
from tljax.quant.kernels.pallas.decoders import DECODERS
from tljax.quant.qtensor import Spec

__all__ = ["MOST_ROWS", "Fused", "Tiled"]

MOST_ROWS = 8
# Weights decoded at a time: 32 MiB of float32. Smaller chunks would leave a GPU waiting for launches.
CHUNK_VALUES = 1 << 23
# Mosaic GPU computes some addresses in 32 bits.
_MOST_WORDS = 1 << 29
# Where six bfloat16 products on the tensor cores are rated faster than one in float32. Together they
# keep float32's precision, which tf32 would not.
_FAST_TENSOR_CORES = (80, 90)


@dataclass(frozen=True)
class Tiled:
    """The XLA kernel, in chunks that suit a GPU."""

    def forward(self, x: Array, weights: Sequence[Array], specs: Sequence[Spec], int8: bool) -> list[Array]:
        """x [m, k] @ w.T for each weight."""
        return xla.forward(x, weights, specs, int8, CHUNK_VALUES, self._precision(len(x)))

    def backward(self, g: Array, tiles: Array, spec: Spec, rounded: bool = False) -> Array:
        """g [m, n] @ w."""
        return xla.backward(g, tiles, spec, rounded, CHUNK_VALUES, self._precision(len(g)))

    def describe(self) -> str:
        return "xla"

    def _precision(self, rows: int) -> Any:
        return "highest"


@dataclass(frozen=True)
class Fused(Tiled):
    """The Pallas kernel wherever it applies. `interpret` takes Pallas's InterpretGPUParams."""

    card: Card
    interpret: Any = None

    def forward(self, x: Array, weights: Sequence[Array], specs: Sequence[Spec], int8: bool) -> list[Array]:
        return [self._forward(x, tiles, spec, int8) for tiles, spec in zip(weights, specs, strict=True)]

    def describe(self) -> str:
        return f"pallas ({self.card.name}, sm_{self.card.capability})"

    def _forward(self, x: Array, tiles: Array, spec: Spec, int8: bool) -> Array:
        fits = len(x) <= MOST_ROWS and spec.format.name in DECODERS and 0 < tiles.size < _MOST_WORDS
        if not (fits and self._is_trusted(spec.format.name)):
            return super().forward(x, [tiles], [spec], int8)[0]
        return self._matvec(xla.round_to_int8(x, spec) if int8 else x, tiles, spec)

    def _matvec(self, x: Array, tiles: Array, spec: Spec) -> Array:
        from tljax.quant.kernels.pallas.matvec import matvec

        chosen = tiling.choose(spec, self.card.multiprocessors)
        return matvec(x, tiles, spec, self.card, chosen, self.interpret)

    def _is_trusted(self, type: str) -> bool:
        """A card that is not in this machine cannot be asked."""
        device = cards.device_of(self.card)
        return device is None or proof.passes(self._matvec, type, device)

    def _precision(self, rows: int) -> Any:
        if rows > MOST_ROWS and self.card.capability in _FAST_TENSOR_CORES:
            return lax.DotAlgorithmPreset.BF16_BF16_F32_X6
        return super()._precision(rows)
