"""`loglikelihood` gives what one whole forward pass for each pair gives."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from tests.llm.tiny_models import write_tiny_model
from tljax import llm
from tljax.llm import lora
from tljax.llm.decoding import Decoder
from tljax.llm.evaluation import prefixes
from tljax.llm.evaluation.likelihood import PairEncoder, Request, score_all


def generated_pairs():
    """Two sets of examples with a common start, whose questions fill several batches, and some odd ones."""
    random = np.random.default_rng(0)

    def ids(least, most=None):
        return random.integers(3, 300, random.integers(least, (most or least) + 1)).tolist()

    start = ids(10)
    first, second = start + ids(90), start + ids(80)
    contexts = [first + ids(1, 20) for _ in range(18)] + [second + ids(1, 20) for _ in range(3)]
    contexts += [first, start + ids(48), start + ids(1)]  # The second straddles LongRoPE's 64 tokens.
    pairs = [(context, ids(*sizes)) for context in contexts for sizes in ((1,), (2, 4), (8, 20))]
    pairs += [(second, ids(2, 3)) for _ in range(20)] + [pairs[0], (first, [])]
    return [pairs[at] for at in random.permutation(len(pairs))]


PAIRS = generated_pairs()


def whole_pass(model, pairs):
    """Each continuation's log-probability, and whether its tokens are the likeliest."""
    tokens = np.full((len(pairs), max(len(a) + len(b) for a, b in pairs)), -1)
    for row, (context, continuation) in zip(tokens, pairs, strict=True):
        row[: len(context) + len(continuation)] = [*context, *continuation]
    logits, results = np.asarray(model(tokens), np.float64), []
    for own, (context, continuation) in zip(logits, pairs, strict=True):
        own = own[len(context) - 1 :][: len(continuation)]
        own -= np.logaddexp.reduce(own, -1, keepdims=True)
        results.append((own[range(len(own)), continuation].sum(), own.argmax(-1).tolist() == [*continuation]))
    return tuple(map(np.array, zip(*results, strict=True)))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return llm.load(write_tiny_model(tmp_path_factory.mktemp("likelihood") / "tiny.gguf", tied=False))


def changed(model):
    """With an adapter, on the head too, and a hook that depends on the position."""
    adapter = lora.init(model, jax.random.key(0), rank=2, targets=["attn_v", "output"])
    adapter = jax.tree.map(lambda x: x + 0.05, adapter)
    hook = {"blk.0.ffn_out": lambda x, positions: x * (positions % 3)[..., None]}
    return model.with_adapter(adapter).with_hooks(hook)


@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(own, marks=pytest.mark.slow) for own in ("gemma3", "qwen35", "phi3"))]
)
def test_attention_windows_recurrence_and_long_rope(stored_model, name):
    model, tokenizer = stored_model(name)
    expected = whole_pass(model, PAIRS)[0]
    np.testing.assert_allclose(llm.loglikelihood(model, tokenizer, PAIRS), expected, rtol=2e-5, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("axis", "kind"), [("fsdp", AxisType.Explicit), ("tensor", AxisType.Auto)])
def test_adapters_and_hooks_on_a_mesh(tiny, axis, kind):
    model, tokenizer = tiny
    mesh = jax.make_mesh((2,), (axis,), axis_types=(kind,), devices=jax.devices()[:2])
    pairs = [pair for pair in PAIRS if pair[0][:20] == PAIRS[0][0][:20]][:8]
    got = llm.loglikelihood(changed(model.with_mesh(mesh)), tokenizer, pairs)
    np.testing.assert_allclose(got, whole_pass(changed(model), pairs)[0], rtol=2e-5, atol=1e-4)
    assert np.abs(got - whole_pass(model, pairs)[0]).max() > 0.1


