from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

from tests.llm.lora.runs import assert_trees_close, random_adapter
from tests.llm.tiny_models import VOCAB_SIZE
from tljax import QTensor
from tljax.llm import lora
from tljax.llm.model import context

RANDOM = np.random.default_rng(0)
# 177 labels make three chunks for the head: a full one, a part of one, and one that is skipped.
TOKENS = RANDOM.integers(VOCAB_SIZE, size=(3, 60), dtype=np.int32)
MASK = RANDOM.random(TOKENS.shape) < 0.5

value_and_grad = jax.jit(jax.value_and_grad(lora.loss), static_argnames="remat")


def plain_loss(adapter, model, tokens, mask):
    losses = optax.softmax_cross_entropy_with_integer_labels(model(tokens[:, :-1], adapter), tokens[:, 1:])
    return losses.mean(where=mask[:, 1:])


@pytest.fixture(scope="module")
def adapter(model):
    return random_adapter(model)


@pytest.fixture(scope="module")
def result(model, adapter):
    return value_and_grad(adapter, model, TOKENS, MASK)


def test_the_loss_is_the_cross_entropy_of_the_logits(model, adapter, result):
    np.testing.assert_allclose(result[0], jax.jit(plain_loss)(adapter, model, TOKENS, MASK), rtol=1e-5)


def test_every_factor_s_gradient_matches_finite_differences(model, adapter, result):
    leaves, structure = jax.tree.flatten(adapter)
    for index, gradient in enumerate(map(np.asarray, jax.tree.leaves(result[1]))):
        norm = np.linalg.norm(gradient)
        moved = (
            [*leaves[:index], leaves[index] + h * gradient / norm, *leaves[index + 1 :]]
            for h in (0.02, -0.02)
        )
        above, below = (value_and_grad(structure.unflatten(m), model, TOKENS, MASK)[0] for m in moved)
        np.testing.assert_allclose((above - below) / 0.04, norm, rtol=0.02)


def test_remat_changes_nothing(model, adapter, result):
    assert_trees_close(value_and_grad(adapter, model, TOKENS, MASK, remat=True), result, 1e-5)


def test_without_labels_the_loss_and_gradient_are_zero(model, adapter):
    nothing = value_and_grad(adapter, model, TOKENS, np.zeros_like(MASK))
    assert not any(np.asarray(leaf).any() for leaf in jax.tree.leaves(nothing))


def test_padding_on_the_right_may_hold_any_id(model, adapter):
    mask = MASK & (np.arange(60)[None] < 40)
    other = np.where(np.arange(60)[None] < 40, TOKENS, -100).astype(np.int32)
    assert_trees_close(*(value_and_grad(adapter, model, tokens, mask) for tokens in (other, TOKENS)), 1e-6)


def test_padding_reaches_every_matmul_as_rows_of_zeros(model, monkeypatch):
    real, project = [], context.qmatmul_each

    def counting(x, *others, **keywords):
        jax.debug.callback(lambda rows: real.append(rows.tolist()), (x != 0).any(-1).sum(-1))
        return project(x, *others, **keywords)

    monkeypatch.setattr(context, "qmatmul_each", counting)
    jax.block_until_ready(lora.loss(None, model, TOKENS[:2, :13], np.arange(13)[None] < np.array([[5], [9]])))
    jax.effects_barrier()
    assert real[:4] == [[4, 8]] * 4


def test_vmap_gives_per_example_gradients(model, adapter):
    each = jax.jit(jax.vmap(jax.value_and_grad(lora.loss), (None, None, 0, 0)))(adapter, model, TOKENS, MASK)
    for row in range(len(TOKENS)):
        alone = value_and_grad(adapter, model, TOKENS, MASK & (np.arange(3)[:, None] == row))
        assert_trees_close(jax.tree.map(lambda x, row=row: np.asarray(x)[row], each), alone, 1e-4)


