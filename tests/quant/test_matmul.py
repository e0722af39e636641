import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tljax as tl
from tests.quant.reference import normal, random_weight, relative_error
from tljax.quant import kernels
from tljax.quant.formats import FORMATS

both_kernels = pytest.mark.parametrize("kernel", ["native", "xla"])


@pytest.mark.parametrize("type", FORMATS)
def test_xla_kernel_and_gradient_on_every_format(type):
    q, w = random_weight(type, 275, 3 * FORMATS[type].block_size)
    x, g = normal(2, 3, w.shape[1]), normal(2, 3, 275)

    @jax.jit
    def results(x, q):
        rounded, pull = jax.vjp(lambda x: tl.qmatmul(x, q, "int8", "xla"), x)
        return tl.qmatmul(x, q, kernel="xla"), rounded, *pull(g)

    exact, rounded, gradient = results(x, q)
    assert relative_error(exact, x @ w.T) < 1e-5
    assert relative_error(rounded, x @ w.T) < 1e-2
    assert relative_error(gradient, g @ w) < 1e-5


@pytest.mark.parametrize("type", ["Q4_K", "Q5_0"])
def test_kernels_round_activations_alike(type):
    (q, w), x = random_weight(type, 32, 512), normal(4, 512)
    native, xla = (tl.qmatmul(x, q, "int8", kernel) for kernel in ("native", "xla"))
    assert relative_error(native, np.asarray(xla)) < 1e-4 < relative_error(native, x @ w.T)


@both_kernels
@pytest.mark.parametrize("leading", [(), (0,), (2, 0), (2, 1, 3)])
def test_any_leading_shape(kernel, leading):
    (q, w), x = random_weight("Q8_0", 19, 32), normal(*leading, 32)
    y, pull = jax.vjp(lambda x: tl.qmatmul(x, q, kernel=kernel), x)
    np.testing.assert_allclose(y, x @ w.T, atol=1e-4)
    np.testing.assert_allclose(pull(y)[0], x @ w.T @ w, atol=1e-3)


@pytest.mark.parametrize(("n", "k"), [(0, 32), (3, 0)])
def test_empty_weights(n, k):
    q, x = tl.QTensor.from_bytes(b"", "Q8_0", (n, k)), normal(2, k)
    y, pull = jax.vjp(lambda x: tl.qmatmul(x, q), x)
    np.testing.assert_array_equal(y, np.zeros((2, n)))
    np.testing.assert_array_equal(pull(y)[0], np.zeros((2, k)))


@pytest.mark.parametrize(("dtype", "limit"), [("float16", 2e-3), ("bfloat16", 2e-2), ("float64", 1e-12)])
def test_the_result_and_gradient_keep_the_dtype(dtype, limit):
    q, w = random_weight("Q8_0", 19, 32)
    with jax.enable_x64(dtype == "float64"):
        x = jnp.asarray(normal(3, 32), dtype)
        y, pull = jax.vjp(lambda x: tl.qmatmul(x, q), x)
        assert y.dtype == pull(y)[0].dtype == dtype
        assert relative_error(y, np.asarray(x, np.float64) @ w.T) < limit


def loss_of(f):
    return lambda x: jnp.sin(f(x)).sum()


TRANSFORMS = {
    "vmap": lambda f: jax.vmap(f, out_axes=1),
    "vmap on axis 1": lambda f: lambda x: jax.vmap(f, in_axes=1)(x.T),
    "vmap of grad": lambda f: jax.vmap(jax.grad(loss_of(f))),
    "grad of vmap": lambda f: jax.grad(loss_of(jax.vmap(f))),
    "grad of grad": lambda f: jax.grad(loss_of(jax.grad(loss_of(f)))),
    "hessian": lambda f: jax.hessian(loss_of(f)),
    "jvp": lambda f: lambda x: tl.jvp(f, (x,), (x[::-1],))[1],
    "scan": lambda f: jax.grad(loss_of(lambda x: jax.lax.scan(lambda x, _: (f(x), None), x, length=2)[0])),
    "checkpoint": lambda f: jax.grad(loss_of(jax.checkpoint(f))),
}


