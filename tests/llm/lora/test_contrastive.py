"""Training and evaluating an embedding model on queries and their passages."""

import json
import random

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from tests.llm.embedding import test_against_references
from tests.llm.embedding.tiny_encoders import CONTEXT, write_folder, write_tiny_encoder
from tests.llm.lora.runs import (
    assert_trees_close,
    curve,
    planned,
    random_adapter,
    train,
    write_inputs,
    write_lines,
)
from tljax import llm
from tljax.cli import main
from tljax.llm import lora
from tljax.llm.data.passages import read_matches
from tljax.llm.lora import objective
from tljax.llm.lora.trainer import first_state

llama_embedding = test_against_references.llama_embedding

# The third pair repeats a query, the fourth a passage, and the fifth has another's passage as its query.
QUERIES = ["the cat", "hello", "the cat", "cafe", "is the cat", "a b c"]
PASSAGES = ["a cat is", "hello and hello", "is the cat", "a cat is", "and " * 14, "1 2 3"]
NEGATIVES = ["x y", "a cat is", "is the cat", "z", "x y", "cafe and"]
RECORDS = [
    dict(zip(("query", "passage", "negative"), own, strict=True))
    for own in zip(QUERIES, PASSAGES, NEGATIVES, strict=True)
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_tiny_encoder(tmp_path_factory.mktemp("contrastive") / "bert.gguf", layers=1)


@pytest.fixture(scope="module")
def tiny(path):
    return llm.load(path)


def small_adapter(model):
    return {
        name: own
        for name, own in random_adapter(model, 2, 2.0).items()
        if name.endswith(("attn_v", "ffn_down"))
    }


def own_loop(model, tokenizer, adapter):
    ids = [tokenizer.encode(texts) for texts in (QUERIES, PASSAGES, NEGATIVES)]
    return jax.jit(jax.value_and_grad(lora.contrastive_loss))(adapter, model, *ids)


@pytest.fixture(scope="module")
def expected(tiny):
    return own_loop(*tiny, small_adapter(tiny[0]))


def test_repeated_texts_are_no_negatives(tiny, expected):
    model, tokenizer = tiny
    texts = sorted({*QUERIES, *PASSAGES, *NEGATIVES})
    vectors = dict(
        zip(texts, llm.embed(model.with_adapter(small_adapter(model)), tokenizer, texts), strict=True)
    )
    pairs, losses = list(zip(QUERIES, PASSAGES, strict=True)), []
    for query, passage in pairs:
        rivals = {own for own in PASSAGES + NEGATIVES if own != query and (query, own) not in pairs}
        logits = [20 * vectors[query] @ vectors[own] for own in (passage, *rivals)]
        losses.append(np.logaddexp.reduce(logits) - logits[0])
    assert expected[0] == pytest.approx(np.mean(losses), rel=1e-4)


@pytest.mark.parametrize(
    ("devices", "options"),
    [(1, {"batch_size": 2, "accumulate": 3}), pytest.param(2, {"remat": True}, marks=pytest.mark.slow)],
)
def test_a_step_has_the_whole_batchs_gradient_however_it_is_split(
    path, tiny, expected, tmp_path, devices, options
):
    run, adapter = planned(path, RECORDS, tmp_path / "a.gguf", **options), small_adapter(tiny[0])
    run._load(jax.devices()[:devices], None)
    loss, _, gradient = run._trainer.gradient(
        run._trainer.replicate(first_state(adapter)), run._padded(run.examples), 8.0
    )
    assert loss == pytest.approx(float(expected[0]), rel=1e-4)
    assert_trees_close(run._trainer.layout.unravel(np.asarray(gradient)), expected[1], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_loss_on_a_mesh_with_padding_on_the_left_and_empty_pairs(tiny, expected, kind):
    model, tokenizer = tiny
    mesh = jax.make_mesh((2,), ("data",), axis_types=(kind,), devices=jax.devices()[:2])
    ids = [
        np.pad(tokenizer.encode(own), ((0, 2), (0, 0)), constant_values=-1)
        for own in (QUERIES, PASSAGES, NEGATIVES)
    ]
    ids[1][0] = np.roll(ids[1][0], 3)
    with jax.set_mesh(mesh):
        split = [jax.device_put(own, jax.P("data")) for own in ids]
        got = jax.jit(jax.value_and_grad(lora.contrastive_loss))(
            small_adapter(model), model.with_mesh(mesh), *split
        )
    assert_trees_close(got, expected, 1e-3)


def test_a_resumed_run_is_the_unbroken_one(path, tmp_path):
    options = {"batch_size": 2, "accumulate": 2, "held_out": 2, "temperature": 0.1}
    whole = train(path, RECORDS, tmp_path / "whole.gguf", **options)
    train(path, RECORDS, tmp_path / "a.gguf", **options, steps=3)
    for change, message in (
        ({"temperature": 0.2}, "temperature was 0.1"),
        ({"query_prefix": "q"}, "query prefix"),
    ):
        with pytest.raises(ValueError, match=message):
            planned(path, RECORDS, tmp_path / "a.gguf", resume=True, steps=6, **change)
    assert curve(train(path, RECORDS, tmp_path / "a.gguf", resume=True, steps=6)) == curve(whole)
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()
    assert curve(whole)[-1] < curve(whole)[0] and len(curve(whole, "held_out_loss")) == 2


@pytest.mark.parametrize(
    ("text", "name", "columns"),
    [
        ('{"anchor": "q", "positive": "p", "negative_1": "a", "negative_2": "b"}', "a.jsonl", None),
        (
            '{"data": [{"query": "q", "pos": ["p"], "neg": ["a", "b"], "label": 1, "id": 4}]}',
            "a.json",
            {"label": ""},
        ),
        (
            '{"query": "q", "pos": [{"text": "p"}], "negatives": [{"title": "", "text": "a"}, "b"]}',
            "a.jsonl",
            None,
        ),
        ("Question;Answer;Hard negatives\nq;p;['a', 'b']", "a.csv", None),
        ("Asked,Found,answer,neg,negative\nq,p,other,a,b", "a.csv", {"query": "Asked", "positive": "Found"}),
    ],
)
@pytest.mark.filterwarnings("ignore::tljax.llm.data.DataWarning")
def test_the_usual_forms_read_alike(tiny, tmp_path, text, name, columns):
    (tmp_path / name).write_text(text)
    (match,) = read_matches(tmp_path / name, tiny[1], None, columns, context=CONTEXT, query_prefix="the ")
    assert [own.tokens.tolist() for own in match.texts] == list(map(tiny[1].encode, ["the q", "p", "a", "b"]))


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        (
            [{"query": "q", "passage": "a " * CONTEXT}],
            {},
            r"record 1: the passage has 130 tokens.*`max_length`",
        ),
        ([{"sentence1": "a", "sentence2": "b", "score": 0.2}], {}, "'score' of 0.2, but every pair counts"),
        ([{"question": "q", "context": "a", "answer": "b"}], {}, "both 'context' and 'answer'"),
        ([{"query": "q", "passage": " "}], {}, "'passage' is empty"),
        ([{"text": "a"}], {}, "needs a query and a passage; this one has 'text'"),
        ([{"query": own, "passage": "p"} for own in "ab"], {}, "nothing to learn"),
        ([{"query": own, "passage": own * 2} for own in "ab"], {"batch_size": 1}, "raise `batch_size`"),
        (RECORDS, {"columns": {"negative": "wrong"}}, "nothing under 'wrong'"),
        (RECORDS, {"beta": 0.1}, "`beta` is for DPO"),
    ],
)
def test_mistakes_are_named(path, tmp_path, records, options, message):
    with pytest.raises(ValueError, match=message):
        planned(path, records, tmp_path / "a.gguf", **options)