def test_vmap_trains_several_adapters_on_one_base(model, adapter, result):
    stacked = jax.tree.map(lambda *factors: np.stack(factors), random_adapter(model, seed=1), adapter)
    both = jax.jit(jax.vmap(jax.value_and_grad(lora.loss), (0, None, None, None)))(
        stacked, model, TOKENS, MASK
    )
    assert_trees_close(jax.tree.map(lambda x: np.asarray(x)[1], both), result, 1e-4)
    assert both[0][0] != both[0][1]


def test_gradient_with_respect_to_input_embeddings(model, adapter):
    @jax.jit
    @jax.value_and_grad
    def score(embeddings):
        return model.logits(model.hidden_states(embeddings, adapter)[-1], adapter)[3, 7]

    embeddings = RANDOM.standard_normal((6, model.config.width), np.float32)
    gradient = np.asarray(score(embeddings)[1])
    norm = np.linalg.norm(gradient)
    above, below = (score(embeddings + h * gradient / norm)[0] for h in (0.02, -0.02))
    np.testing.assert_allclose((above - below) / 0.04, norm, rtol=0.01)
    assert gradient[:4].all() and not gradient[4:].any()


def scratch_bytes(model, layers, seq, remat, vocab=VOCAB_SIZE):
    head = QTensor.abstract("Q8_0", (vocab, model.config.width))
    config = replace(model.config, context_length=seq, layers=layers, vocab_size=vocab)
    large = replace(model, layers=model.layers * layers, embedding=head, head=None, config=config)
    adapter = {name: update for name, update in random_adapter(large).items() if name.endswith("attn_q")}
    lowered = value_and_grad.lower(adapter, large, np.zeros((8, seq), np.int32), remat=remat)
    return lowered.compile().memory_analysis().temp_size_in_bytes


def test_the_logits_never_exist_whole(model):
    assert scratch_bytes(model, 1, 128, False, vocab=50_000) < 0.25 * (8 * 128 * 50_000 * 4)


@pytest.mark.parametrize(
    ("seq", "remat", "streams"),
    [(256, False, 9), (256, True, 2), pytest.param(1024, True, 2, marks=pytest.mark.slow)],
)
def test_what_each_further_layer_keeps(model, seq, remat, streams):
    """In units of the residual stream: this model's products come to 6, and its scores to 16 or more."""
    few, many = (scratch_bytes(model, layers, seq, remat) for layers in (2, 6))
    assert (many - few) / 4 < streams * (8 * seq * model.config.width * 4)


@pytest.mark.parametrize(
    ("tokens", "mask", "cause"),
    [
        (TOKENS[:, :1], None, "at least 2"),
        (TOKENS, MASK[0], "shape of the tokens"),
        (TOKENS / 2, None, "integer"),
    ],
)
def test_bad_arguments(model, tokens, mask, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        jax.eval_shape(lora.loss, None, model, tokens, mask)


def test_a_new_adapter_changes_nothing(model):
    adapter = lora.init(model, jax.random.key(0), rank=4, targets=["attn_q", "blk.0.attn_output"])
    assert list(adapter) == ["blk.0.attn_output", "blk.0.attn_q"]
    output, q = adapter.values()
    assert (q.a.shape, q.b.shape, q.scale) == ((4, 64), (64, 4), 2.0)
    assert not np.array_equal(q.a, output.a) and not q.b.any()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rank": 0}, "rank must be"),
        ({"alpha": float("nan")}, "alpha must be"),
        ({"targets": []}, "at least one"),
        ({"targets": "attn_norm"}, "the targets are attn_k, "),
        ({"targets": "blk.1.attn_q"}, "not a matrix"),
        ({"targets": "output"}, "ties its head"),
        ({"targets": "token_embd"}, "ties its head"),
    ],
)
def test_init_refuses(model, options, cause):
    with pytest.raises(ValueError, match=cause):
        lora.init(replace(model, head=None), jax.random.key(0), **options)
