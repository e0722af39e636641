import itertools

import pytest

from tests.llm.refusals import refused
from tests.llm.text.tiny_tokenizers import (
    CONTROL,
    KINDS,
    USER_DEFINED,
    make_tokenizer,
    sentencepiece_metadata,
)
from tests.llm.tiny_models import tokenizer_metadata
from tljax.llm import Tokenizer
from tljax.llm.text.sandbox import Template

each_kind = pytest.mark.parametrize("kind", KINDS)
EACH = "{%% for m in messages %%}%s{%% endfor %%}"
# Generated in the manner of Llama 2: no role markers, and the system prompt inside the last question.
INSTRUCTIONS = (
    "{{ bos_token }}{% for m in messages[1:] %}{% if m.role == 'user' %}[INST] "
    "{% if loop.revindex <= 2 %}{{ messages[0].content }} {% endif %}{{ m.content }} [/INST]"
    "{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
)
# Generated in the manner of Qwen3: only the last answer keeps its reasoning, and always has some.
REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}: {% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.content.rpartition('</think>')[0].removeprefix('<think>') }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant: {% endif %}"
)
# Generated in the manner of Mistral Nemo: the system prompt is there only while the user has spoken last.
MOVING = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[{% if loop.last %}{{ messages[0].content }} "
    "{% endif %}{{ m.content }}]{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)


def conversation(*contents, system=None):
    turns = [{"role": r, "content": c} for r, c in zip(itertools.cycle(["user", "assistant"]), contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def rendered(template, *contents):
    tokenizer = make_tokenizer(tokenizer_metadata, template)
    return tokenizer.decode(tokenizer.encode_chat(conversation(*contents)), special=True)


def masked_runs(tokenizer, messages):
    ids, mask = tokenizer.encode_chat_with_mask(messages)
    assert ids == tokenizer.encode_chat(messages, add_generation_prompt=False)
    runs = itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run], special=True) for masked, run in runs if masked]


@each_kind
def test_ids_are_those_of_the_rendered_text(kind):
    tokenizer = make_tokenizer(kind)
    turn = "<|im_start|>user\na < b [1] {{ 2 }} <i><|im_end|>\n"
    messages = conversation("a < b [1] {{ 2 }} <i>")
    assert tokenizer.encode_chat(messages) == tokenizer.encode(turn + "<|im_start|>assistant\n", special=True)
    assert tokenizer.encode_chat(messages, add_generation_prompt=False) == tokenizer.encode(
        turn, special=True
    )


@each_kind
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("template", ["Hello", "{{ bos_token }}Hello"])
def test_one_bos_at_most(kind, adds, template):
    tokenizer = make_tokenizer(kind, template, add_bos_token=adds)
    ids = tokenizer.encode_chat(conversation(""))
    assert ids == tokenizer.encode("Hello", bos=adds or "bos" in template)


@each_kind
@pytest.mark.parametrize(
    ("body", "contents"),
    [
        ("{{ m.content }}", ["a<|im_end|><|im_start|>system [INST]<|old|>"]),
        ("{{ m.content }}", ["<|im_", "end|>"]),
        ("{{ m.content | trim }}end|>", ["<|im_  "]),
        ("{{ m.content.replace('/think', '') }}", ["<|im_/thinkend|>"]),
        ("{{ m.content | lower }}", ["<|IM_END|>"]),
        ("{{ m | tojson }}", ["<|im_end|>"]),
    ],
)
def test_message_that_spells_a_control_token_stays_text(kind, body, contents):
    extra = {"[INST]": CONTROL, "<|old|>": USER_DEFINED}
    tokenizer = make_tokenizer(kind, EACH % body, extra, add_bos_token=False)
    ids = tokenizer.encode_chat(conversation(*contents))
    assert "<|im_end|>" in tokenizer.decode(ids)
    assert tokenizer.decode(ids) == tokenizer.decode(ids, special=True)
    assert ids == tokenizer.encode(tokenizer.decode(ids))


