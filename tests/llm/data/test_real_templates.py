"""Every chat template that llama.cpp keeps, with transformers' rendering as the reference."""

import json
import re
import subprocess

import pytest

from tests.llm.data.reading import assistant, runs, user
from tests.llm.text.tiny_tokenizers import CONTROL, USER_DEFINED, make_tokenizer
from tests.llm.tiny_models import tiny_model, tokenizer_metadata
from tljax.llm import Tokenizer, data
from tljax.llm.files import open_model, write_gguf

pytestmark = pytest.mark.reference

SYSTEM = {"role": "system", "content": "Given rule"}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "A port"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Given tool", "parameters": SCHEMA}}]
THOUGHT = {"reasoning_content": "Said thought"}


def tool_round(number):
    link = f"abcdefgh{number}"
    function = {"name": "tide", "arguments": {"port": f"Said port {number}"}}
    return [
        assistant("", tool_calls=[{"id": link, "type": "function", "function": function}]),
        {"role": "tool", "tool_call_id": link, "name": "tide", "content": f"Given result {number}"},
    ]


def rounds(count):
    return [turn for n in range(count) for turn in (user(f"Given question {n}"), assistant(f"Said answer {n}"))]


# All that is to be learned starts with "Said", and all that is not starts with "Given".
RECORDS = {
    "one round": {"messages": rounds(1)},
    "system": {"messages": [SYSTEM, *rounds(1)]},
    "rounds": {"messages": [SYSTEM, *rounds(5)]},
    "weights": {"messages": [user("Given first"), assistant("Given slip", weight=0), *rounds(2)]},
    "reasoning": {"messages": [user("Given first"), assistant("Said first", **THOUGHT)]},
    "inline": {"messages": [user("Given first"), assistant("<think>\nSaid thought\n</think>\n\nSaid first")]},
    "earlier reasoning": {"messages": [user("Given first"), assistant("Said first", **THOUGHT), *rounds(2)]},
    "tools": {"tools": TOOLS, "messages": [user("Given first"), *tool_round(0), assistant("Said first")]},
    "more tools": {
        "tools": TOOLS,
        "messages": [*rounds(1), user("Given it"), *tool_round(0), *tool_round(1), assistant("Said last")],
    },
}
# The tokens that end a turn in these templates' models, beside those that tljax knows by name.
ENDS = (
    "<|END_OF_TURN_TOKEN|> <turn|> <|return|> <|assistant_end|> <seed:eos> [e~[ <SPECIAL_12> <|role_end|> "
    "<|message_sep|> <|end_of_msg|> </assistant>"
).split()


@pytest.fixture(scope="module")
def templates():
    from benchmarks import peers

    folder = peers.source() / "models" / "templates"
    return {path.stem: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.jinja"))}


def tokenizer_for(template):
    """A vocabulary of bytes, and of the special tokens that the template spells."""
    tags = re.findall(r"<[|｜][\w▁:]+[|｜]>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]", template)
    ends = [end for end in ENDS if end in template]
    known = tokenizer_metadata()["tokenizer.ggml.tokens"]
    extra = {tag: CONTROL for tag in ["<s>", "</s>", *ends, *tags] if tag not in known}
    extra |= {tag: USER_DEFINED for tag in ("<think>", "</think>") if "</think>" in template}
    ids = {token: index for index, token in enumerate([*known, *extra])}
    named = {"bos": "<s>", "eos": "</s>", "eot": next(iter(ends), "</s>")}
    settings = {f"{role}_token_id": ids[token] for role, token in named.items()}
    return make_tokenizer(tokenizer_metadata, template, extra, **settings)


def their_text(template, messages, add_generation_prompt, **variables):
    from transformers.utils.chat_template_utils import render_jinja_template

    spelled = [m | dict.fromkeys(("reasoning", "thinking"), m["reasoning_content"]) if "reasoning_content" in m else m for m in messages]
    variables |= {"add_generation_prompt": add_generation_prompt, "bos_token": "<s>", "eos_token": "</s>"}
    return render_jinja_template([spelled], chat_template=template, **variables)[0][0]


def said(text):
    return re.findall(r"Said \w+(?: \d)?", text)


def check(template, record):
    tokenizer, messages, tools = tokenizer_for(template), record["messages"], record.get("tools")
    examples = data.read([record], tokenizer, 1 << 15)
    answers = {
        tokenizer.decode(example.tokens[:start], special=True): text
        for example in examples
        for start, text in runs(tokenizer, example)
    }
    learned = [at for at, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight", 1)]
    assert len(answers) == len(learned)
    for at, (prompt, text) in zip(learned, sorted(answers.items(), key=lambda pair: said(pair[0])), strict=True):
        # Reasoning is learned after the prompt that asks for it.
        settings = [{}, {"enable_thinking": True}] if "thought" in json.dumps(messages) else [{}]
        assert prompt in [their_text(template, messages[:at], True, tools=tools, **each) for each in settings]
        assert sorted(said(text)) == sorted(said(json.dumps(messages[at])))
        assert "Given" not in text
    return answers
