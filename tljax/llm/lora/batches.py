"""Which examples make up each step, and the few shapes that they are padded to."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tljax.llm.data.examples import Example

_MOST_BUCKETS = 3
_MULTIPLE = 16
# A bucket costs a compile, so it has to spare this share of the work.
_LEAST_SAVING = 0.15


class Batch(NamedTuple):
    tokens: np.ndarray  # [rows, bucket + 1], since the last token is only a label
    mask: np.ndarray


def choose_buckets(examples: Sequence[Example], longest: int) -> list[int]:
    """Ascending counts of input tokens, at most `longest`, of which the last fits every example."""
    inputs = np.array([len(example.tokens) - 1 for example in examples])
    sizes, counts = np.unique(np.minimum(-(-inputs // _MULTIPLE) * _MULTIPLE, longest), return_counts=True)

    def work(buckets: list[int]) -> int:
        return int(np.take(buckets, np.searchsorted(buckets, sizes)) @ counts)

    buckets = [int(sizes[-1])]
    while len(buckets) < _MOST_BUCKETS:
        finer = min((sorted({*buckets, int(size)}) for size in sizes), key=work)
        if work(finer) > (1 - _LEAST_SAVING) * work(buckets):
            break
        buckets = finer
    return buckets


def hold_out(examples: Sequence[Example], count: int, seed: int) -> tuple[list[Example], list[Example]]:
    """The examples to train on, and `count` others."""
    if count >= len(examples):
        raise ValueError(f"holding out {count:,} of {len(examples):,} examples leaves none to train on")
    order = _random(seed, 0).permutation(len(examples))
    return [examples[i] for i in order[count:]], [examples[i] for i in order[:count]]


def steps_per_epoch(examples: int, per_step: int) -> int:
    return -(-examples // per_step)


def step_order(
    examples: Sequence[Example], buckets: list[int], per_step: int, seed: int, first: int
) -> Iterator[list[Example]]:
    """The examples of every step from `first` on. Each epoch uses all of them once, like lengths together."""
    steps = steps_per_epoch(len(examples), per_step)
    lengths = np.array([_bucket(buckets, example) for example in examples])
    for epoch in itertools.count(first // steps):
        random = _random(seed, 1 + epoch)
        shuffled = random.permutation(len(examples))
        groups = np.array_split(shuffled[np.argsort(lengths[shuffled], kind="stable")], steps)
        for group in random.permutation(steps)[max(first - epoch * steps, 0) :]:
            yield [examples[index] for index in groups[group]]


def padded(examples: Sequence[Example], buckets: list[int], size: int, devices: int) -> Iterator[Batch]:
    """Batches of `size` examples, with empty rows added so that every device gets as many."""
    for start in range(0, len(examples), size):
        part = examples[start : start + size]
        shape = (size + -size % devices, 1 + max(_bucket(buckets, example) for example in part))
        batch = Batch(np.zeros(shape, np.int32), np.zeros(shape, bool))
        for row, (tokens, mask) in enumerate(part):
            batch.tokens[row, : len(tokens)], batch.mask[row, : len(mask)] = tokens, mask
        yield batch


def _bucket(buckets: list[int], example: Example) -> int:
    return buckets[bisect.bisect_left(buckets, len(example.tokens) - 1)]


def _random(seed: int, stream: int) -> np.random.RandomState:
    """NumPy never changes this generator's numbers, so a run resumes alike after an update."""
    return np.random.RandomState([seed, stream])