@both_kernels
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_agree_with_a_dense_matmul(kernel, name):
    (q, w), x = random_weight("Q5_0", 32, 32), normal(3, 32)
    got = jax.jit(TRANSFORMS[name](lambda x: tl.qmatmul(x, q, kernel=kernel)))(x)
    expected = jax.jit(TRANSFORMS[name](lambda x: x @ np.float32(w.T)))(x)
    assert relative_error(got, np.asarray(expected)) < 1e-5


@both_kernels
def test_int8_is_straight_through(kernel):
    (q, w), x, t = random_weight("Q4_K", 20, 256), normal(256), normal(256, seed=2)
    value, tangent = tl.jvp(lambda x: tl.qmatmul(x, q, "int8", kernel), (x,), (t,))
    assert relative_error(tangent, w @ t) < 1e-5 < relative_error(value, w @ x)


@both_kernels
def test_integer_has_int8_s_product_and_nearly_its_gradient(kernel):
    (q, w), x, g = random_weight("Q4_K", 300, 256), normal(3, 256), normal(3, 300)
    (y, pull), (expected, exact) = (
        jax.vjp(lambda x, mode=mode: tl.qmatmul(x, q, mode, kernel), x) for mode in ("integer", "int8")
    )
    np.testing.assert_array_equal(y, expected)
    assert relative_error(exact(g)[0], g @ w) < 1e-5
    assert relative_error(pull(g)[0], g @ w) < 1e-3


def test_the_hessian_goes_through_a_rounded_gradient():
    q, w = random_weight("Q8_0", 20, 32)
    hessian = jax.hessian(lambda x: (tl.qmatmul(x, q, "integer") ** 2).sum() / 2)(normal(32))
    assert relative_error(hessian, w.T @ w) < 1e-5


def test_stacked_weights_under_scan_and_vmap():
    weights, dense = zip(*(random_weight("Q4_0", 32, 32, seed) for seed in range(2)), strict=True)
    stack, x = jax.tree.map(lambda *leaves: jnp.stack(leaves), *weights), normal(32)
    chain = jax.grad(lambda x: jax.lax.scan(lambda x, q: (tl.qmatmul(x, q), None), x, stack)[0].sum())
    assert relative_error(chain(x), np.ones(32) @ dense[1] @ dense[0]) < 1e-5
    assert relative_error(jax.vmap(tl.qmatmul, (None, 0))(x, stack), np.stack(dense) @ x) < 1e-5


def test_it_runs_with_jit_disabled():
    (q, w), x = random_weight("Q8_0", 16, 32), normal(32)
    with jax.disable_jit():
        assert relative_error(tl.qmatmul(x, q), w @ x) < 1e-5
        assert relative_error(jax.grad(lambda x: tl.qmatmul(x, q).sum())(x), w.sum(0)) < 1e-5


def native_calls(f, *arguments):
    return jax.jit(f).lower(*arguments).as_text().count("custom_call @tljax_qmatmul")


def test_the_chosen_kernel_is_the_one_in_the_program(monkeypatch):
    q, x = random_weight("Q4_K", 16, 256)[0], normal(5, 256)
    assert native_calls(jax.vmap(lambda x: tl.qmatmul(x, q)), x) == 1
    assert native_calls(jax.grad(loss_of(lambda x: tl.qmatmul(x, q))), x) == 2
    monkeypatch.setenv("TLJAX_KERNEL", "xla")
    assert native_calls(lambda x: tl.qmatmul(x, q), x) == 0
    assert tl.kernel_name() == "xla"


def test_without_the_library_it_warns_once_and_still_works(monkeypatch):
    monkeypatch.setattr(kernels.native, "available", lambda: False)
    kernels._warn_slow_path.cache_clear()
    (q, w), x = random_weight("Q8_0", 21, 32), normal(11, 32)
    with pytest.warns(RuntimeWarning, match="install a C\\+\\+ compiler") as caught:
        tl.qmatmul(x[:9], q)
        assert relative_error(tl.qmatmul(x, q), x @ w.T) < 1e-5
    assert len(caught) == 1


