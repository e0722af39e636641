"""Attention in blocks and in kernels, against the same formula in plain JAX and in PyTorch."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tljax as tl
from tests.ops.case import quick_jit
from tljax.ops import kv_cache, recomputation
from tljax.ops.attention_kernels import blocked
from tljax.ops.causal_attention import bidirectional_attention, causal_attention
from tljax.ops.precision import precision_of


def operands(queries=300, keys=300, heads=4, groups=2, dim=8, width=8, batch=(2,)):
    """q, k, v, sinks and a cotangent."""
    random = np.random.default_rng(0)
    shapes = (queries, heads, dim), (keys, groups, dim), (keys, groups, width), (queries, heads, width)
    q, k, v, g = (random.standard_normal((*batch, *shape), np.float32) for shape in shapes)
    return q, k, v, random.standard_normal(heads, np.float32) + 2, g


def formula(q, k, v, sinks=None, causal=False, scale=None, window=0, softcap=None):
    """For JAX to differentiate by itself."""
    k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = jnp.einsum("...qhd,...khd->...hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    scores = jnp.tanh(scores / softcap) * softcap if softcap else scores
    back = np.subtract(*np.indices(scores.shape[-2:]))
    seen = (back >= 0 if causal else True) & (abs(back) < (window or np.inf))
    sinks = jnp.full(q.shape[-2], -1e4) if sinks is None else sinks
    column = jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))
    scores = jnp.concatenate([jnp.where(np.broadcast_to(seen, scores.shape), scores, -jnp.inf), column], -1)
    return jnp.einsum("...hqk,...khd->...qhd", jax.nn.softmax(scores)[..., :-1], v)


def both_passes(attend, **settings):
    def results(q, k, v, sinks, g):
        out, pull_back = jax.vjp(
            lambda q, k, v, sinks: attend(q, k, v, sinks=sinks, **settings), q, k, v, sinks
        )
        return jax.tree.leaves([out, pull_back(g.astype(out.dtype))])

    return results


def errors(actual, expected):
    """Of each result, as a share of its largest value."""
    pairs = zip(actual, expected, strict=True)
    return np.array([abs(np.float64(a) - np.float64(b)).max() / abs(np.float64(b)).max() for a, b in pairs])


VARIANTS = {
    "causal": ({}, {"causal": True}, False),
    "everything": ({"width": 12}, {"causal": True, "window": 100, "softcap": 0.7, "scale": 0.4}, True),
    "two-sided window, and queries that see nothing": ({"queries": 420, "keys": 270}, {"window": 130}, False),
    "few queries": ({"queries": 3, "groups": 1, "batch": ()}, {}, True),
    "few keys": ({"keys": 5, "groups": 4}, {"causal": True}, False),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocked, "_CPU_BLOCK", (1, 128))


@pytest.fixture(params=["xla", "native"])
def kernel(request, monkeypatch):
    monkeypatch.setenv("TLJAX_KERNEL", request.param)
    return request.param


def variant_of(name, kernel):
    """An op reads $TLJAX_KERNEL when it is traced, so each kernel gets shapes of its own."""
    sizes, settings, has_sinks = VARIANTS[name]
    q, k, v, sinks, g = operands(**sizes, dim=8 if kernel == "xla" else 10)
    return (q, k, v, sinks if has_sinks else None, g), settings


@pytest.mark.parametrize("name", VARIANTS)
def test_both_passes_follow_the_formula(name, kernel):
    arrays, settings = variant_of(name, kernel)
    ours = quick_jit(both_passes(tl.attention, **settings)).lower(*arrays)
    assert ("tljax_attention" in ours.as_text()) == (kernel == "native")
    assert errors(ours.compile()(*arrays), quick_jit(both_passes(formula, **settings))(*arrays)).max() < 1e-5


@pytest.mark.reference
@pytest.mark.parametrize("name", VARIANTS)
def test_both_passes_match_pytorch(name, kernel):
    import torch

    arrays, settings = variant_of(name, kernel)
    *inputs, g = (torch.tensor(x, requires_grad=True) for x in arrays if x is not None)
    q, k, v = (x.transpose(-2, -3) for x in inputs[:3])
    back = torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])
    seen = (back.abs() < settings.get("window", 1e9)) & ((back >= 0) | (not settings.get("causal")))
    bias, scale = torch.zeros(seen.shape).masked_fill(~seen, -torch.inf), settings.get("scale")
    if cap := settings.get("softcap"):  # as a bias that takes each score to its capped value
        scores = q @ k.repeat_interleave(q.shape[-3] // k.shape[-3], -3).mT * scale
        bias = bias + (scores / cap).tanh() * cap - scores
    for sinks in inputs[3:]:  # as one more key and value of zeros
        k, v = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
        bias = torch.cat([bias.expand(*q.shape[:-1], -1), sinks[:, None, None].expand(*q.shape[:-1], 1)], -1)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True)
    gradients = torch.autograd.grad(out.transpose(-2, -3), inputs, g)
    expected = [x.detach().numpy() for x in (out.transpose(-2, -3), *gradients)]
    assert errors(quick_jit(both_passes(tl.attention, **settings))(*arrays), expected).max() < 1e-5


@pytest.mark.parametrize(("half", "limit"), [(jnp.bfloat16, 2e-2), (jnp.float16, 2e-3)])
def test_products_in_16_bits_lose_neither_large_heads_nor_tiny_gradients(half, limit):
    q, k, v, sinks, g = operands()
    arrays, settings = (q * 1e-7, k * 1e7, v * 1e9, sinks, g * 1e-25), {"scale": 0.4, "window": 200}
    actual = quick_jit(both_passes(causal_attention, half=half, **settings))(*arrays)
    found = errors(actual, quick_jit(both_passes(formula, causal=True, **settings))(*arrays))
    assert limit / 100 < found.min() and found.max() < limit, found


def test_hidden_blocks_are_never_read(kernel):
    """A weight of zero times NaN would be NaN."""
    q, k, v, _, g = operands(640, 640, batch=())
    v[:128] = v[512:] = np.nan
    out, dq, *_ = quick_jit(both_passes(causal_attention, scale=0.4, window=100))(q, k, v, None, g)
    assert np.isfinite(out[256:384]).all() and np.isfinite(dq[256:384]).all()


def abstract(*shape, dtype=np.float32, sharding=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def scratch_bytes(function, *arguments):
    return quick_jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def stack_gradient(layers, **settings):
    """Through recomputed layers of attention alone, on a stream [seq, 256]."""

    def layer(x):
        heads = x.reshape(-1, 4, 64)
        return (x + jnp.sin(causal_attention(heads, heads, heads, 0.1, **settings)).reshape(x.shape),)

    def loss(x):
        for _ in range(layers):
            run, arguments = recomputation.checkpoint(layer, x, keep_matmuls=False, closes_over=False)
            (x,) = run(*arguments)
        return jnp.sum(x**2)

    return jax.grad(loss)


def test_memory_is_linear_in_the_length(kernel):
    short, long = (scratch_bytes(stack_gradient(1, softcap=30.0), abstract(seq, 256)) for seq in (4096, 8192))
    assert long < 2.1 * short and short < 20 * (4096 * 256 * 4)


@pytest.mark.slow
def test_a_recomputed_layer_keeps_only_its_input(kernel):
    few, many = (scratch_bytes(stack_gradient(layers), abstract(1024, 256)) for layers in (2, 6))
    assert (many - few) / 4 < 1.5 * (1024 * 256 * 4)


@pytest.mark.parametrize(
    ("seq", "device", "passes"), [(2048, None, 1), (512, None, 2), (2048, "Tesla T4", 2)]
)
def test_recomputation_keeps_a_long_result_only_on_a_cpu(seq, device, passes):
    named = device and jax.sharding.AbstractDevice(device, None, "gpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=named)):
        program = jax.make_jaxpr(stack_gradient(1))(abstract(seq, 256))
    assert len(re.findall(r"= attention\[", str(program))) == passes


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_split_heads_are_not_gathered(kind):
    mesh = jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu")[:2])
    arrays, settings = variant_of("everything", "xla")
    specs = [jax.P(None, None, "d") if x.ndim > 1 else jax.P("d") for x in arrays]
    split = jax.device_put(list(arrays), [jax.NamedSharding(mesh, spec) for spec in specs])
    compiled = quick_jit(both_passes(tl.attention, **settings)).lower(*split).compile()
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    assert errors(compiled(*split), quick_jit(both_passes(formula, **settings))(*arrays)).max() < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("check_vma", [True, False])
def test_each_device_runs_its_own_kernel_under_shard_map(check_vma, kernel):
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    (arrays, settings), rows = variant_of("everything", kernel), jax.P("d")

    def attend(q, k, v, sinks):
        specs = {"in_specs": (rows, rows, rows, jax.P()), "out_specs": rows, "check_vma": check_vma}
        local = jax.shard_map(lambda *x: tl.attention(*x[:3], sinks=x[3], **settings), mesh=mesh, **specs)
        return local(q, k, v, sinks)

    ours = quick_jit(both_passes(attend)).lower(*arrays)
    assert ("tljax_attention" in ours.as_text()) == (kernel == "native")
    assert errors(ours.compile()(*arrays), quick_jit(both_passes(formula, **settings))(*arrays)).max() < 1e-5


@pytest.mark.slow
def test_second_derivatives_pass_through_the_kernels(kernel):
    (q, k, v, sinks, _), settings = variant_of("everything", kernel)

    def second(attend):
        def slope(k, sinks):
            dq = jax.grad(lambda q: jnp.sin(attend(q, k, v, sinks=sinks, **settings)).sum())(q)
            return jnp.square(dq).sum()

        return quick_jit(jax.grad(slope, (0, 1)))(k, sinks)

    assert errors(second(tl.attention), second(formula)).max() < 1e-4


@pytest.mark.parametrize("empty", [{"queries": 0}, {"keys": 0}, {"batch": (0,)}, {"width": 0}])
def test_empty_operands_give_zeros(empty):
    q, k, v, _, g = arrays = operands(**{"queries": 2, "keys": 2} | empty)
    results = quick_jit(both_passes(tl.attention, causal=True))(*arrays)
    assert [x.shape for x in results] == [g.shape, q.shape, k.shape, v.shape, (4,)]
    assert not any(np.any(x) for x in results)


def test_an_exported_program_needs_no_library():
    q, k, v, *_ = operands(5, 5)
    exported = jax.export.export(jax.jit(tl.attention), platforms=["cpu", "cuda", "tpu"])(q, k, v)
    assert errors([exported.call(q, k, v)], [formula(q, k, v)]).max() < 1e-5


def against_cache(cache, q, k, v, sinks, starts, counts, **settings):
    unturned = [jnp.zeros((*q.shape[:-2], 0), jnp.float32)] * 2
    settings = {
        "capacity": 704,
        "interleaved": False,
        "scale": 0.4,
        "softcap": None,
        "sinks": sinks,
    } | settings
    return kv_cache.cached_attention(q, [k, v], cache, unturned, starts, counts, **settings)


@pytest.mark.parametrize(
    ("window", "half", "step", "limit"),
    [(0, None, 150, 1e-5), (200, None, 60, 1e-5), (0, jnp.float16, 150, 2e-2)],
)
def test_prompts_against_a_cache_add_up_to_the_whole(window, half, step, limit, kernel):
    """The second sequence stops early. Keys and values are far beyond float16's range."""
    q, k, v, sinks, _ = operands(600, 600)
    q, k, v, lengths = q * 1e-6, k * 1e6, v * 1e6, np.int32([600, 270])
    dtype = precision_of("f16" if half else "f32").cache_dtype
    cache = jax.tree.map(lambda x: np.zeros(x.shape, dtype), kv_cache.types((2,), 2, 8, 704, window, dtype))
    extend, pieces = quick_jit(lambda *arrays: against_cache(*arrays, window=window, half=half)), []
    for first in range(0, 600, step):
        place = np.minimum(lengths, first), np.clip(lengths - first, 0, step)
        piece, cache = extend(cache, *(x[:, first : first + step] for x in (q, k, v)), sinks, *place)
        pieces.append(piece)
    expected = np.array(quick_jit(lambda *x: formula(*x, True, 0.4, window))(q, k, v, sinks))
    expected[1, 270:] = 0
    assert errors([np.concatenate(pieces, 1)], [expected]).max() < limit


