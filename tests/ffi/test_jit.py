import functools
from types import ModuleType, SimpleNamespace

import jax
import numpy as np
import pytest

from tljax import ffi


def leaf(*values):
    return ffi.Handle(values, requires_grad=True)


def counted(step):
    """`ffi.jit(step)`, with a list that grows by one at each trace."""
    traces = []
    compiled = ffi.jit(lambda *args, **kwargs: traces.append(1) or step(*args, **kwargs))
    return compiled, traces


def descend(w, lr):
    loss = w * w
    loss.backward()
    w -= lr * w.grad
    return loss


def test_mutations_are_written_back_and_floats_do_not_recompile():
    step, traces = counted(descend)
    w = leaf(8.0)
    assert [float(step(w, lr=lr)) for lr in (0.25, 0.125, np.float64(0.5))] == [64, 16, 9]
    assert (float(w), w.requires_grad, w.grad, len(traces)) == (0, True, None, 1)


def test_a_change_of_grad_state_shape_or_mode_recompiles():
    step, traces = counted(lambda w: (w * 2).requires_grad)
    w = ffi.Handle([1.0])
    assert not step(w)
    ffi.tl_cuda_enable_grad(w)
    assert step(w)
    with ffi.no_grad():
        assert not step(w)
    assert step(leaf(1.0, 2.0))
    assert step(leaf(5.0))
    assert len(traces) == 4


def test_gradients_add_up_across_calls_and_with_graphs_from_outside():
    w = leaf(3.0)
    outside = w * 10
    step = ffi.jit(lambda w: (w * w).backward())
    for _ in range(3):
        step(w)
    outside.backward()
    assert float(w.grad) == 28


def test_one_handle_passed_twice_is_one_handle():
    step = ffi.jit(lambda a, b: ffi.tl_cuda_add_assign_scalar_f32(a, 1.0) or (a, (c := b * 1), c))
    a, b = ffi.Handle([1.0]), ffi.Handle([10.0])
    assert float(step(a, b)[1]) == 10
    same, first, second = step(a, a)
    assert (same is a, first is second, float(first)) == (True, True, 3)


def test_arrays_are_inputs_and_scalars_come_back_as_numbers():
    step, traces = counted(
        lambda data: {"sum": ffi.tl_cuda_item(ffi.tl_cuda_sum(ffi.tl_cuda_new(data, 1, [2])))}
    )
    assert [step(np.array(data, np.float32)) for data in ([1, 2], [3, 4])] == [{"sum": 3.0}, {"sum": 7.0}]
    assert len(traces) == 1


def random_ops(x):
    noise, dropped = ffi.tl_cuda_randn(1, [64], False), ffi.tl_cuda_dropout(x, 0.5, True)
    return (
        noise,
        dropped,
        ffi.tl_cuda_sample(x, 1.0, 1.0),
        ffi.tl_cuda_argmax(noise, 0, False),
        ffi.Handle([2**40]),
    )


def test_random_ops_draw_anew_and_as_they_do_eagerly():
    x, step, runs = ffi.Handle(np.ones(64)), ffi.jit(random_ops), []
    for function in (random_ops, step):
        ffi.seed(0)
        runs.append([np.concatenate([each.numpy() for each in function(x)]) for _ in range(2)])
    np.testing.assert_allclose(*runs, rtol=1e-6)
    for part in (slice(0, 64), slice(64, 128), 128):
        assert np.any(runs[1][0][part] != runs[1][1][part])


def test_a_float_that_an_op_needs_as_a_constant_recompiles():
    step, traces = counted(lambda x, eps: ffi.tl_cuda_rms_norm(x, None, eps))
    assert [float(step(ffi.Handle([1.0]), eps)) for eps in (3.0, 15.0, 3.0)] == pytest.approx(
        [0.5, 0.25, 0.5]
    )
    assert len(traces) == 2
    with pytest.raises(TypeError, match="eps is fixed"):
        ffi.jit(lambda x, eps: ffi.tl_cuda_rms_norm(x, None, 2 * eps))(ffi.Handle([1.0]), 1.0)


def test_rope_at_an_array_position_does_not_recompile():
    step, traces = counted(ffi.tl_cuda_apply_rope)
    tables = ffi.tl_cuda_rope_new_cos(2, 4, 1e4), ffi.tl_cuda_rope_new_sin(2, 4, 1e4)
    for pos in (1, 3):
        q, k = ffi.Handle([[1.0, 0.0]]), ffi.Handle([[1.0, 0.0]])
        step(q, k, *tables, np.array(pos))
        np.testing.assert_allclose([q.numpy(), k.numpy()], [[[np.cos(pos), np.sin(pos)]]] * 2, rtol=1e-6)
    assert len(traces) == 1


