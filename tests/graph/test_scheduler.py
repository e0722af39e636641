import logging

import gguf
import jax
import numpy as np
import pytest

import tljax as tl
from examples import scheduler as example
from tljax import graph

W = np.random.default_rng(0).standard_normal((8, 8), np.float32)
X = np.random.default_rng(1).standard_normal((4, 8), np.float32)


def computed(sched, output, inputs):
    sched.allocate(graph.build(output))
    for tensor, data in inputs.items():
        sched.set(tensor, data)
    sched.compute()
    return sched.get(output)


def test_the_ggml_example(capsys):
    example.main()
    rows = ["60 55 50 110", "90 54 54 126", "42 29 28 64"]
    assert capsys.readouterr().out.splitlines() == [f"backend: {graph.best_backend().name}", *rows]


@pytest.mark.parametrize(
    ("limit", "devices", "nbytes"),
    [
        ({}, [1, 1, 1, 1], [896]),
        ({"ops": [graph.mul_mat]}, [1, 0, 1, 0], [768, 640]),
        ({"ops": ["tanh", tl.add]}, [0, 1, 0, 1], [640, 768]),
        ({"memory": 700}, [1, 1, 0, 0], [640, 768]),
        ({"memory": 0}, [0, 0, 0, 0], [0, 896]),
    ],
)
def test_a_limited_backend_splits_the_graph_and_gives_the_same_result(limit, devices, nbytes, caplog):
    w, x = graph.tensor(W.shape, name="w"), graph.tensor(X.shape, name="x")
    first = graph.mul_mat(w, x)
    hidden = graph.apply(tl.tanh, first)
    second = graph.mul_mat(w, hidden)
    nodes = [first, hidden, second, graph.apply(tl.add, second, x)]
    caplog.set_level(logging.DEBUG, "tljax.graph")
    with graph.Scheduler([graph.backend("cpu:1", **limit)]) as sched:
        result = computed(sched, nodes[-1], {w: W, x: X})
        assert [sched.placement[each].device.id for each in nodes] == devices
        assert list(sched.placement.nbytes.values()) == nbytes
        assert str(sched.placement) in caplog.text
        assert ("copying" in caplog.text) == (len(set(devices)) == 2)

        sched.allocate(graph.build(*nodes))
        sched.set(w, W)
        sched.set(x, X)
        sched.compute()
        assert [sched._outputs[each].device.id for each in nodes] == devices
    np.testing.assert_allclose(result, np.tanh(X @ W.T) @ W.T + X, rtol=1e-4, atol=1e-5)


def test_the_placement_prints_runs_copies_and_bytes():
    x = graph.tensor((1000,), name="x")
    y = graph.apply(tl.neg, x)
    z = graph.apply(tl.exp, y)
    sched = graph.Scheduler([graph.backend("cpu:1", memory=9000), graph.backend("cpu")])
    sched.allocate(graph.build(z))
    assert str(sched.placement).splitlines() == [
        "run 1 on cpu:1",
        f"  {y.name}: float32[1000] = neg(x), 4,000 bytes",
        "run 2 on cpu:0",
        f"  {z.name}: float32[1000] = exp({y.name} from cpu:1), 4,000 bytes",
        "cpu:1 holds 8,000 of 9,000 bytes",
        "cpu:0 holds 8,000 bytes",
    ]


def test_a_node_that_fits_nowhere_says_why():
    sched = graph.Scheduler([graph.backend("cpu:0", ops=[]), graph.backend("cpu:1", memory=10)])
    with pytest.raises(ValueError, match="neg: cpu:0 does not support it; cpu:1 has 10 bytes free of the 16"):
        sched.allocate(graph.build(graph.apply(tl.neg, graph.tensor((2,)))))


