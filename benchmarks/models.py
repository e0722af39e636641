"""Whole models beside llama.cpp: the same Q4_K_M file and threads, and int8 activations."""

import ctypes
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import ggml, peers
from benchmarks.timing import Row, interleave, seconds
from tljax import llm
from tljax.llm.decoding import Decoder
from tljax.llm.speed import decode_speed, fill, prompt_speed
from tljax.quant import memory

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
    """GB/s over a gigabyte in huge pages, by the fastest of the loops in bandwidth.cc, on all threads."""
    (words,) = memory.reserve([(1 << 28,)])
    words.fill(1)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(peers.THREADS) as pool:
        source, built = Path(__file__).with_name("bandwidth.cc"), Path(folder, "bandwidth.so")
        peers.run("c++", "-O3", "-march=native", "-shared", "-fPIC", source, "-o", built)
        read, parts = ctypes.CDLL(str(built)).read_in_streams, np.array_split(words, peers.THREADS)

        def timed(streams: int) -> float:
            def own(part: np.ndarray) -> int:
                return read(ctypes.c_void_p(part.ctypes.data), ctypes.c_long(part.nbytes), streams)

            return statistics.median(seconds(lambda: list(pool.map(own, parts))) for _ in range(9))

        return words.nbytes / 1e9 / min(map(timed, (1, 2, 4, 8)))


def short_context(size: str) -> Iterator[Row]:
    decoder, path = warm_decoder(size), peers.model_file(size, "Q4_K_M")
    ours, peer = interleave(
        lambda: decode_speed(decoder, 64), lambda: peers.llama_speed(path, decode=64), rounds=2 * ROUNDS - 1
    )
    yield Row(f"{size} decode, 64 tokens", "tokens/s", ours, "llama.cpp", peer, ">= 1.4")
    if size == "1.7B":
        streamed = ours * path.stat().st_size / 1e9
        yield Row("1.7B decode, weights read", "GB/s", streamed, "memory", read_bandwidth(), "or >= 0.85")
    ours, peer = interleave(
        lambda: prompt_speed(decoder, 512), lambda: peers.llama_speed(path, prompt=512), rounds=2
    )
    yield Row(f"{size} prompt, 512 tokens", "tokens/s", ours, "llama.cpp", peer, ">= 2" * (size == "1.7B"))


def batch() -> Iterator[Row]:
    eight = warm_decoder("1.7B", 8)
    one = Decoder(eight.model)
    prompt_speed(one, 2)
    ours, peer = interleave(lambda: decode_speed(eight, 32), lambda: prompt_speed(one, 512), rounds=ROUNDS)
    yield Row("1.7B decode, 8 sequences", "tokens/s", ours, "our prompt", peer, ">= 0.85")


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
