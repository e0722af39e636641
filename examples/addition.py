"""Train a small transformer to add two 3-digit numbers, and score it on pairs that it never saw.

Run `python examples/addition.py`. It needs optax.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import tljax as tl

WIDTH, HEADS, LAYERS = 64, 4, 2
QUESTION, ANSWER = 6, 4  # digits
BATCH, STEPS, HELD_OUT = 128, 1000, 5000


def encode(pairs):
    """Pair 123456 stands for 123 + 456. Digits go lowest first, the order in which carries travel."""
    a, b = np.divmod(pairs, 1000)
    numbers = ((a, 3), (b, 3), (a + b, ANSWER))
    return np.stack([number // 10**place % 10 for number, places in numbers for place in range(places)], -1)


def initialize(key):
    keys = iter(jax.random.split(key, 3 + 4 * LAYERS))

    def matrix(rows, columns):
        return tl.randn((rows, columns), key=next(keys)) / rows**0.5

    def layer():
        sizes = {"qkv": (1, 3), "mix": (1, 1), "up": (1, 2), "down": (2, 1)}
        return {name: matrix(rows * WIDTH, columns * WIDTH) for name, (rows, columns) in sizes.items()}

    return {
        "digits": matrix(10, WIDTH),
        "places": matrix(QUESTION + ANSWER - 1, WIDTH),
        "layers": [layer() for _ in range(LAYERS)],
        "head": matrix(WIDTH, 10),
    }


def predict(params, tokens):
    """Logits for each digit of the answer, from the digits before it."""
    x = tl.add(tl.embedding(params["digits"], tokens[:, :-1]), params["places"])
    for layer in params["layers"]:
        heads = tl.reshape(tl.matmul(tl.rms_norm(x), layer["qkv"]), (*x.shape[:2], 3 * HEADS, -1))
        q, k, v = (tl.narrow(heads, 2, i * HEADS, HEADS) for i in range(3))
        x = tl.add(x, tl.matmul(tl.reshape(tl.attention(q, k, v, causal=True), x.shape), layer["mix"]))
        x = tl.add(x, tl.matmul(tl.silu(tl.matmul(tl.rms_norm(x), layer["up"])), layer["down"]))
    return tl.matmul(tl.rms_norm(tl.narrow(x, 1, -ANSWER, ANSWER)), params["head"])


def loss(params, tokens):
    return tl.cross_entropy(predict(params, tokens), tokens[:, QUESTION:])


def training_step(loss, optimizer):
    @jax.jit
    def step(params, state, tokens):
        value, gradients = jax.value_and_grad(loss)(params, tokens)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


@jax.jit
def answer(params, questions):
    """Write the answer a digit at a time, each from the model's own earlier digits."""

    def write_digit(i, tokens):
        return tokens.at[:, QUESTION + i].set(tl.sample(predict(params, tokens)[:, i], temp=0))

    return jax.lax.fori_loop(0, ANSWER, write_digit, jnp.pad(questions, [(0, 0), (0, ANSWER)]))[:, QUESTION:]


def train(steps=STEPS, seed=0):
    """Returns the share of held-out sums with every digit right."""
    generator = np.random.default_rng(seed)
    held_out, seen = np.split(generator.permutation(1000 * 1000), [HELD_OUT])
    schedule = optax.warmup_cosine_decay_schedule(0, 4e-3, steps // 20, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, b2=0.98, weight_decay=0.1))
    params = initialize(jax.random.key(seed))
    state, step = optimizer.init(params), training_step(loss, optimizer)
    for number in range(1, steps + 1):
        params, state, value = step(params, state, encode(generator.choice(seen, BATCH)))
        if number % 100 == 0:
            print(f"step {number}: loss {value:.4f}")
    tokens = encode(held_out)
    return float(np.mean(np.all(answer(params, tokens[:, :QUESTION]) == tokens[:, QUESTION:], axis=1)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    print(f"exact on {HELD_OUT} unseen pairs: {train(seed=parser.parse_args().seed):.2%}")
