"""Each native build that this processor runs, beside the narrowest of them that has SIMD."""

import contextlib
import functools
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor

import jax
import jax.numpy as jnp

import tljax as tl
from benchmarks.kernels import STREAMED_BYTES, normal, packed, rested
from benchmarks.timing import Row, interleave
from tljax.native.library import runnable_instruction_sets

SIZE = 4096
# Rows of x, activations, and whether it is the gradient.
PRODUCTS = ((1, "int8", False), (512, "int8", False), (512, "f32", False), (512, "integer", True))


def run() -> Iterator[Row]:
    builds = runnable_instruction_sets()[1:]
    if len(builds) < 2:
        return
    with contextlib.ExitStack() as stack:
        # A process keeps to the first build that it loads.
        spawn = multiprocessing.get_context("spawn")
        workers = [stack.enter_context(ProcessPoolExecutor(1, spawn, _choose, (name,))) for name in builds]
        for rows, activations, backward in PRODUCTS:
            measures = (functools.partial(_rate_in, own, rows, activations, backward) for own in workers)
            narrowest, *rates = interleave(*measures, rounds=9)
            for name, rate in zip(builds[1:], rates, strict=True):
                what = f"{name}, Q4_K {'backward' if backward else 'forward'}, {rows} x {SIZE}, {activations}"
                yield Row(what, "GFLOP/s", rate, builds[0], narrowest, ">= 1")


def _choose(build: str) -> None:
    os.environ["TLJAX_ISA"] = build
    if not tl.kernel_name().startswith(f"native ({build},"):
        raise RuntimeError(f"{build} gave way to {tl.kernel_name()}")


def _rate_in(worker: Executor, *product: object) -> float:
    return worker.submit(_rate, *product).result()


def _rate(rows: int, activations: str, backward: bool) -> float:
    call, copies = _chain(rows, activations, backward)
    return 2e-9 * rows * SIZE**2 * copies / rested(call)()


@functools.lru_cache(1)
def _chain(rows: int, activations: str, backward: bool) -> tuple[Callable[[], jax.Array], int]:
    """Products that wait for each other, and how many. One row meets more weights than any cache holds."""
    raw, x = packed("Q4_K", SIZE, SIZE), jnp.asarray(normal(rows, SIZE))
    copies = int(STREAMED_BYTES // raw.nbytes) if rows == 1 else 1
    weights = [tl.QTensor.from_bytes(raw, "Q4_K", (SIZE, SIZE)) for _ in range(copies)]

    @jax.jit
    def chain(x: jax.Array, weights: list[tl.QTensor]) -> jax.Array:
        y = x
        for q in weights:
            product = functools.partial(tl.qmatmul, q=q, activations=activations)
            y = jax.vjp(product, x)[1](y)[0] if backward else product(x + 0 * y[0, 0])
        return y

    return functools.partial(chain, x, weights), copies
