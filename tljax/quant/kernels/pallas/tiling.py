"""How a weight is divided among thread blocks, and k among each one's 128 threads."""

from typing import NamedTuple

from tljax.quant import layout
from tljax.quant.kernels.pallas.decoders import DECODERS
from tljax.quant.qtensor import Spec

THREADS = 128
# The same word of four rows is one 16-byte load.
ROWS_PER_THREAD = 4
# Bandwidth times latency, for one multiprocessor of an H100, with some to spare.
_BYTES_IN_FLIGHT = 32 << 10
# A step's scales, addresses and barrier cost a thread about as much as this many weights of each row.
_STEP_COST = 8


class Tiling(NamedTuple):
    """A thread block takes `rows` weight rows at a time, and at each step `units` units of `blocks` blocks.

    A unit is what repeats along a row in memory: a block, or a pair that shares a word of scales.
    `lanes` threads share each block, word by word. Any threads left over repeat the others' work.
    """

    units: int
    blocks: int
    lanes: int
    rows: int
    thread_blocks: int


def unit_blocks(spec: Spec) -> int:
    return 1 if spec.format.lone_scale is None else 2


def unit_count(spec: Spec) -> int:
    """Whole units in a row. An odd last block is not among them."""
    return spec.k // (spec.format.block_size * unit_blocks(spec))


def group_count(spec: Spec, rows: int) -> int:
    """Groups of `rows` rows in the padded weight."""
    return layout.tile_count(spec.n) * layout.TILE_ROWS // rows


def candidates(spec: Spec, multiprocessors: int) -> list[Tiling]:
    """A tiling for each number of rows and of lanes."""
    return [
        _widest(spec, rows, lanes, multiprocessors)
        for rows in (layout.TILE_ROWS, layout.TILE_ROWS // 2)
        for lanes in DECODERS[spec.format.name].lanes
    ]


def choose(spec: Spec, multiprocessors: int) -> Tiling:
    """The least work for a thread, with half tiles where whole ones would leave multiprocessors idle."""
    whole = layout.tile_count(spec.n) >= multiprocessors
    fitting = [t for t in candidates(spec, multiprocessors) if (t.rows == layout.TILE_ROWS) == whole]
    units, size = max(unit_count(spec), 1), spec.format.block_size
    return min(fitting, key=lambda t: -(-units // t.units) * (size // t.lanes + _STEP_COST))


def _widest(spec: Spec, rows: int, lanes: int, multiprocessors: int) -> Tiling:
    blocks = unit_blocks(spec)
    units = min(THREADS * ROWS_PER_THREAD // (rows * lanes * blocks), _power_of_two_within(unit_count(spec)))
    # Two thread blocks always fit a multiprocessor's registers. Smaller steps need more, and leave room.
    step_bytes = units * blocks * rows * spec.format.block_bytes
    resident = min(2 * _power_of_two_within(_BYTES_IN_FLIGHT // step_bytes), 8)
    return Tiling(units, blocks, lanes, rows, min(group_count(spec, rows), resident * multiprocessors))


def _power_of_two_within(limit: int) -> int:
    return 1 << max(limit.bit_length() - 1, 0)
