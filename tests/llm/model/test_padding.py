"""Padding is padding wherever it lies: every entry point gives what it gives for the text alone."""

import functools

import jax
import numpy as np
import pytest

from tests.llm.architectures.seeded import TOKENS
from tests.llm.lora.runs import assert_trees_close, random_adapter
from tljax import llm
from tljax.llm.decoding import Decoder

TEXT, KEY = TOKENS[:24], jax.random.key(0)
# Before, among and after the tokens.
REAL = np.stack([np.isin(np.arange(30), gaps, invert=True) for gaps in (range(6), [0, 3, 4, 11, 28, 29])])
PADDED = np.full(REAL.shape, -1)
PADDED[REAL] = np.tile(TEXT, 2)
close = functools.partial(np.testing.assert_allclose, atol=1e-4)


def without_padding(x, real=REAL):
    return np.asarray(x)[real].reshape(2, -1, *x.shape[2:])


def twice(x):
    return np.stack([x, x])


# Between them: a window that the padding would stretch, shared keys, own embeddings and a recurrence.
@pytest.mark.parametrize("name", ["llama", "qwen35moe", pytest.param("gemma4", marks=pytest.mark.slow)])
def test_logits_whole_and_cached(stored_model, name):
    @jax.jit
    def both(model, tokens):
        first, cache = model.extend(tokens[:, :15], model.init_cache(24, 2))
        return model(tokens), jax.numpy.concatenate([first, model.extend(tokens[:, 15:], cache)[0]], 1)

    model = stored_model(name)[0]
    for logits in both(model, PADDED):
        close(without_padding(logits), twice(model(TEXT)))


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit])
def test_embeddings_remember_their_padding(model, transform):
    streams = transform(lambda tokens: model.hidden_states(0.5 * model.embed(tokens)))(PADDED)
    close(without_padding(streams[-1]), twice(model.hidden_states(0.5 * model.embed(TEXT))[-1]))


def test_an_embedding_of_zeros_is_no_padding(model):
    x = model.embed(TEXT[:4])
    zeroed, faint = (model.hidden_states(x.at[1].multiply(scale))[-1] for scale in (0, 1e-30))
    close(zeroed, faint)


def test_sites_show_the_tokens_where_they_were_given(model):
    (logits, seen), alone = model.record(PADDED, "*"), model.record(TEXT, "*")[1]
    pattern = seen.pop("blk.1.attn_pattern")
    close(pattern[1][:, REAL[1]][..., REAL[1]], alone["blk.1.attn_pattern"])
    for site in ("embed", "blk.0.attn_heads", "blk.1.ffn_hidden", "blk.1.out"):
        close(without_padding(seen[site]), twice(alone[site]))

    def patch(_, positions):
        close(without_padding(positions), twice(np.arange(24)))
        return seen["blk.0.out"]

    patched = model.with_hooks({"blk.0.out": patch, "blk.1.attn_pattern": lambda _: pattern})
    close(without_padding(patched(np.where(REAL, 7, -1))), without_padding(logits))


def test_scores_losses_and_their_gradients(model):
    scores = llm.log_probs(model, PADDED)
    later = (REAL & (REAL.cumsum(-1) > 1))[:, 1:]
    close(without_padding(scores, later), twice(llm.log_probs(model, TEXT)))
    assert not np.asarray(scores)[~later].any()

    adapter, mask = random_adapter(model), PADDED % 3 > 0
    loss = jax.jit(jax.value_and_grad(llm.lora.loss))
    assert_trees_close(loss(adapter, model, PADDED, mask), loss(adapter, model, TEXT, TEXT % 3 > 0), 1e-4)
    dpo = jax.jit(functools.partial(llm.lora.dpo_loss, adapter, model))
    close(dpo(PADDED[0], None, PADDED[1, :20], None), dpo(TEXT, None, TEXT[:16], None))


def test_norms_of_activations_stay_finite(model):
    def size(x):
        return jax.numpy.linalg.norm(x, axis=-1, keepdims=True)

    def steered(v, tokens):
        hooks = {"blk.*.out": lambda x: x + 0.1 * size(x) * v, "blk.1.attn_in": lambda x: 8 * x / size(x)}
        return llm.log_probs(model.with_hooks(hooks), tokens).sum()

    def pooled(scale, tokens):
        last = model.hidden_states(scale * model.embed(tokens))[-1]
        return (last / size(last) * (tokens >= 0)[..., None]).sum()

    for function in (steered, pooled):
        both = jax.jit(jax.value_and_grad(function))
        assert_trees_close(both(0.5, PADDED[1]), both(0.5, TEXT), 1e-3)


def test_decoding_skips_it(tiny):
    assert tiny[1].decode(PADDED[1]) == tiny[1].decode(TEXT)


def test_samples(model):
    expected = llm.sample(model, twice(TEXT), KEY, 4)
    for prompts in (PADDED, model.embed(PADDED)):
        jax.tree.map(close, llm.sample(model, prompts, KEY, 4), expected)


def test_long_rope_goes_by_each_text_s_own_length(stored_model):
    """Alone, each length equals transformers in the tests of the architectures."""
    model = stored_model("phi3")[0]
    assert model.config.long_rope.original_context == 64
    short, long = TOKENS[:20], TOKENS[:80]
    batch = np.stack([np.pad(short, (0, 60), constant_values=-1), long])
    expected = model(short), model(long)
    assert np.abs(expected[0] - expected[1][:20]).max() > 0.1

    logits, scores = model(batch), llm.log_probs(model, batch)
    sampled = llm.sample(model, batch, KEY, 1, temp=0)
    decoder = Decoder(model, 2)
    decoder.prefill([short[:-1].tolist(), long[:60].tolist()])
    decoder.prefill([[], long[60:-1].tolist()])
    last = decoder.step([short[-1], long[-1]])
    for row, (text, own) in enumerate(zip((short, long), map(np.asarray, expected), strict=True)):
        log_p = np.asarray(jax.nn.log_softmax(own))
        close(logits[row, : len(text)], own)
        close(scores[row, : len(text) - 1], log_p[np.arange(len(text) - 1), text[1:]])
        close(sampled.log_probs[row], log_p[-1].max())
        close(last[row], own[-1])
