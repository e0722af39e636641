import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tljax as tl
from tests.quant.reference import normal, relative_error
from tljax.native.attention import attend, reserve_cache
from tljax.quant.kernels import native


def causal_attention(q, k, v):
    """In float64, for one sequence [length, heads, dim]."""
    k, v = (np.float64(x).repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1])
    scores = np.where(np.tri(len(q), dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


def poisoned_cache(slots, heads, dim, dtype):
    assert native.available()
    return tuple(jnp.full_like(array, jnp.nan) for array in reserve_cache(1, slots, 96, heads, dim, dtype)[0])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dtype", "interleaved"),
    [
        (9, 3, 64, "float16", True),
        (2, 2, 6, "float32", True),
        (14, 1, 80, "float32", False),
        (4, 2, 34, "float16", False),
    ],
)
def test_pieces_of_any_length_add_up_to_causal_attention(heads, kv_heads, dim, dtype, interleaved):
    q = 3 * normal(2, 96, heads, dim)
    k, v = (normal(2, 96, kv_heads, dim, seed=seed) for seed in (2, 3))
    v[..., 0] *= 1e-6  # subnormal in float16
    cache, pieces = poisoned_cache(3, kv_heads, dim, dtype), []
    rotation = [np.asarray(table) for table in tl.rope_tables(np.arange(192).reshape(2, 96), dim)]
    for start, stop in [(0, 1), (1, 48), (48, 49), (49, 96)]:
        new = [x[:, start:stop] for x in (q, k, v, *rotation)]
        places = np.int32([2, 0]), np.int32([start, start])
        piece, cache = jax.jit(attend, static_argnums=2)(new[:3], new[3:], interleaved, places, cache)
        pieces.append(piece)
    got = np.concatenate(pieces, axis=1)
    q, k = (np.asarray(tl.rope(x, *rotation, interleaved=interleaved)) for x in (q, k))
    expected = np.stack([causal_attention(q[b], k[b].astype(dtype), v[b].astype(dtype)) for b in range(2)])
    # A turned key that differs in its last bit may round to the next float16.
    limit = 1e-5 if dtype == "float32" else 1e-4
    assert relative_error(got, expected) < limit
    assert relative_error(got[..., 0], expected[..., 0]) < limit


@pytest.mark.parametrize(("slot", "start"), [(1, 0), (-1, 0), (0, 95), (0, -1)])
def test_a_place_outside_the_cache_is_refused(slot, start):
    x, table, cache = normal(1, 2, 1, 8), normal(1, 2, 4), poisoned_cache(1, 1, 8, "float32")
    with pytest.raises(Exception, match="outside the attention cache"):
        jax.block_until_ready(
            attend((x, x, x), (table, table), True, (np.int32([slot]), np.int32([start])), cache)
        )
