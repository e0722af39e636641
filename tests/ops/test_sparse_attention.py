"""Sparse attention over several pieces of queries, its indexer's choice, and the hash of n-grams."""

import functools
import operator

import jax
import numpy as np
import pytest

import tljax as tl
from tests.ops.case import quick_jit
from tljax.ops import chosen_attention
from tljax.ops.hashing import hashed

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def test_pieces_of_queries_give_masked_attention_in_both_passes(monkeypatch):
    monkeypatch.setattr(chosen_attention, "_PIECE", 500)
    q, k, v, g = normal(2, 23, 4, 8), normal(2, 11, 2, 8), normal(2, 11, 2, 3), normal(2, 23, 4, 3)
    indices = RANDOM.permuted(np.tile(np.arange(-3, 13), (2, 23, 1)), axis=-1)[..., :5]
    indices[0, 4] = -1
    mask = (indices[..., None] == np.arange(11)).any(-2)[:, None]

    def both_passes(function, last):
        out, pull_back = jax.vjp(lambda *heads: function(*heads, last), q, k, v)
        return out, *pull_back(g)

    ours, expected = quick_jit(
        lambda: (both_passes(tl.sparse_attention, indices), both_passes(tl.attention, mask))
    )()
    np.testing.assert_array_equal(ours[0][0, 4], 0)
    for got, wanted in zip(ours, expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize("last", [(302, 40), (303, 40)], ids=["all keys chosen", "one block left out"])
def test_a_cache_is_read_in_order_only_while_every_key_is_chosen(last):
    q, k, v = normal(2, 3, 8, 2), normal(2, 310, 2, 2), normal(2, 310, 2, 2)
    positions = np.int32([[0, last[0], 7], [last[1], 1, -1]])
    ours, expected = _in_cache_and_alone(q, k, v, normal(2, 3, 2, 4), normal(2, 77, 4), positions)
    np.testing.assert_allclose(ours, expected, atol=1e-5)


@quick_jit
def _in_cache_and_alone(q, k, v, queries, blocks, positions):
    seen = chosen_attention.chosen_keys(queries, blocks, positions, 4, 300)
    return chosen_attention.attend_to(q, k, v, seen, 1.0, None, positions), tl.sparse_attention(
        q, k, v, seen, 1.0
    )


def test_indices_that_do_not_match_the_queries_are_refused():
    with pytest.raises(ValueError, match=r"indices must be \[..., queries, any\]"):
        tl.sparse_attention(*[normal(3, 1, 2)] * 3, np.zeros((2, 1), np.int32))


def test_a_token_sees_its_best_whole_blocks_and_the_unfinished_one(monkeypatch):
    monkeypatch.setattr(chosen_attention, "_PIECE", 500)
    queries, blocks, positions = normal(32, 16, 4), normal(10, 4), np.arange(-1, 31, dtype=np.int32)
    seen = quick_jit(lambda *arrays: chosen_attention.chosen_keys(*arrays, 3, 6))(queries, blocks, positions)
    for query, position, keys in zip(queries, positions, np.asarray(seen), strict=True):
        whole = (position + 1) // 3
        best = np.argsort(-np.maximum(query @ blocks[:whole].T, 0).sum(0))[:2]
        expected = [key for key in range(position + 1) if key // 3 in best or key >= 3 * whole]
        assert sorted(keys[keys >= 0]) == expected


@pytest.mark.parametrize(
    ("multipliers", "sizes"),
    [
        ((23703573157769, 20109073645365, 8052911324071), (20000003, 20000171)),  # Qwen3.8-Flash-Next's
        ((2**64 - 1, 2**63 + 2**32 - 1, 1), (1, 7, 2**31 - 1)),
    ],
)
def test_the_hash_is_that_of_64_bit_integers(multipliers, sizes):
    ids = np.concatenate([RANDOM.integers(0, most, (3, 200)) for most in (248320, 2**31)], 1).astype(np.int32)
    ids[:, :2] = 0, 2**31 - 1
    products = [[i * m % 2**64 for i, m in zip(run, multipliers, strict=True)] for run in ids.T.tolist()]
    expected = [[functools.reduce(operator.xor, own) % size for size in sizes] for own in products]
    np.testing.assert_array_equal(quick_jit(lambda ids: hashed(ids, multipliers, sizes))(ids), expected)
