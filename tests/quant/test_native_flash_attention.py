import functools

import jax
import numpy as np
import pytest

from tests.quant.reference import normal, relative_error
from tljax.native import attention as kernels
from tljax.native import library

PLAIN = {"causal": True, "scale": 0.2, "window": 0, "softcap": None}


@functools.partial(jax.jit, static_argnames=tuple(PLAIN))
def both_passes(q, k, v, sinks, g, **how):
    assert library.available()
    out, lse = kernels.attention(q, k, v, sinks, **how)
    return out, lse, *kernels.attention_backward(q, k, v, out, lse, g, **how)


def operands(queries, keys, heads, groups, dim, dim_v, batch=2):
    shapes = (
        (queries, heads, dim),
        (keys, groups, dim),
        (keys, groups, dim_v),
        (heads,),
        (queries, heads, dim_v),
    )
    q, k, v, sinks, g = (normal(batch, *shape, seed=seed) for seed, shape in enumerate(shapes))
    sinks[:, ::2] = -np.inf
    return [2 * q, k, v, 3 * sinks, g]


def in_float64(q, k, v, sinks, g, causal, scale, window, softcap):
    groups, each = k.shape[2], q.shape[2] // k.shape[2]
    q, k, v, g = (np.float64(x).swapaxes(1, 2) for x in (q, k.repeat(each, 2), v.repeat(each, 2), g))
    scores, slopes = q @ k.swapaxes(2, 3) * scale, scale
    if softcap:
        scores, slopes = np.tanh(scores / softcap) * softcap, scale / np.cosh(scores / softcap) ** 2
    back = np.subtract.outer(np.arange(q.shape[2]), np.arange(k.shape[2]))
    visible = ((back >= 0) | (not causal)) & (abs(back) < (window or np.inf))
    terms = np.where(visible, np.exp(scores), 0)
    totals = terms.sum(-1) + np.exp(np.float64(sinks))[..., None]
    p = terms / np.where(totals, totals, 1)[..., None]
    by_weight = g @ v.swapaxes(2, 3)
    d = p * (by_weight - (p * by_weight).sum(-1, keepdims=True)) * slopes
    dk, dv = (
        x.reshape(len(x), groups, each, *x.shape[2:]).sum(2)
        for x in (d.swapaxes(2, 3) @ q, p.swapaxes(2, 3) @ g)
    )
    out, dq, dk, dv = (x.swapaxes(1, 2) for x in (p @ v, d @ k, dk, dv))
    with np.errstate(divide="ignore"):
        return out, np.log(totals), dq, dk, dv


CASES = [
    ((200, 200, 6, 2, 64, 64), {}),
    ((130, 130, 2, 2, 16, 16), {"window": 70, "softcap": 1.5}),
    ((600, 600, 2, 1, 8, 8), {"window": 129}),
    ((70, 333, 7, 1, 5, 37), {"causal": False, "scale": -0.3}),
    ((333, 70, 3, 3, 37, 5), {"softcap": 1e4}),
    ((300, 90, 4, 2, 80, 24), {"causal": False, "window": 66}),
    ((90, 300, 2, 1, 24, 80), {"causal": False, "window": 2, "softcap": 30.0}),
    ((3, 65, 130, 1, 1, 1), {"window": 2**62}),
    ((1, 9, 2, 2, 256, 256), {"causal": False, "scale": 1 / 16}),
]


@pytest.mark.parametrize(("sizes", "how"), CASES)
def test_both_passes_match_float64(sizes, how):
    arrays, how = operands(*sizes), PLAIN | how
    (out, lse, *gradients), (exact_out, exact_lse, *exact) = (
        f(*arrays, **how) for f in (both_passes, in_float64)
    )
    np.testing.assert_allclose(lse, exact_lse, rtol=1e-5, atol=1e-5)
    for got, expected in zip((out, *gradients), (exact_out, *exact), strict=True):
        assert relative_error(got, expected) < 3e-6
        np.testing.assert_allclose(got, expected, atol=1e-5 * abs(expected).max())


def test_the_float64_gradients_match_finite_differences():
    arrays, how = [np.float64(x) for x in operands(9, 7, 4, 2, 3, 5)], PLAIN | {"window": 3, "softcap": 1.5}
    for i, gradient in enumerate(in_float64(*arrays, **how)[2:]):
        step = 1e-6 * np.float64(normal(*gradient.shape))
        up, down = (in_float64(*arrays[:i], arrays[i] + s, *arrays[i + 1 :], **how)[0] for s in (step, -step))
        assert np.vdot(up - down, arrays[4]) == pytest.approx(2 * np.vdot(gradient, step), rel=1e-6)


@pytest.mark.parametrize(("keys", "window"), [(0, 0), (2, 3)])
def test_a_query_that_sees_nothing_gives_zeros(keys, window):
    arrays = operands(80, keys, 2, 1, 8, 8)
    out, lse, dq, dk, dv = map(np.asarray, both_passes(*arrays, **PLAIN | {"window": window}))
    assert not out[:, 4:].any() and not dq[:, 4:].any() and np.isfinite([dk, dv]).all()
    np.testing.assert_array_equal(lse[..., -1], arrays[3])


def test_scores_far_from_zero_do_not_overflow():
    q, k, v, sinks, g = operands(100, 100, 2, 1, 8, 8)
    sinks[:], k[..., 0], q[..., 0] = -np.inf, 1, 0
    expected = in_float64(q, k, v, sinks, g, **PLAIN)
    q[:, ::2, :, 0], q[:, 1::2, :, 0] = 1000, -1000  # This moves all of a query's scores alike.
    got = both_passes(q, k, v, sinks, g, **PLAIN)
    assert relative_error(got[0], expected[0]) < 1e-4 and relative_error(got[4], expected[4]) < 1e-4


@pytest.mark.parametrize("operand", range(5))
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_nan_spreads_within_its_own_sequence(operand, softcap):
    arrays = operands(100, 100, 2, 1, 8, 8)
    arrays[operand].reshape(2, -1)[0, 0] = np.nan
    out, _, dq, dk, dv = map(np.asarray, both_passes(*arrays, **PLAIN | {"softcap": softcap}))
    assert np.isnan(out[0, 0, 0, 0]) == (operand < 4) and np.isnan([dq[0, 0, 0], dk[0, 0, 0]]).all()
    assert all(np.isfinite(x[1]).all() for x in (out, dq, dk, dv))


def test_neither_the_batch_nor_padding_changes_a_bit():
    q, k, v, sinks, g = operands(400, 400, 3, 1, 8, 8, batch=12)
    g[:, 150:] = 0
    out, _, *gradients = map(np.asarray, both_passes(q, k, v, sinks, g, **PLAIN))
    alone, _, *short = both_passes(q[5, :150], k[5, :150], v[5, :150], sinks[5], g[5, :150], **PLAIN)
    for padded, expected in zip((out, *gradients), (alone, *short), strict=True):
        np.testing.assert_array_equal(padded[5, :150], expected)
    assert not any(x[:, 150:].any() for x in gradients)


@pytest.mark.parametrize("operand", range(5))
def test_operands_that_do_not_fit_are_refused(operand):
    arrays = operands(4, 4, 4, 2, 8, 8)
    arrays[operand] = arrays[operand][:1]
    with pytest.raises(Exception, match="do not fit"):
        jax.block_until_ready(both_passes(*arrays, **PLAIN))
