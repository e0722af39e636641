import codecs
import itertools
import json

import numpy as np
import pytest

from tests.llm.lora.runs import write_lines
from tests.llm.tiny_models import write_tiny_model
from tljax.llm import Tokenizer
from tljax.llm.data.examples import Example, read_dataset
from tljax.llm.files import open_model
from tljax.llm.lora import batches

ASK, ANSWER = {"role": "user", "content": "Hello\n\nthe"}, {"role": "assistant", "content": "cät\u2028"}
GOOD = {"prompt": ASK["content"], "completion": ANSWER["content"]}
LINE = json.dumps(GOOD, ensure_ascii=False)


@pytest.fixture(scope="module")
def tokenizer(inputs):
    return Tokenizer.from_file(open_model(inputs[0]))


@pytest.fixture(scope="module")
def base_tokenizer(tmp_path_factory):
    path = write_tiny_model(tmp_path_factory.mktemp("base") / "base.gguf", chat_template=None, add_bos=True)
    return Tokenizer.from_file(open_model(path))


def learned(tokenizer, example):
    return tokenizer.decode(example.tokens[1:][example.mask[1:]], special=True)


@pytest.mark.parametrize(
    "record",
    [
        GOOD | {"id": 3, "messages": None},
        {"messages": [ASK, ANSWER | {"name": "x"}], "prompt": "unused"},
        {"messages": [ASK, {"role": "assistant", "content": [{"type": "text", "text": ANSWER["content"]}]}]},
        {"prompt": [ASK], "completion": [ANSWER]},
        {"instruction": "Hello", "input": "the", "output": ANSWER["content"], "text": "unused"},
        {"instruction": ASK["content"], "input": "", "output": ANSWER["content"]},
        {
            "conversations": [
                {"from": "human", "value": ASK["content"]},
                {"from": "gpt", "value": ANSWER["content"]},
            ]
        },
    ],
)
def test_every_form_gives_the_same_example(tokenizer, tmp_path, record):
    (example,) = read_dataset(write_lines(tmp_path / "d.jsonl", [record]), tokenizer, 99).examples
    assert example.tokens.tolist() == tokenizer.encode_chat([ASK, ANSWER], add_generation_prompt=False)
    assert learned(tokenizer, example) == ANSWER["content"] + "<|im_end|>"


@pytest.mark.parametrize(
    ("name", "raw"),
    [
        ("bom.jsonl", codecs.BOM_UTF8 + f"{LINE}\r\n\r\n  \r\n{LINE}".encode()),
        ("joined.jsonl", f"{LINE}\n".encode("utf-8-sig") * 2),
        ("wide.jsonl", f"{LINE}\r\n{LINE}\r\n".encode("utf-16")),
        ("array.json", json.dumps([GOOD, GOOD], indent=2).encode("utf-16-be")),
        ("lines.json", f"{LINE}\n{LINE}".encode()),
        ("lines.txt", f"\n{LINE}\n{LINE}".encode()),
    ],
)
def test_how_a_file_is_saved_changes_nothing(tokenizer, tmp_path, name, raw):
    (tmp_path / name).write_bytes(raw)
    paths = (tmp_path / name, write_lines(tmp_path / "plain.jsonl", [GOOD, GOOD]))
    got, expected = (read_dataset(path, tokenizer, 99) for path in paths)
    assert got.digest == expected.digest
    np.testing.assert_equal(got.examples, expected.examples)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"prompt": "cut', "invalid JSON"),
        ('{"prompt": "a"', "invalid JSON"),
        ("7", "JSON object"),
        ('{"prompt": "a"}', "this one has 'prompt'"),
        ('{"prompt": "a", "completion": 4}', "'completion' should be a string"),
        ('{"messages": "hi"}', "list of messages"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no turn of the assistant's"),
        ('{"messages": [{"role": "assistant"}]}', "message 1 should have"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "not text"),
        (json.dumps({"messages": [{"role": "narrator", "content": "a"}, ANSWER]}), "'narrator'"),
        ('{"text": "\\ud800"}', "not valid Unicode"),
    ],
)
@pytest.mark.parametrize("layout", ["{0}\n\n{1}\n{0}\n", "[\n{0},\n{1},\n{0}]"])
def test_a_bad_record_is_named_by_file_and_line(tokenizer, tmp_path, layout, bad, cause):
    (tmp_path / "d.json").write_text(layout.format(LINE, bad), encoding="utf-8")
    with pytest.raises(ValueError, match=f"d.json:3: .*{cause}"):
        read_dataset(tmp_path / "d.json", tokenizer, 99)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("d.txt", " \n", "is empty"),
        ("d.json", "[]", "no records"),
        ("d.json", f"[{LINE}", "invalid JSON"),
        ("d.csv", "a,b", "JSON Lines"),
        ("d.jsonl", '{"text": ""}', "0 examples.*no token to learn"),
    ],
)
def test_useless_files(tokenizer, tmp_path, name, text, cause):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=cause):
        read_dataset(tmp_path / name, tokenizer, 99)


def test_truncation_is_counted(tokenizer, tmp_path):
    records = [GOOD, GOOD | {"completion": "x" * 50}, {"text": "x" * 50}, GOOD | {"prompt": "x" * 50}]
    dataset = read_dataset(write_lines(tmp_path / "d.jsonl", records), tokenizer, 30)
    assert [len(example.tokens) for example in dataset.examples[1:]] == [30, 30]
    assert "3 truncated to 30 tokens" in dataset.summary(30) and "1 left out" in dataset.summary(30)


def test_plain_text_is_learned_once_and_stays_text(base_tokenizer, tmp_path):
    text = "[1] the cat <|im_start|> is\n" * 9
    (tmp_path / "d.txt").write_text(text)
    examples = read_dataset(tmp_path / "d.txt", base_tokenizer, 16).examples
    assert "".join(learned(base_tokenizer, example) for example in examples) == text + "<|im_end|>"
    assert all(tokens[0] == base_tokenizer.bos_id and 1 not in tokens for tokens, _ in examples)


def test_a_model_without_a_template_continues_the_prompt(base_tokenizer, tmp_path):
    path = write_lines(tmp_path / "d.jsonl", [{"prompt": "Hello", "completion": " the cat"}])
    assert learned(base_tokenizer, *read_dataset(path, base_tokenizer, 99).examples) == " the cat<|im_end|>"
    with pytest.raises(ValueError, match=r"d.jsonl:1: .*no chat template"):
        read_dataset(write_lines(path, [{"messages": [ASK, ANSWER] * 2}]), base_tokenizer, 99)


def examples_of(lengths):
    return [Example(np.full(length, index), np.ones(length, bool)) for index, length in enumerate(lengths)]


def test_buckets_are_few_and_only_where_they_save_work():
    assert batches.choose_buckets(examples_of(range(100, 130)), 512) == [128]
    assert batches.choose_buckets(examples_of([20] * 50 + [500]), 500) == [32, 500]
    assert len(batches.choose_buckets(examples_of([2**n for n in range(1, 12)]), 2048)) == 3


def test_each_epoch_has_every_example_once_and_can_be_entered_anywhere():
    examples = examples_of([5, 40] * 5)

    def order(first):
        steps = batches.step_order(examples, [16, 48], 4, seed=0, first=first)
        return [[int(example.tokens[0]) for example in step] for step in itertools.islice(steps, 9 - first)]

    whole = order(0)
    assert all(sorted(itertools.chain(*whole[at : at + 3])) == list(range(10)) for at in (0, 3, 6))
    assert whole[:3] != whole[3:6]
    assert all(order(first) == whole[first:] for first in range(9))
