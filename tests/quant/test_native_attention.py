import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.quant.reference import normal, relative_error
from tljax.quant.kernels import native
from tljax.quant.kernels.native.attention import attend, reserve_cache


def causal_attention(q, k, v):
    """In float64, for one sequence [length, heads, dim]."""
    k, v = (np.float64(x).repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1])
    scores = np.where(np.tri(len(q), dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


def poisoned_cache(slots, heads, dim, dtype):
    assert native.available()
    return [jnp.full_like(array, jnp.nan) for array in reserve_cache(1, slots, 96, heads, dim, dtype)[0]]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dtype"),
    [(9, 3, 64, "float16"), (2, 2, 6, "float32"), (14, 1, 80, "float32"), (4, 2, 34, "float16")],
)
def test_pieces_of_any_length_add_up_to_causal_attention(heads, kv_heads, dim, dtype):
    q = 3 * normal(2, 96, heads, dim)
    k, v = (normal(2, 96, kv_heads, dim, seed=seed) for seed in (2, 3))
    v[..., 0] *= 1e-6  # subnormal in float16
    cache, pieces = poisoned_cache(3, kv_heads, dim, dtype), []
    for start, stop in [(0, 1), (1, 48), (48, 49), (49, 96)]:
        new = (x[:, start:stop] for x in (q, k, v))
        piece, *cache = jax.jit(attend)(*new, np.int32([2, 0]), np.int32([start, start]), *cache)
        pieces.append(piece)
    got = np.concatenate(pieces, axis=1)
    expected = np.stack([causal_attention(q[b], k[b].astype(dtype), v[b].astype(dtype)) for b in range(2)])
    assert relative_error(got, expected) < 1e-5
    assert relative_error(got[..., 0], expected[..., 0]) < 1e-5


@pytest.mark.parametrize(("slot", "start"), [(1, 0), (-1, 0), (0, 95), (0, -1)])
def test_a_place_outside_the_cache_is_refused(slot, start):
    x, cache = normal(1, 2, 1, 8), poisoned_cache(1, 1, 8, "float32")
    with pytest.raises(Exception, match="outside the attention cache"):
        jax.block_until_ready(attend(x, x, x, np.int32([slot]), np.int32([start]), *cache))
