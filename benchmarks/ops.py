"""The examples' training steps, and eager calls, against the same work in plain `jax.numpy`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import tljax as tl
from benchmarks.timing import Row, race
from examples import addition, digits

PEER = "jax.numpy"


def plain_cross_entropy(logits: Any, labels: Any) -> Any:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def plain_rms_norm(x: Any) -> Any:
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5)


def plain_addition_loss(params: Any, tokens: Any) -> Any:
    x = params["digits"][tokens[:, :-1]] + params["places"][None]
    visible = jnp.tri(x.shape[1], dtype=bool)[None, None]
    for layer in params["layers"]:
        heads = (plain_rms_norm(x) @ layer["qkv"]).reshape(*x.shape[:2], 3 * addition.HEADS, -1)
        q, k, v = jnp.split(heads, 3, axis=2)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
        mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)), v)
        x += mixed.reshape(x.shape) @ layer["mix"]
        x += jax.nn.silu(plain_rms_norm(x) @ layer["up"]) @ layer["down"]
    logits = plain_rms_norm(x[:, -addition.ANSWER :]) @ params["head"]
    return plain_cross_entropy(logits, tokens[:, addition.QUESTION :])


def plain_digits_loss(params: Any, statistics: Any, x: Any, labels: Any, key: Any) -> Any:
    updated = []
    for block, old, pool in zip(params["blocks"], statistics, (jnp.max, jnp.mean), strict=True):
        x = lax.conv(x, block["kernel"], (1, 1), "SAME")
        batch, channels, side, _ = x.shape
        mean, variance = x.mean((0, 2, 3)), x.var((0, 2, 3))
        unbiased = variance / (1 - channels / x.size)
        updated.append((0.9 * old[0] + 0.1 * mean, 0.9 * old[1] + 0.1 * unbiased))
        mean, variance, gain, bias = (
            v[None, :, None, None] for v in (mean, variance, block["gain"], block["bias"])
        )
        x = jax.nn.relu((x - mean) * lax.rsqrt(variance + 1e-5) * gain + bias)
        x = pool(x.reshape(batch, channels, side // 2, 2, side // 2, 2), (3, 5))
    x, keep = x.reshape(len(x), -1), 1 - digits.DROPOUT
    x = jnp.where(jax.random.bernoulli(key, keep, x.shape), x / keep, 0)
    return plain_cross_entropy(x @ params["head"], labels), updated


def compiled_steps() -> Iterator[tuple[str, list[Any], tuple[Any, ...]]]:
    """Each example's name, its step compiled from these ops and from plain JAX, and generated arguments."""
    key, generator = jax.random.key(0), np.random.default_rng(0)
    tokens = addition.encode(generator.integers(10**6, size=addition.BATCH))
    images = generator.random((digits.BATCH, 1, 8, 8), np.float32)
    labels = generator.integers(10, size=digits.BATCH)
    optimizer = optax.adamw(1e-3)
    for name, example, plain_loss, (params, *inputs) in [
        ("transformer", addition, plain_addition_loss, (addition.initialize(key), tokens)),
        ("CNN", digits, plain_digits_loss, (*digits.initialize(key), images, labels, key)),
    ]:
        args = jax.device_put((params, optimizer.init(params), *inputs))
        steps = [example.training_step(loss, optimizer) for loss in (example.loss, plain_loss)]
        yield name, [step.lower(*args).compile() for step in steps], args


def training_rows() -> Iterator[Row]:
    for name, steps, args in compiled_steps():
        np.testing.assert_allclose(*(step(*args)[-1] for step in steps), rtol=1e-4)  # the same loss
        ours, plain = race(*(partial(step, *args) for step in steps), rounds=21, repeats=10)
        yield Row(f"{name} training step", "ms", ours * 1e3, PEER, plain * 1e3, "<= 1.05")
        ours, plain = (step.memory_analysis().temp_size_in_bytes / 2**20 for step in steps)
        yield Row(f"{name} step's scratch memory", "MiB", ours, PEER, plain, "<= 1.05")


def eager_rows() -> Iterator[Row]:
    x = tl.randn((8, 8), key=jax.random.key(0))
    calls: dict[str, Callable[[Any], Any]] = {
        "add": lambda module: module.add(x, x),
        "tanh": lambda module: module.tanh(x),
        "matmul": lambda module: module.matmul(x, x),
        "sum": lambda module: module.sum(x, axis=0),
    }
    for name, call in calls.items():
        ours, plain = race(partial(call, tl), partial(call, jnp), rounds=31, repeats=1000)
        yield Row(f"eager `{name}`", "µs", ours * 1e6, PEER, plain * 1e6, "<= 1.00")


def run() -> Iterator[Row]:
    yield from training_rows()
    yield from eager_rows()
