"""One step of the kernel: load some blocks' words, and add their products with x to each thread's sums."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax import Array, lax
from jax.experimental import pallas as pl

from tljax.quant import layout
from tljax.quant.kernels.pallas.decoders import DECODERS, LONE_SCALE, POWERS, Block, SubBlock
from tljax.quant.kernels.pallas.registers import (
    BLOCKS,
    LANES,
    ROWS,
    WEIGHT_AXES,
    X_AXES,
    X_ROWS,
    Axes,
    Registers,
)
from tljax.quant.kernels.pallas.tiling import unit_blocks
from tljax.quant.qtensor import Spec

Words = dict[int, Array]
# From i to the four values of x in each block from 4 * (i + lane) on.
Values = Callable[[int], list[Array]]

_ALL = slice(None)
_MOST_ROWS_UNBRANCHED = 2
_WORDS_PER_BRANCH = 2


@dataclass(frozen=True)
class Step:
    """`axes` is (UNITS, BLOCKS) for a block at each position, or () for one block in every thread."""

    spec: Spec
    registers: Registers
    x_ref: Any
    tiles_ref: Any
    powers_ref: Any
    axes: Axes

    def load_words(self, group: Array, unit: Any) -> Words:
        """The words of a group of rows, in the blocks from `unit` on."""
        registers, axes, decoder = self.registers, self.axes, DECODERS[self.spec.format.name]
        shape, (lanes, rows) = registers.shape(axes), registers.shape((LANES, ROWS))
        scale_words, block_words = unit_blocks(self.spec) - 1, self.spec.format.block_bytes // 4
        start = unit * (scale_words + unit_blocks(self.spec) * block_words)
        count, length = math.prod(shape[:1]), scale_words + math.prod(shape[1:]) * block_words
        tile, row = (divide(group * rows, layout.TILE_ROWS) for divide in (lax.div, lax.rem))
        span = registers.window(self.tiles_ref, tile, pl.ds(start, count * length), pl.ds(row, rows))
        units = registers.reshape(span, count, length, rows)
        bodies = registers.window(units, _ALL, slice(scale_words, None))
        blocks = registers.reshape(bodies, *shape, block_words, rows)

        def load(window: Any, index: int | slice, *kept: int) -> Array:
            return registers.load_weights(registers.window(window, ..., index, _ALL), (*kept, ROWS))

        words = {LONE_SCALE: load(units, 0, *axes[:1])} if scale_words else {}
        words |= {i: load(blocks, i, *axes) for i in decoder.common}
        return words | {i: load(blocks, slice(i, i + lanes), *axes, LANES) for i in decoder.dealt[::lanes]}

    def load_x(self, unit: Any) -> Values:
        """The values of x that meet the blocks from `unit` on. Several rows load only when they are used."""
        registers, size, lanes = self.registers, self.spec.format.block_size, self.registers.tiling.lanes
        shape, start = registers.shape(self.axes), unit * unit_blocks(self.spec) * size
        span = registers.window(self.x_ref, _ALL, pl.ds(start, math.prod(shape) * size))
        x = registers.reshape(span, registers.x_rows, *shape, size // 4, 4)

        def load(i: int) -> list[Array]:
            window = registers.window(x, ..., slice(i, i + lanes), _ALL)
            return registers.load_x(window, (X_ROWS, *self.axes, LANES))

        return load if registers.x_rows > 1 else {i: load(i) for i in range(0, size // 4, lanes)}.__getitem__

    def add(self, total: Array, words: Words, x: Values) -> Array:
        """Add the products to each thread's sums."""
        registers = self.registers
        if LONE_SCALE in words and self.axes:  # The second block of a pair has the upper half.
            words = words | {LONE_SCALE: words[LONE_SCALE] >> (registers.position(BLOCKS) << 4)}
        block = Block(words, registers.tiling.lanes, registers.position(LANES), self._fence())
        for sub_block in DECODERS[self.spec.format.name].decode(block):
            if registers.x_rows <= _MOST_ROWS_UNBRANCHED:
                total = self._add_sub_block(block, sub_block, x, total)
                continue
            # ptxas starts on so much at once that registers spill. A branch, always taken, confines it.
            codes = list(sub_block.codes.items())
            for first in range(0, len(codes), _WORDS_PER_BRANCH):
                piece = sub_block._replace(codes=dict(codes[first : first + _WORDS_PER_BRANCH]))
                add = functools.partial(self._add_sub_block, block, piece, x)
                total = lax.cond(self._fence(1)[0] != 0, add, lambda unchanged: unchanged, total)
        return total

    def _fence(self, count: int = len(POWERS)) -> list[Array]:
        """Read the powers after a barrier, which neither loads nor what needs the powers can pass.

        Left alone, ptxas moves each weight load down to its use, so that few are in flight at once.
        """
        self.registers.barrier()
        return [self.powers_ref[i] for i in range(count)]

    def _add_sub_block(self, block: Block, sub_block: SubBlock, x: Values, total: Array) -> Array:
        """The scale multiplies the sum of code * x, and the minimum the sum of x."""
        for_each_x = functools.partial(self.registers.broadcast, axes=WEIGHT_AXES)
        for_each_row = functools.partial(self.registers.broadcast, axes=X_AXES)
        codes = (block.number(four, byte) for four in sub_block.codes.values() for byte in range(4))
        values = [value for i in sub_block.codes for value in x(i)]
        terms = (for_each_x(code) * for_each_row(value) for code, value in zip(codes, values, strict=True))
        total += for_each_x(sub_block.scale) * functools.reduce(lax.add, terms)
        if sub_block.minimum is not None:
            total -= for_each_x(sub_block.minimum) * for_each_row(functools.reduce(lax.add, values))
        return total
