"""Every row's gradient on two devices."""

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


# The ops have no code of their own for an automatic mesh, so a row's variants would only repeat it.
ON_MESHES = [pytest.param(case, AxisType.Explicit) for case in WITH_OPERANDS] + [
    pytest.param(case, AxisType.Auto, marks=pytest.mark.slow)
    for case in WITH_OPERANDS
    if case.name == case.op
]


@pytest.mark.parametrize(("case", "kind"), ON_MESHES, ids=str)
def test_leading_axes_split_over_a_mesh(case, kind):
    mesh = two_devices(kind)
    with jax.set_mesh(mesh):
        actual = quick_jit(case.results)(*(split(x, mesh) for x in case.args))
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
