import functools

import jax
import numpy as np
import pytest

from tests.llm.architectures.seeded import TOKENS
from tljax import llm
from tljax.llm.model import sampling
from tljax.llm.model.sampling import Sampler

KEY = jax.random.key(0)
PROMPTS = np.array([[5, 6, 7, 8], [9, 10, -1, -1]])


def test_under_jit_and_vmap_the_log_probs_are_those_of_the_tokens(model):
    out = jax.jit(jax.vmap(llm.sample, (None, None, 0)))(model, PROMPTS, jax.random.split(KEY, 3))
    assert out.tokens.shape == (3, 2, 32) and out.mask.all()
    assert len(np.unique(out.tokens.reshape(6, 32), axis=0)) == 6
    joined = np.concatenate([np.broadcast_to(PROMPTS, (3, 2, 4)), out.tokens], -1)
    np.testing.assert_allclose(out.log_probs, jax.jit(llm.log_probs)(model, joined)[..., -32:], atol=1e-4)


def test_log_probs_are_those_of_the_logits(model):
    expected = jax.nn.log_softmax(model(TOKENS[:10]))[np.arange(9), TOKENS[1:10]]
    np.testing.assert_allclose(llm.log_probs(model, TOKENS[:10]), expected, atol=1e-5)


def test_greedy_ids_embeddings_stops_and_generate_agree(tiny):
    model, tokenizer = tiny
    greedy = functools.partial(llm.sample, model, key=KEY, max_tokens=6, temp=0)
    free = greedy(PROMPTS, stop_ids=[999]).tokens.tolist()
    assert llm.generate(*tiny, PROMPTS, max_tokens=6, temp=0) == [
        tokenizer.decode(ids, special=True) for ids in free
    ]
    assert greedy(model.embed(PROMPTS[0])).tokens.tolist() == free[0]
    stop = free[0][2]
    stopped, kept = greedy(PROMPTS, stop_ids=stop), free[0].index(stop) + 1
    assert stopped.tokens[0].tolist() == free[0][:kept] + [-1] * (6 - kept)
    assert stopped.mask[0].tolist() == [True] * kept + [False] * (6 - kept)
    assert not stopped.log_probs[0, kept:].any() and stopped.tokens[1].tolist() == free[1]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ((1.0, 0, 1.0, 0.0), 5),
        ((2.0, 3, 1.0, 0.0), 3),
        ((3.0, 0, 0.7, 0.0), 2),
        ((3.0, 0, 1.0, 0.1), 4),
        ((0.5, 3, 0.8, 0.0), 2),
        ((1.0, 0, 0.0, 0.0), 1),
    ],
)
def test_truncation_comes_before_the_temperature(settings, kept):
    shares = np.array([0.06, 0.5, 0.04, 0.25, 0.15], np.float32)
    draws = jax.jit(Sampler.draw)(Sampler.of(*settings), np.tile(np.log(shares), (20000, 1)), KEY)
    expected = np.where(shares >= np.sort(shares)[-kept], shares ** (1 / settings[0]), 0)
    found = np.bincount(draws, minlength=5) / 20000
    np.testing.assert_allclose(found, expected / expected.sum(), atol=0.012)
    assert np.count_nonzero(found) == kept


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": [[1], [-1]]}, "a prompt is empty"),
        ({"prompts": [[1, 2], [3]]}, "pad them with -1"),
        ({"max_tokens": 300}, "do not fit the model's context"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"min_p": 2}, "min_p"),
        ({"top_k": -1}, "top_k"),
    ],
)
def test_bad_arguments_are_named(model, options, message):
    with pytest.raises(ValueError, match=message):
        llm.sample(model, key=KEY, **{"prompts": PROMPTS} | options)


def test_top_k_does_not_sort_the_vocabulary():
    lowered = jax.jit(Sampler.draw).lower(
        Sampler.of(0.8, 40, 0.95, 0.05), np.zeros((1, 5000), np.float32), KEY
    )
    assert " sort(" not in lowered.compile().as_text()


def test_sampling_under_shard_map(model):
    greedy = functools.partial(llm.sample, key=KEY, max_tokens=3, temp=0)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    split = jax.shard_map(greedy, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data"))
    np.testing.assert_array_equal(jax.jit(split)(model, PROMPTS).tokens, greedy(model, PROMPTS).tokens)


@pytest.mark.parametrize("name", ["gemma3", "qwen35", "phi3"])
def test_a_prompt_that_is_read_once_gives_what_its_copies_would(stored_model, name):
    """Past a sliding layer's slots, with a recurrent state, and on both sides of LongRoPE's switch."""
    model, prompts = stored_model(name)[0], np.stack([TOKENS[:100], np.where(np.arange(100) < 9, 7, -1)])
    shared = llm.sample(model, prompts, KEY, 4, n=3)
    # Traced prompts cannot be compared, so each copy is read.
    each = jax.jit(functools.partial(llm.sample, max_tokens=4))(model, np.stack([prompts] * 3, 1), KEY)
    np.testing.assert_array_equal(shared.tokens, each.tokens)
    np.testing.assert_allclose(shared.log_probs, each.log_probs, atol=1e-4)
    assert len(np.unique(shared.tokens[0], axis=0)) == 3


def test_equal_prompts_are_read_once_unless_a_hook_may_tell_them_apart(model, monkeypatch):
    read, advance = [], sampling.advance
    monkeypatch.setattr(sampling, "advance", lambda *a: read.append(a[1].shape) or advance(*a))
    prompts = PROMPTS[[1, 0, 1, 1, 0]]
    out = llm.sample(model, prompts, KEY, 3, temp=0).tokens
    assert read == [(2, 4), (5, 1)]
    np.testing.assert_array_equal(
        out, llm.sample(model, PROMPTS, KEY, 3, temp=0).tokens[np.array([1, 0, 1, 1, 0])]
    )

    signs = np.float32([1, -1]).reshape(2, 1, 1)
    hooked = model.with_hooks({"embed": lambda x: x * signs})
    same, flipped = llm.sample(hooked, PROMPTS[0], KEY, 3, temp=0, n=2).tokens.tolist()
    assert same == out[1].tolist() != flipped
    with pytest.raises(ValueError, match="n must be at least 1"):
        llm.sample(model, PROMPTS, KEY, n=0)


def test_each_answer_to_a_shared_prompt_may_have_its_own_temperature(model):
    greedy = llm.sample(model, PROMPTS, KEY, 3, temp=0).tokens
    out = llm.sample(model, PROMPTS, KEY, 3, temp=np.float32([0, 100]), n=2).tokens
    assert (out[:, 0] == greedy).all() and (out[:, 1] != greedy).any()
