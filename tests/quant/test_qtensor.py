import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tljax as tl
from tests.quant.reference import gguf_dequantize, random_bytes, random_weight
from tljax.quant.dense import take_rows
from tljax.quant.formats import FORMATS
from tljax.quant.grids import grid


def odd_length(type):
    return 3 * FORMATS[type].block_size


@pytest.mark.parametrize("type", FORMATS)
def test_any_bytes_decode_as_the_gguf_package_does_bit_for_bit(type):
    n, k = 37, odd_length(type)
    raw = np.random.default_rng(0).integers(0, 256, (n, FORMATS[type].row_bytes(k)), np.uint8)
    q = tl.QTensor.from_bytes(raw.tobytes(), type, (n, k))
    np.testing.assert_array_equal(q.to_bytes(), raw)
    got, expected = np.asarray(tl.dequantize(q)), gguf_dequantize(raw, type)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(expected))
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(got[numbers].view(np.uint32), expected[numbers].view(np.uint32))


@pytest.mark.parametrize("type", ["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S"])
def test_grids_are_the_gguf_packages(type):
    theirs = getattr(gguf.quants, type)
    theirs.init_grid()
    np.testing.assert_array_equal(grid(type), theirs.grid[0, 0])


def test_mxfp4_decodes_every_code_under_every_exponent():
    raw = np.uint8([[exponent, *range(0, 256, 17)] for exponent in range(256)])
    got = np.asarray(tl.dequantize(tl.QTensor.from_bytes(raw, "MXFP4", (256, 32))))
    np.testing.assert_array_equal(got.view(np.uint32), gguf_dequantize(raw, "MXFP4").view(np.uint32))


@pytest.mark.parametrize("blocks", range(10))
def test_any_number_of_blocks_share_words_of_scales(blocks):
    raw = random_bytes("MXFP4", 3, 32 * blocks)
    np.testing.assert_array_equal(tl.QTensor.from_bytes(raw, "MXFP4", (3, 32 * blocks)).to_bytes(), raw)


@pytest.mark.parametrize("type", FORMATS)
def test_memory_is_the_size_of_the_file(type):
    assert tl.QTensor.abstract(type, (64, 512)).nbytes == 64 * FORMATS[type].row_bytes(512)


@pytest.mark.parametrize("type", ["Q5_0", "Q6_K", "MXFP4", "F16"])
def test_traced_bytes_repack_alike(type):
    raw, shape = random_bytes(type, 5, odd_length(type)), (5, odd_length(type))
    traced = jax.jit(lambda raw: tl.QTensor.from_bytes(raw, type, shape))(raw)
    np.testing.assert_array_equal(traced.data, tl.QTensor.from_bytes(raw, type, shape).data)


def test_a_qtensor_does_not_share_the_callers_bytes():
    raw = random_bytes("F32", 16, 1)
    q, before = tl.QTensor.from_bytes(raw, "F32", (16, 1)), raw.copy()
    raw[:] = 0
    q.to_bytes()[:] = 0
    np.testing.assert_array_equal(q.to_bytes(), before)


def test_stacks_keep_their_leading_axes():
    (a, dense_a), (b, dense_b) = (random_weight("Q8_0", 20, 64, seed) for seed in range(2))
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), a, b)
    assert stack.shape == (2, 20, 64)
    np.testing.assert_array_equal(tl.dequantize(stack), [dense_a, dense_b])
    np.testing.assert_array_equal(stack.to_bytes(), [a.to_bytes(), b.to_bytes()])


def test_rows_are_taken_without_wrapping():
    q, dense = random_weight("Q5_0", 20, 96)
    rows = take_rows(q, jnp.array([[19, 0], [-1, 20]]))
    np.testing.assert_array_equal(rows[0], dense[[19, 0]])
    assert not rows[1].any()


def test_moving_to_another_device_keeps_the_values():
    q, dense = random_weight("Q4_K", 16, 256)
    moved = q.to(jax.devices()[1])
    assert moved.data.devices() == {jax.devices()[1]}
    np.testing.assert_array_equal(tl.dequantize(moved), dense)


@pytest.mark.parametrize(
    ("raw", "type", "shape", "error", "message"),
    [
        (bytes(143), "Q4_K", (1, 256), ValueError, "takes 144 bytes, got 143"),
        (bytes(144), "Q4_K", (1, 255), ValueError, "multiple of 256 values, got 255"),
        (bytes(144), "Q9_K", (1, 256), ValueError, "unknown weight type 'Q9_K'"),
        (bytes(144), "Q4_K", (256,), ValueError, r"shape is \(n, k\)"),
        (np.zeros(144, np.float32), "Q4_K", (1, 256), TypeError, "uint8 array, got float32"),
    ],
)
def test_bad_bytes_are_refused(raw, type, shape, error, message):
    with pytest.raises(error, match=message):
        tl.QTensor.from_bytes(raw, type, shape)


def test_ops_that_take_a_qtensor_or_point_to_one_that_does():
    q = tl.quantize(np.random.default_rng(0).standard_normal((20, 32), np.float32), "Q4_0")
    dense = gguf.dequantize(q.to_bytes(), gguf.GGMLQuantizationType.Q4_0)
    rows = tl.embedding(q, np.array([[19, 0], [-1, 20]]))
    np.testing.assert_array_equal(rows, [dense[[19, 0]], np.zeros((2, 32))])
    with pytest.raises(TypeError, match=r"matmul: .*tl\.qmatmul\(x, q\)"):
        tl.matmul(np.ones(20), q)
