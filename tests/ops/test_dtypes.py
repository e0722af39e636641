"""Types of results and gradients, and accuracy in half precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tljax as tl
from tests.ops.case import UNOPTIMIZED, quick_jit
from tests.ops.table import DIFFERENTIABLE

FLOATS = [jnp.float16, jnp.bfloat16, jnp.float32]
SAME_TYPE = [case for case in DIFFERENTIABLE if not case.float32]
BINARY = {"add": jnp.add, "sub": jnp.subtract, "mul": jnp.multiply, "div": jnp.divide}
BINARY |= {"pow": jnp.power, "rem": jnp.fmod}
UNARY = {name: getattr(jnp, name) for name in ("abs", "exp", "sqrt", "tanh", "sum", "mean", "max", "argmin")}
UNARY |= {"neg": jnp.negative, "relu": jax.nn.relu, "gelu": jax.nn.gelu}


def in_type(case, dtype):
    return case.with_floats([case.args[i].astype(dtype) for i in case.floats])


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("dtype", [jnp.bfloat16, *(pytest.param(t, marks=pytest.mark.slow) for t in "efd")])
@pytest.mark.parametrize("case", SAME_TYPE, ids=str)
def test_values_and_gradients_keep_their_type(case, dtype):
    results = jax.eval_shape(case.results, *in_type(case, dtype))
    assert {x.dtype for x in jax.tree.leaves(results)} == {np.dtype(dtype)}


@pytest.mark.slow
@pytest.mark.parametrize("case", SAME_TYPE, ids=str)
def test_narrow_types_are_accurate_to_their_precision(case):
    def value_and_gradients(args):
        out, pull_back = jax.vjp(lambda *floats: case(*case.with_floats(floats)), *args)
        return out, *pull_back(jnp.arange(out.size).reshape(out.shape).astype(out.dtype) % 3)

    rounded = [[case.args[i].astype(dtype) for i in case.floats] for dtype in FLOATS]
    # With the usual code generator, since it decides where to round.
    in_each_type = jax.jit(lambda each: list(map(value_and_gradients, each)), compiler_options=UNOPTIMIZED)
    in_float64 = quick_jit(value_and_gradients)
    for dtype, args, actual in zip(FLOATS, rounded, in_each_type(rounded), strict=True):
        with jax.enable_x64():
            expected = jax.device_get(in_float64([x.astype(float) for x in args]))
        for ours, exact in zip(jax.device_get(actual), expected, strict=True):
            assert ours.dtype == dtype
            relative = 16 * float(jnp.finfo(dtype).eps) * np.abs(exact).max()
            # A small gradient can be the difference of float32 terms near 1, and carries their rounding.
            assert np.abs(ours.astype(float) - exact).max() <= relative + 2 * np.finfo(np.float32).eps, dtype


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", BINARY)
def test_python_scalars_do_not_widen(name, dtype):
    def with_scalars(x):
        binary = getattr(tl, name)
        return tl.clamp(binary(tl.sqrt(2.0), binary(tl.where(True, x, 0.0), 2)), 0, 1.5)

    value, gradient = jax.eval_shape(jax.value_and_grad(with_scalars), np.ones((), dtype))
    assert value.dtype == gradient.dtype == dtype


def test_each_gradient_has_the_type_of_its_own_operand():
    x, weight = np.ones((2, 2), jnp.bfloat16), np.ones(2, np.float32)
    for function in (tl.mul, tl.matmul, tl.rms_norm, lambda x, w: tl.cat([x, w[None]])):
        gradients = jax.eval_shape(jax.grad(lambda x, w, f=function: tl.sum(f(x, w)), (0, 1)), x, weight)
        assert [g.dtype for g in gradients] == [jnp.bfloat16, jnp.float32]


@pytest.mark.parametrize("dtype", [np.int64, np.uint8])
def test_numpy_integers_behave_as_in_jax_numpy(dtype):
    a, b = np.array([7, -7, 0]).astype(dtype), np.array([3, 2, 1], dtype)

    @quick_jit
    def pairs(a, b):
        results = [(getattr(tl, name)(a), theirs(a)) for name, theirs in UNARY.items()]
        for name, theirs in BINARY.items():
            results += [(getattr(tl, name)(a, other), theirs(a, other)) for other in (b, 2, 2.5)]
        return [*results, (tl.matmul(a, b), a @ b), (tl.clamp(a, 1, 5), jnp.clip(a, 1, 5))]

    for ours, theirs in pairs(a, b):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-6)


def test_an_integer_operand_beside_a_float_one():
    gradient = jax.grad(lambda x: tl.sum(tl.pow(x, np.arange(3))))(np.float32(-2))
    assert gradient == 0 + 1 + 2 * -2


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_half_precision_accumulates_in_float32(dtype):
    @quick_jit
    def results(ones):
        uses = jax.grad(lambda w: tl.sum(tl.embedding(w, jnp.zeros(4096, int))))(ones[:1, None])
        shared = jax.grad(lambda b: tl.sum(tl.add(ones[:4096], b)))(ones[0])
        return tl.mean(ones), tl.rms_norm(1000 * ones)[0], tl.softmax(ones)[0], uses[0, 0], shared

    assert [float(x) for x in results(np.ones(2**17, dtype))] == [1, 1, 2**-17, 4096, 4096]
