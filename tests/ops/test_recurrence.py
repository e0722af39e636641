"""The gated delta rule on inputs longer than a chunk, against the recurrence itself."""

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

    def both_passes(rule):
        def run(*arrays):
            results, pull_back = jax.vjp(rule, *arrays)
            return *results, *pull_back(tuple(normal(*x.shape, seed=7) for x in results))

        return jax.jit(run)(*operands(*sizes))

    for ours, expected in zip(both_passes(tl.gated_delta_rule), both_passes(token_by_token), strict=True):
        assert relative_error(ours, np.asarray(expected)) < 1e-4


def test_the_backward_pass_keeps_no_state_for_each_token():
    seq, dim = 1024, 128
    heads, gates = np.zeros((seq, 1, dim), np.float32), np.zeros((seq, 1), np.float32)
    gradient = jax.jit(jax.grad(lambda *arrays: (tl.gated_delta_rule(*arrays)[0] ** 2).sum(), range(5)))
    compiled = gradient.lower(heads, heads, heads, gates, gates).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < seq * dim * dim * 4 / 8
    assert "lapack" not in compiled.as_text()  # Its batched calls can deadlock.


def test_a_convolution_continues_from_its_history():
    x, weight = normal(2, 9, 5), normal(5, 4)
    np.testing.assert_allclose(
        tl.causal_conv1d(x[:, 6:], weight, x[:, 3:6]), tl.causal_conv1d(x, weight)[:, 6:], atol=1e-6
    )
