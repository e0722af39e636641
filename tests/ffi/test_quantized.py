import gguf
import jax
import numpy as np
import pytest

import tljax as tl
from tljax import ffi
from tljax.ffi import table

N, K = 64, 256
X = np.random.default_rng(0).standard_normal((2, K), np.float32)


def weight(seed):
    """Generated Q4_K bytes as a handle, and the matrix that gguf reads from them."""
    random = np.random.default_rng(seed)
    raw = random.integers(0, 256, (N, 144), np.uint8)
    raw[:, :4] = random.uniform(0.001, 0.002, (N, 2)).astype(np.float16).view(np.uint8)
    return ffi.tl_cuda_from_u8(raw, raw.size), gguf.dequantize(raw, gguf.GGMLQuantizationType.Q4_K)


def product_and_gradient(x, raw):
    y = ffi.tl_cuda_mul_mv_q4_k(x, raw, N, K)
    y.backward()
    return y


@pytest.mark.parametrize("step", [product_and_gradient, ffi.jit(product_and_gradient)], ids=["eager", "jit"])
def test_bytes_are_repacked_once_and_again_after_a_mutation(step, monkeypatch):
    repacked, from_bytes = [], tl.QTensor.from_bytes
    monkeypatch.setattr(tl.QTensor, "from_bytes", lambda *args: repacked.append(args[0]) or from_bytes(*args))
    raw = weight(0)[0]
    for seed in (1, 2):
        new, dense = weight(seed)
        ffi.tl_cuda_replace_data(raw, new)
        for _ in range(2):
            x = ffi.Handle(X, requires_grad=True)
            np.testing.assert_allclose(step(x, raw), X @ dense.T, rtol=1e-3, atol=1e-3)
            np.testing.assert_allclose(x.grad, [dense.sum(0)] * 2, rtol=1e-3, atol=1e-3)
    assert [isinstance(each, jax.core.Tracer) for each in repacked] == [False, False]


def test_tracked_calls_keep_nothing_the_size_of_the_weight():
    x, raw = ffi.Handle(X, requires_grad=True), weight(0)[0]
    ffi.tl_cuda_mul_mv_q4_k(x, raw, N, K)
    before = {id(each): each for each in jax.live_arrays()}
    results = [ffi.tl_cuda_mul_mv_q4_k(x, raw, N, K) for _ in range(3)]
    new = [each.nbytes for each in jax.live_arrays() if id(each) not in before]
    assert new == [each.jax().nbytes for each in results]


def test_neither_pass_has_a_temporary_the_size_of_the_weight():
    packed, x = tl.QTensor.abstract("Q4_K", (8192, 4096)), np.zeros(4096, np.float32)
    for lowered in (
        table.QMATMUL.forward.lower(("auto",), x, packed),
        table.QMATMUL.pull_back.lower(("auto",), (0,), np.zeros(8192, np.float32), x, packed),
    ):
        memory = lowered.compile().memory_analysis()
        assert memory.temp_size_in_bytes + memory.output_size_in_bytes < packed.nbytes / 2
