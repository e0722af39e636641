"""The flat API's training step: eagerly beside PyTorch, and under ffi.jit beside the pure jitted step."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import tljax as tl
from benchmarks.timing import Row, interleave, race, seconds
from examples import flat_training
from tljax import ffi

LR = 0.01
# Batch, inputs, hidden units and classes.
SIZES = {
    "spirals": (flat_training.CLASSES * flat_training.POINTS, 2, flat_training.HIDDEN, flat_training.CLASSES),
    "784-256-10": (64, 784, 256, 10),
}

Step = Callable[[], object]


def flat_step(step: Callable[..., ffi.Handle], weights: list, x: np.ndarray, labels: np.ndarray) -> Step:
    parameters = [ffi.Handle(each, requires_grad=True) for each in weights]
    data = ffi.Handle(x), ffi.Handle(labels)

    def call() -> float:
        loss = step(parameters, *data, LR)
        value = ffi.tl_cuda_item(loss)
        ffi.tl_cuda_free(loss)
        return value

    return call


def pure_step(weights: list, x: np.ndarray, labels: np.ndarray) -> Step:
    def loss_of(parameters: list, x: jax.Array, labels: jax.Array) -> jax.Array:
        w1, b1, w2, b2 = parameters
        return tl.cross_entropy(tl.add(tl.matmul(tl.relu(tl.add(tl.matmul(x, w1), b1)), w2), b2), labels)

    @jax.jit
    def step(parameters: list, x: jax.Array, labels: jax.Array, lr: float) -> tuple[list, jax.Array]:
        loss, grads = jax.value_and_grad(loss_of)(parameters, x, labels)
        return [each - lr * grad for each, grad in zip(parameters, grads, strict=True)], loss

    parameters, data = list(map(jnp.asarray, weights)), (jnp.asarray(x), jnp.asarray(labels))

    def call() -> float:
        parameters[:], loss = step(parameters, *data, LR)
        return np.asarray(loss).item()

    return call


def torch_step(weights: list, x: np.ndarray, labels: np.ndarray) -> Step:
    import torch

    w1, b1, w2, b2 = parameters = [torch.tensor(each, requires_grad=True) for each in weights]
    inputs, targets = torch.tensor(x), torch.tensor(labels)

    def call() -> float:
        loss = torch.nn.functional.cross_entropy(torch.relu(inputs @ w1 + b1) @ w2 + b2, targets)
        loss.backward()
        with torch.no_grad():
            for each in parameters:
                each -= LR * each.grad
                each.grad = None
        return loss.item()

    return call


def training_rows(name: str, batch: int, inputs: int, hidden: int, classes: int) -> Iterator[Row]:
    random = np.random.default_rng(0)
    shapes = [(inputs, hidden), (hidden,), (hidden, classes), (classes,)]
    weights = [random.standard_normal(shape, np.float32) * shape[0] ** -0.5 for shape in shapes]
    problem = (
        weights,
        random.standard_normal((batch, inputs), np.float32),
        random.integers(0, classes, batch),
    )
    steps = [
        flat_step(flat_training.step, *problem),
        flat_step(ffi.jit(flat_training.step), *problem),
        pure_step(*problem),
        torch_step(*problem),
    ]
    # All four must be doing the same work.
    losses = [[step() for _ in range(3)] for step in steps]
    np.testing.assert_allclose(losses, [losses[-1]] * len(steps), rtol=1e-3)
    eager, compiled, pure, torch = (1e6 * each for each in race(*steps, rounds=11, repeats=100))
    yield Row(f"Eager step, {name}", "µs", eager, "PyTorch", torch, "<= 3")
    yield Row(f"ffi.jit step, {name}", "µs", compiled, "pure jax.jit", pure, "<= 1.2")
    yield Row(f"ffi.jit step, {name}", "µs", compiled, "PyTorch", torch, "<= 1")


def backward_seconds_an_op(length: int) -> float:
    y = ffi.Handle([1.0], requires_grad=True)
    for _ in range(length):
        y = ffi.tl_cuda_neg(y)
    return seconds(y.backward) / length


def run() -> Iterator[Row]:
    for name, sizes in SIZES.items():
        yield from training_rows(name, *sizes)
    chains = (functools.partial(backward_seconds_an_op, length) for length in (100_000, 5_000))
    long, short = (1e6 * each for each in interleave(*chains, rounds=3))
    yield Row("Backward, an op in a chain of 100,000", "µs", long, "chain of 5,000", short, "<= 1.5")
