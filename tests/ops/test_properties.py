"""Shapes drawn at random, with rank 0, empty axes and negative axes among them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tljax as tl
from tests.ops import formulas
from tests.ops.case import phases, quick_jit

SIZES = {"min_side": 0, "max_side": 3, "max_dims": 3}


def generated(*shapes):
    generator = np.random.default_rng(0)
    return [np.asarray(generator.uniform(0.5, 2, shape), np.float32) for shape in shapes]


def assert_agree(pairs, *args):
    """Each of our functions has the value and gradients that JAX derives for its plain twin."""

    def results(function, args):
        out, pull_back = jax.vjp(function, *args)
        return out, pull_back(np.cos(phases(out.shape)).astype(out.dtype))

    @quick_jit
    def both(*args):
        ours = [results(function, args) for function, _ in pairs]
        with jax.numpy_rank_promotion("allow"):
            return ours, [results(function, args) for _, function in pairs]

    for actual, expected in zip(*map(jax.tree.leaves, both(*args)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


def broadcasting(data):
    shapes = data.draw(hnp.mutually_broadcastable_shapes(num_shapes=2, **SIZES)).input_shapes
    pairs = [(tl.add, jnp.add), (tl.sub, jnp.subtract), (tl.mul, jnp.multiply), (tl.div, jnp.divide)]
    pairs += [(tl.pow, jnp.power), (tl.rem, jnp.fmod), (tl.clamp, jnp.clip)]
    assert_agree(pairs, *generated(*shapes))


def products(data):
    drawn = hnp.mutually_broadcastable_shapes(signature=np.matmul.signature, **SIZES)
    assert_agree([(tl.matmul, jnp.matmul)], *generated(*data.draw(drawn).input_shapes))


def reductions(data):
    shape = data.draw(hnp.array_shapes(min_dims=0, **SIZES))
    options = {
        "axis": data.draw(st.none() | hnp.valid_tuple_axes(len(shape))),
        "keepdims": data.draw(st.booleans()),
    }
    names = ["sum", "mean"] if 0 in shape else ["sum", "mean", "max", "min"]
    pairs = [[functools.partial(getattr(module, name), **options) for module in (tl, jnp)] for name in names]
    assert_agree(pairs, *generated(shape))


def one_axis(data):
    shape = data.draw(hnp.array_shapes(min_dims=1, **SIZES))
    axis, repeats = data.draw(st.integers(-len(shape), len(shape) - 1)), data.draw(st.integers(0, 2))
    cut = data.draw(st.slices(shape[axis] + 2))
    index = (slice(None),) * (axis % len(shape)) + (cut,)
    pairs = [
        (lambda x: tl.slice(x, axis, cut.start, cut.stop, cut.step or 1), lambda x: x[index]),
        (lambda x: tl.cat([x, x[index]], axis), lambda x: jnp.concatenate([x, x[index]], axis)),
        (lambda x: tl.repeat_interleave(x, repeats, axis), lambda x: jnp.repeat(x, repeats, axis)),
        (lambda x: tl.transpose(x, axis, 0), lambda x: x.swapaxes(axis, 0)),
        (lambda x: tl.softmax(x, axis), lambda x: jax.nn.softmax(x, axis)),
        (lambda x: tl.log_softmax(x, axis), lambda x: jax.nn.log_softmax(x, axis)),
    ]
    assert_agree(pairs, *generated(shape))


def any_rank(data):
    shape = data.draw(hnp.array_shapes(min_dims=0, **SIZES))
    axis = data.draw(st.integers(-len(shape) - 1, len(shape)))
    pairs = [
        (tl.silu, jax.nn.silu),
        (tl.squeeze, jnp.squeeze),
        (tl.transpose, jnp.transpose),
        (lambda x: tl.reshape(x, -1), jnp.ravel),
        (lambda x: tl.unsqueeze(x, axis), lambda x: jnp.expand_dims(x, axis)),
        (lambda x: tl.repeat_interleave(x, 2), lambda x: jnp.repeat(x, 2)),
    ]
    assert_agree(pairs, *generated(shape))


def windows(data):
    def pair(least, most):
        return data.draw(st.tuples(*[st.integers(least, most)] * 2))

    size, stride, dilation, groups = pair(1, 3), pair(1, 3), pair(1, 2), data.draw(st.integers(1, 2))
    padding = tuple(min(pad, n // 2) for pad, n in zip(pair(0, 1), size, strict=True))
    edges = [(pad, pad) for pad in padding]

    def pooled(x, start, combine):
        return jax.lax.reduce_window(x, start, combine, (1, 1, *size), (1, 1, *stride), [(0, 0)] * 2 + edges)

    pairs = [
        (
            lambda x, w: tl.conv2d(x, w, None, stride, padding, dilation, groups),
            lambda x, w: jax.lax.conv_general_dilated(x, w, stride, edges, None, dilation, None, groups),
        ),
        (lambda x, _: tl.max_pool2d(x, size, stride, padding), lambda x, _: pooled(x, -np.inf, jax.lax.max)),
        (
            lambda x, _: tl.avg_pool2d(x, size, stride, padding),
            lambda x, _: pooled(x, 0.0, jax.lax.add) / float(np.prod(size)),
        ),
    ]
    assert_agree(pairs, *generated((2, 2 * groups, *pair(5, 7)), (3 * groups, 2, *size)))


@pytest.mark.parametrize("examples", [5, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("check", [broadcasting, products, reductions, one_axis, any_rank, windows])
def test_agrees_with_plain_jax(check, examples):
    settings(max_examples=examples)(given(st.data())(check))()


def test_layers_take_an_empty_batch():
    def layers(x, weight):
        heads, labels = x.reshape(0, 2, 2, 4), jnp.zeros((0, 2, 2), int)
        image = tl.avg_pool2d(tl.max_pool2d(tl.conv2d(heads, weight.reshape(1, 2, 1, 2)), 2, 1), 1)
        heads = tl.rope(heads + tl.embedding(weight[None], labels), *tl.rope_tables(2, 4))
        heads = tl.layer_norm(tl.rms_norm(tl.attention(heads, heads, heads, causal=True), weight), weight)
        return tl.cross_entropy(tl.tril(heads), labels) + tl.sum(image)

    loss, (x, weight) = quick_jit(jax.value_and_grad(layers, (0, 1)))(*generated((0,), (4,)))
    assert (loss, x.shape, weight.tolist()) == (0, (0,), [0] * 4)


def test_rope_scores_depend_on_distance_only():
    q, k = generated((1, 8), (1, 8))
    cos, sin = tl.rope_tables(50, 8)
    scores = [np.vdot(tl.rope(q, cos, sin, start + 3), tl.rope(k, cos, sin, start)) for start in (0, 40)]
    angles = 3 * 10000 ** (-np.arange(4)[None] / 4)
    np.testing.assert_allclose(
        scores, np.vdot(formulas.rope(q, np.cos(angles), np.sin(angles)), k), rtol=1e-5
    )