def test_a_prompt_neither_reads_nor_scores_the_rest_of_a_large_cache(kernel):
    q, k, v, *_ = operands(256, 256, heads=16, batch=())
    cache = jax.tree.map(
        lambda x: np.zeros(x.shape, np.float32), kv_cache.types((), 2, 8, 8192, 0, np.float32)
    )
    cache.values[:, 256:] = np.nan
    arrays = cache, q, k, v, None, np.int32(0), np.int32(256)
    compiled = quick_jit(lambda *arrays: against_cache(*arrays, window=0)).lower(*arrays).compile()
    assert np.isfinite(compiled(*arrays)[0]).all()
    assert compiled.memory_analysis().temp_size_in_bytes < 16 * 256 * 8192 * 4 / 10


@pytest.mark.parametrize("window", [0, 70])
def test_bidirectional_attention_of_padded_sequences_is_that_of_each_alone(kernel, window):
    lengths, (q, k, v, _, g) = np.int32([150, 67, 0]), operands(150, 150, batch=(3,))

    def padded(q, k, v, sinks):
        return bidirectional_attention(q, k, v, 0.4, window, lengths=lengths)

    def alone(q, k, v, sinks):
        parts = [
            formula(q[i, :n], k[i, :n], v[i, :n], scale=0.4, window=window) for i, n in enumerate([150, 67])
        ]
        return jnp.zeros_like(q).at[0].set(parts[0]).at[1, :67].set(parts[1])

    actual, expected = (quick_jit(both_passes(attend))(q, k, v, None, g) for attend in (padded, alone))
    assert errors(actual, expected).max() < 1e-5
