"""Tokens per second, by llama-bench's method: random tokens and no sampling."""

import time

import jax
import numpy as np

from tljax.llm.decoding import Decoder


def fill(decoder: Decoder, length: int) -> None:
    """Empty every sequence's cache, and give it `length` tokens."""
    _read(decoder, length)
    decoder.mark()
    jax.block_until_ready(decoder.cache)


def prompt_speed(decoder: Decoder, length: int) -> float:
    """From an empty cache to the logits that follow a prompt."""
    start = time.perf_counter()
    _read(decoder, length - 1)
    _step(decoder, 1)
    return length * len(decoder.tokens) / (time.perf_counter() - start)


def decode_speed(decoder: Decoder, count: int, depth: int = 0) -> float:
    """Of `count` steps, taken after the first `depth` tokens that the cache holds."""
    decoder.rewind(depth)
    start = time.perf_counter()
    _step(decoder, count)
    return count * len(decoder.tokens) / (time.perf_counter() - start)


def _read(decoder: Decoder, length: int) -> None:
    decoder.rewind(0)
    decoder.prefill([_random_tokens(decoder, length)] * len(decoder.tokens))


def _step(decoder: Decoder, count: int) -> None:
    for token in _random_tokens(decoder, count):
        decoder.step([token] * len(decoder.tokens)).block_until_ready()


def _random_tokens(decoder: Decoder, count: int) -> list[int]:
    return np.random.default_rng(0).integers(decoder.model.config.vocab_size, size=count).tolist()
