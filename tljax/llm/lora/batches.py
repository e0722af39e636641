"""Which examples make up each step, and the few shapes that they are padded to."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tljax.llm.data import Example, Pair
from tljax.llm.data.passages import Match, Text

Item = Example | Pair | Match | Text
Shape = tuple[int, ...]

_MOST_BUCKETS = 3
_MULTIPLE = 16
# A bucket costs a compile, so it has to spare this share of the work.
_LEAST_SAVING = 0.15
# A batch's budget of tokens is this many for each of its rows, so longer examples go in fewer rows.
_TOKENS_PER_ROW = 512


class Batch(NamedTuple):
    """Arrays [rows, bucket + 1], since the last token is only a label, or [rows, 2, bucket + 1] for pairs."""

    tokens: np.ndarray
    mask: np.ndarray

    @property
    def terms(self) -> Any:
        """How many the loss is a mean of: labelled tokens, or pairs."""
        labelled = self.mask[..., 1:]
        return (labelled.any((1, 2)) if labelled.ndim == 3 else labelled).sum()


def sides_of(item: Item) -> tuple[Example | Text, ...]:
    if isinstance(item, Match):
        return item.texts
    return tuple(item) if isinstance(item, Pair) else (item,)


def length_of(item: Item) -> int:
    return max(len(side.tokens) for side in sides_of(item))


def choose_buckets(examples: Sequence[Item], longest: int) -> list[int]:
    """Ascending counts of input tokens, at most `longest`, of which the last fits every example.

    The order of the examples depends on these, so a change here would alter runs that are resumed.
    """
    sizes, counts = np.unique(_sizes(examples, longest), return_counts=True)

    def work(buckets: list[int]) -> int:
        return int(np.take(buckets, np.searchsorted(buckets, sizes)) @ counts)

    buckets = [int(sizes[-1])]
    while len(buckets) < _MOST_BUCKETS:
        finer = min((sorted({*buckets, int(size)}) for size in sizes), key=work)
        if work(finer) > (1 - _LEAST_SAVING) * work(buckets):
            break
        buckets = finer
    return buckets


def refined(buckets: list[int], examples: Sequence[Item], longest: int) -> list[int]:
    """With more buckets, so that padding past 512 tokens never doubles an example. They grow as a log."""
    buckets = list(buckets)
    for size in np.unique(_sizes(examples, longest))[::-1].tolist():
        if buckets[bisect.bisect_left(buckets, size)] > max(2 * size, _TOKENS_PER_ROW):
            bisect.insort(buckets, size)
    return buckets


def hold_out(examples: Sequence[Item], count: int, seed: int) -> tuple[list[Item], list[Item]]:
    """The examples to train on, and `count` others."""
    if count >= len(examples):
        raise ValueError(f"holding out {count:,} of {len(examples):,} examples leaves none to train on")
    order = _random(seed, 0).permutation(len(examples))
    return [examples[i] for i in order[count:]], [examples[i] for i in order[:count]]


def steps_per_epoch(examples: int, per_step: int) -> int:
    return -(-examples // per_step)


def step_order(
    examples: Sequence[Item], buckets: list[int], per_step: int, seed: int, first: int
) -> Iterator[list[Item]]:
    """The examples of every step from `first` on. Each epoch uses all of them once, like lengths together."""
    steps = steps_per_epoch(len(examples), per_step)
    lengths = np.array([_bucket(buckets, example) for example in examples])
    for epoch in itertools.count(first // steps):
        random = _random(seed, 1 + epoch)
        shuffled = random.permutation(len(examples))
        groups = np.array_split(shuffled[np.argsort(lengths[shuffled], kind="stable")], steps)
        for group in random.permutation(steps)[max(first - epoch * steps, 0) :]:
            yield [examples[index] for index in groups[group]]


@dataclass(frozen=True)
class Packing:
    """How a step's examples are split into micro-batches. Each bucket has one shape, and one program."""

    buckets: list[int]
    size: int  # the most examples in a batch
    shards: int = 1  # parts that the devices split a batch into
    are_pairs: bool = False
    budget: int | None = None  # tokens in each part, where memory allows less than the usual

    def padded(self, examples: Sequence[Item]) -> Iterator[Batch]:
        """Batches of `size` short examples, or of fewer long ones."""

        def tier(example: Item) -> int:
            return max(self.bucket(example), self._budget // self._most_rows)

        for length, group in itertools.groupby(sorted(examples, key=tier), tier):
            alike, count = list(group), min(self.shape(length)[0], self.size)
            for start in range(0, len(alike), count):
                yield self._batch(alike[start : start + count])

    def bucket(self, example: Item) -> int:
        return _bucket(self.buckets, example)

    def shape(self, bucket: int) -> Shape:
        parts = -(-self._most_rows // max(self._budget // bucket, 1))
        return -(-self._most_rows // parts) * self.shards, *[2] * self.are_pairs, bucket + 1

    @property
    def _most_rows(self) -> int:
        return -(-self.size // self.shards)

    @property
    def _budget(self) -> int:
        return self.budget or self._most_rows * _TOKENS_PER_ROW

    def _batch(self, examples: Sequence[Item]) -> Batch:
        shape = self.shape(max(map(self.bucket, examples)))
        tokens = np.zeros((shape[0], 1 + self.are_pairs, shape[-1]), np.int32)
        mask = np.zeros(tokens.shape, bool)
        for row, item in enumerate(examples):
            for side, example in enumerate(sides_of(item)):
                part = row, side, slice(len(example.tokens))
                tokens[part], mask[part] = example.tokens, example.mask
        return Batch(tokens.reshape(shape), mask.reshape(shape))


def _sizes(examples: Sequence[Item], longest: int) -> np.ndarray:
    inputs = np.array(list(map(_inputs, examples)))
    return np.minimum(-(-inputs // _MULTIPLE) * _MULTIPLE, longest)


def _bucket(buckets: list[int], example: Item) -> int:
    return buckets[bisect.bisect_left(buckets, _inputs(example))]


def _inputs(example: Item) -> int:
    """An embedding model reads a text's last token too."""
    return length_of(example) - isinstance(example, Example | Pair)


def _random(seed: int, stream: int) -> np.random.RandomState:
    """NumPy never changes this generator's numbers, so a run resumes alike after an update."""
    return np.random.RandomState([seed, stream])
