"""gpt-oss's channels in answers, chats and training, with the chat template that llama.cpp keeps."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tests.llm.data.reading import assistant, runs, user
from tests.llm.data.test_real_templates import TOOLS, their_text
from tests.llm.text.tiny_tokenizers import CONTROL, make_tokenizer
from tests.llm.tiny_models import tokenizer_metadata
from tljax import llm
from tljax.llm import data, generation, parse_harmony
from tljax.llm.decoding import Decoder

THOUGHT = "<|channel|>analysis<|message|>Look it up.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>At six."
CALL = '<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port":"Brest"}'
CALL_AS_WRITTEN = ' to=functions.tide<|channel|>commentary json<|message|>{"port": "Brest"}'
TIDE = [{"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (THOUGHT + FINAL, ("At six.", "Look it up.", [])),
        (f"<|start|>assistant{FINAL}<|return|>", ("At six.", "", [])),
        (THOUGHT + CALL, ("", "Look it up.", TIDE)),
        (CALL_AS_WRITTEN, ("", "", TIDE)),
        ("<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant" + CALL, ("", "Wait.", TIDE)),
        ("<|channel|>analysis to=python code<|message|>{}", ("", "{}", [])),
        (CALL[:-3], ("", '{"port":"Bres', [])),
        (THOUGHT + "<|channel|>fin", ("", "Look it up.", [])),
        ("Say <|channel|>final", ("Say <|channel|>final", "", [])),
    ],
)
def test_an_answer_has_content_reasoning_and_calls(answer, expected):
    assert parse_harmony(answer) == expected


@pytest.fixture(scope="module")
def tokenizer(llama_cpp_source):
    template = (llama_cpp_source / "models/templates/openai-gpt-oss-120b.jinja").read_text(encoding="utf-8")
    names = ("start", "end", "channel", "message", "constrain", "call", "return")
    return make_tokenizer(tokenizer_metadata, template, {f"<|{name}|>": CONTROL for name in names})


@pytest.mark.reference
@pytest.mark.slow
def test_a_chat_calls_a_tool_and_forgets_its_reasoning_as_the_template_does(
    stored_model, tokenizer, monkeypatch
):
    model = stored_model("gpt-oss")[0]
    model = replace(model, config=replace(model.config, context_length=2048))
    replies = [THOUGHT + CALL, THOUGHT + FINAL, FINAL]
    script = iter(tokenizer.encode("{}<|call|>{}<|return|>{}<|return|>".format(*replies), special=True))
    held, step = [], Decoder.step
    monkeypatch.setattr(
        generation,
        "_choose",
        lambda _, __, logits, lengths, ___: np.array([next(script) if lengths[0] else 0]),
    )
    monkeypatch.setattr(
        Decoder, "step", lambda self, ids: held.append(self.tokens[0] + ids) or step(self, ids)
    )

    chat = llm.Chat(model, tokenizer, tools=TOOLS)
    asked = [user("When?"), {"role": "tool", "content": "6:00"}, user("<|end|>")]
    answered = [assistant("", thinking="Look it up.", tool_calls=TIDE), assistant("At six."), None]
    so_far = []
    for message, reply, fields in zip(asked, replies, answered, strict=True):
        held.clear()
        assert "".join(chat.stream(message["content"], role=message["role"])) == reply
        assert chat.finish_reason == "end"
        expected = their_text(tokenizer.chat_template, [*so_far, message], True, tools=TOOLS)
        assert tokenizer.decode(held[0], special=True) == expected
        so_far += [message, fields]
    end = tokenizer.encode("<|end|>", special=True)[0]
    assert held[0].count(end) == expected.count("<|end|>") - 1, "the user's text became a control token"
    assert tokenizer.encode_chat(json.loads(json.dumps(chat.messages[:-1])), tools=TOOLS) == held[0]


@pytest.mark.reference
@pytest.mark.parametrize(
    "last",
    [
        assistant("At six.", thinking="Look it up."),
        assistant("At six.", reasoning_content="Look it up."),
        assistant("<think>Look it up.</think>At six."),
        assistant(THOUGHT + FINAL),
    ],
)
def test_every_answer_is_learned_with_the_token_that_stops_it(tokenizer, last):
    call = assistant("", thinking="Look it up.", tool_calls=TIDE)
    messages = [user("Hi"), assistant("At six."), user("When?"), call, {"role": "tool", "content": "6"}, last]
    examples = data.read([{"messages": messages, "tools": TOOLS}], tokenizer, 4096)
    assert [text for example in examples for _, text in runs(tokenizer, example)] == [
        FINAL + "<|return|>",
        THOUGHT + CALL_AS_WRITTEN + "<|call|>",
        THOUGHT + FINAL + "<|return|>",
    ]


@pytest.mark.reference
def test_a_second_call_in_a_message_is_refused_since_the_template_drops_it(tokenizer):
    with pytest.raises(ValueError, match="message 2 has 2"):
        tokenizer.encode_chat([user("When?"), assistant("", tool_calls=TIDE * 2)], tools=TOOLS)
