"""Values at kinks, ties and extremes, and no NaN where the mathematics has none."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tljax as tl
from tests.ops.case import quick_jit

INF = np.inf
HUGE = [[1e4, -1e4, 0.0], [1e4, 1e4, 1e4]]
MASKED = [[0.5, -INF, 1.0], [-INF, -INF, -INF]]


def value_and_gradient(function, x, dtype=np.float32):
    """The result, and the gradient of its sum."""
    return quick_jit(lambda x: (function(x), jax.grad(lambda x: function(x).sum())(x)))(np.array(x, dtype))


def self_attention(x, mask):
    return tl.attention(*[x[:, None]] * 3, mask)


HARD_POINTS = {
    "softmax": (tl.softmax, HUGE + MASKED),
    "log_softmax": (lambda x: tl.exp(tl.log_softmax(x)), HUGE + MASKED),
    "cross_entropy": (lambda x: tl.cross_entropy(x, np.array([1, 0, 2, -1])), HUGE + MASKED),
    "all labels ignored": (lambda x: tl.cross_entropy(x, np.array([-1, -100])), HUGE),
    "boolean mask": (lambda x: self_attention(x, np.array([[True, False], [False, False]])), HUGE),
    "additive mask": (lambda mask: self_attention(jnp.eye(3), mask), [*MASKED, HUGE[0]]),
    "layer_norm": (tl.layer_norm, [[0.0, 0.0], [3.0, 3.0]]),
    "rms_norm": (tl.rms_norm, [[0.0, 0.0], [3.0, 3.0]]),
    "batch_norm": (lambda x: tl.batch_norm(x, np.zeros(1), np.ones(1), training=True)[0], [[3.0], [3.0]]),
    "base": (lambda x: tl.pow(x[:, None], np.arange(4.0)), [0.0, -2.0]),
    "integer exponent": (lambda x: tl.pow(x[:, None], np.arange(4)), [0.0, -2.0]),
    "base and exponent": (lambda x: tl.pow(x[0], x[1]), [[0.0, 0.0, 0.0], [0.0, 2.0, 3.0]]),
    "sqrt": (tl.sqrt, [0.0, 1.0]),
    "sigmoid": (tl.sigmoid, [1e4, -1e4]),
    "silu": (tl.silu, [1e4, -1e4]),
    "gelu": (tl.gelu, [1e4, -1e4]),
    "TL's gelu": (functools.partial(tl.gelu, exact_grad=False), [1e4, -1e4]),
    "max": (lambda x: tl.exp(tl.max(x, 1)), MASKED),
}


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(jnp.bfloat16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", HARD_POINTS)
def test_two_orders_of_derivatives_are_finite(name, dtype):
    function, point = HARD_POINTS[name]

    def loss(x):
        return jnp.sin(function(x) + 1).sum()

    @quick_jit
    def derivatives(x):
        twice_reverse = jax.grad(lambda x: jax.grad(loss)(x).sum())(x)
        return tl.jvp(loss, [x], [jnp.ones_like(x)]), jax.grad(loss)(x), jax.hessian(loss)(x), twice_reverse

    assert all(np.isfinite(np.asarray(x)).all() for x in jax.tree.leaves(derivatives(np.array(point, dtype))))


EXACT = {
    "relu": (tl.relu, [0, np.nan], [0, np.nan], [0, 0]),
    "abs": (tl.abs, [0, -2], [0, 2], [0, -1]),
    "sqrt": (tl.sqrt, 0, 0, 5e11),
    "rem": (lambda x: tl.rem(x[0], x[1]), [-7, 3], -1, [1, 2]),
    "pow": (lambda x: tl.pow(x[0], x[1]), [[0, 0, 0], [0, 1, 2]], [1, 0, 0], [[0, 1, 0], [0, 0, 0]]),
    "negative base": (lambda x: tl.pow(x[0], x[1]), [-2, 3], -8, [12, np.nan]),
    "clamp": (lambda x: tl.clamp(x, 0, 1), [-1, 0, 1, 2], [0, 0, 1, 1], [0, 1, 1, 0]),
    "clamped_swiglu": (
        lambda x: tl.clamped_swiglu(x[0], x[1], limit=100.0),
        [[-INF, 100, INF], [1, -100, INF]],
        [0, -9900, 10100],
        [[0, -99, 0], [0, 100, 0]],
    ),
    "crossed bounds": (lambda x: tl.clamp(x[0], x[1], x[2]), [0, 2, 1], 1, [0, 0, 1]),
    "where": (lambda x: tl.where(np.array([2, 0]), x, 5), [1, np.nan], [1, 5], [1, 0]),
    "max": (tl.max, [3, 1, 3], 3, [0.5, 0, 0.5]),
    "min": (tl.min, [1, np.nan], np.nan, [0, 1]),
    "softmax": (tl.softmax, [-INF, -INF], [0, 0], [0, 0]),
    "log_softmax": (tl.log_softmax, [-INF, -INF], [-INF, -INF], [0, 0]),
    "no labels": (lambda x: tl.cross_entropy(x, np.array([-1])), [[1, 2]], 0, [[0, 0]]),
    "label too large": (lambda x: tl.cross_entropy(x, 2), [1, 1], np.nan, [0.5, 0.5]),
    "masked query": (lambda x: self_attention(x, np.array([False])), [[1, 2]], [[[0, 0]]], [[0, 0]]),
    "pool tie": (lambda x: tl.max_pool2d(x[None, None], 2)[0, 0], [[0, 1], [1, 1]], [[1]], [[0, 1], [0, 0]]),
    "pool padding": (lambda x: tl.max_pool2d(x[None, None], 3, 1, 1)[0, 0], [[-INF]], [[-INF]], [[1]]),
    "pool NaN": (lambda x: tl.max_pool2d(x[None, None], (1, 2))[0, 0], [[np.nan, 1]], [[np.nan]], [[1, 0]]),
    "tril": (tl.tril, [[1, np.nan]], [[1, 0]], [[1, 0]]),
    "detach": (lambda x: tl.mul(x, tl.detach(x)), 3, 9, 3),
    "get outside": (lambda x: tl.get(x, (jnp.array(0), jnp.array(2))), [[1, 2], [3, 4]], 0, np.zeros((2, 2))),
    "set outside": (lambda x: tl.set(x, jnp.array(-3), 9), [1, 2], [1, 2], [1, 1]),
    "rope outside": (
        lambda x: tl.rope(x, *tl.rope_tables(1, 2), jnp.array(1))[0, 0],
        [[1, 2]],
        np.nan,
        [[np.nan] * 2],
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_documented_edge_values(name):
    function, point, *expected = EXACT[name]
    for actual, wanted in zip(value_and_gradient(function, point), expected, strict=True):
        assert_allclose(actual, np.array(wanted, np.float32), rtol=1e-6, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("function", [tl.silu, tl.gelu, functools.partial(tl.gelu, exact_grad=False)])
def test_gates_saturate(function, dtype):
    value, gradient = value_and_gradient(function, [-INF, -1e4, 1e4, INF], dtype)
    assert_array_equal(value, [0, 0, 1e4, INF])
    assert_array_equal(gradient, [0, 0, 1, 1])


def test_sqrt_has_a_finite_slope_at_zero_in_float16():
    assert value_and_gradient(tl.sqrt, 0, np.float16)[1] == 65504


def test_only_tls_gelu_gradient_is_off_and_by_the_documented_amount():
    x = np.linspace(0, 4, 401)
    true = np.asarray(value_and_gradient(jax.nn.gelu, x)[1])
    assert_allclose(value_and_gradient(tl.gelu, x)[1], true, atol=1e-5)
    error = np.abs(np.asarray(value_and_gradient(lambda x: tl.gelu(x, exact_grad=False), x)[1]) - true)
    assert (error.max(), x[error.argmax()]) == pytest.approx((0.065, 0.88), rel=0.02)


def test_embedding_indices_never_wrap():
    indices = np.array([-1, 2, 2**32 + 1, -(2**32), 0, 0])
    value, gradient = value_and_gradient(lambda w: tl.embedding(w, indices, padding_idx=-1), [[5], [6]])
    assert_array_equal(np.ravel(value), [0, 0, 0, 0, 5, 5])
    assert_array_equal(gradient, [[2], [0]])


def test_indices_beyond_32_bits_stay_out_of_range():
    x, far = np.ones((1, 2)), np.array(2**32)
    assert tl.embedding(x, 2**40).tolist() == [0, 0]
    assert tl.get(x, far) == 0
    assert np.isnan(tl.cross_entropy(x, far[None]))
    assert np.isnan(tl.rope(x, *tl.rope_tables(1, 2), far)).all()


def test_narrow_indices_reach_a_large_table():
    table = np.arange(1.0, 301.0)[:, None]
    assert tl.embedding(table, np.array([127, -1], np.int8)).tolist() == [[128], [0]]


def test_argmax_and_argmin_take_the_first_tie():
    x = np.array([1, 3, 3, 1])
    assert (tl.argmax(x), tl.argmin(x)) == (1, 0)


def test_running_statistics_carry_no_gradient():
    def statistics(x):
        return sum(tl.batch_norm(x, x[0], x[1], training=True)[1:])

    assert_array_equal(value_and_gradient(statistics, [[1], [4]])[1], [[0], [0]])


def test_attention_scale_may_be_traced_and_has_a_gradient():
    x = np.array([[[1.0, 0.5]], [[0.0, 2.0]]], np.float32)
    given = value_and_gradient(lambda scale: tl.attention(x, x, x, scale=scale), 0.3)
    folded_in = value_and_gradient(lambda scale: tl.attention(x * scale, x, x, scale=1), 0.3)
    assert_allclose(given[0], folded_in[0], rtol=1e-5)
    assert_allclose(given[1], folded_in[1], rtol=1e-5)


def test_each_sequence_may_have_its_own_rope_tables():
    x, positions = np.random.default_rng(0).normal(size=(2, 2, 1, 4)), np.array([[0, 1], [3, 4]])

    @quick_jit
    def both(x, positions):
        return tl.rope(x, *tl.rope_tables(positions, 4))[1], tl.rope(x[1], *tl.rope_tables(5, 4), pos=3)

    assert_allclose(*both(x, positions), atol=1e-6)
