import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tljax as tl
from tljax import ffi
from tljax.ffi import cell, table, tape

# name: (the flat function's extra arguments, the pure op, its number of operands)
STEPS = {
    "add": ((), tl.add, 2),
    "sub": ((), tl.sub, 2),
    "mul": ((), tl.mul, 2),
    "matmul": ((), tl.matmul, 2),
    "tanh": ((), tl.tanh, 1),
    "gelu": ((), lambda x: tl.gelu(x, exact_grad=False), 1),
    "sin": ((), tl.sin, 1),
    "softmax": ((0,), lambda x: tl.softmax(x, 0), 1),
    "transpose": ((0, 1), tl.transpose, 1),
    "scale": ((0.5,), lambda x: tl.mul(x, 0.5), 1),
    "rms_norm": ((None, 0.1), lambda x: tl.rms_norm(x, None, 0.1), 1),
}


def leaf(*values):
    return ffi.Handle(values, requires_grad=True)


def random_program(seed):
    """Steps whose operands are any earlier values, which gives shared inputs and diamonds."""
    choose = random.Random(seed)
    names = choose.choices(list(STEPS), k=10)
    return [(name, choose.choices(range(i, 3 + i), k=STEPS[name][2])) for i, name in enumerate(names)]


def run_flat(program, leaves):
    handles = list(leaves)
    for name, operands in program:
        handles.append(getattr(ffi, f"tl_cuda_{name}")(*(handles[i] for i in operands), *STEPS[name][0]))
    return handles[3:], sum(handles[-3:])


def run_pure(program, leaves):
    arrays = list(leaves)
    for name, operands in program:
        arrays.append(STEPS[name][1](*(arrays[i] for i in operands)))
    return sum(arrays[-3:]).sum()


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 50))]
)
def test_random_programs_give_the_gradients_of_the_pure_ops(seed, monkeypatch):
    monkeypatch.setattr(tape, "MAX_NEW_PLANS", 0)
    program, arrays = random_program(seed), list(np.random.default_rng(seed).uniform(-1, 1, (3, 3, 3)))
    expected = jax.jit(jax.grad(lambda leaves: run_pure(program, leaves)))(arrays)
    leaves = [ffi.Handle(each, requires_grad=True) for each in arrays]
    # The first backward goes node by node, the second as one program; both add into the leaves.
    for passes in (1, 2):
        with ffi.strict():
            intermediates, result = run_flat(program, leaves)
            for each in intermediates[::2]:
                ffi.tl_cuda_mul_assign_scalar_f32(each, 100.0)
            for each in intermediates[1::2]:
                ffi.tl_cuda_free(each)
            ffi.tl_cuda_backward(result)
        for each, gradient in zip(leaves, expected, strict=True):
            np.testing.assert_allclose(ffi.tl_cuda_grad(each), passes * gradient, rtol=1e-4, atol=1e-5)


def test_gelu_keeps_tls_gradient():
    x = leaf(0.88)
    ffi.tl_cuda_gelu(x).backward()
    rule = (1 + np.tanh(0.88 / np.sqrt(2))) / 2 + 0.88 * np.exp(-(0.88**2) / 2) / np.sqrt(np.pi)
    assert x.grad.item() == pytest.approx(rule)


def test_backward_uses_the_values_that_the_forward_pass_saw():
    a, b = leaf(2.0), leaf(3.0)
    product = a * b
    ffi.tl_cuda_set_f32(a, 0, 100.0)
    product.backward()
    assert (a.grad, float(b.grad)) == (None, 2)


@pytest.fixture
def pull_backs(monkeypatch):
    """Counts the visits to nodes of `add`."""
    visits, pull_back = [], table.ADD.pull_back
    monkeypatch.setattr(table.ADD, "pull_back", lambda *arguments: visits.append(1) or pull_back(*arguments))
    return visits


