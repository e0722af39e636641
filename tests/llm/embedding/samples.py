"""Texts to embed, and what sentence-transformers makes of them with the tiny models."""

from dataclasses import replace

import jax
import numpy as np

from tljax import llm

TEXTS = ["Hello, the cat is singing!", "a", "Café 中文 🙂 and the 12 dogs barked at it, twice"]
# The first values of each text's embedding.
STORED = {
    "bert": [[-0.09975, -0.15872, -0.1486], [-0.03589, -0.0091, -0.12784], [-0.04415, -0.23133, -0.15693]],
    "nomic-bert": [
        [-0.08163, -0.1494, -0.05826],
        [-0.10583, 0.06909, -0.15773],
        [0.01226, -0.07596, -0.12682],
    ],
    "qwen3": [[-0.08078, -0.05304, 0.0645], [0.04153, -0.11769, 0.07936], [-0.15999, 0.02743, 0.0457]],
    "gemma-embedding": [
        [-0.01858, 0.14424, -0.10437],
        [-0.10286, -0.11323, -0.08744],
        [-0.079, 0.20165, -0.0246],
    ],
}


def noisy_adapter(model):
    """It changes every matrix of the layers."""
    random, adapter = np.random.default_rng(0), llm.lora.init(model, jax.random.key(0), rank=2)
    return {
        name: replace(own, b=random.standard_normal(own.b.shape, np.float32) / 4)
        for name, own in adapter.items()
    }