def test_a_language_model_refuses_an_embedding_models_settings(tmp_path):
    model, data = write_inputs(tmp_path)
    with pytest.raises(ValueError, match="`temperature` is for an embedding model"):
        planned(model, data, tmp_path / "a.gguf", temperature=0.1)
    with pytest.raises(ValueError, match="`query_prefix` is for an embedding model"):
        llm.evaluate(*llm.load(model), data, query_prefix="q")


def test_a_text_may_fill_the_context_and_is_cut_only_when_asked(path, tiny, tmp_path):
    records = [{"query": own, "passage": f"{own} " * 200} for own in "ab"]
    run = planned(path, records, tmp_path / "a.gguf", max_length=500)
    assert run.options.batch_size == objective.Passages.defaults["batch_size"] and run.buckets[-1] == CONTEXT
    with pytest.warns(llm.data.DataWarning, match="2 texts truncated to 128 tokens"):
        matches = read_matches(records, tiny[1], 500, context=CONTEXT)
    assert matches[0].passage.tokens.tolist() == tiny[1].encode("a " * (CONTEXT - 2))


def test_a_model_that_cannot_tell_texts_apart_finds_nothing(tiny):
    collapsed = tiny[0].with_hooks({"final_norm": lambda x: x * 0 + 1})
    records = [{"query": str(n), "passage": f"a {n}"} for n in range(6)]
    assert llm.evaluate(collapsed, tiny[1], records)[:2] == ({1: 0, 5: 0, 10: 1}, pytest.approx(1 / 6))


