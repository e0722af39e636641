"""qmatmul and a model on the device, against float64 and against the CPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tljax as tl
from benchmarks.gpu import generated
from benchmarks.gpu.setting import Check, Setting
from tljax.quant.formats import FORMATS
from tljax.quant.kernels.pallas.decoders import DECODERS

TOLERANCE = 1e-5
LOGITS_TOLERANCE = 1e-4


def checks(setting: Setting) -> Iterator[Check]:
    for type, format in FORMATS.items():
        # An odd number of blocks, which no step divides.
        k = setting.k + (32 if format.block_size <= 32 else 0)
        case = functools.cache(
            functools.partial(_Case, setting, type, setting.n if type in DECODERS else 100, k)
        )
        rows = setting.row_counts(type)
        yield (
            f"{type}, rows of x: {', '.join(map(str, rows))}",
            lambda c=case, r=rows: _verdict(*map(c().product, r)),
        )
        for name in setting.transforms(type, list(_TRANSFORMS)):
            yield f"{type}, {name}", lambda c=case, name=name: _verdict(_TRANSFORMS[name](c()))
    yield "a model's logits against the CPU's", functools.partial(_logits, setting)
    yield "`extend` against the CPU's whole pass", functools.partial(_extended, setting)
    yield "experts, and their gradient", functools.partial(_experts, setting)
    yield "the delta rule and its gradient against the CPU's", functools.partial(_delta_rule, setting)


class _Case:
    """A weight that is packed on the CPU and moved with `device_put`, and its float64 matrix."""

    def __init__(self, setting: Setting, type: str, n: int, k: int) -> None:
        self.setting = setting
        with _on_cpu():
            on_cpu = generated.weight(type, n, k)
            self.w = np.asarray(tl.dequantize(on_cpu), np.float64)
        self.q = jax.device_put(on_cpu, jax.devices()[0])
        self.x = generated.activations(setting.transform_rows, k)

    def error(self, function: Callable[..., Any], x: np.ndarray, expected: np.ndarray) -> float:
        with self.setting.on_device():
            return _error(jax.jit(function)(jnp.asarray(x), self.q), expected)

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


def _logits(setting: Setting) -> tuple[str, bool]:
    run, errors = jax.jit(lambda model, tokens: model(tokens)), []
    for length in setting.sequence_lengths:
        tokens = np.arange(1, length + 1, dtype=np.int32) * 7 % generated.CONFIG.vocab_size
        with _on_cpu():
            model = generated.model()
            expected = np.asarray(run(model, tokens))
        with setting.on_device():
            errors.append(_error(run(*jax.device_put((model, tokens), jax.devices()[0])), expected))
    return _verdict(*errors, tolerance=LOGITS_TOLERANCE)


def _extended(setting: Setting) -> tuple[str, bool]:
    """A prompt, and then one token against its cache."""
    tokens = np.arange(1, max(setting.sequence_lengths) + 2, dtype=np.int32) * 7 % generated.CONFIG.vocab_size
    with _on_cpu():
        model = generated.model()
        expected = np.asarray(model(tokens))
    with setting.on_device():
        model, extend = jax.device_put(model, jax.devices()[0]), jax.jit(type(model).extend)
        first, cache = extend(model, tokens[:-1], model.init_cache(64))
        got = jnp.concatenate([first, extend(model, tokens[-1:], cache)[0]])
    return _verdict(_error(got, expected), tolerance=LOGITS_TOLERANCE)


def _experts(setting: Setting) -> tuple[str, bool]:
    count, n, k, errors = 4, 48, 256, []
    with _on_cpu():
        flat = generated.weight("Q4_K", count * n, k)
        stack = tl.QTensor.from_bytes(flat.to_bytes(), "Q4_K", (count, n, k))
        w = np.asarray(tl.dequantize(flat), np.float64).reshape(count, n, k)

    def both(x: jax.Array, stack: tl.QTensor, chosen: jax.Array) -> tuple[jax.Array, jax.Array]:
        y, pull_back = jax.vjp(lambda x: tl.qmatmul(x, stack, experts=chosen), x)
        return y, pull_back(y)[0]

    for rows in setting.sequence_lengths:
        x, chosen = generated.activations(rows, k), (np.arange(rows)[:, None] + [1, 3]) % count
        with setting.on_device():
            y, gradient = jax.jit(both)(*jax.device_put((x, stack, chosen), jax.devices()[0]))
        expected = np.einsum("mk,munk->mun", x, w[chosen])
        errors += [_error(y, expected), _error(gradient, np.einsum("mun,munk->mk", expected, w[chosen]))]
    return _verdict(*errors)


def _delta_rule(setting: Setting) -> tuple[str, bool]:
    @jax.jit
    def both(*operands: jax.Array) -> list[jax.Array]:
        results, pull_back = jax.vjp(tl.gated_delta_rule, *operands)
        return [*results, *pull_back(results)]

    errors = []
    for length in setting.sequence_lengths:
        q, k, v = (generated.activations(length, 2, 16, seed=seed) / 4 for seed in range(3))
        rate, state = abs(generated.activations(length, 2)) / 4, generated.activations(2, 16, 16)
        with _on_cpu():
            expected = jax.device_get(both(q, k, v, -rate, rate, state))
        errors += map(_error, both(q, k, v, -rate, rate, state), expected)
    return _verdict(*errors, tolerance=LOGITS_TOLERANCE)


def _on_cpu() -> contextlib.AbstractContextManager[Any]:
    return jax.default_device(jax.devices("cpu")[0])


def _error(got: jax.Array, expected: np.ndarray) -> float:
    """The largest error, as a share of the largest value."""
    return float(np.abs(np.asarray(got, np.float64) - expected).max() / np.abs(expected).max())


def _verdict(*errors: float, tolerance: float = TOLERANCE) -> tuple[str, bool]:
    worst = np.max(errors)
    return f"error {worst:.1e}", bool(worst < tolerance)
