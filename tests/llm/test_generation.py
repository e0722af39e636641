import jax
import numpy as np
import pytest

import tljax as tl
from tests.llm.tiny_models import write_tiny_model
from tljax import llm
from tljax.llm import decoding
from tljax.llm.decoding import Decoder

GREEDY = {"temp": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return llm.load(
        write_tiny_model(tmp_path_factory.mktemp("model") / "tiny.gguf", tied=False, add_bos=True)
    )


def greedy_without_a_cache(model, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(model(np.pad(ids, (0, 128 - len(ids))))[len(ids) - 1].argmax()))
    return ids[-count:]


def test_greedy_text_follows_the_logits(tiny):
    model, tokenizer = tiny
    expected = tokenizer.decode(greedy_without_a_cache(model, tokenizer.encode("the cat"), 8))
    assert llm.generate(*tiny, "the cat", raw=True, **GREEDY) == expected
    assert "".join(llm.stream(*tiny, "the cat", raw=True, **GREEDY)) == expected


def test_a_batch_of_different_lengths_gives_each_prompts_own_answer(tiny):
    prompts = ["a", "xy" * 40, "z" * 233]
    assert llm.generate(*tiny, prompts, **GREEDY) == [llm.generate(*tiny, text, **GREEDY) for text in prompts]
    assert llm.generate(*tiny, []) == []


def test_a_stop_token_ends_the_answer_unseen(tiny, monkeypatch):
    model, tokenizer = tiny
    ids = greedy_without_a_cache(model, tokenizer.encode("the cat"), 4)
    monkeypatch.setattr(tokenizer, "stop_ids", {ids[3]})
    assert llm.generate(*tiny, "the cat", raw=True, **GREEDY) == tokenizer.decode(ids[: ids.index(ids[3])])


def test_a_seed_fixes_the_answer(tiny):
    first, again, other = (llm.generate(*tiny, "Hello", max_tokens=12, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_new_lengths_and_seeds_compile_nothing(tiny, caplog):
    llm.generate(*tiny, "Hello", max_tokens=2)
    with jax.log_compiles():
        llm.generate(*tiny, "xyz" * 50, max_tokens=20, seed=5)
    assert "Compiling" not in caplog.text


def test_a_chat_reads_only_what_is_new(tiny, monkeypatch):
    chat, read, counts = llm.Chat(*tiny, system="Be brief.", **GREEDY), Decoder.read, []
    monkeypatch.setattr(
        Decoder, "read", lambda self, slot, ids: counts.append(len(ids)) or read(self, slot, ids)
    )
    first = chat.say("x" * 60)
    second = chat.say("Why?")
    assert counts[1] < 50 < counts[0]
    fresh = llm.Chat(*tiny, **GREEDY)
    fresh.messages = chat.messages[:3]
    assert fresh.messages[2] == {"role": "assistant", "content": first}
    assert fresh.say("Why?") == second


def test_a_chat_goes_on_after_ctrl_c_loses_its_cache(tiny, monkeypatch):
    def interrupted(*arguments):
        step(*arguments)
        raise KeyboardInterrupt

    chat, step = llm.Chat(*tiny, **GREEDY), decoding.decode_step
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(decoding, "decode_step", interrupted)
        chat.say("Hello")
    chat.messages.clear()
    assert chat.say("Hello") == llm.generate(*tiny, "Hello", **GREEDY)


def test_a_new_turn_ends_an_abandoned_reply(tiny):
    chat = llm.Chat(*tiny, **GREEDY)
    abandoned = chat.stream("Hello")
    first = next(abandoned)
    chat.say("Why?")
    assert list(abandoned) == []
    assert chat.messages[1]["content"] == first


def test_a_message_past_the_context_leaves_the_chat_as_it_was(tiny):
    chat = llm.Chat(*tiny, **GREEDY)
    with pytest.raises(ValueError, match="no room in the model's context of 256"):
        chat.say("x" * 300)
    assert chat.messages == []


def test_nan_logits_are_reported(tiny):
    model, tokenizer = tiny
    broken = {"output": llm.LowRank(np.full((1, 64), np.nan, np.float32), np.ones((320, 1), np.float32))}
    with pytest.raises(ValueError, match="NaN logits"):
        llm.generate(model, tokenizer, "Hello", adapter=broken)
    with pytest.raises(ValueError, match="NaN logits"):
        llm.perplexity(model, tokenizer, "x" * 20, 16, adapter=broken)


@pytest.mark.parametrize(
    "options", [{"top_p": 2}, {"temp": float("nan")}, {"max_tokens": -1}, {"seed": 2**32}]
)
def test_bad_options_are_named(tiny, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        llm.stream(*tiny, "Hello", **options)


def test_perplexity_scores_the_second_half_of_each_window(tiny):
    model, tokenizer = tiny
    text = "the cat is a user of the system, and so on. " * 12
    windows = np.reshape(tokenizer.encode(text)[:200], (2, 100))
    windows[:, 0] = tokenizer.bos_id
    expected = np.exp(tl.cross_entropy(model(windows)[:, 50:-1], windows[:, 51:]))
    assert llm.perplexity(*tiny, text, 100, chunks=2) == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ValueError, match="less than one context"):
        llm.perplexity(*tiny, "short", 100)