def test_the_commands(path, tiny, tmp_path, capsys):
    data, ranks = str(write_lines(tmp_path / "data.jsonl", RECORDS)), tmp_path / "ranks.jsonl"
    assert main(["finetune", str(path), data, "--dry-run", "--query-prefix", "hello "]) == 0
    assert "--- query 1, 5 tokens\n[CLS] hello the cat" in capsys.readouterr().out
    for _ in range(2):  # The second run replaces the first one's file.
        assert main(["evaluate", str(path), data, "--activations", "f32", "-o", str(ranks)]) == 0
    result = llm.evaluate(*tiny, RECORDS)
    assert capsys.readouterr().out.splitlines()[-1] == f"recall at 1: {result.recall[1]:.4f}"
    assert list(map(json.loads, ranks.read_text().splitlines())) == [own._asdict() for own in result.answers]
    assert [len(own.ranks) for own in result.answers] == [2, 1, 1, 1, 1]


@pytest.mark.reference
@pytest.mark.slow
def test_the_loss_and_the_recall_are_those_of_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    folder = write_folder(tmp_path, layers=1)
    (model, tokenizer), theirs = llm.load(folder), SentenceTransformer(str(folder), device="cpu").eval()
    columns = [[f"{word} {n} {'and ' * (n % 3)}" for n in range(12)] for word in ("the cat", "hello", "cafe")]
    table = theirs[0].auto_model.get_input_embeddings().weight
    (
        loss := MultipleNegativesRankingLoss(theirs)([theirs.preprocess(own) for own in columns], None)
    ).backward()

    def ours(table):
        changed = model.with_weights({"token_embd.weight": table})
        return lora.contrastive_loss(None, changed, *map(tokenizer.encode, columns))

    got = jax.jit(jax.value_and_grad(ours))(table.detach().numpy())
    assert_trees_close(got, (loss.item(), table.grad.numpy()), 1e-4)

    pairs = [(query, passage) for query, passage in zip(columns[0][:8] * 2, columns[1], strict=False)]
    relevant = {query: {passage for own, passage in pairs if own == query} for query, _ in pairs}
    queries, corpus = ({text: text for text in own} for own in (relevant, columns[1]))
    cuts = {"precision_recall_at_k": [1, 5, 10], "mrr_at_k": [12], "write_csv": False}
    figures = InformationRetrievalEvaluator(queries, corpus, relevant, **cuts)(theirs)
    result = llm.evaluate(
        model, tokenizer, [{"query": query, "passage": passage} for query, passage in pairs]
    )
    assert result.recall == pytest.approx({k: figures[f"cosine_recall@{k}"] for k in (1, 5, 10)})
    assert result.mrr == pytest.approx(figures["cosine_mrr@12"]) and 0 < result.recall[5] < 1


def generated_orders():
    """Each query names a colour and a thing by the numbers of a catalogue, which a model has to learn."""
    colours = ["red", "green", "blue", "black", "white", "yellow", "brown", "pink", "grey", "purple"]
    things = ["chair", "lamp", "kettle", "bicycle", "jacket", "mirror", "carpet", "clock", "vase", "tent"]
    records = [
        {"query": f"shade {i}, item {chr(ord('a') + j)}", "passage": f"A {colour} {thing}."}
        for i, colour in enumerate(colours)
        for j, thing in enumerate(things)
    ]
    random.Random(0).shuffle(records)
    return records[:70], records[70:]


@pytest.mark.reference
def test_an_adapter_raises_recall_on_unseen_pairs_and_runs_in_llama_cpp(llama_embedding, tmp_path):
    llm.quantize_file("sentence-transformers/all-MiniLM-L6-v2", path := tmp_path / "model.gguf", "Q8_0")
    (seen, unseen), (model, tokenizer) = generated_orders(), llm.load(path)
    adapter = llm.finetune(path, seen, tmp_path / "a.gguf", steps=18, lr=2e-3, progress=False)
    tuned = model.with_adapter(adapter)
    before, after = (llm.evaluate(own, tokenizer, unseen).recall for own in (model, tuned))
    assert before[1] < 0.2 and after[1] > 0.6

    texts = [text for record in unseen[:3] for text in record.values()]
    theirs = llama_embedding(path, texts, "--lora", tmp_path / "a.gguf")
    cosines = [(llm.embed(own, tokenizer, texts) * theirs).sum(-1) for own in (tuned, model)]
    assert cosines[0].min() > 0.999 and cosines[1].max() < 0.95
