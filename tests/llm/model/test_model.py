from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tljax as tl
from tests.llm.tiny_models import VOCAB_SIZE
from tests.quant.reference import normal, relative_error
from tljax import llm
from tljax.llm.model import context
from tljax.llm.model.forward import tensors_of

TOKENS = np.random.default_rng(0).integers(VOCAB_SIZE, size=150)


def test_an_adapter_acts_as_a_change_to_the_weights(model):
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
    halves = {name: replace(update, scale=0.005) for name, update in adapter.items()}
    cached, _ = model.with_adapter(halves).with_adapter(halves).extend(TOKENS, model.init_cache(150))
    assert relative_error(cached, expected) < 1e-5


@pytest.mark.parametrize(
    "name", ["token_embd.weight", "blk.0.attn_k.weight", "blk.1.ffn_down.bias", "output.weight"]
)
def test_a_dense_array_replaces_any_weight_and_gets_gradients(model, name):
    packed = tensors_of(model).get(name)
    weight = np.zeros(64, np.float32) if packed is None else np.asarray(tl.dequantize(packed))
    loss = jax.jit(
        jax.value_and_grad(lambda w: llm.lora.loss(None, model.with_weights({name: w}), TOKENS[:10]))
    )
    value, gradient = loss(weight)
    np.testing.assert_allclose(value, llm.lora.loss(None, model, TOKENS[:10]), rtol=1e-5)
    norm = np.linalg.norm(gradient)
    above, below = (loss(weight + h * np.asarray(gradient) / norm)[0] for h in (0.01, -0.01))
    np.testing.assert_allclose((above - below) / 0.02, norm, rtol=0.01)


def test_a_dense_stack_replaces_packed_experts(stored_model):
    model, name = stored_model("granitemoe")[0], "blk.0.ffn_up_exps.weight"
    dense = model.with_weights({name: tl.dequantize(tensors_of(model)[name])})
    np.testing.assert_allclose(dense(TOKENS[:10]), model(TOKENS[:10]), atol=1e-5)


def test_the_model_is_a_pytree_under_jit_and_vmap(model):
    batch = TOKENS[:12].reshape(2, 6)
    mapped = jax.jit(jax.vmap(lambda model, tokens: model(tokens), (None, 0)))(model, batch)
    assert mapped.shape == (2, 6, VOCAB_SIZE)
    assert relative_error(mapped, np.asarray(model(batch))) < 1e-5
    assert repr(model).startswith("Model(llama, 2 layers of width 64, 320 tokens; Q8_0")


def test_the_gradient_of_the_embeddings_matches_finite_differences(model):
    x, direction = model.embed(TOKENS[:6]), normal(6, 64)

    def score(x):
        return model.logits(model.hidden_states(x)[-1])[-1, 3]

    slope = (score(x + 1e-3 * direction) - score(x - 1e-3 * direction)) / 2e-3
    np.testing.assert_allclose(jnp.vdot(jax.jit(jax.grad(score))(x), direction), slope, rtol=1e-2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model([0.5]), "integer ids"),
        (lambda model: model([1], model.init_cache(4)), "to use a cache, call model.extend"),
        (lambda model: model(3), "integer ids"),
        (lambda model: model(np.zeros(257, int)), "257 tokens do not fit"),
        (lambda model: model.hidden_states(normal(3, 5)), r"must be \[..., seq, 64\]"),
        (lambda model: model([1], {"blk.2.attn_q": llm.LowRank(normal(1, 64), normal(64, 1))}), "no matrix"),
        (lambda model: model([1], {"blk.0.attn_q": llm.LowRank(normal(1, 9), normal(64, 1))}), "rank, 64"),
        (lambda model: model.with_activations("f8"), "got 'f8'"),
        (
            lambda model: model.with_weights({"blk.0.ffn_down.bais": normal(64)}),
            "no weight .* blk.N.ffn_down.bias",
        ),
        (lambda model: model.with_weights({"output.weight": normal(3, 64)}), r"shape \(320, 64\)"),
        (lambda model: model.with_weights({"output_norm.weight": model.head}), "an array of floats"),
        (
            lambda model: replace(model, layers=({**model.layers[0], "ffn_down.bais": normal(64)},) * 2)([1]),
            "no weight",
        ),
    ],
)
def test_bad_arguments_are_named(model, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(model)


def test_layers_are_dropped_together_with_the_config(model):
    shorter = replace(model, layers=model.layers[:1])
    with pytest.raises(ValueError, match="1 layers, but its config describes 2"):
        shorter(TOKENS[:10])
    shorter = replace(shorter, config=replace(model.config, layers=1))
    (stream,) = shorter.record(TOKENS[:10], "blk.*.out")[1].values()
    np.testing.assert_allclose(stream, model.hidden_states(model.embed(TOKENS[:10]))[1], atol=1e-5)


def test_a_token_reaches_its_first_matmul_through_three_files(model, monkeypatch):
    def stop(*_, **__):
        raise LookupError

    monkeypatch.setattr(context, "qmatmul_each", stop)
    with pytest.raises(LookupError) as caught:
        model(TOKENS[:37])  # No other test has this length, so it is traced here.
    paths = [entry.path for entry in caught.traceback if Path(tl.__file__).parent in Path(entry.path).parents]
    assert {path.name for path in paths} == {"forward.py", "attention.py", "context.py"}
