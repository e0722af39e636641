"""Lifetimes, failures, mutation, randomness and threads."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from tljax import ffi


def ones(*shape, requires_grad=False):
    return ffi.Handle(np.ones(shape), requires_grad)


def test_the_array_is_dropped_with_the_last_reference():
    ffi.tl_cuda_debug_reset_counters()
    t = ones(2)
    array = weakref.ref(t.jax())
    ffi.acquire_tensor(t)
    ffi.tl_cuda_free(t)
    assert ffi.tl_cuda_item(t) == 1
    ffi.release_if_live(t)
    ffi.tl_cuda_free(None)
    assert array() is None
    assert ffi.counters() == {"make": 1, "acquire": 1, "release": 2}


@pytest.mark.parametrize(
    "use", [ffi.tl_cuda_neg, ffi.tl_cuda_len, ffi.tl_cuda_backward, ffi.acquire_tensor, np.asarray]
)
def test_use_after_free_and_double_free_always_raise(use):
    t = ones(2)
    ffi.tl_cuda_free(t)
    with pytest.raises(ffi.HandleError, match="use after free"):
        use(t)
    with pytest.raises(ffi.HandleError, match="double free"):
        ffi.tl_cuda_free(t)


@pytest.mark.parametrize(
    "access",
    [
        lambda t: ffi.tl_cuda_get_f32(t, 6),
        lambda t: ffi.tl_cuda_get_i64(t, -1),
        lambda t: ffi.tl_cuda_get_f32_md(t, 0, 3),
        lambda t: ffi.tl_cuda_get_i64_md(t, 2, 0),
        lambda t: ffi.tl_cuda_set_f32(t, 2**32, 0.0),
        lambda t: ffi.tl_cuda_set_f32_md(t, [0, 3], 2, 0.0),
        lambda t: ffi.tl_cuda_dim(t, 2),
    ],
)
def test_an_index_out_of_range_always_raises(access):
    with pytest.raises(IndexError, match="out of range"):
        access(ones(2, 3))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ffi.tl_cuda_add(ones(2), ones(3)), "do not broadcast"),
        (lambda: ffi.tl_cuda_add(ones(2), [1, 2]), "expected a handle, got list"),
        (lambda: ffi.tl_cuda_scale(ones(2), [1, 2]), "expected one number"),
        (lambda: ffi.tl_cuda_new(None, 1, [2]), "data is None"),
        (lambda: ffi.tl_cuda_new([1], 1, [2]), "holds 1 elements"),
        (lambda: ffi.tl_cuda_new([1], 2, [1]), "shape holds 1"),
        (lambda: ffi.tl_cuda_new([1], 2, [-1, -1]), "negative"),
        (lambda: ffi.tl_cuda_new([None], 1, [1]), "real numbers"),
        (lambda: ffi.tl_cuda_from_u8([256], 1), "do not fit uint8"),
        (lambda: ffi.tl_cuda_from_i64([2**63], 1), "do not fit int64"),
        (lambda: ffi.tl_cuda_zeros(2, [2**20, 2**20], False), "at most"),
        (lambda: ffi.tl_cuda_rope_new_cos(64, 2**40, 1e4), "at most"),
        (lambda: ffi.tl_cuda_sum_dim(ones(2), 1, False), "axis 1"),
        (lambda: ffi.tl_cuda_narrow(ones(2), 0, 1, 2), "do not fit"),
        (lambda: ffi.tl_cuda_dropout(ones(2), 1.5, True), "p must lie"),
        (lambda: ffi.tl_cuda_sample(ones(2), 1.0, -1.0), "top_p must lie"),
        (lambda: ffi.tl_cuda_to_device(ones(2), 9), "no device 9"),
        (lambda: ffi.tl_cuda_enable_grad(ffi.Handle([1])), "only f32"),
        (lambda: ffi.tl_cuda_mul_mv_q4_k(ones(256), ones(144), 1, 256), "must hold bytes"),
        (
            lambda: ffi.tl_cuda_mul_mv_q6_k(ones(256), ffi.tl_cuda_from_u8(bytes(144), 144), 1, 256),
            "210 bytes",
        ),
    ],
)
def test_a_failure_returns_none_and_is_logged_and_kept_or_raised(call, cause, caplog):
    assert call() is None
    assert cause in ffi.last_error()
    assert [(each.name, each.getMessage()) for each in caplog.records] == [("tljax.ffi", ffi.last_error())]
    with ffi.strict(), pytest.raises((ValueError, TypeError), match=cause):
        call()


def test_none_passes_on_and_keeps_the_first_cause():
    failed = ffi.tl_cuda_matmul(ones(2, 3), ones(2, 3))
    assert ffi.tl_cuda_sum(ffi.tl_cuda_add(ones(2), ffi.tl_cuda_scale(failed, 2))) is None
    ffi.tl_cuda_backward(failed)
    assert ffi.last_error().startswith("tl_cuda_matmul")
    with pytest.raises(ValueError, match=r"got None.*tl_cuda_matmul"):
        ffi.tl_cuda_item(failed)


def test_failures_raise_under_jax_transforms_and_for_a_wrong_signature():
    with pytest.raises(ValueError, match="do not broadcast"):
        jax.eval_shape(lambda x: ffi.tl_cuda_add(ffi.Handle(x), ones(3)), np.ones(2))
    with pytest.raises(TypeError, match="missing"):
        ffi.tl_cuda_add(ones(2))


MUTATIONS = {
    "assign": lambda t: ffi.tl_cuda_add_assign(t, t),
    "assign_scalar": lambda t: ffi.tl_cuda_mod_assign_scalar_f32(t, 0.75),
    "set_f32": lambda t: ffi.tl_cuda_set_f32(t, 0, 5.0),
    "replace_data": lambda t: ffi.tl_cuda_replace_data(t, t * 2),
    "apply_rope": lambda t: ffi.tl_cuda_apply_rope(ones(1, 2), t, ones(1, 1), ones(1, 1), 0),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_mutation_erases_grad_state_and_spares_copies(name):
    t = ones(1, 2, requires_grad=True)
    t.backward()
    copy = t.detach()
    MUTATIONS[name](t)
    assert (t.requires_grad, t.grad) == (False, None)
    assert (ffi.tl_cuda_item(t) != 1, ffi.tl_cuda_item(copy)) == (True, 1)


@pytest.mark.parametrize(
    "mutate",
    [
        lambda t: ffi.tl_cuda_sub_assign(t, ones(3)),
        lambda t: ffi.tl_cuda_replace_data(t, None),
        lambda t: ffi.tl_cuda_apply_rope(t, ones(1, 4), ones(1, 1), ones(1, 1), 0),
        lambda t: ffi.tl_cuda_apply_rope(t, ones(1, 2), ones(1, 1), ones(1, 1), 1),
    ],
)
def test_a_failed_mutation_changes_nothing(mutate):
    t = ones(1, 2, requires_grad=True)
    mutate(t)
    assert ffi.last_error()
    assert (t.numpy().tolist(), t.requires_grad) == ([[1, 1]], True)


def test_batch_norm_updates_its_running_handles_in_training_only():
    x, mean, variance = ffi.Handle([[1.0], [5.0]]), ones(1), ones(1)
    for training, expected in ((False, [1, 1]), (True, [2, 4.5])):
        ffi.tl_cuda_batch_norm(x, mean, variance, None, None, training, 0.5, 1e-5)
        assert [float(mean), float(variance)] == expected


def draw():
    return ffi.tl_cuda_randn(1, [4], False).numpy().tolist()


def test_seed_repeats_the_draws_and_randn_debug_leaves_them_alone():
    ffi.seed(1)
    first, second = draw(), draw()
    ffi.seed(1)
    debug = [ffi.tl_cuda_randn_debug(1, [4], seed, False).numpy().tolist() for seed in (5, 5, 2**64 - 1)]
    assert first != second
    assert (draw(), draw()) == (first, second)
    assert debug[0] == debug[1] != debug[2]


def test_sample_honours_top_p():
    ffi.seed(0)
    logits = ffi.Handle(np.log([0.1, 0.5, 0.1, 0.3]))
    for top_p, expected in ((0.6, {1, 3}), (1.0, {0, 1, 2, 3})):
        assert {ffi.tl_cuda_item(ffi.tl_cuda_sample(logits, 1.0, top_p)) for _ in range(100)} == expected


def test_threads_do_not_disturb_each_others_errors_modes_or_draws():
    ffi.seed(3)
    expected = draw()
    inside, done = threading.Event(), threading.Event()

    @ffi.jit
    def wait_while_tracing():
        inside.set()
        assert done.wait(60)

    def busy():
        ffi.seed(3)
        with ffi.strict(), ffi.no_grad():
            wait_while_tracing()
        return ffi.last_error(), draw()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(busy)
        try:
            assert inside.wait(60)
            assert ffi.tl_cuda_add(ones(2), ones(3)) is None
            assert (-ones(2, requires_grad=True)).requires_grad
            draw()
        finally:
            done.set()
        assert other.result() == (None, expected)
