import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tljax import ffi

X = jnp.array([[1.0, 2.0], [3.0, 4.0]])


def test_grad_vmap_and_jit_compose():
    offset = ffi.Handle([1.0, -1.0])

    @ffi.functional
    def loss(parameters, x, scale):
        ffi.tl_cuda_add_assign(x, offset)
        return ffi.tl_cuda_scale(ffi.tl_cuda_sum(parameters["w"] * x * x), scale)

    gradients = jax.jit(jax.vmap(jax.grad(loss, (0, 1)), (None, 0, None)))({"w": X[0]}, X, 0.5)
    shifted = np.asarray(X) + offset.numpy()[None]
    np.testing.assert_allclose(gradients[0]["w"], 0.5 * shifted**2)
    np.testing.assert_allclose(gradients[1], shifted * [1, 2])


def test_detach_and_no_grad_stop_the_gradient():
    def f(x):
        with ffi.no_grad():
            frozen = x * x
        return ffi.tl_cuda_sum(x * x.detach() + frozen)

    with ffi.no_grad():
        np.testing.assert_array_equal(jax.grad(ffi.functional(f))(X), X)


def test_the_tape_works_inside_and_can_be_differentiated():
    @ffi.functional
    def slope(x):
        ffi.tl_cuda_enable_grad(x)
        (x * x * x).backward()
        return ffi.tl_cuda_sum(x.grad)

    np.testing.assert_array_equal(jax.jit(jax.grad(slope))(X), 6 * X)


def test_integer_labels_map_under_vmap():
    losses = jax.vmap(ffi.functional(ffi.tl_cuda_cross_entropy))(X, jnp.array([0, 1]))
    np.testing.assert_allclose(losses, np.log1p(np.exp([1, -1])), rtol=1e-6)


def test_random_ops_need_a_key_and_depend_on_it_alone():
    f = ffi.functional(lambda x: [ffi.tl_cuda_dropout(x, 0.5, True) for _ in range(2)])
    x = jnp.ones(64)
    with pytest.raises(ValueError, match="key="):
        f(x)
    first, again, other = (np.array(f(x, key=jax.random.key(seed))) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert (first != other).any()
    assert (first[0] != first[1]).any()


@pytest.mark.parametrize(
    "change", [lambda w: ffi.tl_cuda_add_assign(w, w), ffi.tl_cuda_backward, ffi.tl_cuda_free]
)
def test_changing_a_captured_handle_is_refused(change):
    w = ffi.Handle([1.0], requires_grad=True)
    with pytest.raises(ValueError, match="not pure"):
        ffi.functional(lambda: change(w))()
    assert repr(w) == "Handle([1.], shape=(1,), f32, leaf)"


def test_greedy_sampling_and_idle_dropout_need_no_key():
    f = ffi.functional(lambda x: ffi.tl_cuda_sample(ffi.tl_cuda_dropout(x, 0.0, True), 0.0, 0.9))
    assert f(X) == 3
