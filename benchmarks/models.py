"""Whole models beside llama.cpp: the same Q4_K_M file and threads, and int8 activations."""

import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import ggml, peers
from benchmarks.timing import Row, interleave, seconds
from tljax import llm
from tljax.llm.decoding import Decoder
from tljax.llm.speed import decode_speed, fill, prompt_speed

ROUNDS = 3


def run() -> Iterator[Row]:
    ggml.library()  # Confirms that the peer uses vector instructions.
    yield from short_context("135M")
    yield from short_context("1.7B")
    yield from batch()
    yield from busy_core()
    yield from long_context()


def warm_decoder(size: str, slots: int = 1) -> Decoder:
    decoder = Decoder(llm.load(peers.model_file(size, "Q4_K_M"), "int8")[0], slots)
    prompt_speed(decoder, 2)
    return decoder


def read_bandwidth() -> float:
    """GB/s of NumPy's fastest reduction over a gigabyte, on all threads."""
    parts = [np.ones((1 << 27) // peers.THREADS, np.uint64) for _ in range(peers.THREADS)]
    with ThreadPoolExecutor(peers.THREADS) as pool:
        return (
            2**30 / 1e9 / min(seconds(lambda: list(pool.map(np.bitwise_or.reduce, parts))) for _ in range(5))
        )


def short_context(size: str) -> Iterator[Row]:
    decoder, path = warm_decoder(size), peers.model_file(size, "Q4_K_M")
    ours, peer = interleave(
        lambda: decode_speed(decoder, 64), lambda: peers.llama_speed(path, decode=64), rounds=2 * ROUNDS - 1
    )
    yield Row(f"{size} decode, 64 tokens", "tokens/s", ours, "llama.cpp", peer, ">= 1.25")
    if size == "1.7B":
        streamed = ours * path.stat().st_size / 1e9
        yield Row("1.7B decode, weights read", "GB/s", streamed, "memory", read_bandwidth(), "or >= 0.85")
    ours, peer = interleave(
        lambda: prompt_speed(decoder, 512), lambda: peers.llama_speed(path, prompt=512), rounds=2
    )
    yield Row(f"{size} prompt, 512 tokens", "tokens/s", ours, "llama.cpp", peer, ">= 1.8" * (size == "1.7B"))


def batch() -> Iterator[Row]:
    eight = warm_decoder("1.7B", 8)
    one = Decoder(eight.model)
    decode_speed(one, 1)
    ours, peer = interleave(lambda: decode_speed(eight, 32), lambda: decode_speed(one, 32), rounds=ROUNDS)
    yield Row("1.7B decode, 8 sequences", "tokens/s", ours, "one sequence", peer, ">= 4")


def busy_core() -> Iterator[Row]:
    decoder, path = warm_decoder("1.7B"), peers.model_file("1.7B", "Q4_K_M")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            ours, peer = interleave(
                lambda: decode_speed(decoder, 16), lambda: peers.llama_speed(path, decode=16), rounds=ROUNDS
            )
        finally:
            rival.kill()
    yield Row("1.7B decode, a core taken", "tokens/s", ours, "llama.cpp", peer)


def long_context() -> Iterator[Row]:
    decoder, path = warm_decoder("1.7B"), peers.model_file("1.7B", "Q4_K_M")
    fill(decoder, 2048)
    # The peer takes minutes to fill its cache for each run, so it runs once, between two of ours.
    before = decode_speed(decoder, 64, depth=2048)
    peer = peers.llama_speed(path, decode=64, depth=2048)
    ours = (before + decode_speed(decoder, 64, depth=2048)) / 2
    yield Row("1.7B decode after 2,048 tokens", "tokens/s", ours, "llama.cpp", peer, ">= 1")
