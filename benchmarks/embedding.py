"""Embedding 1,000 texts of mixed lengths with Q8_0, beside llama-embedding and sentence-transformers."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.timing import Row, interleave, seconds
from tljax import llm

MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
COUNT, ROUNDS = 1000, 3


@functools.cache
def texts() -> list[str]:
    """Runs of words from Python's language reference, from a query's 3 to a passage's 150."""
    words, random = peers.perplexity_text().read_text(encoding="utf-8").split(), np.random.default_rng(0)
    words = [word for word in words if word.strip(".,:;").isalpha()]
    sizes = np.geomspace(3, 150, COUNT).astype(int)
    starts = random.integers(len(words) - sizes.max(), size=COUNT)
    return [
        " ".join(words[at : at + size]) for at, size in zip(starts, random.permutation(sizes), strict=True)
    ]


def run() -> Iterator[Row]:
    for name in MODELS:
        yield from beside_peers(name)


def beside_peers(name: str) -> Iterator[Row]:
    """The first two rows count tokenizing, but no loading or compiling. The last two count everything."""
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(peers.THREADS)
    path, title = peers.hub_model_file(name, "Q8_0"), f"{name.partition('/')[2]}, {COUNT:,} texts"
    (model, tokenizer), theirs = llm.load(path, "int8"), SentenceTransformer(name, device="cpu")
    longest = tokenizer.encode(texts()).shape[1]
    if longest > theirs.max_seq_length:
        raise RuntimeError(f"sentence-transformers would cut texts of {longest} tokens")

    # Each peer gets the settings that are fastest on some of the texts. A batch must hold the longest.
    some, least = texts()[: COUNT // 10], -(-longest // 256) * 256
    tried = [("-b", size, "-c", size, "-fa", flash) for size in (least, 2 * least) for flash in ("on", "off")]
    options = min(tried, key=lambda own: llama_seconds(path, some, own))
    theirs.encode(some)
    size = min((8, 16, 32, 64), key=lambda own: seconds(lambda: theirs.encode(texts()[::3], batch_size=own)))

    llm.embed(model, tokenizer, texts())
    ours, whole, start, in_torch = interleave(
        lambda: seconds(lambda: llm.embed(model, tokenizer, texts())),
        lambda: llama_seconds(path, texts(), options),
        lambda: llama_seconds(path, ["a"], options),
        lambda: seconds(lambda: theirs.encode(texts(), batch_size=size)),
        rounds=ROUNDS,
    )
    yield Row(title, "texts/s", COUNT / ours, "llama-embedding", COUNT / (whole - start), ">= 1.5")
    yield Row(title, "texts/s", COUNT / ours, "sentence-transformers, float32", COUNT / in_torch, ">= 1")
    with tempfile.TemporaryDirectory() as cache:
        for which in ("first run", "second run"):
            yield Row(
                f"{title}, whole command, {which}",
                "s",
                command_seconds(path, cache),
                "llama-embedding",
                whole,
            )


def llama_seconds(path: Path, lines: Sequence[str], options: Sequence[object]) -> float:
    """A format that it does not know spares it the printing."""
    with tempfile.TemporaryDirectory() as folder:
        command = (peers.program("llama-embedding"), "-m", path, "-f", _written(folder, lines), "--no-escape")
        quiet = ("--embd-output-format", "none")
        return seconds(lambda: peers.run(*command, *quiet, "-t", peers.THREADS, *options))


def command_seconds(path: Path, cache: str) -> float:
    """`cache` keeps the compiled programs."""
    command = (sys.executable, "-m", "tljax", "embed", path, "-f", _written(cache, texts()))
    settings = os.environ | {"XDG_CACHE_HOME": cache}
    settings.pop("JAX_COMPILATION_CACHE_DIR", None)
    output = ("-o", Path(cache, "out.npy"))
    return seconds(lambda: subprocess.run([*command, *output], env=settings, check=True, capture_output=True))


def _written(folder: str, lines: Sequence[str]) -> Path:
    (path := Path(folder, "texts.txt")).write_text("\n".join(lines), encoding="utf-8")
    return path
