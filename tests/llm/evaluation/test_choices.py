"""`evaluate` on multiple choice."""

import json

import numpy as np
import pytest

from tests.llm.lora.runs import write_lines
from tests.llm.tiny_models import write_tiny_model
from tljax import llm
from tljax.cli import main
from tljax.llm.files.outputs import check_output

CHOICES = ["cat", "the cat is", "of", "Hello and Hello"]
RECORDS = [{"question": f"Hello {n}", "choices": CHOICES, "answer": n % 4} for n in range(7)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("choices") / "tiny.gguf")


@pytest.fixture(scope="module")
def tiny(path):
    return llm.load(path)


def test_each_choice_is_scored_as_training_would_learn_it(tiny):
    model, tokenizer = tiny
    each = llm.data.read([record | {"answer": n} for record in RECORDS for n in range(4)], tokenizer)
    tokens, mask = np.full((len(each), 96), -1), np.zeros((len(each), 96), bool)
    for row, example in enumerate(each):
        tokens[row, : len(example.mask)], mask[row, : len(example.mask)] = example
    scores = (np.asarray(llm.log_probs(model, tokens)) * mask[:, 1:]).sum(-1).reshape(-1, 4)
    right = np.arange(7) % 4

    result = llm.evaluate(model, tokenizer, RECORDS)
    np.testing.assert_allclose([[*answer.choices.values()] for answer in result.answers], scores, rtol=1e-5)
    plain, by_length = (own.argmax(-1) == right for own in (scores, scores / [[*map(len, CHOICES)]]))
    assert [answer.correct for answer in result.answers] == plain.tolist() != by_length.tolist()
    assert [answer.correct_by_length for answer in result.answers] == by_length.tolist()
    figures = [figure for own in (plain, by_length) for figure in (own.mean(), own.std(ddof=1) / 7**0.5)]
    assert result[-4:] == pytest.approx(figures) and (result.exact_match, result.unscored) == (None, 0)
    counts = mask.sum(-1).reshape(-1, 4)[range(7), right]
    assert result.loss == pytest.approx(-scores[range(7), right].sum() / counts.sum(), rel=1e-5)


@pytest.mark.parametrize(
    ("answer", "texts"),
    [
        (1, ["x", "y"]),
        ("y ", ["x", "y"]),
        ("B", ["A", "B"]),
        ("b", ["a", "b"]),
        ("(B)", ["(A)", "(B)"]),
        ("B. y", ["A. x", "B. y"]),
        ("It is y.", None),
    ],
)
def test_the_choices_are_written_as_the_answer_is(tiny, answer, texts):
    record = {"question": "q", "choices": ["x", "y"], "answer": answer}
    found = llm.data.read([record], tiny[1], choices=True).choices
    assert [(own.texts, own.right) for own in found.values()] == ([(texts, 1)] if texts else [])


def test_a_record_with_a_cut_choice_is_not_scored(tiny):
    tokenizer, record = tiny[1], {"question": "q", "choices": ["x", "y" * 20], "answer": 0}
    length = len(llm.data.read([record], tokenizer)[0].tokens)
    examples = llm.data.read([record], tokenizer, length, choices=True)
    assert not examples.choices and not examples.has_last_answer(0)
    with pytest.raises(ValueError, match=r"record 1: .*context.*`max_length`"):
        llm.data.read([record], tokenizer, context=length, choices=True)


def test_the_command_keeps_the_order_of_mixed_records(path, tiny, tmp_path, capsys):
    data = write_lines(tmp_path / "data.jsonl", [RECORDS[0], {"text": "the cat"}, *RECORDS[1:]])
    flags = ["--activations", "f32", "-o", str(tmp_path / "answers.jsonl")]
    assert main(["evaluate", str(path), str(data), *flags]) == 0
    result = llm.evaluate(*tiny, RECORDS)
    figures = f"{round(7 * result.accuracy)} of 7 (standard error {result.accuracy_error:.4f})"
    assert capsys.readouterr().out.splitlines()[-1] == f"accuracy, {figures}: {result.accuracy:.4f}"
    lines = list(map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines()))
    assert [line.get("expected") for line in lines[:3]] == ["cat", None, "the cat is"]
    assert lines[2]["choices"] == pytest.approx(result.answers[1].choices)
    check_output(tmp_path / "answers.jsonl", "answers")  # A second run may replace it.
