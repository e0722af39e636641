import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tljax import ffi

A = np.array([[1.0, 2.0], [3.0, 4.0]], np.float32)


def test_repr_shows_values_shape_and_grad_state():
    w = ffi.Handle([1, 2], requires_grad=True)
    assert repr(w) == "Handle([1., 2.], shape=(2,), f32, leaf)"
    assert repr(-w) == "Handle([-1., -2.], shape=(2,), f32, requires grad)"
    w.backward()
    assert repr(w).endswith("leaf with grad)")
    assert repr(ffi.Handle([2**40])) == "Handle([1099511627776], shape=(1,), i64, no grad)"
    assert ffi.jit(repr)(w) == "Handle(traced, shape=(2,), f32, leaf with grad)"
    assert len(repr(ffi.Handle(np.zeros((500, 500))))) < 500
    ffi.tl_cuda_free(w)
    assert repr(w) == "Handle(freed)"


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "mod", "pow", "matmul"])
def test_operators_match_numpy_on_either_side_and_stay_on_the_tape(name):
    binary, handle = getattr(operator, name), ffi.Handle(A, requires_grad=True)
    others = [A.T, jnp.asarray(A.T), ffi.Handle(A.T)] + ([] if name == "matmul" else [3, 0.5, np.float32(2)])
    for other in others:
        plain = np.asarray(other, np.float32)
        for result, expected in (
            (binary(handle, other), binary(A, plain)),
            (binary(other, handle), binary(plain, A)),
        ):
            assert result.requires_grad
            np.testing.assert_allclose(result, expected, rtol=1e-6)
    assert getattr(operator, f"i{name}")(handle, A.T) is handle
    np.testing.assert_allclose(handle, binary(A, A.T), rtol=1e-6)


def test_an_in_place_operator_on_a_leaf_clears_its_gradient_and_keeps_it_a_leaf():
    w = ffi.Handle([4.0], requires_grad=True)
    for expected in (2, 1):
        (w * w).backward()
        w -= 0.25 * w.grad
        assert (float(w), w.grad, w.requires_grad) == (expected, None, True)


def test_an_in_place_operator_on_anything_else_is_recorded():
    w, total = ffi.Handle([4.0], requires_grad=True), ffi.Handle([0.0])
    total += w
    total *= w
    total.backward()
    assert float(w.grad) == 8


def test_operators_raise_and_leave_the_handle_alone():
    w = ffi.Handle([1.0, 2.0])
    with pytest.raises(ValueError, match="do not broadcast"):
        w + ffi.Handle([1.0, 2.0, 3.0])
    with pytest.raises(ValueError, match="cannot change shape"):
        w += A
    with pytest.raises(TypeError):
        w + None
    with pytest.raises(ValueError, match="one element"):
        float(w)
    assert w.numpy().tolist() == [1, 2]


def test_conversion_to_and_from_numpy_and_jax():
    array = jnp.asarray(A)
    assert ffi.Handle(array).jax() is array
    assert isinstance(jnp.asarray(ffi.Handle(A)), jax.Array)
    for data, dtype in (
        ([1.5], "float32"),
        ([True], "float32"),
        (jnp.array([1]), "int64"),
        (np.uint8([1]), "uint8"),
    ):
        handle = ffi.Handle(data)
        assert handle.dtype == handle.numpy().dtype == handle.jax().dtype == dtype
