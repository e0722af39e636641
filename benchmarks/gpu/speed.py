"""The fused kernel's time beside the XLA kernel's, a dense bfloat16 product's, and a plain copy's."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import tljax as tl
from benchmarks.gpu import generated
from benchmarks.gpu.setting import Check, Setting
from benchmarks.timing import race
from tljax.quant.kernels.pallas import MOST_ROWS, tiling
from tljax.quant.kernels.pallas.decoders import DECODERS
from tljax.quant.qtensor import make_spec

Product = Callable[[jax.Array, Any], jax.Array]
_PASSES = 20


def checks(setting: Setting) -> Iterator[Check]:
    """In order of worth, since the last may be skipped for lack of time."""
    timer = _Timer(setting)
    types = ["Q4_K"] if setting.interpret else list(DECODERS)
    yield "copy bandwidth", lambda: timer.report(f"{timer.copy_bandwidth / 1e9:,.0f} GB/s read and written")
    for type in types:
        for n, k in setting.timed_shapes:
            yield f"{type} {n} x {k}, 1 row", functools.partial(timer.compare, type, n, k, 1)
    n, k = setting.timed_shapes[-1]
    for type in types[:2]:
        yield f"{type} {n} x {k}, {MOST_ROWS} rows", functools.partial(timer.compare, type, n, k, MOST_ROWS)
    for type in types[:2]:
        for n, k in setting.timed_shapes:
            for title, candidate in _sweep(setting, type, n, k):
                yield title, functools.partial(timer.tiled, type, n, k, candidate)


def _sweep(setting: Setting, type: str, n: int, k: int) -> Iterator[tuple[str, tiling.Tiling]]:
    spec, multiprocessors = make_spec(type, (n, k)), setting.card.multiprocessors
    chosen = tiling.choose(spec, multiprocessors)
    one_group_each = chosen._replace(thread_blocks=tiling.group_count(spec, chosen.rows))
    for each in dict.fromkeys([*tiling.candidates(spec, multiprocessors), one_group_each]):
        sizes = f"{each.rows} rows, {each.lanes} lanes, {each.thread_blocks} thread blocks"
        yield f"{type} {n} x {k}: {sizes}{' (default)' * (each == chosen)}", each


class _Timer:
    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.passes = 1 if setting.interpret else _PASSES
        self.weight = functools.cache(generated.weight)
        self.dense = functools.cache(self._dense)

    def report(self, figures: str) -> tuple[str, bool]:
        return "ran; the interpreter's times mean nothing" if self.setting.interpret else figures, True

    @functools.cached_property
    def copy_bandwidth(self) -> float:
        words = jnp.zeros(max(self.setting.rotation_bytes, 1024), jnp.uint32)
        copy = jax.jit(lambda array: array + 1)
        return 2 * words.nbytes / race(lambda: copy(words), repeats=self.passes)[0]

    def compare(self, type: str, n: int, k: int, rows: int) -> tuple[str, bool]:
        q = self.weight(type, n, k)
        fused, portable = (
            self.seconds(functools.partial(tl.qmatmul, kernel=kernel), q, rows) for kernel in (None, "xla")
        )
        speedups = f"{self.dense(n, k, rows) / fused:.2f}x dense bf16, {portable / fused:.1f}x XLA"
        return self.report(f"{self._rate(q, fused)}, {speedups}")

    def tiled(self, type: str, n: int, k: int, candidate: tiling.Tiling) -> tuple[str, bool]:
        from tljax.quant.kernels.pallas.matvec import matvec

        @jax.jit
        def compiled(x: jax.Array, q: tl.QTensor) -> jax.Array:
            return matvec(x, q.data, q.spec, self.setting.card, candidate, self.setting.interpret)

        def product(x: jax.Array, q: tl.QTensor) -> jax.Array:
            with jax.disable_jit(False):  # The interpreted setting runs op by op, which a kernel cannot.
                return compiled(x, q)

        q, x = self.weight(type, n, k), jnp.asarray(generated.activations(1, k))
        expected = tl.qmatmul(x, q, kernel="xla")
        if not abs(product(x, q) - expected).max() < 1e-5 * abs(expected).max():
            return "differs from the XLA kernel", False
        return self.report(self._rate(q, self.seconds(product, q, 1)))

    def seconds(self, product: Product, weight: Any, rows: int, dtype: Any = jnp.float32) -> float:
        """The time of one product, within one program that goes through more weights than the L2 holds."""
        count = -(-self.setting.rotation_bytes // weight.nbytes)
        copies = [jax.tree.map(jnp.copy, weight) for _ in range(count)]
        x = jnp.asarray(generated.activations(rows, weight.shape[1]), dtype)

        @jax.jit
        def rotate(x: jax.Array, copies: list[Any]) -> jax.Array:
            def one_pass(_: Any, x: jax.Array) -> jax.Array:
                results = []
                for copy in copies:
                    results.append(product(x, copy))
                    # Each product waits for the last, as a model's do, and XLA cannot merge them.
                    x, results[-1] = lax.optimization_barrier((x, results[-1]))
                return x + (1e-30 * sum(results).mean()).astype(x.dtype)

            return lax.fori_loop(0, self.passes, one_pass, x)

        with self.setting.on_device():
            return race(lambda: rotate(x, copies), rounds=5)[0] / (self.passes * count)

    def _dense(self, n: int, k: int, rows: int) -> float:
        weight = jax.random.normal(jax.random.key(0), (n, k), jnp.bfloat16)
        return self.seconds(lambda x, w: x @ w.T, weight, rows, jnp.bfloat16)

    def _rate(self, q: tl.QTensor, seconds: float) -> str:
        rate = q.nbytes / seconds
        return f"{seconds * 1e6:.1f} µs, {rate / 1e9:,.0f} GB/s, {rate / self.copy_bandwidth:.0%} of copy"
