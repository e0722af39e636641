"""An order in which to read many continuations, so that what they have in common is read once.

One sequence reads a prefix that several contexts share, such as few-shot examples. A batch starts from
copies of it. Each of its rows reads the rest of one context, and then that context's continuations in turn.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tljax.llm.text.template import shared_length

Ids = tuple[int, ...]

BATCH_SIZES = (1, 4, 16)  # Each is compiled.
_BATCH_TOKENS = 16_384  # A batch of long contexts has fewer rows, so that its KV cache stays small.
# A prefix of its own brings a chunk and a batch that are partly empty, which cost as much as these tokens.
_PREFIX_COST = 128


class Row(NamedTuple):
    context: Ids
    continuations: Sequence[Ids]  # the longest first

    @property
    def length(self) -> int:
        """The most tokens that it holds. A continuation's last token is scored, but not read."""
        return len(self.context) + len(self.continuations[0]) - 1

    @property
    def most_in_batch(self) -> int:
        return max(size for size in BATCH_SIZES if size == 1 or size * self.length <= _BATCH_TOKENS)


class Batch(NamedTuple):
    prefix: Ids  # It leaves each row a token of its context, whose features score the continuations.
    rows: Sequence[Row]


def plans(continuations: Mapping[Ids, Iterable[Ids]]) -> Iterator[list[Batch]]:
    """From each context's continuations, a list of batches for each size of cache, sorted by prefix."""
    rows = [Row(context, sorted(own, key=len, reverse=True)) for context, own in continuations.items()]
    for size in BATCH_SIZES:
        if alike := [row for row in rows if row.most_in_batch == size]:
            yield sorted(_batches(alike, size), key=lambda batch: batch.prefix)


def _batches(rows: list[Row], size: int) -> Iterator[Batch]:
    single = []
    for row in rows:
        if sum(len(own) > 1 for own in row.continuations) > size:  # These fill a batch by themselves.
            yield Batch(row.context[:-1], [Row(row.context, row.continuations[i::size]) for i in range(size)])
        else:
            single.append(row)
    for group in _groups(sorted(single)):
        prefix = group[0].context[: _shared(group[0], group[-1])]
        group.sort(key=lambda row: len(row.context))
        yield from (Batch(prefix, group[at : at + size]) for at in range(0, len(group), size))


def _groups(rows: list[Row]) -> list[list[Row]]:
    """Of sorted rows, the runs whose prefixes spare the most tokens, and then the remaining rows.

    Neighbours are joined from the longest shared prefix down, which climbs the rows' prefix tree.
    """
    shared = list(itertools.starmap(_shared, itertools.pairwise(rows)))
    firsts, lasts = list(range(len(rows))), list(range(len(rows)))  # of the part that ends or starts here
    best: dict[int, tuple[int, list[range]]] = dict.fromkeys(firsts, (0, []))
    for at in sorted(range(len(shared)), key=lambda at: -shared[at]):
        first, last = firsts[at], lasts[at + 1]
        firsts[last], lasts[first] = first, last
        left, right = best[first], best.pop(at + 1)
        together = (last - first) * shared[at] - _PREFIX_COST, [range(first, last + 1)]
        best[first] = max((left[0] + right[0], left[1] + right[1]), together, key=lambda own: own[0])
    runs = best[0][1] if rows else []
    others = sorted(set(range(len(rows))).difference(*runs))
    return [[rows[at] for at in places] for places in (*runs, others) if places]


def _shared(first: Row, second: Row) -> int:
    return shared_length(first.context[:-1], second.context[:-1])
