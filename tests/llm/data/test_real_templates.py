"""Every chat template that llama.cpp keeps, with transformers' rendering as the reference."""

import contextlib
import functools
import json
import re
import subprocess

import pytest

from tests.llm.data.reading import assistant, read_shown, runs, user
from tests.llm.text.tiny_tokenizers import CONTROL, USER_DEFINED, make_tokenizer
from tests.llm.tiny_models import tiny_model, tokenizer_metadata
from tljax.llm import Tokenizer, data
from tljax.llm.files import open_model, write_gguf

pytestmark = pytest.mark.reference

QWEN = "Qwen-Qwen2.5-7B-Instruct"
SYSTEM = {"role": "system", "content": "Given rule"}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "A port"}}}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "Given tool", "parameters": SCHEMA}}
]
THOUGHT = {"reasoning_content": "Said thought"}
EVERY_THOUGHT = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "Said thought")
THINKING = {"enable_thinking": True}


def tool_round(number):
    link = f"abcdefgh{number}"
    function = {"name": "tide", "arguments": {"port": f"Said port {number}"}}
    return [
        assistant("", tool_calls=[{"id": link, "type": "function", "function": function}]),
        {"role": "tool", "tool_call_id": link, "name": "tide", "content": f"Given result {number}"},
    ]


def rounds(count):
    return [
        turn for n in range(count) for turn in (user(f"Given question {n}"), assistant(f"Said answer {n}"))
    ]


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
    "<|message_sep|> <|end_of_msg|> </assistant> <end_of_sentence> <sep> <|ifm|im_end|> <|eot|> <|user|>"
)


