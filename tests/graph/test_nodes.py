import jax
import numpy as np
import pytest

import tljax as tl
from tljax import graph


def test_backends_are_listed_best_first():
    assert [each.name for each in graph.backends()][-2:] == ["cpu:0", "cpu:1"]
    assert graph.best_backend().device == jax.devices()[0]
    assert graph.backend("cpu") == graph.backend("CPU:0") != graph.backend("cpu:1")


def test_shapes_are_inferred_without_data():
    weight, x = graph.tensor((2**20, 2**20), "Q4_K"), graph.tensor((5, 3, 2**20), "bfloat16", name="x")
    y = graph.apply(tl.argmax, graph.mul_mat(weight, x), axis=1)
    assert (y.shape, y.dtype, y.nbytes) == ((5, 2**20), np.int32, 20 * 2**20)
    assert (weight.dtype, weight.nbytes) == ("Q4_K", 144 * 2**32)
    assert repr(x) == "x: bfloat16[5, 3, 1048576]"
    assert graph.build(y).inputs == (weight, x)


@pytest.mark.parametrize(
    ("describe", "cause"),
    [
        (lambda: graph.mul_mat(graph.tensor((4, 2)), graph.tensor((3, 5))), r"\(4, 2\) and \(3, 5\)"),
        (lambda: graph.mul_mat(graph.tensor((4, 32)), graph.tensor((3, 32), "Q8_0")), "weight first"),
        (lambda: graph.mul_mat(graph.tensor((4, 2)), None), "got NoneType"),
        (lambda: graph.apply(tl.add, graph.tensor((2,)), graph.tensor((3,))), "do not broadcast"),
        (lambda: graph.apply("add"), "takes a function"),
        (lambda: graph.tensor((2, -1)), "negative"),
        (lambda: graph.tensor(3), "sequence of integers"),
        (lambda: graph.tensor((2, 100), "Q4_K"), "256"),
        (lambda: graph.tensor((2,), "Q9_9"), "unknown type 'Q9_9'"),
        (lambda: graph.tensor((2,), "int64"), "jax_enable_x64"),
        (graph.build, "one or more tensors"),
        (lambda: graph.backend("abacus"), "cpu:0, cpu:1"),
        (lambda: graph.backend("cpu", ops="add"), "in a list"),
        (lambda: graph.backend("cpu", memory=-1), "at least 0"),
        (lambda: graph.Scheduler(["cpu"]), "graph.backend"),
    ],
)
def test_mistakes_are_raised_at_once(describe, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        describe()
