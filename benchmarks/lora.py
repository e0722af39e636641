"""A LoRA step beside PyTorch with PEFT: rank 8 on all linear layers, with Adam.

PyTorch runs in float32 or bfloat16, whichever is faster on this processor.
Each side has a process of its own, which gives its peak memory. Both are alive at once, in about 16 GB.
"""

import functools
import multiprocessing
import re
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from benchmarks.timing import Row

TOKENS, PROMPT_TOKENS, LONG_TOKENS, RANK, RATE = 256, 512, 4096, 8, 1e-4

# A training step may be told to take only its first few tokens.
Step = Callable[..., object]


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
    state = ours.replicate(first_state(adapter))

    def step(real: int = tokens) -> None:
        nonlocal state
        batch = batches.Batch(_token_ids(tokens + 1), np.arange(tokens + 1)[None] <= real)
        state = jax.block_until_ready(updated(state, ours.gradient(state, [batch])[2], 0, RATE))

    return step


def _our_prompt(path: Path) -> Step:
    from tljax import llm
    from tljax.llm.decoding import Decoder
    from tljax.llm.speed import prompt_speed

    return functools.partial(prompt_speed, Decoder(llm.load(path, "int8")[0]), PROMPT_TOKENS)


def _faster_dtype(threads: int) -> str:
    """By one frozen matrix's two passes. Without hardware for it, bfloat16 is too slow for a whole step."""
    import torch

    torch.set_num_threads(threads)

    def best_time(name: str) -> float:
        x, w = (torch.randn(rows, 1024).to(getattr(torch, name)) for rows in (TOKENS, 1024))
        x.requires_grad_()
        timer = timeit.Timer(lambda: torch.nn.functional.linear(x, w).backward(x.detach()))
        return min(timer.repeat(3, number=1))

    return min(("float32", "bfloat16"), key=best_time)


@functools.cache
def peer_dtype(threads: int) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_faster_dtype, threads).result()


def _peer_model(size: str, dtype: str, threads: int) -> Any:
    import torch
    import transformers

    torch.set_num_threads(threads)
    transformers.utils.logging.disable_progress_bar()
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))


def _peer_prompt(size: str, dtype: str, threads: int) -> Step:
    import torch

    model, ids = _peer_model(size, dtype, threads), torch.tensor(_token_ids(PROMPT_TOKENS), dtype=torch.long)
    return torch.inference_mode()(lambda: model(ids, logits_to_keep=1))


def _peer_step(size: str, dtype: str, threads: int, tokens: int, remat: bool) -> Step:
    import peft
    import torch

    base = _peer_model(size, dtype, threads)
    if remat:
        base.activation_checkpointing_enable({"use_reentrant": False})
    config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    # transformers recomputes only in training mode.
    model = peft.get_peft_model(base, config).train()
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], RATE)

    def step(real: int = tokens) -> None:
        ids = torch.tensor(_token_ids(real), dtype=torch.long)
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@functools.cache
def _prepared(make: Callable[..., Step], *arguments: object) -> Step:
    return make(*arguments)


def _take_step(recipe: tuple[Any, ...], *arguments: object) -> None:
    _prepared(*recipe)(*arguments)


def _peak_gigabytes(restart: bool) -> float:
    if restart:
        Path("/proc/self/clear_refs").write_text("5")
    # getrusage would count the memory of the parent too.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


class _Side(ProcessPoolExecutor):
    """A process of its own, in which each call takes a step."""

    def __init__(self, *recipe: object) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        self._recipe = recipe

    def __call__(self) -> None:
        self.submit(_take_step, self._recipe).result()

    def warm_up(self) -> None:
        """Loads and compiles, without the minutes that a long step takes."""
        self.submit(_take_step, self._recipe, 16).result()

    def peak(self, restart: bool = False) -> float:
        """In GB. With `restart`, the peak first falls to what is in use now."""
        return self.submit(_peak_gigabytes, restart).result()


def run(size: str = "1.7B") -> Iterator["Row"]:
    from benchmarks import peers
    from benchmarks.training import gradient_cosine, held_out_loss, mixed_lengths

    yield from prompt(size)
    yield from short_steps(size)
    yield from long_steps()
    yield from memory_growth()
    yield gradient_cosine(peers.model_file(size, "Q4_K_M"))
    yield mixed_lengths(peers.model_file(size, "Q4_K_M"))
    yield held_out_loss(peers.model_file("135M", "Q4_K_M"))
    yield peak_with_remat(size, peers.model_file(size, "Q4_K_M"))


