import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tljax as tl
from tests.llm.tiny_models import VOCAB_SIZE, write_tiny_model
from tests.quant.reference import normal, relative_error
from tljax import llm
from tljax.llm import decoding
from tljax.llm.decoding import Decoder

TOKENS = np.random.default_rng(0).integers(VOCAB_SIZE, size=150)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def tiny(architecture="llama", **options):
        path = tmp_path_factory.mktemp("model") / "tiny.gguf"
        return llm.load(write_tiny_model(path, architecture, type="Q8_0", **options))[0]

    return tiny


def cached_logits(decoder, tokens, read):
    """The logits after each token past the first `read`."""
    list(decoder.read(0, tokens[:read].tolist()))
    return np.concatenate([decoder.step([token]) for token in tokens[read:].tolist()])


@pytest.mark.parametrize(
    ("architecture", "kernel"),
    [("llama", "native"), ("qwen2", "native"), ("qwen3", "native"), ("llama", "xla")],
)
def test_the_cache_gives_the_logits_of_the_whole_sequence(load, monkeypatch, architecture, kernel):
    monkeypatch.setenv("TLJAX_KERNEL", kernel)
    monkeypatch.setattr(decoding, "_FIRST_CAPACITY", {True: 32, False: 32})  # so that it has to grow
    model = load(architecture)
    assert relative_error(cached_logits(Decoder(model), TOKENS, 140), np.asarray(model(TOKENS))[140:]) < 1e-5


def test_int8_with_a_half_precision_cache_stays_close(load):
    model = load()
    logits = cached_logits(Decoder(model.with_activations("int8")), TOKENS, 140)
    assert 1e-4 < relative_error(logits, np.asarray(model(TOKENS))[140:]) < 0.1


def test_the_cache_is_updated_in_place(load):
    decoder = Decoder(load())

    def addresses():
        return {array.unsafe_buffer_pointer() for array in jax.tree.leaves(decoder._cache)}

    before = addresses()
    cached_logits(decoder, TOKENS[:5], 3)
    assert addresses() == before
    arguments = (decoder._settings, decoder.model, None, decoder._cache, np.zeros((2, 1), np.int32))
    scratch = decoding.decode_step.lower(*arguments).compile().memory_analysis().temp_size_in_bytes
    assert scratch < decoder._cache[0][0].nbytes


def test_an_adapter_acts_as_a_change_to_the_weights(load):
    model = load(tied=False)
    targets = {
        "token_embd": model.embedding,
        "blk.1.attn_v": model.layers[1]["attn_v.weight"],
        "output": model.head,
    }
    adapter = {
        name: llm.LowRank(normal(2, q.shape[1]), normal(q.shape[0], 2), 0.01) for name, q in targets.items()
    }
    changes = {name: 0.01 * update.b @ update.a for name, update in adapter.items()}
    # The embedding counts as a map from one-hot tokens, so its update is transposed.
    adapter["token_embd"] = llm.LowRank(adapter["token_embd"].b.T, adapter["token_embd"].a.T, 0.01)

    def merged(q):
        name = next((name for name, target in targets.items() if target is q), None)
        if name is None:
            return q
        return tl.quantize(tl.dequantize(q) + changes[name], "F32")

    expected = np.asarray(jax.tree.map(merged, model, is_leaf=lambda q: isinstance(q, tl.QTensor))(TOKENS))
    assert relative_error(model(TOKENS, adapter), expected) < 1e-5 < relative_error(model(TOKENS), expected)
    assert relative_error(cached_logits(Decoder(model, adapter=adapter), TOKENS, 148), expected[148:]) < 1e-5


def test_the_model_is_a_pytree_under_jit_and_vmap(load):
    model, batch = load(), TOKENS[:12].reshape(2, 6)
    mapped = jax.jit(jax.vmap(lambda model, tokens: model(tokens), (None, 0)))(model, batch)
    assert mapped.shape == (2, 6, VOCAB_SIZE)
    assert relative_error(mapped, np.asarray(model(batch))) < 1e-5
    assert repr(model).startswith("Model(llama, 2 layers of width 64, 320 tokens; Q8_0")


def test_the_gradient_of_the_embeddings_matches_finite_differences(load):
    model = load()
    x, direction = model.embed(TOKENS[:6]), normal(6, 64)

    def score(x):
        return model.logits(model.hidden_states(x)[-1])[-1, 3]

    slope = (score(x + 1e-3 * direction) - score(x - 1e-3 * direction)) / 2e-3
    np.testing.assert_allclose(jnp.vdot(jax.jit(jax.grad(score))(x), direction), slope, rtol=1e-2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model([0.5]), "integer ids"),
        (lambda model: model(3), "integer ids"),
        (lambda model: model(np.zeros(257, int)), "257 tokens do not fit"),
        (lambda model: model.hidden_states(normal(3, 5)), r"must be \[..., seq, 64\]"),
        (lambda model: model([1], {"output": llm.LowRank(normal(1, 64), normal(320, 1))}), "no matrix"),
        (lambda model: model([1], {"blk.0.attn_q": llm.LowRank(normal(1, 9), normal(64, 1))}), "rank, 64"),
        (lambda model: model.with_activations("f16"), "got 'f16'"),
    ],
)
def test_bad_arguments_are_named(load, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(load())
