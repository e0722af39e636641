"""Products in bfloat16 and float16."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tljax as tl
from tests.quant.reference import normal, random_weight, relative_error
from tljax.ops.half import half_linear
from tljax.ops.linear import through_experts
from tljax.ops.low_rank import add_experts_low_rank
from tljax.ops.precision import MODES
from tljax.quant.kernels import xla

# Rounding both operands costs about this much.
LIMITS = {"bf16": 4e-3, "f16": 4e-4}
both_modes = pytest.mark.parametrize("mode", LIMITS)


def both_passes(function, g, *arguments):
    def run(g, *arguments):
        y, pull_back = jax.vjp(function, *arguments)
        return y, *pull_back(g)

    return jax.jit(run)(g, *arguments)


def spread(rows):
    """A size for each row, from far below float16's range to far above it."""
    return np.logspace(-20, 20, rows, dtype=np.float32)[:, None]


@both_modes
@pytest.mark.parametrize("rows", [3, 20])
def test_rows_of_any_size_keep_their_digits(mode, rows):
    (q, w), x, g, sizes = random_weight("Q4_K", 75, 256), normal(rows, 256), normal(rows, 75), spread(rows)
    y, gradient = both_passes(lambda x: tl.qmatmul(x, q, mode), g * sizes, x * sizes)
    assert y.dtype == gradient.dtype == np.float32
    assert LIMITS[mode] / 10 < relative_error(y / sizes, x @ w.T) < LIMITS[mode]
    assert LIMITS[mode] / 10 < relative_error(gradient / sizes, g @ w) < LIMITS[mode]


@both_modes
def test_many_rows_are_the_product_of_the_rounded_operands(mode):
    (q, w), x = random_weight("Q6_K", 40, 256), normal(9, 256)
    x16, w16 = (np.float64(array.astype(MODES[mode].half)) for array in (x, w))
    assert relative_error(tl.qmatmul(x, q, mode), x16 @ w16.T) < 1e-6


def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other():
    (q, w), x = random_weight("Q8_0", 16, 32), normal(9, 32)
    x[0, 0], x[1, 0], x[2] = np.inf, np.nan, 0
    y = np.asarray(tl.qmatmul(x, q, "f16"))
    assert not np.isfinite(y[:2]).any() and not y[2].any()
    assert relative_error(y[3:], x[3:] @ w.T) < LIMITS["f16"]


@pytest.mark.parametrize(("mode", "limit"), [("f32", 1e-6), ("f16", LIMITS["f16"])])
@pytest.mark.parametrize("slab_rows", [48, 140])
def test_slabs_that_overlap(mode, limit, slab_rows):
    (q, w), x, g = random_weight("Q8_0", 275, 32), normal(9, 32), normal(9, 275)
    kernel, how = xla.Decoding(slab=32 * slab_rows, half_slab=32 * slab_rows), MODES[mode]
    (y,), gradient = jax.jit(
        lambda tiles: (kernel.forward(x, [tiles], [q.spec], how), kernel.backward(g, tiles, q.spec, how))
    )(q.data)
    assert relative_error(y, x @ w.T) < limit
    assert relative_error(gradient, g @ w) < limit


@both_modes
@pytest.mark.parametrize(("rows", "n"), [(40, 8), (8, 40)])
def test_a_dense_product_and_its_gradients(mode, rows, n):
    x, w, g, sizes = normal(rows, 24), normal(n, 24, seed=2), normal(rows, n, seed=3), spread(rows) ** 0.5
    got = both_passes(lambda x, w: half_linear(x, w, MODES[mode].half), g / sizes, x * sizes, w)
    assert relative_error(got[0] / sizes, x @ w.T) < LIMITS[mode]
    assert relative_error(got[1] * sizes, g @ w) < LIMITS[mode]
    assert relative_error(got[2], g.T @ x) < LIMITS[mode]


def test_second_derivatives_and_forward_mode_in_float16():
    (q, w), x, a = random_weight("Q8_0", 32, 32, scale=1e-3), normal(9, 32), normal(2, 32, seed=2) / 8

    def derivatives(packed, dense):
        def loss(a):
            return 1e-9 * jnp.sin(packed(dense(dense(x, a), a.T))).sum()

        return jax.jit(lambda a: (jax.hessian(loss)(a), tl.jvp(jax.grad(loss), (a,), (a,))[1]))(a)

    got = derivatives(lambda x: tl.qmatmul(x, q, "f16"), lambda x, w: half_linear(x, w, jnp.float16))
    expected = derivatives(lambda x: x @ np.float32(w.T), lambda x, w: x @ w.T)
    for ours, theirs in zip(got, expected, strict=True):
        assert relative_error(ours, np.float64(theirs)) < 2e-3


@both_modes
def test_experts_keep_the_digits_of_rows_of_any_size(mode):
    q, chosen = tl.quantize(normal(5, 24, 32), "Q8_0"), np.random.default_rng(0).integers(-1, 6, (40, 2))
    matrices = np.concatenate([np.float64(tl.dequantize(q)), np.zeros((1, 24, 32))])[chosen]
    x, g, sizes = normal(40, 32), normal(40, 2, 24), spread(40)
    y, gradient = both_passes(lambda x: tl.qmatmul(x, q, mode, experts=chosen), g * sizes[:, None], x * sizes)
    assert relative_error(y / sizes[:, None], np.einsum("mk,munk->mun", x, matrices)) < LIMITS[mode]
    assert relative_error(gradient / sizes, np.einsum("mun,munk->mk", g, matrices)) < LIMITS[mode]


@pytest.mark.parametrize(
    ("mode", "rows", "rank", "limit"), [("f32", 2, 4, 1e-6), ("f32", 30, 4, 1e-6), ("f16", 30, 110, 1e-3)]
)
def test_the_experts_adapters_equal_each_token_s_own(mode, rows, rank, limit):
    chosen, half = np.random.default_rng(0).integers(-1, 6, (rows, 2)), MODES[mode].half
    operands, g = (normal(rows, 16), normal(5, rank, 16), normal(5, 8, rank)), normal(rows, 2, 8)

    def gathered(x, a, b):
        a, b = (jnp.concatenate([stack, stack[:1] * 0])[chosen] for stack in (a, b))
        return g + 3 * jnp.einsum("mk,murk,munr->mun", x, a, b)

    got = both_passes(lambda x, a, b: add_experts_low_rank(g, x, a, b, 3, chosen, half), g, *operands)
    for ours, theirs in zip(got, both_passes(gathered, g, *operands), strict=True):
        assert relative_error(ours, np.float64(theirs)) < limit


def test_every_token_may_choose_one_expert():
    x, w = normal(70, 16), normal(3, 8, 16)
    y = jax.jit(through_experts)(x, [w], np.full((70, 1), 2))
    assert relative_error(y[:, 0], x @ w[2].T) < 1e-6
