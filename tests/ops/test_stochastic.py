"""The distributions that the random ops draw from."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tljax as tl

DRAWS = 20_000
SHARES = np.array([0.15, 0.5, 0.05, 0.3])


def frequencies(tokens):
    return np.bincount(np.ravel(tokens), minlength=len(SHARES)) / tokens.size


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, SHARES),
        ({"temp": 0.5}, SHARES**2),
        ({"temp": 1e-30}, [0, 1, 0, 0]),
        ({"temp": -1.0}, [0, 1, 0, 0]),
        ({"top_p": 0.0}, [0, 1, 0, 0]),
        ({"top_p": 0.6}, [0, 0.5, 0, 0.3]),
        ({"top_p": 0.81}, [0.15, 0.5, 0, 0.3]),
        ({"top_p": 0.6, "temp": 0.5}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 0.5, 0, 0.3]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"top_k": 99}, SHARES),
    ],
    ids=str,
)
def test_sample_draws_from_the_kept_tokens(options, weights):
    drawn = frequencies(tl.sample(np.log(np.tile(SHARES, (DRAWS, 1))), **options, key=jax.random.key(0)))
    assert_array_equal(drawn > 0, np.array(weights) > 0)
    assert_allclose(drawn, np.array(weights) / np.sum(weights), atol=0.015)


def test_sample_under_vmap_with_traced_settings_for_each_row():
    logits = np.array([[0, 0, -np.inf, 0]] * 2)
    draw = jax.vmap(lambda key: tl.sample(logits, np.array([0.0, 1.0]), np.array(1.0), key=key), out_axes=1)
    greedy, drawn = np.asarray(draw(jax.random.split(jax.random.key(0), DRAWS)))
    assert_array_equal(frequencies(greedy), [1, 0, 0, 0])
    assert_allclose(frequencies(drawn), [1 / 3, 1 / 3, 0, 1 / 3], rtol=0.04)


def test_sample_sorts_only_what_it_must():
    def traced(**options):
        return str(jax.make_jaxpr(lambda x: tl.sample(x, **options, key=jax.random.key(0)))(SHARES))

    assert "top_k[" not in traced()
    assert "k=2" in traced(top_k=2, top_p=0.5)


def test_dropout_keeps_the_mean_and_follows_its_key():
    keys = jax.numpy.stack([jax.random.key(seed) for seed in (0, 0, 1)])
    first, again, other = np.asarray(jax.vmap(lambda key: tl.dropout(np.ones(DRAWS), 0.2, key=key))(keys))
    assert set(first) == {0, 1.25}
    assert first.mean() == pytest.approx(1, abs=0.02)
    assert_array_equal(first, again)
    assert (first != other).any()


def test_dropout_at_its_limits():
    x = np.array([1.0, np.inf])
    assert_array_equal(tl.dropout(x, 0.5, training=False), x)
    assert_array_equal(tl.dropout(x, 0), x)
    dropped = jax.jit(jax.value_and_grad(lambda x, p: tl.dropout(x, p, key=jax.random.key(0)).sum()))
    value, gradient = dropped(x, 1.0)
    assert (value, gradient.tolist()) == (0, [0, 0])


def test_randn_is_standard_normal():
    draws = np.asarray(tl.randn(DRAWS, key=jax.random.key(0)))
    assert_allclose([draws.mean(), draws.std(), (draws < 1).mean()], [0, 1, 0.8413], atol=0.02)
