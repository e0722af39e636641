"""Train a small CNN on the 8 × 8 digits that come with scikit-learn, and score it on a held-out quarter.

Run `python examples/digits.py`. It needs optax and scikit-learn.
"""

import argparse

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import tljax as tl

CHANNELS, DROPOUT = (16, 32), 0.2
BATCH, STEPS = 64, 600


def initialize(key):
    """The parameters, and batch norm's running statistics."""
    *keys, head_key = jax.random.split(key, len(CHANNELS) + 1)
    blocks = [
        {"kernel": 0.1 * tl.randn((new, old, 3, 3), key=key), "gain": tl.ones(new), "bias": tl.zeros(new)}
        for key, old, new in zip(keys, (1, *CHANNELS[:-1]), CHANNELS, strict=True)
    ]
    params = {"blocks": blocks, "head": 0.05 * tl.randn((4 * CHANNELS[-1], 10), key=head_key)}
    return params, [(tl.zeros(size), tl.ones(size)) for size in CHANNELS]


def predict(params, statistics, images, key=None):
    """Logits and the new running statistics. With a key it runs as in training."""
    x, training, updated = images, key is not None, []
    for block, running, pool in zip(
        params["blocks"], statistics, (tl.max_pool2d, tl.avg_pool2d), strict=True
    ):
        x = tl.conv2d(x, block["kernel"], padding=1)
        x = tl.batch_norm(x, *running, block["gain"], block["bias"], training)
        if training:
            x, *running = x
        updated.append(tuple(running))
        x = pool(tl.relu(x), 2)
    x = tl.dropout(tl.reshape(x, (len(x), -1)), DROPOUT, key=key, training=training)
    return tl.matmul(x, params["head"]), updated


def loss(params, statistics, images, labels, key):
    logits, statistics = predict(params, statistics, images, key)
    return tl.cross_entropy(logits, labels), statistics


def training_step(loss, optimizer):
    @jax.jit
    def step(params, state, statistics, *batch):
        (value, statistics), gradients = jax.value_and_grad(loss, has_aux=True)(params, statistics, *batch)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, statistics, value

    return step


def train(steps=STEPS, seed=0):
    """Returns the accuracy on the held-out images."""
    digits, generator = load_digits(), np.random.default_rng(seed)
    images, labels = digits.images[:, None].astype(np.float32) / 16, digits.target
    held_out, seen = np.split(generator.permutation(len(images)), [len(images) // 4])
    optimizer = optax.adamw(optax.cosine_decay_schedule(1e-2, steps))
    keys = jax.random.split(jax.random.key(seed), steps + 1)
    params, statistics = initialize(keys[0])
    state, step = optimizer.init(params), training_step(loss, optimizer)
    for number, key in enumerate(keys[1:], 1):
        batch = generator.choice(seen, BATCH)
        params, state, statistics, value = step(params, state, statistics, images[batch], labels[batch], key)
        if number % 100 == 0:
            print(f"step {number}: loss {value:.4f}")
    logits, _ = jax.jit(predict)(params, statistics, images[held_out])
    return float(np.mean(tl.argmax(logits, -1) == labels[held_out]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    print(f"held-out accuracy: {train(seed=parser.parse_args().seed):.2%}")
