"""A handle's reductions and indexing, beside NumPy and jax.grad."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tljax import ffi

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
USES = {
    "sum": lambda x: x.sum(),
    "sum of axes": lambda x: x.sum((0, 2), keepdims=True),
    "mean": lambda x: x.mean(-1),
    "T": lambda x: x.T,
    "element": lambda x: x[1, -1, 2],
    "slices": lambda x: x[..., None, ::-2],
    "repeated rows": lambda x: x[:, np.array([2, 2, 0]), 1],
    "mask": lambda x: x[X > 17],
}


@pytest.mark.parametrize("name", USES)
def test_values_and_gradients(name):
    x, use = ffi.Handle(X, requires_grad=True), USES[name]
    np.testing.assert_array_equal(use(x).numpy(), np.atleast_1d(use(X)), strict=True)
    (use(x) ** 2).sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), jax.grad(lambda x: (use(x) ** 2).sum())(jnp.asarray(X)), 1e-6)


def test_a_handle_as_an_index_also_in_a_compiled_step():
    x, rows = ffi.Handle([[1, 2], [2**40, 4]]), ffi.Handle([1, 0])
    for pick in (lambda x, rows: x[rows, 0], ffi.jit(lambda x, rows: x[rows, 0])):
        assert pick(x, rows).numpy().tolist() == [2**40, 1]


def test_an_index_out_of_range_raises_and_so_ends_a_loop():
    assert [row.sum().item() for row in ffi.Handle([[1, 2], [3, 4]])] == [3, 7]
    with pytest.raises(IndexError, match="out of bounds"):
        ffi.Handle(X)[0, [1, 3]]


def test_numbers():
    assert f"{ffi.Handle([2 / 3]):.3f} {ffi.Handle([2**60 + 1]):d}" == f"0.667 {2**60 + 1}"
    assert f"{ffi.Handle(X)}" == str(ffi.Handle(X))
    with pytest.raises(ValueError, match="one element"):
        ffi.Handle(X).item()


NUMPY_CALLS = {
    "sum": lambda x: np.sum(x),
    "sum with options": lambda x: np.sum(x, 1, np.float64, keepdims=True, where=X > 3),
    "mean": lambda x: np.mean(a=x, axis=(0, 2)),
    "mean into an array": lambda x: np.mean(x, 0, out=np.empty((3, 4), np.float32)),
    "max": np.max,
    "std": np.std,
    "argmax": np.argmax,
    "reshape": lambda x: np.reshape(x, (6, 4)),
    "transpose": np.transpose,
    "concatenate": lambda x: np.concatenate([x, X, x]),
    "norm": np.linalg.norm,
    "exp": np.exp,
}


@pytest.mark.parametrize("name", NUMPY_CALLS)
def test_numpys_functions_see_the_values(name):
    got, expected = NUMPY_CALLS[name](ffi.Handle(X, requires_grad=True)), NUMPY_CALLS[name](X)
    assert type(got) is type(expected)
    np.testing.assert_array_equal(got, expected, strict=True)


def test_numpy_reads_a_traced_handles_shape_and_cannot_write_to_a_handle():
    assert ffi.jit(lambda x: x * np.shape(x)[0])(ffi.Handle([1.0, 2.0])).numpy().tolist() == [2, 4]
    with pytest.raises(ValueError, match="read-only"):
        np.copyto(ffi.Handle([1, 2]), 0)
