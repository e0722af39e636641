"""`llm.embed` and `llm.pooled`, and what any model offers, on encoders."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest

from tests.llm.embedding.samples import STORED, TEXTS, noisy_adapter
from tests.llm.embedding.tiny_encoders import CONTEXT, KINDS, write_folder
from tests.llm.refusals import refused
from tests.llm.tiny_models import write_tiny_model
from tljax import llm
from tljax.llm.embedding import _batches, text_ids


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    return functools.cache(lambda kind: llm.load(write_folder(tmp_path_factory.mktemp("folder"), kind)))


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


@pytest.mark.parametrize("kind", KINDS)
def test_embeddings_are_those_of_sentence_transformers(opened, kind):
    np.testing.assert_allclose(llm.embed(*opened(kind), TEXTS)[:, :3], STORED[kind], atol=2e-5)


def test_a_table_is_not_taken_for_the_names_of_its_columns(opened):
    with pytest.raises(TypeError, match="got dict: give one column"):
        llm.embed(*opened("bert"), {"text": TEXTS})


def test_a_causal_model_is_pooled_as_asked_and_else_by_the_mean(tmp_path):
    model, tokenizer = llm.load(write_tiny_model(tmp_path / "model.gguf", layers=1))
    features = np.asarray(model.features(tokenizer.encode(TEXTS[0])))
    for pooling, expected in {None: features.mean(0), "last": features[-1], "cls": features[0]}.items():
        np.testing.assert_allclose(llm.embed(model, tokenizer, TEXTS[0], pooling), unit(expected), atol=1e-6)
    with refused("text 2 is empty"):
        llm.embed(model, tokenizer, ["a", ""])
    with refused("`pooling` should be one of mean, last, cls, got 'max'"):
        llm.embed(model, tokenizer, "a", "max")


@pytest.mark.parametrize("pooling", ["mean", "last", "cls"])
def test_padding_may_lie_anywhere(opened, pooling):
    model, tokenizer = opened("bert")
    own, ids = tokenizer.encode(TEXTS[0]), np.full((3, 32), -1)
    ids[0, -len(own) :], ids[1, 1 : 2 * len(own) : 2] = own, own
    expected = llm.embed(model, tokenizer, TEXTS, pooling)[0]
    np.testing.assert_allclose(llm.pooled(model, ids, pooling), [expected, expected, 0 * expected], atol=1e-6)


def test_int8_features_do_not_depend_on_the_batch(tmp_path):
    llm.quantize_file(write_folder(tmp_path / "folder", layers=1), tmp_path / "model.gguf", "Q8_0")
    model, tokenizer = llm.load(tmp_path / "model.gguf", "int8")
    short, ids = tokenizer.encode("the cat"), tokenizer.encode([*TEXTS * 20, "the cat"])
    among, alone = np.asarray(model.features(ids))[-1], np.asarray(model.features([*short, -1]))
    np.testing.assert_array_equal(among[: len(short)], alone[:-1])


def test_long_texts_are_refused_unless_they_may_be_cut(opened):
    model, tokenizer = opened("bert")
    with refused(
        f"text 2 is 202 tokens long, past the model's context of {CONTEXT}: .*`max_length` to {CONTEXT}"
    ):
        llm.embed(model, tokenizer, ["a", "cat " * 200])
    assert text_ids(tokenizer, "cat " * 200, "the ", 5) == tokenizer.encode("the cat cat")
    with refused("`max_length` should be at least 3"):
        llm.embed(model, tokenizer, "a", max_length=2)
    assert llm.embed(model, tokenizer, []).shape == (0, 64)


@pytest.mark.parametrize("devices", [1, 6])
def test_batches_hold_each_text_once_in_few_shapes(devices):
    lengths = np.random.default_rng(0).integers(1, 1501, 3000).tolist()
    batches = list(_batches(lengths, 1500, devices))
    assert sorted(i for indices, _ in batches for i in indices) == list(range(3000))
    for indices, (count, length) in batches:
        assert len(indices) <= count and count % devices == 0
        assert max(lengths[i] for i in indices) <= length <= 1500
    assert len({shape for _, shape in batches}) <= 8


def test_wordpiece(opened):
    _, tokenizer = opened("bert")
    ids = tokenizer.encode(["Thé CATing,中文\u200b🙂", "[SEP]"], special=True)
    assert tokenizer.decode(ids[0], special=True) == "[CLS] the cating , 中 文[UNK][SEP]"
    assert ids.dtype == np.int32 and ids[1].tolist() == [2, 3, 3] + [-1] * 6
    assert 3 not in tokenizer.encode("[SEP]", eos=False)
    with pytest.raises(TypeError, match="text 2 should be a string"):
        tokenizer.encode(["a", None])


def test_an_encoder_predicts_no_tokens(opened, tmp_path):
    model, tokenizer = opened("bert")
    for use in (
        lambda: model([2, 3]),
        lambda: llm.generate(model, tokenizer, "a"),
        lambda: llm.perplexity(model, tokenizer, "a " * 99, 16),
    ):
        with refused("bert is an encoder"):
            use()
    with refused("`calibrate` and `size` go by .* bert is an encoder"):
        llm.quantize_file(write_folder(tmp_path / "folder"), tmp_path / "out.gguf", calibrate=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "gemma-embedding"])
def test_sites_and_their_gradients(opened, kind):
    model, tokenizer = opened(kind)
    ids, site = tokenizer.encode(TEXTS), "blk.1.ffn_hidden"

    def metric(features):
        return features[0, :3, :5].sum()

    seen, gradients = llm.site_gradients(model, metric, ids, "*")
    assert set(seen) == set(gradients) == set(model.config.sites)
    count, pattern = (ids[0] >= 0).sum(), np.asarray(seen["blk.0.attn_pattern"])[0]
    assert pattern[:, 0, 1].all() and not pattern[:, :count, count:].any()
    step = 1e-2 * gradients[site] / np.linalg.norm(gradients[site])
    up, down = (
        metric(model.with_hooks({site: lambda x, own=own: x + own}).features(ids)) for own in (step, -step)
    )
    assert (up - down) / 2e-2 == pytest.approx(np.linalg.norm(gradients[site]), rel=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "nomic-bert", "gemma-embedding"])
def test_quantized_and_merged_files_in_every_mode(opened, kind, tmp_path):
    model, tokenizer = opened(kind)
    tuned = llm.embed(model.with_adapter(adapter := noisy_adapter(model)), tokenizer, TEXTS)
    llm.quantize_file(write_folder(tmp_path / "folder", kind), tmp_path / "base.gguf", "Q8_0")
    llm.merge(tmp_path / "base.gguf", adapter, tmp_path / "merged.gguf")
    for activations in ("int8", "bf16", "f16"):
        merged = llm.embed(*llm.load(tmp_path / "merged.gguf", activations), TEXTS)
        assert (merged * tuned).sum(-1).min() > 0.99


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "axis", "axis_type"),
    [("bert", "tensor", "Explicit"), ("bert", "data", "Explicit"), ("gemma-embedding", "fsdp", "Auto")],
)
def test_a_mesh_gives_the_same_embeddings_and_gradients(opened, kind, axis, axis_type):
    (model, tokenizer), mesh = opened(kind), jax.make_mesh((2,), (axis,), (jax.sharding.AxisType[axis_type],))
    model = replace(model, layers=model.layers[:1], config=replace(model.config, layers=1))
    spread, adapter, ids = model.with_mesh(mesh), noisy_adapter(model), tokenizer.encode([*TEXTS, "b"])
    np.testing.assert_allclose(
        llm.embed(spread, tokenizer, TEXTS), llm.embed(model, tokenizer, TEXTS), atol=1e-5
    )
    gradient = jax.jit(
        jax.grad(lambda own, model, ids: llm.pooled(model.with_adapter(own), ids, "last").sum())
    )
    expected = gradient(adapter, model, ids)
    with jax.set_mesh(mesh):
        actual = gradient(jax.device_get(adapter), spread, ids)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), actual, expected)
