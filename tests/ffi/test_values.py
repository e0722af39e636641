import array
import ctypes

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tljax import ffi

BIG = 2**40 + 1
MATRIX = np.array([[BIG, BIG + 1], [-BIG, 3]])


@pytest.mark.parametrize(
    "data",
    [
        (1, 2),
        range(1, 9),
        [[1], [2]],
        np.array([1.0, 9.0, 2.0])[::2],
        jnp.array([1, 2], jnp.bfloat16),
        array.array("f", [1, 2]),
        (ctypes.c_float * 2)(1, 2),
        np.array([1, 2], np.float32).tobytes(),
    ],
    ids=lambda data: type(data).__name__,
)
def test_a_data_pointer_is_any_sequence_or_buffer(data):
    assert ffi.tl_cuda_new(data, 1, np.array([2])).numpy().tolist() == [1, 2]


def test_data_is_copied_in_and_out():
    data = np.zeros(4096, np.float32)
    handle = ffi.tl_cuda_new(data, 1, [4096])
    data[:] = 1
    handle.numpy()[:] = 2
    assert not np.asarray(handle).any()


def through_i64_ops(t):
    """Results that are all wrong if any step passes through 32 bits or through floats."""
    made = ffi.tl_cuda_from_i64([2**40], 1)
    flat = ffi.tl_cuda_cat_i64(ffi.tl_cuda_slice(ffi.tl_cuda_reshape(t, [-1], 1), 0, 1, 2), made, 0)
    return {
        "moved": flat,
        "read": ffi.tl_cuda_get_i64(flat, 0),
        "arithmetic": abs(-t * 2 + t - 1) % (2**41),
        "product": t @ ffi.tl_cuda_new_i64([1, 1], 1, [2]),
        "sum": ffi.tl_cuda_sum(t),
        "max": ffi.tl_cuda_max_dim(t, 1, False),
        "min": ffi.tl_cuda_min(t),
        "argmax": ffi.tl_cuda_argmax(t, 1, False),
        "argmin": ffi.tl_cuda_argmin(-t, 1, True),
        "eq": ffi.tl_cuda_eq(t, ffi.tl_cuda_transpose(ffi.tl_cuda_tril(t, 0), 0, 1) - 0),
        "repeated": ffi.tl_cuda_repeat_interleave(ffi.tl_cuda_relu(t), 2, 0),
        "set": ffi.tl_cuda_set_f32_md(t, [1, 1], 2, 2.0**50),
    }


@pytest.mark.parametrize(
    "compile", [lambda f: f, ffi.jit, ffi.functional], ids=["eager", "jit", "functional"]
)
def test_i64_stays_exact_beyond_32_bits(compile):
    results = compile(through_i64_ops)(ffi.Handle(MATRIX))
    assert {name: np.asarray(each).ravel().tolist() for name, each in results.items()} == {
        "moved": [BIG + 1, -BIG, 2**40],
        "read": [BIG + 1],
        "arithmetic": [BIG + 1, BIG + 2, BIG - 1, 4],
        "product": [2 * BIG + 1, 3 - BIG],
        "sum": [BIG + 4],
        "max": [BIG + 1, 3],
        "min": [-BIG],
        "argmax": [1, 1],
        "argmin": [1, 1],
        "eq": [1, 0, 0, 1],
        "repeated": [BIG, BIG + 1] * 2 + [0, 3] * 2,
        "set": [BIG, BIG + 1, -BIG, 2**50],
    }
    assert not jax.config.jax_enable_x64


def test_i64_arrays_are_never_cut_short_on_their_way_through_jit():
    step = ffi.jit(lambda data: (ffi.tl_cuda_new_i64(data, 1, [3]) + BIG).jax())
    assert np.asarray(step(MATRIX % 1)).tolist() == [BIG] * 3
    with pytest.raises(ValueError, match="pass it as a Handle"):
        step(MATRIX)


def test_mixed_types_give_f32():
    whole, raw = ffi.Handle([3, 4]), ffi.tl_cuda_from_u8([200, 2], 2)
    assert (whole + raw).dtype == np.int64
    assert ffi.tl_cuda_sum(raw + raw).numpy().tolist() == [148]
    for result in (whole / 2, whole * 0.5, whole * ffi.Handle([0.5])):
        np.testing.assert_array_equal(result, np.array([1.5, 2], np.float32), strict=True)


def test_types_hold_when_the_user_turns_on_64_bits():
    with jax.enable_x64(True):
        w = ffi.Handle(np.array([1.0, 2.0]), requires_grad=True)
        ffi.jit(lambda w, lr: (w * w * lr).backward())(w, 0.5)
        np.testing.assert_array_equal(w.grad, np.array([1, 2], np.float32), strict=True)


@pytest.mark.parametrize("indices", [[2**32, -(2**32), 2**32 + 1], [2.0**32, -(2.0**32), np.nan]])
def test_a_huge_index_does_not_wrap(indices):
    rows = ffi.tl_cuda_embedding(ffi.Handle(np.ones((2, 1))), ffi.Handle(indices), -1, False, False)
    assert not rows.numpy().any()


def test_readers_convert_by_value():
    t = ffi.Handle([-2.9, np.nan, np.inf])
    assert [ffi.tl_cuda_get_i64(t, i) for i in range(3)] == [-2, 0, 2**63 - 1]
    assert ffi.tl_cuda_item(ffi.Handle([BIG])) == 2.0**40


def test_the_sign_of_a_zero_scalar_is_kept():
    one = ffi.Handle([1.0])
    assert [float(one / 0.0), float(one / -0.0)] == [np.inf, -np.inf]


def test_empty_and_scalar_tensors():
    assert ffi.tl_cuda_len(ffi.tl_cuda_from_i64([], 0)) == 0
    assert ffi.tl_cuda_from_i64([], 0).numpy().shape == (0,)
    assert ffi.tl_cuda_item_i64(ffi.tl_cuda_new_i64([BIG], 0, [])) == BIG
