"""A LoRA step beside PyTorch with PEFT: rank 8 on all linear layers, with Adam.

Each side has a process of its own, which gives its peak memory. Both are alive at once, in about 16 GB.
"""

import functools
import multiprocessing
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from benchmarks.timing import Row

TOKENS, LONG_TOKENS, RANK, RATE = 256, 2048, 8, 1e-4
PEER = "PyTorch with PEFT, float32"

Step = Callable[[], object]


def _token_ids(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1000, size=(1, count), dtype=np.int32)


def _our_step(path: Path, tokens: int, activations: str, remat: bool) -> Step:
    """The step that `tljax finetune` takes."""
    import jax

    from tljax import llm
    from tljax.llm.lora import batches
    from tljax.llm.lora.trainer import Trainer, first_state, updated

    model, _ = llm.load(path, activations)
    ours = Trainer(model, adapter := llm.lora.init(model, jax.random.key(0), RANK), remat)
    batch = batches.Batch(_token_ids(tokens + 1), np.ones((1, tokens + 1), bool))
    state = ours.replicate(first_state(adapter))

    def step() -> None:
        nonlocal state
        state = jax.block_until_ready(updated(state, ours.gradient(state, [batch])[2], 0, RATE))

    return step


def _peer_step(size: str, threads: int) -> Step:
    import peft
    import torch
    import transformers

    torch.set_num_threads(threads)
    transformers.utils.logging.disable_progress_bar()
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    )
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], RATE)
    ids = torch.tensor(_token_ids(TOKENS), dtype=torch.long)

    def step() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@functools.cache
def _prepared(make: Callable[..., Step], *arguments: object) -> Step:
    return make(*arguments)


def _take_step(make: Callable[..., Step], *arguments: object) -> None:
    _prepared(make, *arguments)()


def _peak_gigabytes() -> float:
    # getrusage would count the memory of the parent too.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


class _Side(ProcessPoolExecutor):
    """A process of its own, in which each call takes a step."""

    def __init__(self, *recipe: object) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        self._recipe = recipe

    def __call__(self) -> None:
        self.submit(_take_step, *self._recipe).result()

    def peak(self) -> float:
        return self.submit(_peak_gigabytes).result()


def run(size: str = "1.7B") -> Iterator["Row"]:
    from benchmarks import peers
    from benchmarks.training import gradient_cosine, held_out_loss, mixed_lengths

    yield from short_steps(size)
    yield gradient_cosine(peers.model_file(size, "Q4_K_M"))
    yield mixed_lengths(peers.model_file(size, "Q4_K_M"))
    yield held_out_loss(peers.model_file("135M", "Q4_K_M"))
    yield long_step(size, peers.model_file(size, "Q4_K_M"))


def short_steps(size: str) -> Iterator["Row"]:
    # These import JAX, which must not count in the peer's memory.
    from benchmarks import peers
    from benchmarks.timing import Row, race

    path, what = peers.model_file(size, "Q4_K_M"), f"{size} LoRA step, {TOKENS} tokens"
    with (
        _Side(_our_step, path, TOKENS, "f32", False) as f32,
        _Side(_our_step, path, TOKENS, "integer", False) as integer,
        _Side(_peer_step, size, peers.THREADS) as peer,
    ):
        exact, default, theirs = (TOKENS / seconds for seconds in race(f32, integer, peer, rounds=3))
        yield Row(f"{what}, integer", "tokens/s", default, PEER, theirs, ">= 2")
        yield Row(f"{what}, f32", "tokens/s", exact, PEER, theirs, ">= 1.25")
        yield Row(f"{what}, integer, peak memory", "GB", integer.peak(), PEER, peer.peak(), "<= 0.3")
        yield Row(f"{what}, integer, peak memory", "GB", integer.peak(), "f32", f32.peak(), "<= 1")


def long_step(name: str, path: Path) -> "Row":
    from benchmarks.timing import Row

    with _Side(_our_step, path, LONG_TOKENS, "integer", True) as ours:
        ours()
        measure = f"{name} LoRA step, {LONG_TOKENS:,} tokens, remat, peak memory"
        return Row(measure, "GB", ours.peak(), "the limit", 4, "<= 1")