@pytest.fixture(scope="module")
def templates():
    from benchmarks import peers

    folder = peers.source() / "models" / "templates"
    return {path.stem: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.jinja"))}


@functools.cache
def tokenizer_for(template):
    """A vocabulary of bytes, and of the special tokens that the template spells."""
    tags = re.findall(r"<[|｜][\w▁:]+[|｜]>|<\w+_of_turn>|<\|\w+>|\[/?[A-Z_]{4,}\]", template)
    ends = [end for end in ENDS.split() if end in template]
    ends += ["<｜hy_eos:opensource｜>"] * ("hy_eos" in template)
    known = tokenizer_metadata()["tokenizer.ggml.tokens"]
    extra = {tag: CONTROL for tag in ["<s>", "</s>", *ends, *tags] if tag not in known}
    extra |= {tag: USER_DEFINED for tag in ("<think>", "</think>") if "</think>" in template}
    ids = {token: index for index, token in enumerate([*known, *extra])}
    named = {"bos": "<s>", "eos": "</s>", "eot": next(iter(ends), "</s>")}
    named |= {"eom": "<|observation|>"} if "<|observation|>" in extra else {}
    settings = {f"{role}_token_id": ids[token] for role, token in named.items()}
    return make_tokenizer(tokenizer_metadata, template, extra, **settings)


def their_text(template, messages, add_generation_prompt, **variables):
    from transformers.utils.chat_template_utils import render_jinja_template

    variables |= {"add_generation_prompt": add_generation_prompt, "bos_token": "<s>", "eos_token": "</s>"}
    return render_jinja_template([messages], chat_template=template, **variables)[0][0]


def their_prompts(template, messages, tools):
    """The first spelling that the template takes. Reasoning is learned after the prompt that asks for it."""
    text = json.dumps(messages)
    as_strings = re.sub(r'(?<="arguments": )\{.*?\}', lambda match: json.dumps(match[0]), text)
    with_reasoning = text.replace('"role": "assistant"', '"role": "assistant", "reasoning": ""')
    for spelled in (text, as_strings, with_reasoning):
        with contextlib.suppress(Exception):
            given = json.loads(spelled.replace(json.dumps(THOUGHT)[1:-1], json.dumps(EVERY_THOUGHT)[1:-1]))
            return [their_text(template, given, True, tools=tools, **on) for on in ({}, THINKING)]
    return []


def said(text):
    return tuple(sorted(re.findall(r"Said \w+(?: \d)?", text)))


def check(template, record):
    tokenizer, messages = tokenizer_for(template), record["messages"]
    answers = [
        (said(text), tokenizer.decode(example.tokens[:start], special=True), text)
        for example in data.read([record], tokenizer, 1 << 15)
        for start, text in runs(tokenizer, example)
    ]
    places = {said(json.dumps(message)): at for at, message in enumerate(messages)}
    assert sorted(words for words, _, _ in answers) == sorted(filter(None, places))
    for words, prompt, text in answers:
        allowed = their_prompts(template, messages[: places[words]], record.get("tools"))
        assert prompt in allowed[: 1 + ("thought" in json.dumps(messages))]
        assert "Given" not in text and "SYSTEM" not in text
    assert tokenizer.decode(tokenizer.encode(answers[-1][2], special=True)[-1:]) == "", "no end is learned"


@pytest.mark.parametrize("kind", RECORDS)
def test_each_answer_is_learned_once_after_its_generation_prompt(templates, kind):
    record, refused = RECORDS[kind], []
    for name, template in templates.items():
        try:
            check(template, record)
        except AssertionError as error:
            raise AssertionError(name) from error
        except ValueError as error:
            refused.append(name)
            if not re.search("no place for ('tool|the reasoning)|turns thinking off", str(error)):
                assert not their_prompts(template, record["messages"], record.get("tools")), (
                    f"{name}: {error}"
                )
    print(f"{kind}: {len(templates) - len(refused)} of {len(templates)} templates")
    assert len(refused) < len(templates) / 2


def only_example(shared_cases, name, tokenizer):
    """The case's record, its text, and what is learned."""
    path = shared_cases / "records" / f"{name}.jsonl"
    (example,) = data.read(path, tokenizer, 4096)
    text = tokenizer.decode(example.tokens, special=True)
    return json.loads(path.read_text("utf-8")), text, [run for _, run in runs(tokenizer, example)]


@pytest.mark.parametrize(
    ("name", "model", "learned"),
    [
        ("weight_zero", QWEN, ["42."]),
        ("few_shot_prompt", QWEN, ["An otter."]),
        ("system_beside", QWEN, ["Bleu."]),
        ("number_answer", QWEN, ["42"]),
        ("reasoning_field", "Qwen-Qwen3-0.6B", ["<think>\n7 times 13 is 91.\n</think>\n\nNo."]),
        (
            "tool_calls",
            QWEN,
            ['<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>', "At 06:40."],
        ),
    ],
)
def test_outside_cases(shared_cases, templates, name, model, learned):
    record, text, got = only_example(shared_cases, name, tokenizer_for(templates[model]))
    if "question" in record:
        messages = [user(record["question"]), assistant("42")]
    else:
        messages = record.get("messages") or record["prompt"] + record["completion"]
    system = [{"role": "system", "content": record["system"]}] if "system" in record else []
    assert text == their_text(templates[model], system + messages, False, tools=record.get("tools"))
    assert got == [f"{run}<|im_end|>" for run in learned]


@pytest.mark.parametrize("model", ["Llama-8B", "Qwen-32B"])
def test_outside_case_of_reasoning_that_the_template_deletes(shared_cases, templates, model):
    template = templates[f"deepseek-ai-DeepSeek-R1-Distill-{model}"]
    record, text, (learned,) = only_example(shared_cases, "reasoning_inline", tokenizer_for(template))
    assert learned == "7 times 13 is 91.\n</think>\n\nNo.<｜end▁of▁sentence｜>"
    assert text == their_text(template, record["messages"][:1], True, **THINKING) + learned


def test_outside_cases_with_a_real_vocabulary(shared_cases, smollm_folder, llama_cpp, tmp_path):
    file, folder = open_model(smollm_folder), shared_cases / "records"
    tokenizer = Tokenizer.from_file(file)
    dates = data.read(folder / "dates.csv", tokenizer)
    assert [example.answer_text(tokenizer) for example in dates] == ["2021-03-03", "007"]
    with pytest.raises(ValueError, match="'image'"):
        data.read(folder / "image.jsonl", tokenizer)

    vocabulary = {key: value for key, value in file.metadata.items() if key.startswith("tokenizer.")}
    write_gguf(tmp_path / "v.gguf", tiny_model()[0] | vocabulary, [])
    path = folder / "already_templated.jsonl"
    command = [llama_cpp("llama-tokenize"), "-m", tmp_path / "v.gguf", "--ids", "--log-disable", "-p"]
    printed = subprocess.run(
        [*command, json.loads(path.read_text())["text"]], capture_output=True, check=True
    )
    assert data.read(path, tokenizer)[0].tokens.tolist() == json.loads(printed.stdout)


def test_outside_cases_of_fields_and_sheets(shared_cases):
    folder = shared_cases / "records"
    for name, expected in {
        "choices.jsonl": "user:Which is a mammal?\n\nA. Cod\nB. Cat\nC. Ant\nD. Emu$assistant:«Cat$»",
        "schema.csv": "user:How many?\n\nCREATE TABLE t(a)$assistant:«SELECT count(*) FROM t$»",
        "text_and_label.csv": "user:Great film$assistant:«positive$»",
        "messages_in_cells.csv": "user:Hi$assistant:«Yo$»",
    }.items():
        assert read_shown(folder / name)[0] == expected
    assert "Łodzi" in read_shown(folder / "cp1250.csv", encoding="cp1250")[0]
    for name, cause in {
        "unknown_header.csv": "'Written', 'Kind'.*`columns`",
        "stray_quote.csv": ":2: a quote",
        "cp1250.csv": ":2: .*`encoding`",
        "stray_byte.csv": ":3: ",
        "empty_answer.jsonl": ":1: 'completion' is empty",
    }.items():
        with pytest.raises(ValueError, match=cause):
            read_shown(folder / name)
