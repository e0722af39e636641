"""The tljax command as a user meets it: the wait for a first token, peak memory, and perplexity."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import gguf

from benchmarks import peers
from benchmarks.timing import Row, interleave, seconds
from tljax.llm.files import open_model, read_gguf
from tljax.llm.files.loading import read_config

TLJAX = (sys.executable, "-m", "tljax")
CHUNKS = {"135M": 8, "1.7B": 3}


def run() -> Iterator[Row]:
    for size in ("135M", "1.7B"):
        yield from first_token(size)
        yield peak_memory(size)
        yield perplexity(size, peers.model_file(size, "Q4_K_M"), CHUNKS[size])
    yield metadata()


def wait_for_first_token(path: Path, cache: str, tree: Path | None = None) -> float:
    """`tree` holds the tljax to run."""
    command = (*TLJAX, "generate", path, "-p", "Name a river.", "-n", "1")
    start, settings = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": cache}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=settings, cwd=tree
    ) as process:
        if not process.stdout.read(1):
            raise RuntimeError("tljax generate printed nothing")
        waited = time.perf_counter() - start
        process.communicate()
    return waited


def first_token(size: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache:
        wait = functools.partial(wait_for_first_token, peers.model_file(size, "Q4_K_M"), cache)
        first, (later,) = wait(), interleave(wait, rounds=3)
    yield Row(f"{size} command to first token, second run", "s", later, "first run", first, "about 4 s")


def peak_memory(size: str, tokens: int = 512) -> Row:
    path = peers.model_file(size, "Q4_K_M")
    config = read_config(open_model(path))
    cache = tokens * config.layers * config.kv_heads * config.head_dim * 4
    allowed, peak = 1.25 * path.stat().st_size + cache + 600e6, peak_bytes(path, tokens)
    return Row(
        f"{size} peak memory, {tokens} tokens",
        "MB",
        peak / 1e6,
        "1.25 file + cache + 600 MB",
        allowed / 1e6,
        "<= 1",
    )


def peak_bytes(path: Path, tokens: int, tree: Path | None = None) -> int:
    # Counting never ends, so all the tokens are generated. An empty cache makes the compiler's memory count.
    prompt = ("--raw", "-p", "1, 2, 3, 4, 5, 6, 7, 8,", "--temp", "0", "-n", str(tokens))
    with tempfile.TemporaryDirectory() as folder:
        measure = (sys.executable, "-c", _MEASURE, folder, *TLJAX, "generate", path, *prompt)
        return int(subprocess.run(measure, cwd=tree, capture_output=True, check=True).stdout) * 1024


# A child's peak starts at its parent's size, so a small process stands between.
_MEASURE = """
import os, resource, subprocess, sys
os.environ["XDG_CACHE_HOME"] = sys.argv[1]
subprocess.run(sys.argv[2:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def perplexity(name: str, path: Path, chunks: int) -> Row:
    text = peers.perplexity_text()
    command = (*TLJAX, "perplexity", path, "-f", text, "--chunks", str(chunks))
    ours = float(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])
    peer = peers.llama_perplexity(path, text, chunks)
    return Row(f"{name} perplexity, {chunks} x 512 tokens", "", ours, "llama.cpp", peer, "within 0.005 of 1")


def metadata() -> Row:
    path = peers.model_file("1.7B", "Q4_K_M")
    ours, peer = interleave(
        lambda: seconds(lambda: len(read_gguf(path).tensors)),
        lambda: seconds(lambda: len(gguf.GGUFReader(path).tensors)),
        rounds=3,
    )
    return Row("opening a file's metadata", "s", ours, "gguf package", peer, "under 0.5 s")
