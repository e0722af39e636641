"""qmatmul alone: beside ggml in int8, beside XLA's dense matmul in f32, and as sizes grow."""

import functools
import time
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import tljax as tl
from benchmarks import ggml
from benchmarks.gpu import generated
from benchmarks.timing import Row, interleave, race, seconds
from tljax.quant.formats import FORMATS
from tljax.quant.quantizer import WRITABLE, encode

# Several times any last-level cache that a pair of cores is likely to have.
STREAMED_BYTES = 400e6


def run() -> Iterator[Row]:
    for type, format in FORMATS.items():
        if not format.is_float:
            yield from one_row(type)
    for type in ("Q4_K", "Q6_K", "Q8_0", "Q4_0", "IQ3_S", "IQ2_XS", "MXFP4"):
        yield many_int8_rows(type)
    yield from many_rows()
    yield from growth()


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def packed(type: str, n: int, k: int) -> np.ndarray:
    """ggml's bytes for a matrix. The values affect the time only where they index a grid."""
    if type not in WRITABLE:
        return generated.weight(type, n, k).to_bytes()
    return np.tile(encode(normal(16, k), type), (n // 16, 1))


def rested(call: Callable[[], object]) -> Callable[[], float]:
    """Times `call` once the other side's threads have stopped spinning, and its own have woken."""

    def measure() -> float:
        time.sleep(0.05)
        seconds(call)
        return seconds(call)

    return measure


def check_agreement(ours: jax.Array, theirs: np.ndarray) -> None:
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=0.01 * np.abs(theirs).max(), equal_nan=False)


def one_row(type: str, n: int = 4096, k: int = 4096) -> Iterator[Row]:
    raw, x = packed(type, n, k), normal(k)
    copies = int(STREAMED_BYTES // raw.nbytes)
    weights = [tl.QTensor.from_bytes(raw, type, (n, k)) for _ in range(copies)]

    @functools.partial(jax.jit, static_argnums=2)
    def chain(x: jax.Array, weights: list[tl.QTensor], activations: str) -> jax.Array:
        y = x
        for q in weights:  # Each product waits for the one before, as in a model.
            y = tl.qmatmul(x + 0 * y[0], q, activations)
        return y

    with ggml.products(raw, type, x, copies) as theirs:
        check_agreement(chain(x, weights, "int8"), theirs())
        calls = [lambda: chain(x, weights, "int8"), theirs]
        calls += [lambda: chain(x, weights, "f32")] * (type in ("Q4_K", "Q6_K"))
        int8, peer, *f32 = (copies * raw.nbytes / 1e9 / t for t in interleave(*map(rested, calls), rounds=9))
    yield Row(f"{type}, 1 row, int8", "GB/s", int8, "ggml", peer, ">= 1")
    if f32:
        yield Row(f"{type}, 1 row, f32", "GB/s", f32[0], "int8", int8, ">= 0.6")


def many_int8_rows(type: str, m: int = 512, n: int = 4096, k: int = 4096) -> Row:
    raw, x = packed(type, n, k), normal(m, k)
    q, rows = tl.QTensor.from_bytes(raw, type, (n, k)), jnp.asarray(x)
    ours = functools.partial(jax.jit(tl.qmatmul, static_argnums=2), rows, q, "int8")
    with ggml.products(raw, type, x, 1) as theirs:
        check_agreement(ours(), theirs())
        rate, peer = (2e-9 * m * n * k / t for t in interleave(rested(ours), rested(theirs), rounds=5))
    return Row(f"{type}, {m} rows, int8", "GFLOP/s", rate, "ggml", peer, ">= 1")


def many_rows(m: int = 512, n: int = 8192, k: int = 2048) -> Iterator[Row]:
    q = tl.QTensor.from_bytes(packed("Q4_K", n, k), "Q4_K", (n, k))
    dense, x, g = tl.dequantize(q), jnp.asarray(normal(m, k)), jnp.asarray(normal(m, n))
    pull = jax.jit(lambda g, q: jax.vjp(lambda x: tl.qmatmul(x, q), x)[1](g))
    # The dense side gets the weight in the order that suits it best.
    matmul, transposed = jax.jit(jnp.matmul), jax.block_until_ready(dense.T)
    for name, ours, peer in (
        ("forward", lambda: tl.qmatmul(x, q), lambda: matmul(x, transposed)),
        ("backward", lambda: pull(g, q), lambda: matmul(g, dense)),
    ):
        rates = [2e-9 * m * n * k / t for t in race(ours, peer, rounds=11)]
        yield Row(f"Q4_K {name}, {m} rows, f32", "GFLOP/s", rates[0], "XLA dense", rates[1], ">= 0.95")


def growth() -> Iterator[Row]:
    def rate(m: int, n: int, k: int, activations: str) -> Callable[[], float]:
        q, x = tl.QTensor.from_bytes(packed("Q4_K", n, k), "Q4_K", (n, k)), jnp.asarray(normal(m, k))
        product = jax.jit(tl.qmatmul, static_argnums=2).lower(x, q, activations).compile()
        return lambda: 2e-9 * m * n * k / seconds(lambda: product(x, q))

    for m, n, k, activations in (
        (4096, 4096, 14336, "f32"),
        (4096, 4096, 14336, "int8"),
        (4096, 128256, 4096, "int8"),
    ):
        large, small = interleave(rate(m, n, k, activations), rate(512, 8192, 2048, activations), rounds=1)
        yield Row(
            f"Q4_K {n} x {k}, {m} rows, {activations}", "GFLOP/s", large, "8192 x 2048, 512 rows", small
        )
