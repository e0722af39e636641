import codecs
import hashlib
import json

import numpy as np
import pytest

from tests.llm.lora.runs import write_lines
from tests.llm.text.tiny_tokenizers import make_tokenizer
from tests.llm.tiny_models import tokenizer_metadata
from tljax.llm.data import DataWarning, read

pytestmark = pytest.mark.filterwarnings("ignore::tljax.llm.data.DataWarning")

ASK, ANSWER = {"role": "user", "content": "Hello\n\nthe"}, {"role": "assistant", "content": "cät\u2028"}
GOOD = {"prompt": ASK["content"], "completion": ANSWER["content"]}
LINE = json.dumps(GOOD, ensure_ascii=False)


@pytest.fixture(scope="module")
def tokenizer():
    return make_tokenizer(tokenizer_metadata)


@pytest.fixture(scope="module")
def base_tokenizer():
    return make_tokenizer(tokenizer_metadata, None, add_bos_token=True)


def learned(tokenizer, example):
    return tokenizer.decode(example.tokens[1:][example.mask[1:]], special=True)


@pytest.mark.parametrize(
    "record",
    [
        GOOD | {"id": 3, "messages": None},
        {"messages": [ASK, ANSWER | {"name": "x"}], "prompt": "unused"},
        {"messages": [ASK, {"role": "assistant", "content": [{"type": "text", "text": ANSWER["content"]}]}]},
        {"prompt": [ASK], "completion": [ANSWER]},
        {"instruction": "Hello", "input": "the", "output": ANSWER["content"], "text": "# Hello # cät"},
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
    (example,) = read(write_lines(tmp_path / "d.jsonl", [record]), tokenizer, 99)
    assert example.tokens.tolist() == tokenizer.encode_chat([ASK, ANSWER], add_generation_prompt=False)
    assert learned(tokenizer, example) == ANSWER["content"] + "<|im_end|>"


@pytest.mark.parametrize(
    ("name", "raw"),
    [
        ("bom.jsonl", codecs.BOM_UTF8 + f"{LINE}\r\n\r\n  \r\n{LINE}".encode()),
        ("joined.jsonl", f"{LINE}\n".encode("utf-8-sig") * 2),
        ("wide.jsonl", f"{LINE}\r\n{LINE}\r\n".encode("utf-16")),
        ("array.json", json.dumps([GOOD, GOOD], indent=2).encode("utf-32")),
        ("commas.jsonl", f"{LINE},\n{LINE},\n".encode()),
        ("lines.json", f"{LINE}\n{LINE}".encode()),
        ("lines.txt", f"\n{LINE}\n{LINE}".encode()),
    ],
)
def test_how_a_file_is_saved_changes_nothing(tokenizer, tmp_path, name, raw):
    (tmp_path / name).write_bytes(raw)
    paths = (tmp_path / name, write_lines(tmp_path / "plain.jsonl", [GOOD, GOOD]))
    got, expected = (read(path, tokenizer, 99) for path in paths)
    assert got.digest == expected.digest
    np.testing.assert_equal(list(got), list(expected))


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"prompt": "cut', "invalid JSON"),
        ('{"prompt": "a"', "invalid JSON"),
        ("7", "JSON object"),
        ('{"prompt": "a", "completion": Infinity}', "'completion' is infinite"),
        ('{"prompt": "a", "completion": "b", "prompt": "c"}', "'prompt' has two values"),
        ('{"prompt": "a", "completion": ""}', "'completion' is empty"),
        ('{"prompt": "a"}', "this one has 'prompt'"),
        ('{"prompt": "a", "completion": {"b": 1}}', "'completion' should be a string"),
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
        read(tmp_path / "d.json", tokenizer, 99)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("d.txt", " \n", "is empty"),
        ("d.json", "[]", "no records"),
        ("d.json", f"[{LINE}", "invalid JSON"),
        ("d.csv", "a,b", "needs a header.*it has 'a', 'b'"),
        ("d.jsonl", '{"text": ""}', "0 examples.*no token to learn"),
    ],
)
def test_useless_files(tokenizer, tmp_path, name, text, cause):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=cause):
        read(tmp_path / name, tokenizer, 99)


