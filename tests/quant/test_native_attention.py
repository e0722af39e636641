import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tljax as tl
from tests.quant.reference import normal, relative_error
from tljax.native import attention as kernels
from tljax.native import library
from tljax.ops import kv_cache
from tljax.ops.rotary import rotate

attend = jax.jit(kernels.attend, static_argnames=("interleaved", "scale", "window", "softcap"))


def causal_attention(q, k, v, scale, window, softcap):
    """In float64, for one sequence [length, heads, dim]."""
    k, v = (np.float64(x).repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) * scale
    scores = np.tanh(scores / softcap) * softcap if softcap else scores
    back = np.subtract.outer(np.arange(len(q)), np.arange(len(q)))
    scores = np.where((back >= 0) & (back < (window or len(q))), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


def poisoned_cache(rows, heads, dim, window, dtype):
    assert library.available()
    return [
        jnp.full(kind.shape, jnp.nan, dtype)
        for kind in kv_cache.types((rows,), heads, dim, 192, window, dtype)
    ]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "turned", "dtype", "interleaved", "window", "softcap"),
    [
        (9, 3, 64, 64, "float16", True, 0, None),
        (4, 2, 16, 16, "float32", False, 0, 50.0),
        (2, 2, 6, 6, "float32", True, 5, None),
        (14, 1, 80, 20, "float32", False, 0, None),
        (4, 2, 34, 34, "float16", False, 40, 1.5),
        (4, 2, 40, 8, "bfloat16", True, 0, None),
    ],
)
def test_pieces_of_any_length_add_up_to_causal_attention(
    heads, kv_heads, dim, turned, dtype, interleaved, window, softcap
):
    q, how = (
        3 * normal(2, 192, heads, dim),
        {"interleaved": interleaved, "scale": 0.9 * dim**-0.5, "window": window, "softcap": softcap},
    )
    k, v = (normal(2, 192, kv_heads, dim, seed=seed) for seed in (2, 3))
    v[..., 0] *= 1e-6  # subnormal in float16
    cache, pieces = poisoned_cache(2, kv_heads, dim, window, dtype), []
    rotation = [np.asarray(table) for table in tl.rope_tables(np.arange(384).reshape(2, 192), turned)]
    ends = np.cumsum([0, *[1, 47] * 4])
    for start, stop in itertools.pairwise(ends):
        query, *new, cos, sin = (x[:, start:stop] for x in (q, k, v, *rotation))
        span = np.int32([start, start]), np.int32([stop - start] * 2)
        piece, *cache = attend(query, cos, sin, *span, *cache, *new, **how)
        pieces.append(piece)
    np.testing.assert_array_equal(attend(query, cos, sin, *span, *cache, **how)[0], piece)
    got = np.concatenate(pieces, axis=1)
    q, k = (np.asarray(rotate(x, rotation, interleaved)) for x in (q, k))
    expected = np.stack(
        [
            causal_attention(q[b], k[b].astype(dtype), v[b].astype(dtype), how["scale"], window, softcap)
            for b in range(2)
        ]
    )
    # A turned key that differs in its last bit may round to the next float16.
    limit = 1e-5 if dtype == "float32" else 1e-4
    assert relative_error(got, expected) < limit
    assert relative_error(got[..., 0], expected[..., 0]) < limit


@pytest.mark.parametrize(
    ("dim", "dtype", "native"), [(40, "float32", True), (96, "float16", True), (40, "float32", False)]
)
def test_a_tied_cache_holds_its_keys_once(monkeypatch, dim, dtype, native):
    monkeypatch.setattr(kv_cache, "is_native", lambda _: native)
    q, k = 3 * normal(2, 70, 14, dim), normal(2, 70, 2, dim, seed=2)
    cache = kv_cache.KVCache(*kv_cache.zeros(kv_cache.types((2,), 2, dim, 96, 0, dtype, tied=True)))
    how, pieces = {"capacity": 96, "interleaved": False, "scale": 0.2, "window": 0, "softcap": None}, []
    for start, stop in itertools.pairwise([0, 1, 35, 36, 70]):
        query, new, table = q[:, start:stop], k[:, start:stop], np.zeros((2, stop - start, 0), np.float32)
        span = np.int32([start] * 2), np.int32([stop - start] * 2)
        piece, cache = kv_cache.cached_attention(query, [new, new], cache, (table, table), *span, **how)
        pieces.append(piece)
    expected = [causal_attention(q[b], *[k[b].astype(dtype)] * 2, 0.2, 0, None) for b in range(2)]
    assert relative_error(np.concatenate(pieces, 1), np.stack(expected)) < 1e-5 and cache.keys.size == 0


def test_a_bfloat16_cache_rounds_as_numpy_does():
    ties, beyond = (
        [0x3F808000, 0x3F818000, 0x3F808001, 0xBF818000],
        [0x7F7FFFFF, 0x7F800000, 0x7FFFFFFF, 0x7F800001],
    )
    v = np.uint32([[[ties + beyond]]]).view(np.float32)
    x, table, cache = normal(1, 1, 1, 8), normal(1, 1, 4), poisoned_cache(1, 1, 8, 0, "bfloat16")
    how = {"interleaved": True, "scale": 1.0, "window": 0, "softcap": None}
    values = np.asarray(attend(x, table, table, np.int32([0]), np.int32([1]), *cache, x, v, **how)[2])
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(
            np.float32(values[0, 0, 0, :8]), np.float32(v.ravel().astype(jnp.bfloat16))
        )


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_sinks_take_their_share_of_the_softmax(softcap):
    q, k, v = normal(1, 40, 4, 8), normal(1, 40, 2, 8, seed=2), normal(1, 40, 2, 8, seed=3)
    sinks, how = np.float32([[-np.inf, 0.5, 3, 200]]), {"scale": 0.4, "window": 9, "softcap": softcap}
    unturned = np.ones((1, 40, 4), np.float32), np.zeros((1, 40, 4), np.float32)
    operands = q, *unturned, np.int32([0]), np.int32([40])
    got, *cache = attend(
        *operands, *poisoned_cache(1, 2, 8, 0, "float32"), k, v, sinks, interleaved=True, **how
    )
    assert relative_error(got, kernels.attention(q, k, v, sinks, causal=True, **how)[0]) < 1e-6
    np.testing.assert_array_equal(attend(*operands, *cache, sinks, interleaved=True, **how)[0], got)


@pytest.mark.parametrize(("start", "count"), [(191, 2), (-1, 2), (0, 3), (0, -1)])
def test_a_place_outside_the_cache_is_refused(start, count):
    x, table, cache = normal(1, 2, 1, 8), normal(1, 2, 4), poisoned_cache(1, 1, 8, 0, "float32")
    span = np.int32([start]), np.int32([count])
    with pytest.raises(Exception, match="outside the attention cache"):
        jax.block_until_ready(
            attend(x, table, table, *span, *cache, x, x, interleaved=True, scale=1.0, window=0, softcap=None)
        )
