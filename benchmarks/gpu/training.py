"""A LoRA step in the 16-bit mode: its error against float32 on the CPU, and its speed."""

import functools
import math
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from benchmarks.gpu import generated, peaks
from benchmarks.gpu.errors import HALF_TOLERANCES, on_cpu
from benchmarks.gpu.setting import Check, Setting
from benchmarks.timing import race
from tljax.llm import Config, Model, lora
from tljax.ops.precision import precision_of

_RANK = 16
_step = jax.jit(jax.value_and_grad(functools.partial(lora.loss, remat=True)))


def error_checks(setting: Setting) -> Iterator[Check]:
    reference, title = functools.cache(lambda: _Reference(setting)), "a training step"
    yield f"{title} in {setting.activations} against float32", lambda: reference().compare(None)
    for axis in ("data", "fsdp", "tensor") if jax.device_count() > 1 else ():
        yield f"{title} with {axis}={jax.device_count()}", lambda axis=axis: reference().compare(axis)


def speed_checks(setting: Setting) -> Iterator[Check]:
    config, (rows, length) = setting.timed_model, setting.timed_batch
    side, half = setting.dense_side, precision_of(setting.activations).half
    dense = functools.cache(lambda: peaks.measured(side, half))
    yield f"a dense product of side {side}", lambda: (f"{dense() / 1e12:.3g} TFLOP/s", True)

    title = f"LoRA on {config.layers} Q4_K layers of width {config.width}, {rows} x {length} tokens"
    yield title, lambda: _speed(setting, None, dense())
    if jax.device_count() > 1:
        yield f"{title} on each device, with fsdp", lambda: _speed(setting, "fsdp", dense())


class _Reference:
    """The loss and the gradient of a generated model, in float32 on the CPU."""

    def __init__(self, setting: Setting) -> None:
        self.setting, config = setting, setting.checked_model
        self.tokens = generated.tokens(config, max(jax.device_count(), 2), setting.checked_length + 1)
        with on_cpu():
            self.model = generated.model(config, setting.checked_type)
            self.adapter = _started(jax.device_get(lora.init(self.model, jax.random.key(0), _RANK)))
            self.loss, self.gradient = _flat(_step(self.adapter, self.model, self.tokens))

    def compare(self, axis: str | None) -> tuple[str, bool]:
        mode = self.setting.activations
        model = _placed(self.model.with_activations(mode), axis)
        loss, gradient = _flat(_step(self.adapter, model, self.tokens))
        of_loss = abs(loss / self.loss - 1)
        of_gradient = np.linalg.norm(gradient - self.gradient) / np.linalg.norm(self.gradient)
        # Rounding errors cancel in the loss's mean, and add up along the backward pass.
        passed = of_loss < HALF_TOLERANCES[mode] / 10 and of_gradient < 2 * HALF_TOLERANCES[mode]
        return f"error {of_loss:.1e} in the loss, {of_gradient:.1e} in the gradient", bool(passed)


def _started(adapter: Any) -> Any:
    """With each `b` moved from zero, where `a` has no gradient."""
    return jax.tree.map(lambda x: x if x.any() else generated.activations(*x.shape) / 50, adapter)


def _flat(results: Any) -> tuple[float, np.ndarray]:
    loss, *gradients = jax.tree.leaves(jax.device_get(results))
    return float(loss), np.concatenate([x.ravel() for x in gradients], dtype=np.float64)


def _placed(model: Model, axis: str | None) -> Model:
    """On the first device, or on a mesh of all with one axis."""
    if axis is None:
        return jax.device_put(model, jax.devices()[0])
    return model.with_mesh(Mesh(jax.devices(), (axis,)))


def _speed(setting: Setting, axis: str | None, dense_rate: float) -> tuple[str, bool]:
    config, (rows, length) = setting.timed_model, setting.timed_batch
    devices = jax.device_count() if axis else 1
    model = _placed(generated.model_to_time(config).with_activations(setting.activations), axis)
    everywhere = jax.NamedSharding(model.mesh, jax.P()) if axis else jax.devices()[0]
    adapter = jax.device_put(_started(jax.device_get(lora.init(model, jax.random.key(0), _RANK))), everywhere)
    arguments = adapter, model, generated.tokens(config, devices * rows, length + 1)

    start = time.monotonic()
    step = _step.lower(*arguments).compile()
    compiling, memory = time.monotonic() - start, step.memory_analysis()
    if not all(np.isfinite(x).all() for x in _flat(step(*arguments))):
        return "the loss or the gradient is not finite", False
    rate = devices * rows * length / race(lambda: step(*arguments), rounds=3)[0]

    rated = peaks.rated(jax.devices()[0].device_kind)
    share = rate * _operations_per_token(config, length) / (devices * (rated or dense_rate))
    peak = f"the rated {rated / 1e12:.0f} TFLOP/s" if rated else "the dense product's rate"
    size = memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes
    costs = f"{size / 2**30:.2f} GiB on each device, compiled in {compiling:.0f} s"
    return f"{rate:,.0f} tokens/s, {share:.0%} of {peak}, {costs}", True


def _weights(config: Config) -> int:
    """Those that a token is multiplied by, so the head's and not the embedding's."""
    layer = sum(map(math.prod, generated.matrix_shapes(config).values()))
    return config.layers * layer + config.vocab_size * config.width


def _operations_per_token(config: Config, length: int) -> float:
    """Those that the result needs: none for recomputing, for masked scores or for the adapter.

    A frozen weight is multiplied once in each pass. Attention has two products forwards and four backwards.
    """
    attention = config.layers * config.heads * config.head_dim * (length + 1) / 2
    return 2 * (2 * _weights(config) + 6 * attention)
