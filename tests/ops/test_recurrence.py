"""The ops of a recurrent layer on both kernels, at sizes that span several chunks and bands."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tljax as tl
from tests.quant.reference import normal, relative_error


def token_by_token(q, k, v, log_decay, beta, state):
    def step(state, token):
        q, k, v, log_decay, beta = token
        state *= jnp.exp(log_decay)[..., None, None]
        state += jnp.einsum("bh,bhk,bhv->bhkv", beta, k, v - jnp.einsum("bhk,bhkv->bhv", k, state))
        return state, jnp.einsum("bhk,bhkv->bhv", q, state)

    state, out = jax.lax.scan(step, state, [x.swapaxes(0, 1) for x in (q, k, v, log_decay, beta)])
    return out.swapaxes(0, 1), state


def both_passes(function, arrays):
    def run(*arrays):
        results, pull_back = jax.vjp(function, *arrays)
        return jax.tree.leaves(
            (results, pull_back(jax.tree.map(lambda x: normal(*x.shape, seed=7), results)))
        )

    return jax.jit(run)(*arrays)


def operands(seq, key_dim, value_dim):
    """The first head's keys nearly coincide and it hardly decays, which is the hard case for a chunk."""
    q, k = (normal(2, seq, 3, key_dim, seed=seed) for seed in (1, 2))
    k[:, :, 0] += 10
    log_decay = -np.abs(normal(2, seq, 3, seed=3)) * np.float32([[[1e-3, 0.3, 20]]])
    log_decay[:, seq // 2, 1] = -np.inf
    beta, k = 1 / (1 + np.exp(-3 * normal(2, seq, 3, seed=4))), k / np.linalg.norm(k, axis=-1, keepdims=True)
    return (
        q,
        k,
        normal(2, seq, 3, value_dim, seed=5),
        log_decay,
        beta,
        normal(2, 3, key_dim, value_dim, seed=6),
    )


@pytest.mark.parametrize("kernel", ["native", "xla"])
@pytest.mark.parametrize("sizes", [(1, 8, 8), (150, 20, 70)])
def test_values_and_gradients_equal_the_recurrence(monkeypatch, kernel, sizes):
    monkeypatch.setenv("TLJAX_KERNEL", kernel)
    ours, expected = (both_passes(rule, operands(*sizes)) for rule in (tl.gated_delta_rule, token_by_token))
    for got, wanted in zip(ours, expected, strict=True):
        assert relative_error(got, np.asarray(wanted)) < 1e-4


def test_the_backward_pass_keeps_no_state_for_each_token():
    seq, dim = 1024, 128
    heads, gates = np.zeros((seq, 1, dim), np.float32), np.zeros((seq, 1), np.float32)
    gradient = jax.jit(jax.grad(lambda *arrays: (tl.gated_delta_rule(*arrays)[0] ** 2).sum(), range(5)))
    compiled = gradient.lower(heads, heads, heads, gates, gates).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < seq * dim * dim * 4 / 8
    assert "lapack" not in compiled.as_text()  # Its batched calls can deadlock.


def scan_by_token(x, dt, a, b, c, state):
    def step(state, token):
        x, dt, b, c = token
        state = state * jnp.exp(dt * a[None])[..., None, None] + jnp.einsum("bh,bhn,bhp->bhnp", dt, b, x)
        return state, jnp.einsum("bhn,bhnp->bhp", c, state)

    b, c = (jnp.repeat(own, len(a) // own.shape[2], 2) for own in (b, c))
    state, out = jax.lax.scan(step, state, [own.swapaxes(0, 1) for own in (x, dt, b, c)])
    return out.swapaxes(0, 1), state


def scan_operands(seq, size=20, dim=70):
    """The heads forget hardly at all, slowly and at once."""
    dt, a = np.abs(normal(2, seq, 6, seed=2)), -np.float32([1e-3, 0.3, 300] * 2)
    b, c = (normal(2, seq, 2, size, seed=seed) for seed in (3, 4))
    return normal(2, seq, 6, dim, seed=1), dt, a, b, c, normal(2, 6, size, dim, seed=6)


@pytest.mark.parametrize("kernel", ["native", "xla"])
@pytest.mark.parametrize("seq", [1, 150])
def test_the_scan_and_its_gradients_equal_the_recurrence(monkeypatch, kernel, seq):
    monkeypatch.setenv("TLJAX_KERNEL", kernel)
    ours, expected = (both_passes(rule, scan_operands(seq)) for rule in (tl.selective_scan, scan_by_token))
    for got, wanted in zip(ours, expected, strict=True):
        assert relative_error(got, np.asarray(wanted)) < 1e-4
    x, dt, *others, state = scan_operands(seq)
    np.testing.assert_array_equal(tl.selective_scan(x, 0 * dt, *others, state)[1], state)


def test_the_scan_s_backward_pass_keeps_no_state_for_each_token():
    seq, dim = 1024, 128
    heads, dt = np.zeros((seq, 1, dim), np.float32), np.zeros((seq, 1), np.float32)
    gradient = jax.jit(jax.grad(lambda *arrays: (tl.selective_scan(*arrays)[0] ** 2).sum(), range(5)))
    compiled = gradient.lower(heads, dt, dt[0], heads, heads).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < seq * dim * dim * 4 / 8


@pytest.mark.parametrize("kernel", ["native", "xla"])
@pytest.mark.parametrize(("seq", "size"), [(1, 4), (40, 4), (3, 1)])
def test_the_convolution_and_its_gradients_equal_xla_s(monkeypatch, kernel, seq, size):
    monkeypatch.setenv("TLJAX_KERNEL", kernel)
    arrays = normal(2, seq, 530), normal(530, size, seed=2), normal(2, size - 1, 530, seed=3)

    def general(x, weight, history):
        rows = jnp.concatenate([history, x], 1).mT
        return jax.lax.conv_general_dilated(rows, weight[:, None], [1], "VALID", feature_group_count=530).mT

    ours, expected = (both_passes(function, arrays) for function in (tl.causal_conv1d, general))
    for got, wanted in zip(ours, expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)
