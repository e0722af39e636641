"""Every row's value and gradient, against NumPy, finite differences and PyTorch."""

import jax
import numpy as np
import pytest

import tljax as tl
from tests.ops.case import phases
from tests.ops.formulas import replaced
from tests.ops.table import CASES, DIFFERENTIABLE

pytestmark = pytest.mark.usefixtures("float64")

OPS = sorted(set(tl.ops.__all__) - {"jvp", "jacfwd"})
WITHOUT_GRADIENT = {
    *("argmax", "argmin", "causal_mask", "detach", "ones", "randn", "sample", "zeros"),
    *("eq", "ge", "gt", "le", "lt", "neq"),
}


def test_every_public_op_has_a_row():
    assert {case.op for case in CASES} == set(OPS)
    assert {case.op for case in DIFFERENTIABLE} == set(OPS) - WITHOUT_GRADIENT


@pytest.mark.parametrize("name", OPS)
def test_docstring_speaks_of_the_gradient(name):
    assert "gradient" in getattr(tl, name).__doc__


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_is_a_custom_vjp_and_leaks_no_tracer(case):
    with jax.checking_leaks():
        assert "custom_vjp_call" in str(jax.make_jaxpr(case)(*case.args))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_value_follows_the_formula(case):
    case.assert_close(case.compiled(*case.args)[0], case.formula(*case.args))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_eager_matches_jit(case):
    case.assert_close(case.results(*case.args), case.compiled(*case.args))


@pytest.mark.parametrize("case", [case for case in CASES if case.gradient], ids=str)
def test_gradient_follows_the_documented_rule(case):
    out = case.formula(*case.args)
    g = np.cos(out + phases(np.shape(out)))
    case.assert_close(case.compiled(*case.args)[1], case.gradient(g, *case.args))


def central_differences(case, position):
    x = case.args[position]

    def loss(index, step):
        out = case.formula(
            *case.args[:position], replaced(x, index, x[index] + step), *case.args[position + 1 :]
        )
        return np.sin(out + phases(np.shape(out))).sum()

    rises = [loss(index, case.step) - loss(index, -case.step) for index in np.ndindex(x.shape)]
    return np.reshape(rises, x.shape) / (2 * case.step)


def assert_close_unless_exempt(case, reference, actual, expected):
    """An exemption must be needed, and the row must then have a documented rule to follow."""
    if reference in case.exempt:
        assert case.gradient
        with pytest.raises(AssertionError):
            case.assert_close(actual, expected)
    else:
        case.assert_close(actual, expected)


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_gradient_matches_finite_differences(case):
    expected = [central_differences(case, position) for position in case.floats]
    assert_close_unless_exempt(case, "differences", case.compiled(*case.args)[1], expected)


@pytest.mark.reference
@pytest.mark.parametrize(
    "case", [case for case in CASES if case.torch or "torch" not in case.exempt], ids=str
)
def test_matches_pytorch(case):
    import torch

    args = [torch.tensor(x, requires_grad=case.differentiable and x.dtype.kind == "f") for x in case.args]
    out = case.torch(torch, *args) if case.torch else getattr(torch, case.op)(*args)
    value, gradients = case.compiled(*case.args)
    case.assert_close(value, jax.tree.map(lambda x: x.detach().numpy(), out))
    if case.differentiable:
        torch.sin(out + torch.tensor(phases(tuple(out.shape)))).sum().backward()
        assert_close_unless_exempt(case, "torch", gradients, [args[i].grad.numpy() for i in case.floats])


def test_only_an_option_takes_a_gradient_away_from_the_derivative():
    departing = [case for case in DIFFERENTIABLE if "differences" in case.exempt]
    assert [case.name for case in departing if not case.options] == []
    assert {case.op for case in departing} <= {case.op for case in DIFFERENTIABLE if not case.exempt}
