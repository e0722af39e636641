"""`tl.jvp` and `tl.jacfwd` against JAX's own, on a function that JAX can take forward."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tljax as tl
from tests.ops.case import quick_jit

PARAMETERS, X = {"w": np.array([[1.0, -2.0], [0.5, 0.3]])}, np.array([0.2, -0.4])


def model(module):
    def call(parameters, x, gain=1.0):
        out = module.tanh(module.matmul(parameters["w"], x)) * gain
        return {"out": out, "total": module.sum(out)}, module.argmax(out)

    return call


def assert_same(ours, theirs):
    actual, expected = quick_jit(lambda *args: (ours(*args), theirs(*args)))(PARAMETERS, X)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6, strict=True), actual, expected)


@pytest.mark.parametrize("argnums", [0, -1, (1, 0)])
def test_jacfwd(argnums):
    assert_same(
        lambda *args: tl.jacfwd(model(tl), argnums, has_aux=True)(*args, gain=2.0),
        lambda *args: jax.jacfwd(model(jnp), argnums, has_aux=True)(*args, gain=2.0),
    )


def test_jvp_of_pytrees_with_an_auxiliary_result():
    assert_same(
        lambda *args: tl.jvp(model(tl), args, args, has_aux=True),
        lambda *args: jax.jvp(model(jnp), args, args, has_aux=True),
    )


def test_jacfwd_nests():
    assert_same(
        tl.jacfwd(tl.jacfwd(lambda *args: model(tl)(*args)[0], 1)),
        jax.jacfwd(jax.jacfwd(lambda *args: model(jnp)(*args)[0], 1)),
    )


def test_integers_have_no_tangent():
    def scaled(x, n):
        return tl.mul(x, n), n

    _, (tangent, none) = tl.jvp(scaled, (2.0, 3), (1.0, np.zeros((), jax.dtypes.float0)))
    assert (tangent, none.dtype) == (3, jax.dtypes.float0)


def test_jvp_passes_through_scan_and_not_through_while_loop():
    def scanned(x):
        return jax.lax.scan(lambda y, _: (tl.mul(y, x), None), x, length=2)[0]

    assert tl.jvp(scanned, (2.0,), (1.0,)) == (8, 12)
    with pytest.raises(ValueError, match="while_loop"):
        tl.jvp(lambda x: jax.lax.while_loop(lambda y: y < 5, lambda y: tl.mul(y, x), x), (2.0,), (1.0,))


def test_jacfwd_names_a_missing_argument():
    with pytest.raises(TypeError, match="jacfwd: argnums is 1"):
        tl.jacfwd(tl.exp, 1)(X)
