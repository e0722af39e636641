"""One decoder for each format: from a block's words to its sub-blocks of integer codes.

Every array holds one word, or one number, for each weight row and each thread that shares the block.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_LOW_NIBBLES = np.uint32(0x0F0F0F0F)
_FIFTH_BITS = np.uint32(0x10101010)
_FIFTH_AND_SIXTH_BITS = np.uint32(0x30303030)
_SIGN_BITS = np.uint32(0x80808080)

# Bit 4 * i of the mantissa of POWERS[i] is worth 1.
POWERS = np.array([2**23, 2**19, 2**15, 2**11], np.float32)
# The key of a format's lone f16 scale, which is in the low half of that word.
LONE_SCALE = -1


class Bytes(NamedTuple):
    """Four integers: a field of `width` bits at bit `shift` (0 or 4) of each byte, less `bias`."""

    word: Array
    shift: int = 0
    width: int = 8
    bias: int = 0


class Block(NamedTuple):
    """A block as seen by the `lanes` threads that share it."""

    words: Mapping[int, Array]
    lanes: int
    lane: Array
    # The bits of POWERS, read from memory. Constants would cost a second instruction for each weight,
    # since only one operand of a logical instruction can be immediate.
    power_bits: Sequence[Array]

    def number(self, four: Bytes, byte: int) -> Array:
        """One of four integers as float32.

        A conversion runs at a fraction of the arithmetic rate. So the field stays where it is, in the
        mantissa of a power of two, and that power is then subtracted.
        """
        upper_half, shift = divmod(8 * byte + four.shift, 16)
        word = four.word >> 16 if upper_half else four.word
        bits = word & np.uint32((2**four.width - 1) << shift) | self.power_bits[shift // 4]
        return lax.bitcast_convert_type(bits, jnp.float32) - (POWERS[shift // 4] + np.float32(four.bias))


class SubBlock(NamedTuple):
    """Weights `scale * code - minimum`. Key i of `codes` gives the four from value 4 * (i + lane) on."""

    scale: Array
    codes: dict[int, Bytes]
    minimum: Array | None = None


class Decoder(NamedTuple):
    """Words are counted from the start of the block, leaving out a lone scale."""

    decode: Callable[[Block], Iterator[SubBlock]]
    # Words that every lane reads.
    common: range
    # Words dealt out to the lanes in turn: key i is word i + lane.
    dealt: range
    # How many threads may share a block. With fewer, its words would not fit their registers.
    lanes: tuple[int, ...]


def _half(word: Array) -> Array:
    return lax.bitcast_convert_type(word.astype(jnp.uint16), jnp.float16).astype(jnp.float32)


def _signed(word: Array) -> Bytes:
    return Bytes(word ^ _SIGN_BITS, bias=128)


def _move(word: Array, source: int, target: int) -> Array:
    """Shift bit `source` to bit `target`."""
    return word >> (source - target) if source > target else word << (target - source)


def _six_bit_scales(block: Block, codes: Callable[[int, int], Bytes]) -> Iterator[SubBlock]:
    """The sub-blocks of Q4_K and Q5_K, where `codes(j, i)` gives word i of sub-block j."""
    halves, low_scales, low_mins, rest = (block.words[i] for i in range(4))
    d, dmin = _half(halves), _half(halves >> 16)
    scales = low_scales, (rest & _LOW_NIBBLES) | (low_scales >> 2 & _FIFTH_AND_SIXTH_BITS)
    mins = low_mins, (rest >> 4 & _LOW_NIBBLES) | (low_mins >> 2 & _FIFTH_AND_SIXTH_BITS)
    for j in range(8):
        scale, minimum = (block.number(Bytes(bits[j // 4], width=6), j % 4) for bits in (scales, mins))
        yield SubBlock(d * scale, {8 * j + i: codes(j, i) for i in range(0, 8, block.lanes)}, dmin * minimum)


def _q4_k(block: Block) -> Iterator[SubBlock]:
    return _six_bit_scales(
        block, lambda j, i: Bytes(block.words[4 + j // 2 * 8 + i], shift=j % 2 * 4, width=4)
    )


def _q5_k(block: Block) -> Iterator[SubBlock]:
    def codes(j: int, i: int) -> Bytes:
        low = _move(block.words[12 + j // 2 * 8 + i], j % 2 * 4, 0) & _LOW_NIBBLES
        return Bytes(low | (_move(block.words[4 + i], j, 4) & _FIFTH_BITS))

    return _six_bit_scales(block, codes)


def _q6_k(block: Block) -> Iterator[SubBlock]:
    d = _half(block.words[LONE_SCALE])
    scales = [block.words[48 + i] for i in range(4)]
    if block.lanes == 8:  # A sub-block is four words, so the upper lanes are in the next one.
        scales = [word >> (block.lane >> 2 << 3) for word in scales]
    for at in range(0, 64, block.lanes):
        half, quarter, i = at // 32, at // 8 % 4, at % 8
        low = _move(block.words[16 * half + quarter % 2 * 8 + i], quarter // 2 * 4, 0) & _LOW_NIBBLES
        high = _move(block.words[32 + 8 * half + i], 2 * quarter, 4) & _FIFTH_AND_SIXTH_BITS
        scale = block.number(_signed(scales[at // 16]), at // 4 % 4)
        yield SubBlock(d * scale, {at: Bytes(low | high, bias=32)})


def _q4_0(block: Block) -> Iterator[SubBlock]:
    codes = {
        at: Bytes(block.words[at % 4], shift=at // 4 * 4, width=4, bias=8) for at in range(0, 8, block.lanes)
    }
    yield SubBlock(_half(block.words[LONE_SCALE]), codes)


def _q5_0(block: Block) -> Iterator[SubBlock]:
    fifth = block.words[0] >> block.lane
    codes = {}
    for at in range(0, 8, block.lanes):
        low = _move(block.words[1 + at % 4], at // 4 * 4, 0) & _LOW_NIBBLES
        codes[at] = Bytes(low | (_move(fifth, at, 4) & _FIFTH_BITS), bias=16)
    yield SubBlock(_half(block.words[LONE_SCALE]), codes)


def _q8_0(block: Block) -> Iterator[SubBlock]:
    codes = {i: _signed(block.words[i]) for i in range(0, 8, block.lanes)}
    yield SubBlock(_half(block.words[LONE_SCALE]), codes)


DECODERS = {
    "Q4_K": Decoder(_q4_k, common=range(4), dealt=range(4, 36), lanes=(4, 8)),
    "Q6_K": Decoder(_q6_k, common=range(48, 52), dealt=range(48), lanes=(4, 8)),
    "Q5_0": Decoder(_q5_0, common=range(1), dealt=range(1, 5), lanes=(1, 2, 4)),
    "Q8_0": Decoder(_q8_0, common=range(0), dealt=range(8), lanes=(1, 2, 4, 8)),
    "Q5_K": Decoder(_q5_k, common=range(4), dealt=range(4, 44), lanes=(4, 8)),
    "Q4_0": Decoder(_q4_0, common=range(0), dealt=range(4), lanes=(1, 2, 4)),
}