def test_a_run_is_compiled_once_as_one_program(caplog):
    y = x = graph.tensor((2,))
    for _ in range(3):
        y = graph.apply(tl.mul, y, 2)
    sched = graph.Scheduler()
    with jax.log_compiles():
        for value in (1, 2):
            assert computed(sched, y, {x: [value, 0]}).tolist() == [8 * value, 0]
            sched.set(x, np.array([0.0, value]))
            sched.compute()
            assert sched.get(y).tolist() == [0, 8 * value]
            sched.reset()
    assert sum("Compiling" in each.getMessage() for each in caplog.records) == 1


def test_any_pure_op_is_a_node():
    key = jax.random.key(0)
    x, key_input = graph.tensor((4, 8)), graph.tensor((), key.dtype)

    def network(call, x, key):
        cos, sin = call(tl.rope_tables, 8, 8)
        turned = call(tl.rope, call(tl.cat, [x, X], axis=0), cos, sin)
        _, mean, _ = call(tl.batch_norm, turned, W[0], call(tl.ones, 8), training=True)
        return call(tl.dropout, mean, 0.25, key=key)

    sched = graph.Scheduler([graph.backend("cpu:1", ops=[tl.ones, tl.rope_tables, tl.dropout])])
    result = computed(sched, network(graph.apply, x, key_input), {x: -X, key_input: key})
    expected = jax.jit(lambda: network(lambda op, *args, **kwargs: op(*args, **kwargs), -X, key))()
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)


def test_mul_mat_takes_quantized_weights():
    dense, x = np.tile(W, 4), np.tile(X, 4)
    raw = gguf.quantize(dense, gguf.GGMLQuantizationType.Q8_0)
    expected = x @ gguf.dequantize(raw, gguf.GGMLQuantizationType.Q8_0).T
    packed, weight = tl.QTensor.from_bytes(raw, "Q8_0", dense.shape), graph.tensor(dense.shape, "Q8_0")
    sched, product = graph.Scheduler([graph.backend("cpu:1")]), graph.mul_mat(weight, x)
    for output, inputs in (
        (graph.mul_mat(packed, x), {}),
        (product, {weight: packed}),
        (product, {weight: raw}),
    ):
        np.testing.assert_allclose(computed(sched, output, inputs), expected, rtol=1e-4, atol=1e-4)
    assert sched.get(weight).type == "Q8_0"
    with pytest.raises(ValueError, match="another type or shape"):
        sched.set(weight, tl.QTensor.from_bytes(raw[:4], "Q8_0", (4, 32)))


def test_data_is_copied_in_and_out():
    x, data, sched = graph.tensor((4096,)), np.zeros(4096, np.float32), graph.Scheduler()
    computed(sched, x, {x: data})[:] = 2
    data[:] = 1
    assert not sched.get(x).any()


def test_a_deep_graph_builds_without_recursion():
    y = x = graph.tensor(())
    for _ in range(1100):
        y = graph.apply(lambda x: x, y)
    assert graph.build(y).inputs == (x,)


def test_calls_out_of_order_or_with_wrong_data_are_clear_errors():
    x = graph.tensor((2,), "int32", name="x")
    inner = graph.apply(tl.neg, x)
    y = graph.apply(tl.abs, inner)
    sched = graph.Scheduler()

    def refused(cause, method, *arguments):
        with pytest.raises((TypeError, ValueError), match=cause):
            method(*arguments)

    refused("no graph is allocated", sched.compute)
    refused("graph.build", sched.allocate, y)
    sched.allocate(graph.build(y))
    refused(r"unset inputs \[x", sched.compute)
    refused("not set", sched.get, x)
    refused(r"shape \(3,\)", sched.set, x, [1, 2, 3])
    refused("type float64", sched.set, x, [1.5, 2])
    refused("do not fit int32", sched.set, x, [2**40, 2])
    refused("the inputs of the allocated graph", sched.set, y, [1, 2])
    sched.set(x, [1, 2])
    refused("call compute", sched.get, y)
    sched.compute()
    refused("pass it to build", sched.get, inner)
    sched.set(x, [3, 4])
    refused("call compute", sched.get, y)
    sched.reset()
    refused("no graph is allocated", sched.get, y)
    sched.free()
    sched.free()
    refused("has been freed", sched.allocate, graph.build(y))
