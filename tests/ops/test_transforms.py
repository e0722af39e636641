"""Every row under vmap and in higher derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tljax as tl
from tests.ops.case import quick_jit, stack
from tests.ops.table import DIFFERENTIABLE, WITH_OPERANDS

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize("case", WITH_OPERANDS, ids=str)
def test_vmap_and_vmap_of_grad_on_the_last_axis_of_each_argument(case):
    positions = range(len(case.args))

    def mapped(args, batch, position):
        def of_one(x):
            return case.results(*args[:position], x, *args[position + 1 :])

        return jax.vmap(of_one, in_axes=-1)(batch)

    batches = [stack(case.pair(i), axis=-1)[i] for i in positions]
    actual = quick_jit(lambda args, batches: [mapped(args, batches[i], i) for i in positions])(
        case.args, batches
    )
    case.assert_close(actual, [stack([case.compiled(*args) for args in case.pair(i)]) for i in positions])


@pytest.mark.slow
@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_grad_of_vmap_on_all_arguments(case):
    batch = stack(case.pair(0))
    actual = quick_jit(jax.grad(lambda *args: jax.vmap(case.loss)(*args).sum(), case.floats))(*batch)
    case.assert_close(actual, stack([case.compiled(*args)[1] for args in case.pair(0)]))


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_jvp_grad_of_grad_and_hessian(case):
    point = [case.args[i] for i in case.floats]
    direction = [np.asarray(np.random.default_rng(i).uniform(-1, 1, x.shape)) for i, x in enumerate(point)]

    def loss(floats):
        return case.loss(*case.with_floats(floats))

    def along(gradients):
        return sum(jnp.tensordot(g, d, d.ndim) for g, d in zip(gradients, direction, strict=True))

    @quick_jit
    def derivatives(point):
        slope = tl.jvp(loss, [point], [direction])[1]
        twice_reverse = jax.grad(lambda floats: along(jax.grad(loss)(floats)))(point)
        return slope, twice_reverse, [along(row) for row in jax.hessian(loss)(point)]

    def gradients_at(step):
        moved = [np.asarray(x + step * d) for x, d in zip(point, direction, strict=True)]
        return [np.asarray(g) for g in case.compiled(*case.with_floats(moved))[1]]

    slope, twice_reverse, from_hessian = derivatives(point)
    case.assert_close(slope, sum(np.vdot(g, d) for g, d in zip(gradients_at(0), direction, strict=True)))
    sides = zip(gradients_at(case.step), gradients_at(-case.step), strict=True)
    differences = [(ahead - behind) / (2 * case.step) for ahead, behind in sides]
    case.assert_close(from_hessian, differences)
    # A rule that is not the derivative has no symmetric Hessian, and reverse mode gives its transpose.
    if "differences" not in case.exempt:
        case.assert_close(twice_reverse, differences)
