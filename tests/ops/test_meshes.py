"""Every row's gradient on two devices."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import tljax as tl
from tests.ops.case import quick_jit, stack
from tests.ops.table import DIFFERENTIABLE, WITH_OPERANDS

pytestmark = pytest.mark.usefixtures("float64")


def two_devices(kind=AxisType.Explicit):
    return jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu"))


def split(x, mesh, axis=0):
    """Split along an axis if it divides evenly, and replicated otherwise."""
    divides = axis is not None and x.ndim > axis and x.shape[axis] % 2 == 0
    return jax.device_put(x, NamedSharding(mesh, P(*[None] * axis, "d") if divides else P()))


def each_argument(cases):
    """The first argument of each op's main row in the everyday run, and the others in the slow one."""
    return [
        pytest.param(case, i, id=f"{case}-{i}", marks=[pytest.mark.slow] if i or case.name != case.op else [])
        for case in cases
        for i in range(len(case.args))
    ]


@pytest.mark.parametrize(("case", "position"), each_argument(DIFFERENTIABLE))
def test_shard_map_with_one_argument_varying(case, position):
    def local_loss(*args):
        return jax.lax.psum(case.loss(*args[:position], args[position][0], *args[position + 1 :]), "d")

    specs = tuple(P("d") if i == position else P() for i in range(len(case.args)))
    loss = jax.shard_map(local_loss, mesh=two_devices(AxisType.Auto), in_specs=specs, out_specs=P())
    args = [stack(case.pair(position))[i] if i == position else x for i, x in enumerate(case.args)]
    by_device = stack([case.compiled(*args)[1] for args in case.pair(position)])
    expected = [g if i == position else g.sum(0) for i, g in zip(case.floats, by_device, strict=True)]
    case.assert_close(quick_jit(jax.grad(loss, case.floats))(*args), expected)


ON_MESHES = [pytest.param(case, AxisType.Explicit) for case in WITH_OPERANDS] + [
    pytest.param(case, AxisType.Auto, marks=pytest.mark.slow)
    for case in WITH_OPERANDS
    if case.name == case.op
]


# Their operands' leading axes are different axes of the result, which one mesh axis cannot both split.
CONFLICTING = {"add", "sub", "mul", "div", "pow", "rem", "where", "clamp", "matmul-broadcast", "rope_tables"}
CONFLICTING |= {"layer_norm", "rms_norm", "batch_norm", "batch_norm-training"}
CONFLICTING |= {"conv2d", "conv2d-options", "causal_conv1d"}


@pytest.mark.parametrize(("case", "kind"), ON_MESHES, ids=str)
def test_leading_axes_split_over_a_mesh(case, kind):
    mesh = two_devices(kind)
    args = [split(x, mesh) for x in case.args]
    with jax.set_mesh(mesh):
        if kind == AxisType.Explicit and case.name in CONFLICTING:
            with pytest.raises(ValueError, match=f"^{case.op}: .*jax.sharding.reshard"):
                jax.make_jaxpr(case)(*args)
            args[1:] = [split(x, mesh, None) for x in case.args[1:]]
        actual = quick_jit(case.results)(*args)
    case.assert_close(actual, case.compiled(*case.args))


@pytest.mark.slow
@pytest.mark.parametrize(("case", "position"), each_argument(DIFFERENTIABLE))
def test_gradients_are_sharded_as_their_operands_whichever_axis_is_split(case, position):
    mesh = two_devices()
    for axis in range(case.args[position].ndim):
        args = [split(x, mesh, axis if i == position else None) for i, x in enumerate(case.args)]
        with jax.set_mesh(mesh):
            gradients = jax.make_jaxpr(case.grad)(*args).out_avals
        assert [g.sharding.spec for g in gradients] == [
            jax.typeof(args[i]).sharding.spec for i in case.floats
        ]


def abstract(mesh, shape, *spec, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))


# The ops that state their results' sharding.
STATED = {"reshape", "slice", "narrow", "cat", "repeat_interleave", "get", "set", "embedding", "matmul"}
STATED |= {"conv2d", "max_pool2d", "avg_pool2d", "rope", "causal_conv1d", "gated_delta_rule", "sample"}
STATED |= {"selective_scan"}


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in WITH_OPERANDS if case.op in STATED], ids=str)
def test_values_whichever_axis_of_the_first_operand_is_split(case):
    mesh, (first, *others) = two_devices(), case.args
    for axis in range(1, first.ndim):
        if first.shape[axis] % 2 == 0:
            with jax.set_mesh(mesh):
                actual = quick_jit(case.results)(split(first, mesh, axis), *others)
            case.assert_close(actual, case.compiled(*case.args))


def delta_rule(x):
    return tl.gated_delta_rule(x, x, x, -abs(x[..., 0]), x[..., 1])[0]


def scan(x):
    return tl.selective_scan(x, abs(x[..., 0]), -tl.ones(4), x[..., :2, :], x[..., 2:, :])[0]


