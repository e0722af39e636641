"""This checkout beside the last release, each in processes of its own, and `llm.sample` beside `generate`."""

import io
import json
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

from benchmarks import command, peers
from benchmarks.timing import Row, race
from tljax import llm

RELEASE = "e287de2"
ROOT = Path(__file__).parents[1]
ROUNDS = 4

# Written against the public names, so that both sides can run it.
_GENERATE = """
import sys, timeit
from tljax import llm

model, tokenizer = llm.load(sys.argv[1], "int8")
tokenizer.stop_ids = frozenset()
answer = lambda: llm.generate(model, tokenizer, "1, 2, 3, 4,", raw=True, max_tokens=48)
print(48 / min(timeit.repeat(answer, number=1, repeat=3)))
"""
_LORA_STEP = """
import json, re, sys, time
import jax, numpy as np
from tljax import llm

model, _ = llm.load(sys.argv[1])
adapter = llm.lora.init(model, jax.random.key(0))
tokens = np.random.default_rng(0).integers(1000, size=(1, 257), dtype=np.int32)
times = [time.perf_counter()]
step = jax.jit(jax.value_and_grad(llm.lora.loss)).lower(adapter, model, tokens).compile()
for _ in range(2):
    times.append(time.perf_counter())
    jax.block_until_ready(step(adapter, model, tokens))
taken = np.diff([*times, time.perf_counter()])
peak = int(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0]) * 1024 / 1e6
print(json.dumps([taken[0], min(taken[1:]), peak]))
"""


def run() -> Iterator[Row]:
    for size in ("135M", "1.7B"):
        yield from beside_release(size)
        yield sampling(size)


def released_tree() -> Path:
    """The release's files, with its kernel compiled."""
    folder = peers.CACHE / RELEASE
    if not folder.exists():
        peers.CACHE.mkdir(parents=True, exist_ok=True)
        archive = subprocess.run(
            ["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True
        ).stdout
        with (
            tempfile.TemporaryDirectory(dir=peers.CACHE) as source,
            tarfile.open(fileobj=io.BytesIO(archive)) as files,
        ):
            files.extractall(source, filter="data")
            peers.run(
                sys.executable, "-m", "pip", "install", "--no-deps", "--target", f"{source}/built", source
            )
            Path(source, "built").rename(folder)
    return folder


def beside_release(size: str) -> Iterator[Row]:
    path, trees = peers.model_file(size, "Q4_K_M"), (ROOT, released_tree())

    def rows(
        measure: Callable[[Path], object], *kinds: tuple[str, str, str], rounds: int = ROUNDS
    ) -> Iterator[Row]:
        # Each side goes first in every other round.
        taken = [{tree: np.ravel(measure(tree)) for tree in trees[:: (-1) ** turn]} for turn in range(rounds)]
        ours, theirs = (np.median([figures[tree] for figures in taken], axis=0) for tree in trees)
        for (name, unit, target), now, then in zip(kinds, ours, theirs, strict=True):
            yield Row(f"{size} {name}", unit, now, RELEASE, then, target)

    def output(tree: Path, *arguments: object) -> str:
        return subprocess.run(
            list(map(str, arguments)), cwd=tree, capture_output=True, check=True, text=True
        ).stdout

    def speeds(tree: Path) -> list[float]:
        figures = json.loads(
            output(tree, *command.TLJAX, "bench", path, "-r", 1 if size == "1.7B" else 4, "--json")
        )
        return [figures["decode_tps"], figures["prompt_tps"]]

    yield from rows(speeds, ("decode", "tokens/s", ">= 0.95"), ("prompt", "tokens/s", ">= 0.95"), rounds=5)

    yield from rows(
        lambda tree: float(output(tree, sys.executable, "-c", _GENERATE, path)),
        ("`generate`", "tokens/s", ">= 0.95"),
    )

    def waits(tree: Path) -> list[float]:
        with tempfile.TemporaryDirectory() as cache:
            return [command.wait_for_first_token(path, cache, tree) for _ in range(2)]

    yield from rows(
        waits,
        ("first token, first run", "s", "<= 1.05"),
        ("first token, second run", "s", "<= 1.05"),
        rounds=8,
    )
    yield from rows(
        lambda tree: command.peak_bytes(path, 256, tree) / 1e6,
        ("peak memory, generating", "MB", "<= 1.05"),
        rounds=1,
    )
    yield from rows(
        lambda tree: json.loads(output(tree, sys.executable, "-c", _LORA_STEP, path)),
        ("LoRA gradient, compiling", "s", "<= 1"),
        ("LoRA step, 256 tokens, f32", "s", "<= 1.05"),
        ("LoRA step, peak memory", "MB", "<= 1.05"),
    )


def sampling(size: str, tokens: int = 64) -> Row:
    model, tokenizer = llm.load(peers.model_file(size, "Q4_K_M"), "int8")
    prompt, settings = (
        np.array(tokenizer.encode("1, 2, 3, 4,")),
        {"temp": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
    )
    tokenizer.stop_ids = frozenset()
    sample = jax.jit(lambda model, prompt, key: llm.sample(model, prompt, key, tokens, **settings))
    ours, peer = race(
        lambda: sample(model, prompt, jax.random.key(0)),
        lambda: llm.generate(model, tokenizer, prompt, max_tokens=tokens, **settings),
        rounds=5,
    )
    return Row(
        f"{size} `llm.sample` under `jit`", "tokens/s", tokens / ours, "`generate`", tokens / peer, ">= 1"
    )
