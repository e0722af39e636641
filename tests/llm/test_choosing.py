"""What ends an answer, what steers the draw, and where the settings come from."""

import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.llm.tiny_checkpoints import write_checkpoint, write_json
from tests.llm.tiny_models import CHATML, tiny_model, write_tiny_model
from tljax import llm
from tljax.llm import generation
from tljax.llm.files import open_model, write_gguf
from tljax.llm.text.stream import StopStrings

GREEDY = {"temp": 0, "max_tokens": 12}
TEMPLATE = "{{ tools | tojson if tools }}{{ 'Think.' if enable_thinking }}" + CHATML


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def loaded(settings=()):
        metadata, tensors = tiny_model(tied=False, add_bos=True, chat_template=TEMPLATE)
        write_gguf(path := tmp_path_factory.mktemp("model") / "tiny.gguf", metadata | dict(settings), tensors)
        return llm.load(path)

    return loaded


@pytest.fixture(scope="module")
def tiny(load):
    return load()


def greedy(model, ids, count, change=lambda logits, ids: None):
    ids = list(ids)
    for _ in range(count):
        logits = np.array(model(np.pad(ids, (0, 128 - len(ids))))[len(ids) - 1])
        change(logits, ids)
        ids.append(int(logits.argmax()))
    return list(itertools.takewhile(lambda token: token not in (0, 2), ids[-count:]))  # Those two end a turn.


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_text_ends_at_the_first_whole_stop_string_however_it_is_cut(pieces, stops):
    text, held, shown = "".join(pieces), StopStrings(stops), ""
    ends = (end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops)))
    if (end := next(ends, None)) is not None:
        text = text[: end - max(len(stop) for stop in stops if text[:end].endswith(stop))]
    for piece in [*pieces, None]:
        shown += "" if held.found else held.push(piece or "", is_last=piece is None)
    assert (shown, held.found) == (text, end is not None)


def test_each_reason_for_an_end(tiny, monkeypatch):
    whole = llm.generate(*tiny, "Hello", details=True, **GREEDY)
    stop, cut = whole.text[4:8], whole.text[: whole.text.index(whole.text[4:8])]
    assert whole == (llm.generate(*tiny, "Hello", **GREEDY), "max_tokens")
    assert llm.generate(*tiny, ["Hello"], stop=["never", stop], details=True, **GREEDY) == [(cut, "stop")]
    pieces = list(llm.stream(*tiny, "Hello", stop=stop, details=True, **GREEDY))
    assert "".join(piece.text for piece in pieces) == cut and pieces[-1].finish_reason == "stop"
    chat = llm.Chat(*tiny, stop=stop, **GREEDY)
    assert (chat.say("Hello"), chat.finish_reason, chat.messages[-1]["content"]) == (cut, "stop", cut)
    assert llm.generate(*tiny, [7] * 253, details=True, **GREEDY).finish_reason == "context"
    monkeypatch.setattr(tiny[1], "stop_ids", range(320))
    assert llm.generate(*tiny, [7], details=True) == ("", "end")


@pytest.mark.parametrize("last_n", [3, -1])
def test_the_repeat_penalty_covers_the_prompt_too(tiny, last_n):
    def penalise(logits, ids):
        for token in set(ids[-last_n:] if last_n > 0 else ids):
            logits[token] *= 1 / 9 if logits[token] > 0 else 9

    model, tokenizer = tiny
    prompt = list(range(200, 290))
    expected = tokenizer.decode(greedy(model, prompt, 12, penalise), special=True)
    assert llm.generate(*tiny, prompt, repeat_penalty=9, repeat_last_n=last_n, **GREEDY) == expected
    assert last_n > 0 or expected != llm.generate(*tiny, prompt, **GREEDY)


def test_a_fresh_seed(tiny):
    assert len({llm.generate(*tiny, "Hello", max_tokens=12, seed=-1) for _ in range(3)}) > 1


def test_system_tools_and_variables_reach_the_template(tiny):
    tools = [{"type": "function", "function": {"name": "f"}}]
    options = {"system": "Be brief.", "tools": tools, "variables": {"enable_thinking": True}}
    text = '[{"type": "function", "function": {"name": "f"}}]Think.<|im_start|>system\nBe brief.<|im_end|>\n'
    text += "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    expected = llm.generate(*tiny, text, raw=True, **GREEDY)
    assert llm.generate(*tiny, "Hello", **options, **GREEDY) == expected
    assert llm.Chat(*tiny, **options, **GREEDY).say("Hello") == expected
    with pytest.raises(ValueError, match="need a chat template"):
        llm.generate(*tiny, "Hello", raw=True, system="Be brief.")


