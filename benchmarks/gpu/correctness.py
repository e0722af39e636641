"""qmatmul and a model on the device, against float64 and against the CPU."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tljax as tl
from benchmarks.gpu import generated
from benchmarks.gpu.errors import HALF_TOLERANCES, TOLERANCE, error_of, on_cpu, verdict
from benchmarks.gpu.setting import Check, Setting
from tljax.quant.formats import FORMATS
from tljax.quant.kernels.pallas.decoders import DECODERS

LOGITS_TOLERANCE = 1e-4


def checks(setting: Setting) -> Iterator[Check]:
    for type in setting.types:
        # An odd number of blocks, which no step divides.
        k = setting.k + (32 if FORMATS[type].block_size <= 32 else 0)
        case = functools.cache(
            functools.partial(_Case, setting, type, setting.n if type in DECODERS else 100, k)
        )
        rows = setting.row_counts(type)
        yield (
            f"{type}, rows of x: {', '.join(map(str, rows))}",
            lambda c=case, r=rows: verdict(*map(c().product, r)),
        )
        for name in setting.transforms(type, list(_TRANSFORMS)):
            yield f"{type}, {name}", lambda c=case, name=name: verdict(_TRANSFORMS[name](c()))
    yield "a model's logits against the CPU's", functools.partial(_logits, setting)
    yield "`extend` against the CPU's whole pass", functools.partial(_extended, setting)
    yield "experts, and their gradient", functools.partial(_experts, setting, setting.sequence_lengths)
    yield "the delta rule and its gradient against the CPU's", functools.partial(_delta_rule, setting)


def half_checks(setting: Setting) -> Iterator[Check]:
    """Both passes of the products in the 16-bit mode."""
    mode, rows = setting.activations, (*setting.sequence_lengths, setting.many_rows)
    for type in filter(DECODERS.__contains__, setting.types):
        yield f"{type} in {mode}, and its gradient", functools.partial(_half_products, setting, type)
    yield f"experts in {mode}, and their gradient", functools.partial(_experts, setting, rows, mode)


class _Case:
    """A weight that is packed on the CPU and moved with `device_put`, and its float64 matrix."""

    def __init__(self, setting: Setting, type: str, n: int, k: int) -> None:
        self.setting = setting
        with on_cpu():
            packed = generated.weight(type, n, k)
            self.w = np.asarray(tl.dequantize(packed), np.float64)
        self.q = jax.device_put(packed, jax.devices()[0])
        self.x = generated.activations(setting.transform_rows, k)

    def error(self, function: Callable[..., Any], x: np.ndarray, expected: np.ndarray) -> float:
        with self.setting.on_device():
            return error_of(jax.jit(function)(jnp.asarray(x), self.q), expected)

    def product(self, rows: int) -> float:
        x = generated.activations(rows, self.w.shape[1])
        return self.error(tl.qmatmul, x, x @ self.w.T)

    def mapped_over_x(self) -> float:
        return self.error(jax.vmap(tl.qmatmul, (0, None)), self.x, self.x @ self.w.T)

    def mapped_over_weights(self) -> float:
        def both(x: jax.Array, q: tl.QTensor) -> jax.Array:
            return jax.vmap(tl.qmatmul, (None, 0))(x, jax.tree.map(lambda a: jnp.stack([0 * a, a]), q))

        return self.error(both, self.x, np.multiply.outer([0, 1], self.x @ self.w.T))

    def gradient(self) -> float:
        return self.error(jax.grad(_energy), self.x, self.x @ self.w.T @ self.w)

    def wide_gradient(self) -> float:
        x = generated.activations(40, self.w.shape[1])
        return self.error(jax.grad(_energy), x, x @ self.w.T @ self.w)

    def second_order(self) -> float:
        def along_x(x: jax.Array, q: tl.QTensor) -> jax.Array:
            return jax.jvp(lambda y: jax.grad(_energy)(y, q), (2 * x,), (x,))[1]

        return self.error(along_x, self.x, self.x @ self.w.T @ self.w)

    def int8(self) -> float:
        # Near a tie, devices may round apart. These values are a quarter step from the grid of each block.
        x = np.round(self.x * 20).clip(-100, 100)
        x[:, ::32] = 127
        off_grid = x + np.float32(0.25) * (x != 127)
        return self.error(functools.partial(tl.qmatmul, activations="int8"), off_grid, x @ self.w.T)


_TRANSFORMS = {
    "grad": _Case.gradient,
    "grad, 40 rows": _Case.wide_gradient,
    "jvp of grad": _Case.second_order,
    "vmap over x": _Case.mapped_over_x,
    "vmap over weights": _Case.mapped_over_weights,
    "int8 activations": _Case.int8,
}


def _energy(x: jax.Array, q: tl.QTensor) -> jax.Array:
    return (tl.qmatmul(x, q) ** 2).sum() / 2


def _half_products(setting: Setting, type: str) -> tuple[str, bool]:
    case, errors = _Case(setting, type, setting.n, setting.k), []

    @jax.jit
    def both(x: jax.Array, q: tl.QTensor) -> tuple[jax.Array, jax.Array]:
        y, pull_back = jax.vjp(lambda x: tl.qmatmul(x, q, setting.activations), x)
        return y, pull_back(y)[0]

    for rows in (1, setting.many_rows):
        for size in (1, 1e6, 1e-9):  # The last two lie outside float16's range.
            x = generated.activations(rows, setting.k) * np.float32(size)
            expected = x @ case.w.T
            errors += map(error_of, both(x, case.q), (expected, expected @ case.w))
    return verdict(*errors, tolerance=HALF_TOLERANCES[setting.activations])


def _logits(setting: Setting) -> tuple[str, bool]:
    run, errors = jax.jit(lambda model, tokens: model(tokens)), []
    for length in setting.sequence_lengths:
        tokens = np.arange(1, length + 1, dtype=np.int32) * 7 % generated.CONFIG.vocab_size
        with on_cpu():
            model = generated.model()
            expected = np.asarray(run(model, tokens))
        with setting.on_device():
            errors.append(error_of(run(*jax.device_put((model, tokens), jax.devices()[0])), expected))
    return verdict(*errors, tolerance=LOGITS_TOLERANCE)


def _extended(setting: Setting) -> tuple[str, bool]:
    """A prompt, and then one token against its cache."""
    tokens = np.arange(1, max(setting.sequence_lengths) + 2, dtype=np.int32) * 7 % generated.CONFIG.vocab_size
    with on_cpu():
        model = generated.model()
        expected = np.asarray(model(tokens))
    with setting.on_device():
        model, extend = jax.device_put(model, jax.devices()[0]), jax.jit(type(model).extend)
        first, cache = extend(model, tokens[:-1], model.init_cache(64))
        got = jnp.concatenate([first, extend(model, tokens[-1:], cache)[0]])
    return verdict(error_of(got, expected), tolerance=LOGITS_TOLERANCE)


def _experts(setting: Setting, row_counts: Sequence[int], activations: str = "f32") -> tuple[str, bool]:
    count, n, k, errors = 4, 48, 256, []
    with on_cpu():
        flat = generated.weight("Q4_K", count * n, k)
        stack = tl.QTensor.from_bytes(flat.to_bytes(), "Q4_K", (count, n, k))
        w = np.asarray(tl.dequantize(flat), np.float64).reshape(count, n, k)

    def both(x: jax.Array, stack: tl.QTensor, chosen: jax.Array) -> tuple[jax.Array, jax.Array]:
        y, pull_back = jax.vjp(lambda x: tl.qmatmul(x, stack, activations, experts=chosen), x)
        return y, pull_back(y)[0]

    for rows in row_counts:
        x, chosen = generated.activations(rows, k), (np.arange(rows)[:, None] + [1, 3]) % count
        with setting.on_device():
            y, gradient = jax.jit(both)(*jax.device_put((x, stack, chosen), jax.devices()[0]))
        expected = np.einsum("mk,munk->mun", x, w[chosen])
        errors += [error_of(y, expected), error_of(gradient, np.einsum("mun,munk->mk", expected, w[chosen]))]
    return verdict(*errors, tolerance=HALF_TOLERANCES.get(activations, TOLERANCE))


def _delta_rule(setting: Setting) -> tuple[str, bool]:
    @jax.jit
    def both(*operands: jax.Array) -> list[jax.Array]:
        results, pull_back = jax.vjp(tl.gated_delta_rule, *operands)
        return [*results, *pull_back(results)]

    errors = []
    for length in setting.sequence_lengths:
        q, k, v = (generated.activations(length, 2, 16, seed=seed) / 4 for seed in range(3))
        rate, state = abs(generated.activations(length, 2)) / 4, generated.activations(2, 16, 16)
        with on_cpu():
            expected = jax.device_get(both(q, k, v, -rate, rate, state))
        errors += map(error_of, both(q, k, v, -rate, rate, state), expected)
    return verdict(*errors, tolerance=LOGITS_TOLERANCE)