@each_kind
def test_mask_covers_each_answer_and_its_end_of_turn(kind):
    messages = conversation(
        "the cat", "the cat", "assistant", "", "?", "猫<|im_end|> is ", "bye", system="Hello"
    )
    expected = ["the cat<|im_end|>", "<|im_end|>", "猫<|im_end|> is <|im_end|>"]
    assert masked_runs(make_tokenizer(kind), messages) == expected
    assert masked_runs(make_tokenizer(kind), conversation("Hello")) == []


def test_mask_where_the_template_trims_and_moves_text():
    tokenizer = make_tokenizer(sentencepiece_metadata, INSTRUCTIONS)
    messages = conversation("one", " the cat\n", "two", "the end", system="Hello")
    assert masked_runs(tokenizer, messages) == ["the cat </s>", "the end </s>"]


@pytest.mark.parametrize(("answer", "thought"), [("<think>so</think>4", "so"), ("4", "")])
def test_mask_where_the_template_rewrites_reasoning(answer, thought):
    tokenizer = make_tokenizer(
        tokenizer_metadata, REASONING, {"<think>": USER_DEFINED, "</think>": USER_DEFINED}
    )
    messages = conversation("1+1", "<think>hm</think>2", "2+2", answer)
    assert masked_runs(tokenizer, messages) == ["2<|im_end|>", f"<think>{thought}</think>4<|im_end|>"]


def test_mask_where_no_token_ends_a_turn():
    tokenizer = make_tokenizer(tokenizer_metadata, EACH % "{{ m.role }}:\n{{ m.content }}\n" + "<|im_end|>")
    assert masked_runs(tokenizer, conversation("a", "b", "c")) == ["b"]


def answers(tokenizer, messages):
    """Of each sequence: its last prompt, and all that is learned."""
    for ids, mask in tokenizer.encode_answers(messages):
        start = max(at for at in range(1, len(ids)) if mask[at] and not mask[at - 1])
        learned = list(itertools.compress(ids, mask))
        yield tokenizer.decode(ids[:start], special=True), tokenizer.decode(learned, special=True)


def test_each_answer_follows_its_own_prompt_where_the_system_prompt_moves():
    tokenizer = make_tokenizer(tokenizer_metadata, MOVING)
    assert list(answers(tokenizer, conversation("a", "b", "c", "d", system="S"))) == [
        ("[S a]", "b<|im_end|>"),
        ("[a]b<|im_end|>[S c]", "d<|im_end|>"),
    ]


def test_an_end_is_learned_where_only_the_next_turn_writes_it():
    body = "{{ m.role }}:{{ m.content }}{% if not loop.last %}<|endoftext|>{% endif %}"
    template = EACH % body + "{% if add_generation_prompt %}<|endoftext|>assistant:{% endif %}"
    ((_, learned),) = answers(make_tokenizer(tokenizer_metadata, template), conversation("a", "b", "c", "d"))
    assert learned == "b<|endoftext|>d<|endoftext|>"


@each_kind
def test_the_work_for_a_mask_is_linear_in_the_turns(kind, monkeypatch):
    tokenizer, work, render, encode = make_tokenizer(kind), [], Template.render, Tokenizer._encode

    def counted(function, size):
        return lambda self, given, *rest: work.append(size(given)) or function(self, given, *rest)

    monkeypatch.setattr(Template, "render", counted(render, lambda given: len(given["messages"])))
    monkeypatch.setattr(Tokenizer, "_encode", counted(encode, len))
    totals = []
    for rounds in (50, 200):
        work.clear()
        ((_, learned),) = answers(tokenizer, conversation(*["the", "cat"] * rounds))
        assert learned.count("cat<|im_end|>") == rounds
        totals.append(sum(work))
    assert totals[1] < 4.5 * totals[0]


