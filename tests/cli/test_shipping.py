"""evaluate, merge and export, on a model that has learned its data."""

import pytest

from tests.llm.lora.runs import OPTIONS, RECORDS, curve, read_metrics, write_inputs, write_lines
from tljax import llm
from tljax.cli import main, program, shared
from tljax.llm import lora

SAME = [record | {"completion": "the cat is"} for record in RECORDS]
# Eight fill a batch, so the last three are in another.
ASKED = [*SAME[:8], RECORDS[1], {"text": "the cat is"}, {"prompt": "Hello", "completion": "the cat " * 40}]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    model, _ = write_inputs(folder, tied=False)
    llm.finetune(
        model, SAME, folder / "a.gguf", **OPTIONS | {"steps": 60}, held_out_data=RECORDS, progress=False
    )
    write_lines(folder / "asked.jsonl", ASKED)
    return folder


@pytest.fixture(autouse=True)
def _in_the_folder(trained, monkeypatch):
    monkeypatch.chdir(trained)


def test_evaluate_prints_the_share_last_and_writes_each_answer(trained, capsys):
    flags = ["--lora", "a.gguf", "--activations", "f32", "--max-length", "64", "-o", "answers.jsonl"]
    assert main(["evaluate", "model.gguf", "asked.jsonl", *flags]) == 0
    out, err = capsys.readouterr()
    assert (
        out.splitlines()[-1] == "exact match, 8 of 9: 0.8889" and "2 examples count only in the loss" in err
    )
    lines = read_metrics(trained / "answers.jsonl")
    assert [line.get("match") for line in lines] == [True] * 8 + [False, None, None]
    assert (lines[8]["expected"], lines[8]["answer"]) == ("the cat is the", "the cat is")
    assert "Hello 1" in lines[8]["prompt"]


def test_the_loss_is_training_s_and_pairs_are_compared(trained):
    model, tokenizer = llm.load("model.gguf")
    model = model.with_adapter(lora.load("a.gguf", model))
    held_out = curve(read_metrics(trained / "a.metrics.jsonl"), "held_out_loss")[-1]
    assert llm.evaluate(model, tokenizer, RECORDS).loss == pytest.approx(held_out, rel=1e-4)
    pairs = [{"prompt": f"Hello {n}", "chosen": "the cat is", "rejected": "of"} for n in range(6)]
    pairs += [pair | {"chosen": "of", "rejected": "the cat is"} for pair in pairs[:2]]
    result = llm.evaluate(model, tokenizer, pairs)
    assert (result.exact_match, result.preferred) == (0.75, 0.75)


def test_an_adapter_goes_through_peft_and_into_one_file(trained, capsys):
    assert main(["export", "model.gguf", "a.gguf", "-o", "peft"]) == 0
    assert main(["export", "model.gguf", "peft", "-o", "back.gguf"]) == 0
    assert (trained / "back.gguf").read_bytes() == (trained / "a.gguf").read_bytes()
    assert main(["merge", "model.gguf", "peft", "-o", "tuned.gguf"]) == 0
    assert float(capsys.readouterr().out.split()[-1]) > 0.99
    assert llm.evaluate(*llm.load("tuned.gguf"), SAME).exact_match == 1


def test_every_adapter_applies():
    flags = ["--lora", "a.gguf", "--lora", "a.gguf,a.gguf", "--lora-scaled", "a.gguf:-0.5"]
    model = shared.OpenedModel(program._parser().parse_args(["generate", "model.gguf", *flags])).load()
    assert [update.scale for update in model.updates["blk.0.attn_v"]] == [2, 2, 2, -1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("evaluate model.gguf asked.jsonl -o asked.jsonl", "is an input"),
        ("evaluate model.gguf asked.jsonl --lora a.gguf -o a.gguf", "is an input"),
        ("evaluate model.gguf asked.jsonl --columns prompt=Day", "--columns"),
        ("generate model.gguf -p a --lora absent.gguf --lora a.gguf", "absent.gguf: no such file"),
        ("export model.gguf a.gguf -o model.gguf", "is an input"),
        ("export model.gguf . -o b.gguf", "adapter_config.json"),
        ("merge model.gguf a.gguf -o asked.jsonl", "is not a GGUF file"),
        ("merge model.gguf model.gguf -o b.gguf", "not a LoRA adapter"),
    ],
)
def test_mistakes(capsys, arguments, cause):
    assert main(arguments.split()) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]
