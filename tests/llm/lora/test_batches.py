import itertools

import numpy as np

from tljax.llm.data import Example
from tljax.llm.lora import batches


def examples_of(lengths):
    return [Example(np.full(length, index), np.ones(length, bool)) for index, length in enumerate(lengths)]


def test_buckets_are_few_and_only_where_they_save_work():
    assert batches.choose_buckets(examples_of(range(100, 130)), 512) == [128]
    assert batches.choose_buckets(examples_of([20] * 50 + [500]), 500) == [32, 500]
    assert len(batches.choose_buckets(examples_of([2**n for n in range(1, 12)]), 2048)) == 3


def test_a_step_is_split_by_a_budget_of_tokens_into_few_shapes():
    lengths = [20] * 5000 + [100] * 500 + list(range(600, 30_000, 700))
    examples = examples_of(lengths)
    buckets = batches.refined(batches.choose_buckets(examples, 32_768), examples, 32_768)
    for devices in (1, 2):
        split = list(batches.Packing(buckets, 4, devices).padded(examples[::-1]))
        assert sum(batch.mask.sum() for batch in split) == sum(lengths)
        assert len({batch.tokens.shape for batch in split}) <= 9
        for batch in split:
            rows, length = batch.tokens[:, 1:].shape
            assert rows == devices or rows * length <= 4 * 512
            assert all(length <= max(2 * own + 32, 512) for own in batch.mask.sum(1) if own)


def test_a_smaller_budget_splits_only_what_exceeds_it_and_loses_no_example():
    examples = examples_of([10] * 8 + [60] * 8 + [200])
    split = list(batches.Packing([16, 64, 208], 8, 2, budget=128).padded(examples))
    assert [batch.tokens.shape for batch in split] == [(8, 17), (4, 65), (4, 65), (2, 209)]
    assert [row for batch in split for row in batch.tokens[batch.mask[:, 0], 0]] == list(range(17))


def test_each_epoch_has_every_example_once_and_can_be_entered_anywhere():
    examples = examples_of([5, 40] * 5)

    def order(first):
        steps = batches.step_order(examples, [16, 48], 4, seed=0, first=first)
        return [[int(example.tokens[0]) for example in step] for step in itertools.islice(steps, 9 - first)]

    whole = order(0)
    assert all(sorted(itertools.chain(*whole[at : at + 3])) == list(range(10)) for at in (0, 3, 6))
    assert whole[:3] != whole[3:6]
    assert all(order(first) == whole[first:] for first in range(9))