@pytest.mark.parametrize("length", [3_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_long_chain_is_visited_once_and_without_recursion(length, pull_backs):
    y = x = leaf(0.0)
    for _ in range(length):
        y = y + 1.0
    y.backward()
    assert (float(y), float(x.grad), len(pull_backs)) == (length, 1, length)


def test_fifty_residuals_are_each_visited_once(pull_backs):
    y = x = leaf(1.0)
    for _ in range(50):
        y = y + abs(y)
    y.backward()
    assert (float(x.grad), len(pull_backs)) == (2.0**50, 50)


@pytest.mark.parametrize(("earlier_new_tapes", "visits"), [(0, 3), (tape.MAX_NEW_PLANS, 6)])
def test_a_tape_is_traced_once_and_first_run_by_node_only_if_tapes_do_not_repeat(
    earlier_new_tapes, visits, pull_backs, monkeypatch
):
    tape._fused.cache_clear()
    monkeypatch.setattr(tape._Fused, "new_in_a_row", earlier_new_tapes)
    x = leaf(1.0, 2.0, 3.0, 4.0, 5.0)
    for scale in (1.0, 2.0, 3.0, 4.0):
        x.zero_grad()
        (-(x + x) * scale + x + x).backward()
        np.testing.assert_array_equal(x.grad, 2 - 2 * scale)
    assert len(pull_backs) == visits


def test_a_rerun_gives_the_same_bits(monkeypatch):
    monkeypatch.setattr(tape._Fused, "new_in_a_row", 0)
    data = np.random.default_rng(0).standard_normal((3, 3))
    runs = [ffi.Handle(data, requires_grad=True) for _ in range(2)]
    for x in runs:
        ffi.tl_cuda_tanh(x * x + ffi.tl_cuda_sin(x) * x).backward()
    np.testing.assert_array_equal(runs[0].grad, runs[1].grad)


def test_going_through_a_freed_graph_fails_and_changes_nothing():
    x, other = leaf(3.0), leaf(1.0)
    square = x * x
    square.backward()
    ffi.tl_cuda_backward(square + other)
    assert "freed this graph" in ffi.last_error()
    assert (float(x.grad), other.grad) == (6, None)


def test_backward_on_an_untracked_tensor_warns_once():
    cell._warn_untracked.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            ffi.tl_cuda_backward(ffi.Handle([1.0]))
    assert ["tl_cuda_enable_grad" in str(each.message) for each in caught] == [True]
    assert ffi.last_error() is None


def test_detach_gives_a_new_leaf_that_keeps_requires_grad():
    x = leaf(3.0)
    detached = ffi.tl_cuda_detach(x * x)
    (detached * detached).backward()
    assert (x.grad, float(detached.grad)) == (None, 18)
    assert not ffi.tl_cuda_detach(ffi.Handle([1.0])).requires_grad


def test_grad_is_a_new_handle():
    x = leaf(3.0)
    x.backward()
    ffi.tl_cuda_mul_assign_scalar_f32(ffi.tl_cuda_grad(x), 5.0)
    assert float(x.grad) == 1
    ffi.zero_grad(x)
    assert (x.grad, x.requires_grad) == (None, True)


def test_no_grad_and_ops_without_a_gradient_stay_off_the_tape():
    x = leaf(3.0)
    with ffi.no_grad():
        assert not (x * x).requires_grad
    assert (x * x).requires_grad
    assert not any(each.requires_grad for each in (ffi.tl_cuda_lt(x, x), ffi.tl_cuda_to_i64(x)))


def test_gradients_cross_devices():
    x = leaf(3.0)
    for passes in (1, 2, 3):
        there = ffi.tl_cuda_to_device(x * x, 1)
        assert (ffi.tl_cuda_device_id(there), ffi.tl_cuda_device_id(x)) == (1, 0)
        (there * there).backward()
        assert (float(x.grad), ffi.tl_cuda_device_id(x.grad)) == (108 * passes, 0)


def test_dropout_sends_its_gradient_through_the_same_mask():
    x = ffi.Handle(jnp.ones(64), requires_grad=True)
    dropped = ffi.tl_cuda_dropout(x, 0.5, True)
    dropped.backward()
    assert set(dropped.numpy().tolist()) == {0, 2}
    np.testing.assert_array_equal(x.grad, dropped)


@pytest.mark.reference
def test_a_network_of_the_layers_matches_pytorch():
    import torch
    from torch.nn import functional

    shapes = [(5, 32), (4, 1, 3, 3), (4,), (4,), (4,), (16,), (16,)]
    arrays = [np.random.default_rng(i).standard_normal(shape, np.float32) for i, shape in enumerate(shapes)]
    tokens, labels = [0, 3, 3, 1], [5, -100, 0, 15]

    table_, kernel, bias, gain, shift, weight, offset = theirs = [
        torch.tensor(each, requires_grad=True) for each in arrays
    ]
    their_statistics = [torch.zeros(4), torch.ones(4)]
    y = functional.embedding(torch.tensor(tokens), table_, 1, scale_grad_by_freq=True).reshape(4, 2, 4, 4)
    y = functional.conv2d(y, kernel, bias, 1, 2, 2, 2)
    y = functional.batch_norm(y, *their_statistics, gain, shift, True, 0.3, 1e-3)
    y = functional.avg_pool2d(functional.max_pool2d(y, 3, 1, 1), 3, 2, 1).reshape(4, 16)
    functional.cross_entropy(functional.layer_norm(y, [16], weight, offset), torch.tensor(labels)).backward()

    table_, kernel, bias, gain, shift, weight, offset = ours = [ffi.Handle(each, True) for each in arrays]
    our_statistics = [ffi.Handle(np.zeros(4)), ffi.Handle(np.ones(4))]
    with ffi.strict():
        y = ffi.tl_cuda_embedding(table_, ffi.Handle(tokens), 1, True, False)
        y = ffi.tl_cuda_conv2d(ffi.tl_cuda_reshape(y, [4, 2, 4, 4], 4), kernel, bias, 1, 2, 2, 2)
        y = ffi.tl_cuda_batch_norm(y, *our_statistics, gain, shift, True, 0.3, 1e-3)
        y = ffi.tl_cuda_reshape(
            ffi.tl_cuda_avg_pool2d(ffi.tl_cuda_max_pool2d(y, 3, 1, 1), 3, 2, 1), [4, 16], 2
        )
        ffi.tl_cuda_cross_entropy(
            ffi.tl_cuda_layer_norm(y, weight, offset, 1e-5), ffi.Handle(labels)
        ).backward()

    actual, expected = [each.grad for each in ours], [each.grad for each in theirs]
    for got, wanted in zip(actual + our_statistics, expected + their_statistics, strict=True):
        np.testing.assert_allclose(got, wanted.numpy(), rtol=1e-3, atol=1e-5)