# Functions of a batch, and the shape of one example.
OF_A_BATCH = {
    "reshape": (lambda x: tl.reshape(x, (8, 2, 3)), (3, 2)),
    "slice": (lambda x: tl.slice(x, 1, 1, None, 2), (6,)),
    "cat": (lambda x: tl.cat([x, np.ones((8, 1), np.float32)], 1), (2,)),
    "repeat_interleave": (lambda x: tl.repeat_interleave(x, 3), (2,)),
    "get and set": (lambda x: tl.set(x, (5, 1), tl.get(x, 3)), (2,)),
    "argmax": (lambda x: x * tl.argmax(x.T), (2,)),
    "matmul": (lambda x: tl.matmul(x, np.ones((3, 2), np.float32)), (2, 3)),
    "conv2d": (lambda x: tl.conv2d(x, tl.ones((4, 2, 2, 2)) * x.mean(), stride=2, groups=2), (4, 3, 3)),
    "depthwise conv2d": (lambda x: tl.conv2d(x, tl.ones((4, 1, 2, 2)) * x.mean(), groups=4), (4, 3, 3)),
    "pooling": (lambda x: tl.avg_pool2d(tl.max_pool2d(x, 2, padding=1), 2), (1, 4, 4)),
    "rope": (lambda x: tl.rope(x, *tl.rope_tables(5, 4)), (5, 2, 4)),
    "attention": (lambda x: tl.attention(x, x, x, causal=True, sinks=tl.ones(8)), (300, 8, 4)),
    "causal_conv1d": (lambda x: tl.causal_conv1d(x, tl.ones((4, 3))), (5, 4)),
    "gated_delta_rule": (delta_rule, (3, 2, 4)),
    "selective_scan": (scan, (3, 4, 2)),
    "dropout": (lambda x: tl.dropout(x, key=jax.random.key(0)), (4,)),
    "sample": (lambda x: x * tl.sample(x, 0.7, 0.9, 3, key=jax.random.key(0))[:, None], (6,)),
}


@pytest.mark.parametrize("kind", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", OF_A_BATCH)
def test_a_split_batch_is_not_gathered(name, kind):
    (function, shape), mesh = OF_A_BATCH[name], two_devices(kind)

    def both_passes(x):
        out, pull_back = jax.vjp(function, x)
        return out, *pull_back(out)

    compiled = quick_jit(both_passes).lower(abstract(mesh, (8, *shape), "d")).compile()
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    assert [sharding.spec[0] for sharding in compiled.output_shardings] == ["d", "d"]


@pytest.mark.parametrize(
    ("function", "operands", "expected"),
    [
        (lambda x: tl.slice(x, 1, 0, 3), [((4, 6), "a", "b")], ("a", None)),
        (lambda x: tl.slice(x, 1, 0, 4), [((4, 6), "a", "b")], ("a", "b")),
        (lambda x: tl.reshape(x, (4, 3, 2)), [((4, 6), "a", "b")], ("a", None, None)),
        (lambda x: tl.reshape(x, -1), [((4, 6), "a", "b")], (("a", "b"),)),
        (lambda x: tl.reshape(x, (2, 4)), [((8,), ("a", "b"))], ("a", "b")),
        (tl.matmul, [((4, 6), "a", "b"), ((6, 2), "b")], ("a", None)),
        (tl.conv2d, [((2, 1, 3, 3), "a"), ((2, 1, 2, 2), "b")], ("a", "b", None, None)),
        (lambda w, i: tl.embedding(w, i.astype(int)), [((5, 2), None, "b"), ((4,), "a")], ("a", "b")),
        (lambda w, i: tl.embedding(w, i.astype(int)), [((5, 2), None, "a"), ((4,), "a")], ("a", None)),
    ],
)
def test_a_result_keeps_every_split_that_it_can(function, operands, expected):
    mesh = jax.sharding.AbstractMesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2)
    (result,) = jax.make_jaxpr(function)(*(abstract(mesh, *operand) for operand in operands)).out_avals
    assert result.sharding.spec == P(*expected)


def test_one_axis_split_over_different_mesh_axes_is_refused():
    mesh = jax.sharding.AbstractMesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2)
    with pytest.raises(ValueError, match=r"^cat: .*different mesh axes.*jax.sharding.reshard"):
        jax.make_jaxpr(tl.cat)([abstract(mesh, (2, 2), None, axis) for axis in "ab"])


def test_a_sort_on_a_mesh_draws_what_top_k_draws():
    logits = np.random.default_rng(0).integers(4, size=(16, 12)).astype(np.float32)
    settings = {"top_p": 0.9, "top_k": 5, "key": jax.random.key(1)}
    on_mesh = tl.sample(split(logits, two_devices()), **settings)
    np.testing.assert_array_equal(on_mesh, tl.sample(logits, **settings))


def small_model(table, weight, tokens):
    x = tl.layer_norm(tl.embedding(table, tokens))
    x = tl.reshape(x, (4, 3, 1, 2))
    x = tl.squeeze(tl.attention(x, x, x, causal=True), 2)
    return tl.matmul(x, weight)


@pytest.fixture
def model_inputs():
    generator = np.random.default_rng(0)
    return generator.normal(size=(5, 2)), generator.normal(size=(2, 5)), generator.integers(5, size=(4, 3))


def test_a_split_batch_stays_split(model_inputs):
    mesh, (table, weight, tokens) = two_devices(), model_inputs
    with jax.set_mesh(mesh):
        (logits,) = jax.make_jaxpr(small_model)(table, weight, split(tokens, mesh)).out_avals
    assert logits.sharding.spec == P("d", None, None)


def test_second_derivatives_on_an_explicit_mesh_that_is_not_the_current_one(model_inputs):
    def gradient_norm(table, weight, tokens):
        gradient = jax.grad(lambda w: tl.cross_entropy(small_model(table, w, tokens), tokens))(weight)
        return tl.sum(tl.mul(gradient, gradient))

    mesh, (table, weight, tokens) = two_devices(), model_inputs
    second = quick_jit(jax.grad(gradient_norm, 1))
    actual = second(split(table, mesh, None), split(weight, mesh, None), split(tokens, mesh))
    np.testing.assert_allclose(actual, second(table, weight, tokens), atol=1e-9)
