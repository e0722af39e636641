import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.llm.architectures.seeded import TOKENS
from tests.quant.reference import normal, relative_error
from tljax import llm
from tljax.llm.model.cache import state_types

extend = jax.jit(llm.Model.extend)
# Between them: a sliding cache that wraps, shared keys, a recurrent state and experts.
GEMMA4, QWEN = (pytest.param(name, marks=pytest.mark.slow) for name in ("gemma4", "qwen35moe"))


@pytest.fixture(params=["native", "xla"])
def kernel(request, monkeypatch):
    """The variable is read while tracing, so nothing that was traced under its other value may stay."""
    monkeypatch.setenv("TLJAX_KERNEL", request.param)
    jax.clear_caches()
    yield
    jax.clear_caches()


def padded(*rows):
    longest = max(map(len, rows))
    return np.array([np.pad(row, (0, longest - len(row)), constant_values=-1) for row in rows])


@pytest.mark.parametrize("name", [GEMMA4, QWEN, "gemma4 with experts"])
def test_unequal_prompts_in_any_split_give_the_logits_of_the_whole(stored_model, name, kernel):
    model, random = stored_model(name)[0], np.random.default_rng(0)
    texts = np.stack([TOKENS, TOKENS[::-1]])
    ends = np.array([[0, 70, 71, 71, 141, 150], [0, 0, 3, 73, 80, 150]])
    pieces = np.stack(
        [
            padded(
                *(text[end[i] : end[i + 1]] for text, end in zip(texts, ends, strict=True)),
                random.integers(9, size=70),
            )[:2]
            for i in range(5)
        ]
    )

    @jax.jit
    def both(model):
        def alone(pieces):
            return jax.lax.scan(
                lambda cache, piece: model.extend(piece, cache)[::-1], model.init_cache(150), pieces
            )

        return model(texts), jax.vmap(alone, 1)(pieces)

    expected, (cache, logits) = both(model)
    assert cache.lengths.tolist() == [150, 150]
    for row in range(2):
        np.testing.assert_allclose(np.asarray(logits[row])[pieces[:, row] >= 0], expected[row], atol=1e-4)


@pytest.mark.parametrize("name", [GEMMA4, QWEN, "qwen2"])
def test_the_gradient_through_the_cache_equals_that_of_the_whole(stored_model, name):
    model, weights = stored_model(name)[0], normal(90, 320)

    def score(shift, logits_of):
        return (logits_of(model.with_hooks({"embed": lambda x: x + shift[None]})) * weights).sum()

    def in_pieces(model):
        first, cache = model.extend(TOKENS[:45], model.init_cache(90))
        return jnp.concatenate([first, model.extend(TOKENS[45:90], cache)[0]])

    gradient = jax.jit(jax.grad(score), static_argnums=1)
    whole = gradient(np.zeros(64, np.float32), lambda model: model(TOKENS[:90]))
    assert relative_error(gradient(np.zeros(64, np.float32), in_pieces), np.asarray(whole)) < 1e-4


def test_a_prefix_can_be_continued_twice_by_ids_or_embeddings(model, kernel):
    _, prefix = model.extend(TOKENS[:5], model.init_cache(10))
    model.extend(TOKENS[20:25], prefix)
    for inputs in (TOKENS[5:10], model.embed(TOKENS[5:10])):
        np.testing.assert_allclose(model.extend(inputs, prefix)[0], model(TOKENS[:10])[5:], atol=1e-4)
    assert prefix.lengths == 5


def test_int8_with_a_half_precision_cache_stays_close(model):
    rounded = model.with_activations("int8")
    logits, cache = rounded.extend(TOKENS[:10], rounded.init_cache(10))
    assert cache.layers[0].keys.dtype == np.float16
    assert 1e-4 < relative_error(logits, np.asarray(model(TOKENS[:10]))) < 0.1


def test_a_donated_cache_is_updated_in_place(model):
    def addresses(cache):
        return {array.unsafe_buffer_pointer() for array in jax.tree.leaves(cache.layers)}

    cache, step = model.init_cache(256), jax.jit(llm.Model.extend, donate_argnums=2)
    compiled, before, size = (
        step.lower(model, TOKENS[:1], cache).compile(),
        addresses(cache),
        cache.layers[0].keys.nbytes,
    )
    assert addresses(compiled(model, TOKENS[:1], cache)[1]) == before
    assert compiled.memory_analysis().temp_size_in_bytes < size


def test_a_while_loop_carries_the_cache(model):
    def step(state):
        return model.extend(jnp.asarray(TOKENS)[state[1].lengths][None], state[1])

    start = model.extend(TOKENS[:1], model.init_cache(10))
    logits, _ = jax.lax.while_loop(lambda state: state[1].lengths < 10, step, start)
    np.testing.assert_allclose(logits, model(TOKENS[:10])[-1:], atol=1e-4)


def test_past_the_capacity_is_an_error_or_nan(model):
    _, cache = model.extend(padded(TOKENS[:4], TOKENS[:1]), model.init_cache(6, (2,)))
    more = padded(TOKENS[:4], TOKENS[:4])
    with pytest.raises(ValueError, match="8 tokens do not fit the cache's capacity of 6"):
        model.extend(more, cache)
    logits, cache = extend(model, more, cache)
    later, _ = extend(model, padded(TOKENS[:1], TOKENS[:1], TOKENS[:4])[:2], cache)
    for result in (logits, later):
        assert np.isnan(result[0]).all() and np.isfinite(result[1]).all()


def test_a_sliding_layer_s_cache_stays_near_its_window(stored_model):
    sliding, full, *shared = state_types(stored_model("gemma4")[0].config, (), 512, np.float32)
    assert (sliding.values.shape[1], full.values.shape[1], shared) == (96, 512, [None, None])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda model: model.extend([[1], [2]], model.init_cache(4)),
            r"batch shape \(2,\), but the cache has \(\)",
        ),
        (lambda model: model.extend(normal(2, 5), model.init_cache(4)), r"embeddings \[..., new, 64\]"),
        (lambda model: model.extend([1], None), "should come from model.init_cache"),
        (lambda model: model.init_cache(0), "capacity of at least 1"),
    ],
)
def test_bad_arguments_are_named(model, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(model)


def test_another_model_s_cache_is_refused(model, stored_model):
    with pytest.raises(ValueError, match="does not fit this model"):
        model.extend([1], stored_model("qwen35moe")[0].init_cache(4))