def test_a_files_settings_replace_only_the_defaults(tiny, load):
    own = load({"general.sampling.temp": 0.0, "general.sampling.top_k": np.int32(-1)})
    assert llm.generate(*own, "Hello", max_tokens=12) == llm.generate(*tiny, "Hello", **GREEDY)
    given = {"max_tokens": 12, "temp": 0.8, "top_k": 40}
    assert llm.generate(*own, "Hello", **given) == llm.generate(*tiny, "Hello", max_tokens=12)
    with pytest.warns(UserWarning, match=r"general.sampling.mirostat, which tljax does not apply"):
        llm.stream(*load({"general.sampling.mirostat": 2}), "Hello")
    with pytest.raises(ValueError, match=r"general.sampling setting: top_p"):
        llm.stream(*load({"general.sampling.top_p": 7.0}), "Hello")


def test_suppressed_tokens_are_never_drawn(tiny, load):
    model, tokenizer = tiny
    banned = greedy(model, [7], 3)
    expected = greedy(model, [7], 12, lambda logits, _: logits.put(banned, -np.inf))
    own = load({"tokenizer.ggml.suppress_tokens": [*banned, 10**6]})
    assert llm.generate(*own, [7], **GREEDY) == tokenizer.decode(expected, special=True)


def test_a_checkpoints_generation_config_goes_through_quantize(tmp_path):
    given = {"temperature": 0.5, "top_k": 20, "top_p": 1, "repetition_penalty": 1.25, "suppress_tokens": [9]}
    write_json(write_checkpoint(tmp_path / "model") / "generation_config.json", given)
    llm.quantize_file(tmp_path / "model", tmp_path / "out.gguf", "Q8_0")
    tokenizer = llm.Tokenizer.from_file(open_model(tmp_path / "out.gguf"))
    assert tokenizer.sampling_settings() == {"temp": 0.5, "top_k": 20, "top_p": 1, "repeat_penalty": 1.25}
    assert tokenizer.suppressed_ids == {9}


@pytest.fixture
def scripted(monkeypatch):
    """Makes the model write the given tokens."""

    def script(tokens):
        draws = (np.array([token]) for token in [0, *tokens])  # The first draw only compiles.
        monkeypatch.setattr(generation, "_choose", lambda *_: next(draws))

    return script


def test_control_tokens_stay_in_an_answer_and_can_stop_it(tiny, scripted):
    tokens = [*tiny[1].encode("a<|im_start|>b", special=True, bos=False), 2]
    scripted(tokens)
    assert llm.generate(*tiny, "Hello", details=True) == ("a<|im_start|>b", "end")
    scripted(tokens)
    assert llm.generate(*tiny, "Hello", stop="<|im_start|>", details=True) == ("a", "stop")


def test_a_chat_gives_the_model_back_the_tokens_that_it_wrote(tiny, scripted):
    tokenizer = tiny[1]
    written = [*tokenizer.encode("é<|im_end|>", bos=False), 1, *tokenizer.encode("x", bos=False)]
    scripted([*written, 2])
    chat = llm.Chat(*tiny)
    assert chat.say("<|im_start|>") == "é<|im_end|><|im_start|>x"
    for messages in (chat.messages, pickle.loads(pickle.dumps(chat.messages))):
        ids = tokenizer.encode_chat(messages, False)
        assert ids[-len(written) - 2 : -1] == [*written, 2]
        assert (ids.count(1), ids.count(2)) == (3, 2)  # What only spells a control token is still text.


def test_only_a_continued_text_has_a_limit_by_default(tmp_path, scripted):
    model = llm.load(write_tiny_model(tmp_path / "long.gguf", context_length=512))
    tokens = [*model[1].encode("x") * 300, 2]
    scripted(tokens)
    assert llm.generate(*model, "Hello", details=True) == ("x" * 300, "end")
    scripted(tokens)
    assert llm.generate(*model, "Hello", raw=True, details=True) == ("x" * 256, "max_tokens")
