"""The ways to run the checks: in full on a GPU or a TPU, or small on the CPU."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from benchmarks.gpu.generated import llama
from tljax.llm.model.config import Config
from tljax.quant.formats import FORMATS
from tljax.quant.kernels.pallas import MOST_ROWS, cards
from tljax.quant.kernels.pallas.decoders import DECODERS

# A title, and a function that gives a result in words and whether it passed.
Check = tuple[str, Callable[[], tuple[str, bool]]]

_LLAMA_3_8B = llama(width=4096, ffn_width=14336, layers=32, heads=32, kv_heads=8, vocab_size=128256)
_SMALL = llama(width=1024, ffn_width=2048, layers=2, heads=8, kv_heads=4, vocab_size=4096)
_TINY = llama(width=256, ffn_width=512, layers=1, heads=4, kv_heads=2, vocab_size=256)


@dataclass(frozen=True)
class Setting:
    """The defaults are for an accelerator."""

    name: str
    card: cards.Card | None = None  # where the Pallas kernel runs
    activations: str = "bf16"
    interpret: Any = None
    on_device: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    # The products
    in_float32: bool = True
    types: tuple[str, ...] = tuple(FORMATS)
    n: int = 4500
    k: int = 3840
    transform_rows: int = 3
    many_rows: int = 512
    sequence_lengths: tuple[int, ...] = (1, 5, 40)
    timed_shapes: tuple[tuple[int, int], ...] = ((2048, 2048), (14336, 4096), (4096, 14336))
    rotation_bytes: int = 256 << 20  # Twice the largest L2 cache.
    # Attention and training
    checked_model: Config = _SMALL
    checked_type: str | None = None  # of every matrix, in place of a mix
    checked_length: int = 1024
    timed_model: Config = _LLAMA_3_8B
    timed_batch: tuple[int, int] = (2, 2048)  # on each device
    dense_side: int = 8192

    def row_counts(self, type: str) -> list[int]:
        """The interpreter deals the fused kernel's row counts out among its formats."""
        if type not in DECODERS or not self.card:
            return [1] if self.interpret else [1, 40]
        fused = range(1, MOST_ROWS + 1)
        return [*(fused[list(DECODERS).index(type) :: len(DECODERS)] if self.interpret else fused), 9]

    def transforms(self, type: str, names: list[str]) -> list[str]:
        """Transform rules do not depend on the format, so most formats have only the first."""
        thorough = type == "Q4_K" or (type in DECODERS and self.card and not self.interpret)
        return names if thorough else [] if self.interpret else names[:1]


_SMALL_PRODUCTS: dict[str, Any] = {"n": 40, "k": 768, "transform_rows": 1, "sequence_lengths": (1,)}


def on_accelerator(activations: str) -> Setting:
    devices, card = jax.devices(), cards.target()
    name = f"{len(devices)} x {devices[0].device_kind}"
    return Setting(name, None if card is cards.ANY_CARD else card, activations)


def quick(activations: str) -> Setting:
    """Without the float32 checks, which the interpreted setting runs."""
    return Setting(
        f"{jax.device_count()} virtual CPU devices",
        activations=activations,
        in_float32=False,
        types=("Q4_K",),
        many_rows=160,
        checked_model=_TINY,
        checked_type="Q8_0",
        checked_length=64,
        timed_model=_TINY,
        timed_batch=(1, 32),
        dense_side=256,
        **_SMALL_PRODUCTS,
    )


def interpreted() -> Setting:
    from benchmarks.gpu import interpreter

    return Setting(
        interpreter.CARD.name,
        interpreter.CARD,
        interpret=interpreter.PARAMS,
        on_device=interpreter.interpreting,
        timed_shapes=((40, 768),),
        rotation_bytes=1,
        **_SMALL_PRODUCTS,
    )