def prompt(size: str = "1.7B") -> Iterator["Row"]:
    # These import JAX, which must not count in the peer's memory.
    from benchmarks import peers
    from benchmarks.timing import Row, race

    dtype = peer_dtype(peers.THREADS)
    with (
        _Side(_our_prompt, peers.model_file(size, "Q4_K_M")) as ours,
        _Side(_peer_prompt, size, dtype, peers.THREADS) as peer,
    ):
        speed, theirs = (PROMPT_TOKENS / seconds for seconds in race(ours, peer, rounds=3))
    measure = f"{size} prompt, {PROMPT_TOKENS} tokens"
    yield Row(measure, "tokens/s", speed, f"transformers, {dtype}", theirs, ">= 1.3")


def short_steps(size: str = "1.7B") -> Iterator["Row"]:
    from benchmarks import peers
    from benchmarks.timing import Row, race

    path, what = peers.model_file(size, "Q4_K_M"), f"{size} LoRA step, {TOKENS} tokens"
    dtype = peer_dtype(peers.THREADS)
    name, in_float32 = f"PyTorch with PEFT, {dtype}", dtype == "float32"
    with (
        _Side(_our_step, path, TOKENS, "f32", False) as f32,
        _Side(_our_step, path, TOKENS, "integer", False) as integer,
        _Side(_peer_step, size, dtype, peers.THREADS, TOKENS, False) as peer,
    ):
        exact, default, theirs = (TOKENS / seconds for seconds in race(f32, integer, peer, rounds=3))
        yield Row(f"{what}, integer", "tokens/s", default, name, theirs, ">= 2.2" if in_float32 else ">= 1.3")
        yield Row(f"{what}, f32", "tokens/s", exact, name, theirs, ">= 1.25" * in_float32)
        measure = f"{what}, integer, peak memory"
        yield Row(measure, "GB", integer.peak(), name, peer.peak(), "<= 0.3" * in_float32)
        yield Row(measure, "GB", integer.peak(), "f32", f32.peak(), "<= 1")


def long_steps(size: str = "360M", tokens: int = LONG_TOKENS) -> Iterator["Row"]:
    from benchmarks import peers
    from benchmarks.timing import Row, seconds

    dtype, what = peer_dtype(peers.THREADS), f"{size} LoRA step, {tokens:,} tokens, remat"
    name = f"PyTorch with PEFT and gradient checkpointing, {dtype}"
    with (
        _Side(_our_step, peers.model_file(size, "Q4_K_M"), tokens, "integer", True) as ours,
        _Side(_peer_step, size, dtype, peers.THREADS, tokens, True) as peer,
    ):
        ours.warm_up()
        peer.warm_up()
        # A step takes minutes, so the peer takes one, between two of ours.
        before, theirs, after = map(seconds, (ours, peer, ours))
        target = ">= 1.8" if dtype == "float32" else ">= 1.3"
        yield Row(what, "tokens/s", 2 * tokens / (before + after), name, tokens / theirs, target)
        yield Row(f"{what}, peak memory", "GB", ours.peak(), name, peer.peak())


def memory_growth(size: str = "360M", tokens: int = LONG_TOKENS) -> Iterator["Row"]:
    """How far a step raises the memory of a process that holds the weights and the compiled program."""
    from benchmarks import peers
    from benchmarks.timing import Row

    def rise(tokens: int) -> float:
        with _Side(_our_step, peers.model_file(size, "Q4_K_M"), tokens, "integer", True) as ours:
            ours.warm_up()
            resting = ours.peak(restart=True)
            ours()
            return ours.peak() - resting

    measure = f"{size} LoRA step, {2 * tokens:,} tokens, remat, memory beyond the weights"
    yield Row(measure, "GB", rise(2 * tokens), f"{tokens:,} tokens", rise(tokens), "<= 2.1")


def peak_with_remat(name: str, path: Path, tokens: int = 2048) -> "Row":
    from benchmarks.timing import Row

    with _Side(_our_step, path, tokens, "integer", True) as ours:
        ours()
        measure = f"{name} LoRA step, {tokens:,} tokens, remat, peak memory"
        return Row(measure, "GB", ours.peak(), "the limit", 4, "<= 1")