@both_kernels
@pytest.mark.parametrize("closed_over", [False, True])
def test_no_layer_is_ever_dense(kernel, closed_over):
    layers = [random_weight("Q4_K", 2048, 2048)[0]]
    layers += [jax.tree.map(lambda data, i=i: data ^ np.uint32(i), layers[0]) for i in range(1, 8)]

    def loss(x, layers):
        for q in layers:
            x = jnp.tanh(tl.qmatmul(x, q, kernel=kernel))
        return x.sum()

    f, arguments = (lambda x: loss(x, layers), ()) if closed_over else (loss, (layers,))
    compiled = jax.jit(jax.grad(f)).lower(normal(8, 2048), *arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2048 * 2048 * 4
    assert "f32[2048,2048]" not in compiled.as_text()


@both_kernels
@pytest.mark.parametrize(
    ("x_spec", "w_spec", "out_spec", "reductions"),
    [(jax.P("d"), jax.P(), jax.P("d"), 0), (jax.P(), jax.P("d"), jax.P(None, "d"), 1)],
    ids=["rows", "weights"],
)
def test_shard_map_runs_on_each_shard(kernel, x_spec, w_spec, out_spec, reductions):
    (q, w), x, g = random_weight("Q8_0", 64, 32), normal(4, 32), normal(4, 64)
    mesh = jax.sharding.Mesh(jax.devices(), "d")
    specs = {"mesh": mesh, "in_specs": (x_spec, w_spec), "out_specs": out_spec}
    sharded = jax.shard_map(lambda x, q: tl.qmatmul(x, q, kernel=kernel), **specs)

    def both(x, q):
        y, pull = jax.vjp(lambda x: sharded(x, q), x)
        return y, *pull(g)

    compiled = jax.jit(both).lower(x, q).compile()
    y, gradient = compiled(x, q)
    assert relative_error(y, x @ w.T) < 1e-5
    assert relative_error(gradient, g @ w) < 1e-5
    assert "all-gather" not in compiled.as_text()
    assert compiled.as_text().count(" all-reduce(") == reductions


@both_kernels
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize(("x_spec", "w_spec"), [(("d",), ()), ((), ("d",)), ((None, "d"), ())])
def test_plain_jit_on_a_mesh(kernel, axis_type, x_spec, w_spec):
    (q, w), x = random_weight("Q8_0", 64, 32), normal(4, 32)
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (jax.sharding.AxisType[axis_type],))):
        placed = jax.device_put(x, jax.P(*x_spec)), q.to(jax.P(*w_spec))
        gradient = jax.jit(jax.grad(lambda x, q: (tl.qmatmul(x, q, kernel=kernel) ** 2).sum()))(*placed)
    assert relative_error(gradient, 2 * x @ w.T @ w) < 1e-5


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q: tl.qmatmul(normal(2, 31), q), ValueError, "last axis must be k = 32"),
        (lambda q: tl.qmatmul(1.0, q), ValueError, "last axis must be k = 32"),
        (lambda q: tl.qmatmul(np.ones(32, np.int32), q), TypeError, "floats as x, got int32"),
        (lambda q: tl.qmatmul(normal(32), normal(16, 32)), TypeError, "takes a QTensor"),
        (lambda q: tl.qmatmul(normal(32), q, "int4"), ValueError, "got 'int4'"),
        (lambda q: tl.qmatmul(normal(32), q, kernel="fast"), ValueError, "unknown kernel 'fast'"),
        (lambda q: tl.qmatmul(normal(32), jax.tree.map(lambda a: a * 0.5, q)), ValueError, "must be uint32"),
        (
            lambda q: tl.qmatmul(normal(32), jax.tree.map(lambda a: a[None], q)),
            ValueError,
            "use vmap or scan",
        ),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(random_weight("Q8_0", 16, 32)[0])
