import jax
import numpy as np
import pytest

import tljax as tl
from tests.llm.architectures.seeded import TOKENS
from tests.llm.tiny_models import write_tiny_model
from tljax import llm
from tljax.llm import decoding
from tljax.llm.decoding import Decoder
from tljax.llm.evaluation.text import cut_windows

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
    expected = tokenizer.decode(greedy_without_a_cache(model, tokenizer.encode("the cat"), 8), special=True)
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


def test_new_lengths_seeds_and_temperatures_compile_nothing(tiny, caplog):
    llm.generate(*tiny, "Hello", max_tokens=2)
    with jax.log_compiles():
        llm.generate(*tiny, "xyz" * 50, max_tokens=20, seed=5, temp=0.3, top_p=0.5)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("name", ["llama", "qwen35", pytest.param("gemma4", marks=pytest.mark.slow)])
def test_a_chat_reads_only_what_is_new_and_follows_edits(stored_model, monkeypatch, name):
    tiny, read, counts = stored_model(name), Decoder.read, []
    chat = llm.Chat(*tiny, system="Be brief.", **GREEDY)
    monkeypatch.setattr(Decoder, "read", lambda self, ids: counts.append(len(ids[0])) or read(self, ids))
    chat.say("x" * 100)
    for edited, most_read in [(None, 60), (-1, 60), (0, 512)]:
        if edited is not None:
            chat.messages[edited]["content"] = "the cat"
        counts.clear()
        answer = chat.say("Why?")
        assert sum(counts) < most_read
        assert answer == llm.generate(*tiny, chat.messages[:-1], **GREEDY)
    assert llm.Chat(*tiny, messages=chat.messages[:-2], **GREEDY).say("Why?") == answer


@pytest.mark.parametrize("name", [pytest.param("gemma4", marks=pytest.mark.slow), "phi3"])
def test_the_cache_grows_past_a_window_and_past_the_short_rope(stored_model, monkeypatch, name):
    monkeypatch.setattr(decoding.kv_cache, "first_capacity", lambda *_: 64)
    model = stored_model(name)[0]
    decoder = Decoder(model)
    decoder.prefill([TOKENS[:60].tolist()])
    logits = [decoder.step([token])[0] for token in TOKENS[60:128].tolist()]
    np.testing.assert_allclose(logits[3], model(TOKENS[:64])[-1], atol=1e-4)
    np.testing.assert_allclose(logits[4:], model(TOKENS[:128])[64:], atol=1e-4)


def test_a_prompt_may_be_messages_or_ids(tiny):
    messages = [{"role": "user", "content": "Hello"}]
    ids, expected = tiny[1].encode_chat(messages), llm.generate(*tiny, "Hello", **GREEDY)
    assert (
        llm.generate(*tiny, np.array(ids), **GREEDY)
        == "".join(llm.stream(*tiny, messages, **GREEDY))
        == expected
    )
    assert llm.generate(*tiny, ["Hello", messages, ids], **GREEDY) == [expected] * 3
    with pytest.raises(ValueError, match="id 320 is outside the vocabulary"):
        llm.generate(*tiny, [1, 320])
    with pytest.raises(TypeError, match="a prompt is a string, a list of messages or"):
        llm.generate(*tiny, messages[0])


def test_a_chat_goes_on_after_ctrl_c_loses_its_cache(tiny, monkeypatch):
    def interrupted(*arguments):
        step(*arguments)
        raise KeyboardInterrupt

    chat, step = llm.Chat(*tiny, **GREEDY), decoding.compiled_step
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(decoding, "compiled_step", interrupted)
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


def test_a_long_text_is_encoded_in_parts_and_only_as_far_as_needed(tiny, monkeypatch):
    (model, tokenizer), text = tiny, "the cat is a user\nof the system. " * 6000 + "\n"
    whole, encode, lengths = tokenizer.encode(text[:-1]), tokenizer.encode, []
    monkeypatch.setattr(
        tokenizer, "encode", lambda part, **how: lengths.append(len(part)) or encode(part, **how)
    )
    cut_windows(model.config, tokenizer, text, 100, 2)
    assert sum(lengths) < len(text) / 2
    windows = cut_windows(model.config, tokenizer, text, 100, None)
    np.testing.assert_array_equal(
        windows[:, 1:], np.reshape(whole[: len(whole) // 100 * 100], (-1, 100))[:, 1:]
    )
    assert max(lengths) < len(text) / 2


def test_equal_prompts_are_read_once_and_answered_as_if_each_were_read(tiny, monkeypatch):
    (model, tokenizer), prompts = tiny, ["xy" * 40, "a", "xy" * 40, "xy" * 40, "a"]
    read, prefill = [], Decoder.prefill
    monkeypatch.setattr(Decoder, "prefill", lambda own, ids: read.append(len(ids)) or prefill(own, ids))
    options = {"max_tokens": 6, "seed": 1, "repeat_penalty": 1.2}
    shared = llm.generate(model, tokenizer, prompts, **options)
    assert shared == llm.generate(model.with_hooks({"embed": lambda x: x}), tokenizer, prompts, **options)
    assert read == [2, 5] and len(set(shared)) == 5


def test_nearby_batch_sizes_share_their_programs(tiny, caplog):
    eight = llm.generate(*tiny, list("abcdefgh"), max_tokens=3)
    with jax.log_compiles():
        for count in (5, 6, 7):
            assert llm.generate(*tiny, list("abcdefgh")[:count], max_tokens=3) == eight[:count]
    assert "Compiling" not in caplog.text
