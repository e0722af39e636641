"""The table of ggml block formats."""

from collections.abc import Callable
from dataclasses import dataclass, field

from jax import Array

from tljax.quant import blocks
from tljax.quant.blocks import IQ4_LEVELS

__all__ = ["FORMATS", "IQ4_LEVELS", "Format", "lookup"]


@dataclass(frozen=True)
class Format:
    name: str
    ggml_id: int
    block_size: int
    block_bytes: int
    decode: Callable[[Array], Array] = field(repr=False)
    # Byte offset of the scale, where it leaves the block one or two bytes past a whole word.
    lone_scale: int | None = None
    # Byte offset of a word that holds each value's fifth bit, in order.
    fifth_bits: int | None = None

    @property
    def is_float(self) -> bool:
        return self.block_size == 1

    def row_bytes(self, k: int) -> int:
        """The bytes that ggml stores for a row of k values."""
        if k % self.block_size:
            hint = "; Q4_0, Q5_0 and Q8_0 take multiples of 32" if k % 32 == 0 else "; F16 takes any length"
            raise ValueError(
                f"{self.name} needs rows of a multiple of {self.block_size} values, got {k}{hint}"
            )
        return k // self.block_size * self.block_bytes


FORMATS = {
    row.name: row
    for row in (
        Format("F32", 0, 1, 4, blocks.f32),
        Format("F16", 1, 1, 2, blocks.f16),
        Format("BF16", 30, 1, 2, blocks.bf16),
        Format("Q4_0", 2, 32, 18, blocks.q4_0, lone_scale=0),
        Format("Q4_1", 3, 32, 20, blocks.q4_1),
        Format("Q5_0", 6, 32, 22, blocks.q5_0, lone_scale=0, fifth_bits=2),
        Format("Q5_1", 7, 32, 24, blocks.q5_1, fifth_bits=4),
        Format("Q8_0", 8, 32, 34, blocks.q8_0, lone_scale=0),
        Format("Q2_K", 10, 256, 84, blocks.q2_k),
        Format("Q3_K", 11, 256, 110, blocks.q3_k, lone_scale=108),
        Format("Q4_K", 12, 256, 144, blocks.q4_k),
        Format("Q5_K", 13, 256, 176, blocks.q5_k),
        Format("Q6_K", 14, 256, 210, blocks.q6_k, lone_scale=208),
        Format("IQ4_NL", 20, 32, 18, blocks.iq4_nl, lone_scale=0),
        Format("IQ4_XS", 23, 256, 136, blocks.iq4_xs),
        Format("IQ3_S", 21, 256, 110, blocks.iq3_s, lone_scale=0),
        Format("IQ3_XXS", 18, 256, 98, blocks.iq3_xxs, lone_scale=0),
        Format("IQ2_S", 22, 256, 82, blocks.iq2_s, lone_scale=0),
        Format("IQ2_XS", 17, 256, 74, blocks.iq2_xs, lone_scale=0),
        Format("IQ2_XXS", 16, 256, 66, blocks.iq2_xxs, lone_scale=0),
        Format("IQ1_M", 29, 256, 56, blocks.iq1_m),
        Format("IQ1_S", 19, 256, 50, blocks.iq1_s, lone_scale=0),
        Format("MXFP4", 39, 32, 17, blocks.mxfp4, lone_scale=0),
    )
}


def lookup(name: str) -> Format:
    if not isinstance(name, str) or name.upper() not in FORMATS:
        raise ValueError(f"unknown weight type {name!r}; the types are {', '.join(FORMATS)}")
    return FORMATS[name.upper()]
