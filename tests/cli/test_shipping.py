"""evaluate, merge and export, on a model that has learned its data."""

import re

import pytest

from tests.llm.lora.runs import OPTIONS, RECORDS, curve, read_metrics, write_inputs, write_lines
from tljax import llm
from tljax.cli import evaluate, main, program, shared
from tljax.llm import lora
from tljax.llm.compress.calibration import tokens
from tljax.llm.evaluation import records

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
    assert out.splitlines()[-1] == "exact match, 8 of 9: 0.8889" and "2 of 11 records are not scored" in err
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


def test_evaluate_never_scores_an_earlier_turn():
    model, tokenizer = llm.load("model.gguf")
    turns = [("user", "Hello 1"), ("assistant", "the cat is"), ("user", "of the"), ("assistant", "the cat")]
    messages = [{"role": role, "content": content} for role, content in turns]
    whole = llm.evaluate(model, tokenizer, [{"messages": messages}])
    assert (whole.answers[0].expected, whole.unscored) == ("the cat", 0)
    for length in (len(tokenizer.encode_chat(messages[:3])) + more for more in (-3, 1)):
        with pytest.warns(llm.data.DataWarning, match="1 truncated"):
            cut = llm.evaluate(model, tokenizer, [{"messages": messages}], max_length=length)
        assert (cut.exact_match, cut.unscored) == (None, 1) and "1 of 1 records are not scored" in cut.summary
    with pytest.raises(ValueError, match=r"record 1: .*context.*`max_length`"):
        llm.evaluate(model, tokenizer, [{"text": "x" * 2 * model.config.context_length}])


def test_long_records_are_evaluated_in_smaller_batches(monkeypatch):
    model, tokenizer = llm.load("model.gguf")
    together = llm.evaluate(model, tokenizer, RECORDS[:3])
    monkeypatch.setattr(records, "_BATCH_TOKENS", 1)
    alone = llm.evaluate(model, tokenizer, RECORDS[:3])
    assert [a.loss for a in alone.answers] == pytest.approx([a.loss for a in together.answers], rel=1e-4)


def test_an_interrupted_evaluation_keeps_the_old_answers(trained, monkeypatch):
    def interrupted(*_):
        yield records.Answer(None, None, None, None, 2.0, 1, None)
        raise KeyboardInterrupt

    old = write_lines(trained / "old.jsonl", [{"loss": 1.0, "tokens": 3}]).read_bytes()
    monkeypatch.setattr(evaluate, "answer_each", interrupted)
    assert main(["evaluate", "model.gguf", "asked.jsonl", "--max-length", "64", "-o", "old.jsonl"]) == 130
    assert (trained / "old.jsonl").read_bytes() == old


@pytest.mark.parametrize(
    "command",
    [
        "evaluate model.gguf polish.txt",
        "perplexity model.gguf -f polish.txt -c 16",
        "compare model.gguf model.gguf -f polish.txt -c 16",
        "finetune model.gguf polish.txt --dry-run",
        "quantize model.gguf q.gguf --calibrate polish.txt",
        "merge model.gguf a.gguf -o m.gguf --calibrate polish.txt",
    ],
)
def test_every_command_that_reads_text_takes_an_encoding(trained, capsys, command):
    (trained / "polish.txt").write_text("the cat\nŁoś\n", "cp1250")
    assert main(command.split()) == 1
    assert re.search(r"polish.txt:2: this is not UTF-8.*--encoding", capsys.readouterr().err)
    assert main([*command.split(), "--encoding", "ascii"]) == 1
    assert "polish.txt:2: this is not ASCII" in capsys.readouterr().err


def test_calibration_keeps_all_of_a_long_record_and_says_what_it_did_not_use():
    model, tokenizer = llm.load("model.gguf")
    records = [
        {
            "messages": [{"role": "user", "content": "x" * 900}, {"role": "assistant", "content": "y"}],
            "mood": "calm",
        }
    ]
    with pytest.warns(llm.data.DataWarning, match="not used: mood"):
        (example,) = llm.data.read(records, tokenizer)
    with pytest.warns(llm.data.DataWarning, match="not used: mood"):
        drawn = tokens.from_data(records, None, tokenizer, model.config, 4096)
    assert sorted(token for ids in drawn for token in ids[ids >= 0]) == sorted(example.tokens)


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
        ("evaluate model.gguf asked.jsonl -o a.metrics.jsonl", "not a file of answers"),
        ("evaluate model.gguf asked.jsonl --columns prompt=Day", "--columns"),
        ("generate model.gguf -p a --lora absent.gguf --lora a.gguf", "absent.gguf: no such file"),
        ("export model.gguf a.gguf -o model.gguf", "is an input"),
        ("export model.gguf . -o b.gguf", "adapter_config.json"),
        ("merge model.gguf a.gguf -o asked.jsonl", "is not a model"),
        ("merge model.gguf model.gguf -o b.gguf", "not a LoRA adapter"),
    ],
)
def test_mistakes(capsys, arguments, cause):
    assert main(arguments.split()) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]
