"""Random blocks, and what the gguf package makes of them."""

import gguf
import numpy as np

import tljax as tl
from tljax.quant.formats import FORMATS

QUANTIZED = [name for name, format in FORMATS.items() if not format.is_float]

# Byte offsets of each block's float16 fields, where they are not just the first two bytes.
HALVES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,)}
HALVES |= {"Q4_K": (0, 2), "Q5_K": (0, 2)}


def gguf_dequantize(raw, type):
    with np.errstate(all="ignore"):
        return gguf.quants.dequantize(raw, gguf.GGMLQuantizationType[type])


def set_scales(blocks, type, draw):
    """Give blocks [..., block_bytes] the scales that `draw` returns, once for each of a block's fields."""
    if type == "MXFP4":
        blocks[..., :1] = 127 + np.frexp(draw())[1]
    elif type == "IQ1_M":
        nibbles = np.float16(draw()).view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles << 4
    else:
        for at in HALVES.get(type, (0,)):
            blocks[..., at : at + 2] = np.float16(draw()).view(np.uint8)


def random_bytes(type, n, k, seed=0, scale=1e-2):
    """Any bits at all, but for scales that are finite and of one size."""
    rng, format = np.random.default_rng(seed), FORMATS[type]
    if format.is_float:
        dense = rng.standard_normal((n, k), np.float32)
        return gguf.quants.quantize(dense, gguf.GGMLQuantizationType[type]).view(np.uint8)
    blocks = rng.integers(0, 256, (n, k // format.block_size, format.block_bytes), np.uint8)
    set_scales(blocks, type, lambda: rng.uniform(-scale, scale, (*blocks.shape[:2], 1)))
    return blocks.reshape(n, format.row_bytes(k))


def random_weight(type, n, k, seed=0, scale=1e-2):
    """A QTensor and its float64 matrix."""
    raw = random_bytes(type, n, k, seed, scale)
    return tl.QTensor.from_bytes(raw, type, (n, k)), gguf_dequantize(raw, type).astype(np.float64)


def normal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def relative_error(got, expected):
    assert got.shape == expected.shape
    return np.linalg.norm(np.asarray(got, np.float64) - expected) / np.linalg.norm(expected)