def test_what_pairs_share_is_read_once(stored_model, monkeypatch):
    counts, read = [], Decoder.read
    monkeypatch.setattr(Decoder, "read", lambda self, rows: counts.extend(map(len, rows)) or read(self, rows))
    llm.loglikelihood(*stored_model("llama"), PAIRS)
    inputs = [(*context, *continuation[:-1]) for context, continuation in PAIRS]
    distinct = len({ids[:end] for ids in inputs for end in range(1, len(ids) + 1)})
    assert distinct <= sum(counts) < 1.1 * distinct < sum(map(len, inputs)) / 8


def test_long_contexts_get_fewer_rows_and_lose_no_continuation():
    given = {(n,) * length: [(1,), (2, 3)] for n in range(20) for length in (10, 2000, 9000)}
    batches = [batch for plan in prefixes.plans(given) for batch in plan]
    assert all(len(batch.rows) * row.length <= 16_384 for batch in batches for row in batch.rows)
    assert {row.context: sorted(row.continuations) for batch in batches for row in batch.rows} == given


def test_a_continuation_is_greedy_only_if_every_token_is(stored_model):
    model, _ = stored_model("llama")
    context = PAIRS[0][0]
    best = llm.sample(model, context, jax.random.key(0), 3, temp=0).tokens.tolist()
    wrong = [[*best[:at], best[at] ^ 1, *best[at + 1 :]] for at in range(3)]
    scores = score_all(model, [Request(tuple(context), tuple(own)) for own in (best, *wrong)])
    assert [score.is_greedy for score in scores] == [True, False, False, False]


@pytest.mark.parametrize("add_bos", [False, True])
@pytest.mark.parametrize(
    ("pair", "context", "continuation"),
    [
        (("Hello", " the cat"), "Hello", " the cat"),
        (("Hello ", "the cat"), "Hello", " the cat"),
        (("Hello ca", "t is"), "Hello", " cat is"),
        (("Hello<|im_end|>", "user"), "Hello<|im_end|>", "user"),
        (("Hello ", ""), "Hello", ""),
        (("", "Hello"), "", "Hello"),
        (("", "<|endoftext|>Hello"), "", "Hello"),
        ((" ", "the"), "", " the"),
        (("Hel", "lo"), "", "Hello"),
    ],
)
def test_the_boundary(tmp_path, add_bos, pair, context, continuation):
    tokenizer = llm.Tokenizer.from_file(
        llm.files.open_model(write_tiny_model(tmp_path / "a.gguf", add_bos=add_bos))
    )
    expected = (
        tokenizer.encode(context, True) or [tokenizer.bos_id],
        tokenizer.encode(continuation, bos=False),
    )
    assert PairEncoder(tokenizer).encode(*pair) == tuple(map(tuple, expected))


def test_a_pair_may_fill_the_context_but_not_pass_it(stored_model):
    model, tokenizer = stored_model("llama")
    full = [5] * model.config.context_length
    assert llm.loglikelihood(model, tokenizer, [(full, [6])])[0] < 0
    assert llm.loglikelihood(model, tokenizer, []).shape == (0,)
    with pytest.raises(ValueError, match="pair 2 is 514 tokens long, past the model's context of 512"):
        llm.loglikelihood(model, tokenizer, [("a", "b"), (full, [6, 7])])


@pytest.mark.parametrize(
    ("pairs", "error", "message"),
    [
        (("ab", "cd"), TypeError, "pair 1: expected a context and a continuation"),
        ([("a", [1])], TypeError, "two texts or two lists of token ids"),
        ([("a", None)], TypeError, "two texts or two lists of token ids"),
        ([([1], [320])], ValueError, "320 is outside the vocabulary"),
    ],
)
def test_bad_pairs_are_named(tiny, pairs, error, message):
    with pytest.raises(error, match=message):
        llm.loglikelihood(*tiny, pairs)


def test_nan_is_reported(stored_model):
    model, tokenizer = stored_model("llama")
    with pytest.raises(ValueError, match="NaN"):
        llm.loglikelihood(model.with_hooks({"final_norm": lambda x: x * np.nan}), tokenizer, [("a", "b")])