def test_captured_handles_are_read_and_written_on_each_call():
    w = leaf(8.0)
    step, traces = counted(lambda: descend(w, 0.25))
    step()
    w *= 3
    step()
    assert (float(w), len(traces)) == (6, 1)
    ffi.tl_cuda_replace_data(w, ffi.Handle([1.0, 2.0]))
    ffi.tl_cuda_enable_grad(w)
    step()
    assert w.numpy().tolist() == [0.5, 1]
    ffi.tl_cuda_free(w)
    with pytest.raises(ffi.HandleError, match="use after free"):
        step()


def test_a_handle_may_be_both_captured_and_an_argument():
    w, other = ffi.Handle([1.0]), ffi.Handle([100.0])
    step = ffi.jit(lambda x: ffi.tl_cuda_add_assign(w, x) or x * 1)
    assert [float(step(x)) for x in (w, other, w)] == [2, 100, 204]
    assert (float(w), float(other)) == (204, 100)


class Slotted:
    __slots__ = ("x",)

    def doubled(self):
        return self.x * 2


def test_a_name_attribute_or_item_that_is_rebound_is_never_stale():
    handles = [ffi.Handle([float(i)]) for i in range(3)]
    name, model, slotted = None, SimpleNamespace(layers=[{}]), Slotted()
    module, base = ModuleType("settings"), type("Base", (), {})
    instance = type("Derived", (base,), {})()
    steps = [
        ffi.jit(eval("lambda: settings.x * 2", {"settings": module})),
        ffi.jit(lambda: instance.x * 2),
        ffi.jit(lambda: name * 2),
        ffi.jit(lambda: model.layers[0]["x"] * 2),
        ffi.jit(slotted.doubled),
        functools.partial(ffi.jit(Slotted.doubled), slotted),
        ffi.jit(eval("lambda: x * 2", namespace := {})),
    ]
    for i, handle in enumerate(handles):
        name = module.x = base.x = slotted.x = namespace["x"] = handle
        model.layers[0] = {"x": handle}
        assert [float(step()) for step in steps] == [2 * i] * len(steps)


def test_a_captured_handle_may_first_be_used_inside_a_jax_transform():
    scale = ffi.Handle([3.0])
    slope = jax.jit(jax.grad(ffi.functional(lambda x: x * x * scale)))
    step = ffi.jit(lambda x: ffi.Handle(slope(x.jax())) + ffi.jit(lambda: scale * 1)())
    assert float(step(ffi.Handle([1.0]))) == 9
    scale += 1
    assert float(step(ffi.Handle([1.0]))) == 12


def test_frees_are_written_back_and_the_counters_balance():
    @ffi.jit
    def step(w):
        new = ffi.tl_cuda_detach(w * 2)
        ffi.tl_cuda_free(w)
        return new

    ffi.tl_cuda_debug_reset_counters()
    first = leaf(1.0)
    last = step(step(step(first)))
    assert (repr(first), repr(last)) == ("Handle(freed)", "Handle([8.], shape=(1,), f32, leaf)")
    assert ffi.counters() == {"make": 4, "acquire": 0, "release": 3}


def test_a_failure_raises_and_changes_nothing():
    w = leaf(1.0, 2.0)
    with pytest.raises(ValueError, match="cannot arrange"):
        ffi.jit(lambda: ffi.tl_cuda_reshape(descend(w, 0.25), [3], 1))()
    assert (w.numpy().tolist(), w.grad) == ([1, 2], None)
    assert ffi.tl_cuda_reshape(w, [3], 1) is None


def test_backward_cannot_cross_the_boundary():
    w = leaf(1.0)
    with pytest.raises(ValueError, match="cannot cross"):
        ffi.jit(lambda w: w * w)(w).backward()
    with pytest.raises(ValueError, match="cannot cross"):
        ffi.jit(lambda y: y.backward())(w * w)


def test_a_handle_stored_outside_is_an_error_to_use():
    state = {}

    @ffi.jit
    def step(x):
        state["total"] = state["total"] + x if state else x * 1

    with pytest.warns(RuntimeWarning, match="stored a handle"):
        step(ffi.Handle([1.0]))
    with pytest.raises(ffi.HandleError, match="no value outside"):
        step(ffi.Handle([1.0]))


@pytest.mark.parametrize(
    ("step", "argument", "cause"),
    [
        (lambda items: items.append(items.pop() * 2), lambda: [leaf(1.0)], "changed a list or dict"),
        (lambda _: None, set, "hashable"),
        (ffi.seed, int, "only while tracing"),
    ],
)
def test_what_cannot_be_replayed_is_refused(step, argument, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        ffi.jit(step)(argument())


def test_a_handle_behind_very_many_references_is_still_watched():
    old = ffi.Handle([1.0])
    state = [*([index] for index in range(60_000)), [old]]
    step = ffi.jit(lambda: state[-1][0] * 2.0)
    assert float(step()) == 2
    state[-1][0] = ffi.Handle([5.0])
    assert (float(step()), float(old)) == (10, 1)
