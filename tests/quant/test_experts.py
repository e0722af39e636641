import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tljax as tl
from tests.quant.reference import normal, relative_error

KERNELS = pytest.mark.parametrize("kernel", ["native", "xla"])
COUNT, N, K = 5, 40, 256


@functools.cache
def stack(type="Q4_0", seed=0):
    return tl.quantize(normal(COUNT, N, K, seed=seed), type)


def choices(*shape):
    """With some outside the stack, and some chosen twice."""
    return np.random.default_rng(1).integers(-1, COUNT + 1, shape)


def gathered(q, chosen):
    dense = np.concatenate([np.float64(tl.dequantize(q)), np.zeros((1, N, K))])
    return dense[chosen]


@KERNELS
@pytest.mark.parametrize(("type", "rows"), [("Q4_0", (1,)), ("Q6_K", (3, 110)), ("F16", ())])
def test_both_passes_equal_the_products_with_the_chosen_matrices(kernel, type, rows):
    x, chosen, g = normal(*rows, K), choices(*rows, 3), normal(*rows, 3, N)
    out, pull_back = jax.vjp(lambda x: tl.qmatmul(x, stack(type), kernel=kernel, experts=chosen), x)
    matrices = gathered(stack(type), chosen)
    assert relative_error(out, np.einsum("...k,...unk->...un", x, matrices)) < 1e-5
    assert relative_error(pull_back(g)[0], np.einsum("...un,...unk->...k", g, matrices)) < 1e-5


def test_the_integer_gradient_is_close():
    x, chosen, g = normal(30, K), choices(30, 3), normal(30, 3, N)
    pull_back = jax.vjp(lambda x: tl.qmatmul(x, stack(), "integer", experts=chosen), x)[1]
    assert relative_error(pull_back(g)[0], np.einsum("mun,munk->mk", g, gathered(stack(), chosen))) < 1e-3


@pytest.mark.parametrize("rows", [1, 70])
def test_int8_rounds_as_it_does_for_one_matrix(rows):
    x, chosen = normal(rows, K), choices(rows, 4) % COUNT
    each = np.asarray(jax.vmap(lambda q: tl.qmatmul(x, q, "int8"))(stack()))
    expected = each[chosen, np.arange(rows)[:, None]]
    assert relative_error(tl.qmatmul(x, stack(), "int8", experts=chosen), expected) < 1e-5


@KERNELS
def test_experts_that_are_not_chosen_are_not_read(kernel):
    weights = np.where(np.arange(COUNT)[:, None, None] == 2, normal(COUNT, N, K), np.nan).astype(np.float32)
    q = tl.QTensor.from_bytes(weights.tobytes(), "F32", weights.shape)
    gradient = jax.grad(lambda x: jnp.sum(tl.qmatmul(x, q, kernel=kernel, experts=np.full((4, 1), 2)) ** 2))
    assert np.isfinite(gradient(normal(4, K))).all()


def test_no_expert_is_copied():
    q, x = tl.QTensor.abstract("Q4_K", (64, 512, 1024)), normal(8, 1024)
    gradient = jax.jit(jax.grad(lambda x, q: jnp.sum(tl.qmatmul(x, q, experts=choices(8, 2)) ** 2)))
    assert gradient.lower(x, q).compile().memory_analysis().temp_size_in_bytes < q.nbytes / 64


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (0, 0, 0)])
def test_vmap_over_rows_choices_and_stacks(axes):
    def gradient(x, chosen, q):
        return jax.grad(lambda x: jnp.sum(tl.qmatmul(x, q, experts=chosen) ** 2))(x)

    pairs = (
        normal(2, 4, K),
        choices(2, 4, 3),
        jax.tree.map(lambda *data: jnp.stack(data), stack(), stack(seed=1)),
    )

    def row(index, mapped_too):
        return [
            jax.tree.map(lambda x, axis=axis: x[0] if axis is None else x[index] if mapped_too else x, pair)
            for pair, axis in zip(pairs, axes, strict=True)
        ]

    expected = np.stack([gradient(*row(index, True)) for index in range(2)])
    assert relative_error(jax.vmap(gradient, axes)(*row(0, False)), expected) < 1e-5


def test_the_hessian_is_that_of_the_dense_product():
    chosen = np.array([3, 1])
    hessian = jax.hessian(lambda x: jnp.sum(tl.qmatmul(x, stack(), experts=chosen) ** 2) / 2)(normal(K))
    rows = gathered(stack(), chosen).reshape(-1, K)
    assert relative_error(hessian, rows.T @ rows) < 1e-5


def test_it_lowers_for_cuda():
    gradient = jax.jit(
        jax.grad(lambda x, q: jnp.sum(tl.qmatmul(x, q, kernel="xla", experts=choices(4, 2)) ** 2))
    )
    text = gradient.trace(normal(4, K), stack()).lower(lowering_platforms=("cuda",)).as_text()
    assert "dot_general" in text and "tljax_" not in text


def test_a_stack_s_bytes_round_trip():
    again = tl.QTensor.from_bytes(stack().to_bytes(), "Q4_0", (COUNT, N, K))
    np.testing.assert_array_equal(again.data, stack().data)
    np.testing.assert_array_equal(
        stack().to_bytes()[3], tl.quantize(normal(COUNT, N, K, seed=0)[3], "Q4_0").to_bytes()
    )


@pytest.mark.parametrize(
    ("q", "chosen", "message"),
    [
        (tl.QTensor.abstract("F16", (N, K)), choices(4, 2), "chooses from a stack"),
        (tl.QTensor.abstract("F16", (COUNT, N, K)), choices(3, 2), r"experts must be \[..., used\]"),
        (tl.QTensor.abstract("F16", (COUNT, N, K)), normal(4, 2), "must be integers"),
    ],
)
def test_bad_choices_are_named(q, chosen, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(lambda q: tl.qmatmul(normal(4, K), q, experts=chosen), q)