def test_the_digest_of_plain_data_is_the_one_in_stored_checkpoints(tokenizer, tmp_path):
    def digest(*contents):
        return hashlib.sha256("".join(map(json.dumps, contents)).encode()).hexdigest()

    records = [GOOD, {"messages": [ASK | {"name": "x"}, ANSWER]}, {"text": "é"}]
    assert read(records, tokenizer).digest == digest([ASK, ANSWER], [ASK, ANSWER], "é")
    (tmp_path / "d.txt").write_text('a "é"\n', "utf-8")
    assert read(tmp_path / "d.txt", tokenizer).digest == digest('a "é"\n')


def test_truncation_is_counted(tokenizer, tmp_path):
    records = [GOOD, GOOD | {"completion": "x" * 50}, {"text": "x" * 50}, GOOD | {"prompt": "x" * 50}]
    with pytest.warns(DataWarning, match="3 truncated to 30 tokens.*1 left out"):
        dataset = read(write_lines(tmp_path / "d.jsonl", records), tokenizer, 99, context=30)
    assert [len(example.tokens) for example in dataset[1:]] == [30, 30]
    assert "3 truncated to 30 tokens" in dataset.summary() and "1 left out" in dataset.summary()


def test_records_are_whole_up_to_the_context_and_refused_past_it(tokenizer, tmp_path):
    path = write_lines(tmp_path / "d.jsonl", [GOOD, GOOD | {"completion": "x" * 900}])
    long = read(path, tokenizer)[1]
    assert learned(tokenizer, long) == "x" * 900 + "<|im_end|>"
    assert read(path, tokenizer, context=len(long.tokens)).truncated == 0
    with pytest.raises(
        ValueError, match=f"d.jsonl:2: the record has {len(long.tokens)} tokens.*`max_length`"
    ):
        read(path, tokenizer, context=len(long.tokens) - 1)


def test_a_pair_is_not_kept_once_its_sides_are_equal(tokenizer):
    late = {"prompt": "q", "chosen": "x" * 600 + "a", "rejected": "x" * 600 + "b"}
    records = [late, {"prompt": "q", "chosen": "a", "rejected": "b"}]
    assert [pair.chosen.answer_text(tokenizer)[-1] for pair in read(records, tokenizer)] == ["a", "a"]
    with pytest.warns(DataWarning, match="1 left out.*equal sides"):
        (kept,) = read(records, tokenizer, 512)
    assert kept.rejected.answer_text(tokenizer) == "b"


@pytest.mark.parametrize(("context", "length"), [(None, 512), (4096, 512), (100, 100)])
def test_a_plain_text_is_cut_into_windows_and_loses_nothing(base_tokenizer, tmp_path, context, length):
    (tmp_path / "d.txt").write_text(text := "x y\n" * 400)
    examples = read(tmp_path / "d.txt", base_tokenizer, context=context)
    assert {len(example.tokens) for example in examples[:-1]} == {length}
    assert "".join(learned(base_tokenizer, example) for example in examples) == text + "<|im_end|>"


def test_plain_text_is_learned_once_and_stays_text(base_tokenizer, tmp_path):
    text = "[1] the cat <|im_start|> is\n" * 9
    (tmp_path / "d.txt").write_text(text)
    examples = read(tmp_path / "d.txt", base_tokenizer, 16)
    assert "".join(learned(base_tokenizer, example) for example in examples) == text + "<|im_end|>"
    assert all(tokens[0] == base_tokenizer.bos_id and 1 not in tokens for tokens, _ in examples)


def test_a_model_without_a_template_continues_the_prompt(base_tokenizer, tmp_path):
    path = write_lines(tmp_path / "d.jsonl", [{"prompt": "Hello", "completion": " the cat"}])
    assert learned(base_tokenizer, *read(path, base_tokenizer, 99)) == " the cat<|im_end|>"
    with pytest.raises(ValueError, match=r"d.jsonl:1: .*no chat template"):
        read(write_lines(path, [{"messages": [ASK, ANSWER] * 2}]), base_tokenizer, 99)
