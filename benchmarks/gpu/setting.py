"""The two ways to run the checks: in full on a GPU, or small in the interpreter."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tljax.quant.kernels.pallas import MOST_ROWS, cards
from tljax.quant.kernels.pallas.decoders import DECODERS

# A title, and a function that gives a result in words and whether it passed.
Check = tuple[str, Callable[[], tuple[str, bool]]]


@dataclass(frozen=True)
class Setting:
    card: cards.Card
    interpret: Any
    on_device: Callable[[], contextlib.AbstractContextManager[Any]]
    n: int
    k: int
    transform_rows: int
    sequence_lengths: tuple[int, ...]
    timed_shapes: tuple[tuple[int, int], ...]
    rotation_bytes: int

    def row_counts(self, type: str) -> list[int]:
        """The interpreter deals the fused kernel's row counts out among its formats."""
        if type not in DECODERS:
            return [1] if self.interpret else [1, 40]
        fused = range(1, MOST_ROWS + 1)
        return [*(fused[list(DECODERS).index(type) :: len(DECODERS)] if self.interpret else fused), 9]

    def transforms(self, type: str, names: list[str]) -> list[str]:
        """Transform rules do not depend on the format, so most formats have only the first."""
        thorough = type == "Q4_K" or (type in DECODERS and not self.interpret)
        return names if thorough else [] if self.interpret else names[:1]


def on_gpu() -> Setting:
    return Setting(
        cards.target(),
        interpret=None,
        on_device=contextlib.nullcontext,
        n=4500,
        k=3840,
        transform_rows=3,
        sequence_lengths=(1, 5, 40),
        timed_shapes=((2048, 2048), (14336, 4096), (4096, 14336)),
        rotation_bytes=256 << 20,  # Twice the largest L2 cache.
    )


def interpreted() -> Setting:
    from benchmarks.gpu import interpreter

    return Setting(
        interpreter.CARD,
        interpret=interpreter.PARAMS,
        on_device=interpreter.interpreting,
        n=40,
        k=768,
        transform_rows=1,
        sequence_lengths=(1,),
        timed_shapes=((40, 768),),
        rotation_bytes=1,
    )