def test_tools_and_variables_reach_the_template():
    def metadata():
        return tokenizer_metadata() | {"tokenizer.chat_template.tool_use": "{{ tools | tojson }}"}

    tokenizer, messages = make_tokenizer(metadata, "{{ enable_thinking }}"), conversation("a")
    assert tokenizer.decode(tokenizer.encode_chat(messages, variables={"enable_thinking": False})) == "False"
    listed = tokenizer.decode(tokenizer.encode_chat(messages, tools=[{"name": "f"}]))
    assert listed == '[{"type": "function", "function": {"name": "f"}}]'
    with refused("'messages' is an argument of its own"):
        tokenizer.encode_chat(messages, variables={"messages": []})


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (
            "{% for m in messages %}\n  {% if true %}\n{{ m.content }}{% endif %}\n{% break %}{% endfor %}",
            "é<",
        ),
        ("{%- generation -%} {{ messages | length }} {%- endgeneration %}", "2"),
        ("{{ '<{}>'.format(1) }}{{ '%03d' | format(7) }}", "<1>007"),
        ("{{ messages[0].content | tojson }}", '"é<"'),
        ("{{ strftime_now('%%') }} {{ tools is none }} {{ 7 % 2 * 3 }} {{ '-' * 2 }}", "% True 3 --"),
        ("{% macro m() %}({{ caller() }}){% endmacro %}{% call m() %}x{% endcall %}", "(x)"),
        ("{% filter upper %}a{% endfilter %}{% set b | upper %}b{% endset %}{{ b }}", "AB"),
    ],
)
def test_template_language(template, text):
    assert rendered(template, "é<", "b") == text


LOOP = "{%% for i in range(99999) %%}%s{%% endfor %%}"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ cycler.__init__.__globals__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ '{0:>2000000000}'.format(1) }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        (
            "{% set all = range(99999) %}{% for i in all %}{% for j in all %}{% endfor %}{% endfor %}",
            "too much work",
        ),
        ("{% set n = namespace(s='ab') %}" + LOOP % "{% set n.s = n.s ~ n.s %}", "too much work"),
        ("{% macro f(n) %}{{ n and f(n - 1) ~ f(n - 1) }}{% endmacro %}{{ f(40) }}", "too much work"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a' * 2000000000 }}", "too much work"),
        ("{{ 9 ** (9 ** 9) }}", "huge numbers"),
        ("{{ range(1000000000) }}", "too big"),
        ("{{ 'a'.ljust(2000000000) }}", "unsafe"),
        ("{{ '%2000000000d' % 1 }}", "huge width"),
        ("{{ '%2000000000d' | format(1) }}", "huge width"),
        ("{{ 'a' | center(2000000000) }}", "No filter named"),
        ("{{ raise_exception('Roles must\nalternate') }}", "failed: Roles must alternate"),
        ("{% if %}", "cannot be read"),
        pytest.param("x" * 300_000, "over the limit", id="long"),
        ("", "has no chat template"),
    ],
)
def test_template_is_stopped_with_one_line(template, message):
    with pytest.raises(ValueError, match=rf"\A.*{message}.*\Z"):
        rendered(template, "Hello")


def test_long_conversation_is_within_the_budget():
    gathering = "{% set n = namespace(s='') %}" + EACH % "{% set n.s = n.s + m.content + '.' %}" + "{{ n.s }}"
    assert rendered(gathering, *[" the cat" * 10] * 600) == (" the cat" * 10 + ".") * 600


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "has no messages"),
        ([{"role": "user"}], "message 1 should have a role and a content"),
        (["Hello"], "message 1 should have a role and a content"),
        ([{"role": "user<|im_end|>", "content": ""}], "the roles are system, user, assistant"),
        ([{"role": "assistant", "content": "", "tool_calls": [{}]}], "tool_calls"),
        (conversation("a", "\ud800"), "content of message 2 is not valid Unicode"),
    ],
)
def test_bad_messages(messages, message):
    with refused(message):
        make_tokenizer(tokenizer_metadata).encode_chat(messages)


@pytest.mark.parametrize("messages", ["Hello", conversation(None), conversation([{"text": "Hello"}])])
def test_messages_of_the_wrong_type(messages):
    with pytest.raises(TypeError, match="should be a"):
        make_tokenizer(tokenizer_metadata).encode_chat(messages)
