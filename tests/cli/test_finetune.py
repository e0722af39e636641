import itertools
import os
import signal
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

from tests.llm.lora.runs import (
    FLAGS,
    OPTIONS,
    RECORDS,
    assert_trees_close,
    curve,
    read_metrics,
    write_inputs,
    write_lines,
)
from tljax import llm
from tljax.cli import finetune, main, shared
from tljax.llm.lora import run as training
from tljax.llm.lora.checkpoint import read_checkpoint
from tljax.llm.lora.trainer import Trainer

COMMAND = ["finetune", "model.gguf", "data.jsonl", "-o", "a.gguf", *FLAGS]


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path, tied=False)


def test_train_and_then_use_the_adapter(tmp_path, capsys):
    write_lines(tmp_path / "held.jsonl", [*RECORDS[:2], {"text": "x" * 99}])
    assert main([*COMMAND, "--steps", "60", "--max-length", "32", "--held-out-data", "held.jsonl"]) == 0
    out, err = capsys.readouterr()
    assert [line.partition(":")[0] for line in out.splitlines()] == ["step 0", "step 60"]
    assert all(part in err for part in ("1 truncated to 32", "60/60", "loss ", "tokens/s", "wrote a.gguf"))
    (tmp_path / "text.txt").write_text("the cat is the the" * 4)
    figures = []
    for flags in ([], ["--lora", "a.gguf"]):
        assert main(["perplexity", "model.gguf", "-f", "text.txt", "-c", "16", *flags]) == 0
        figures.append(float(capsys.readouterr().out.split()[-1]))
    assert figures[1] < 0.5 * figures[0]
    assert main(["generate", "model.gguf", "-p", "Hello 3", "--temp", "0", "--lora", "a.gguf"]) == 0
    assert capsys.readouterr().out.startswith("the cat is")

    assert main(COMMAND) == 1
    assert "--resume, or replace it with --overwrite" in capsys.readouterr().err
    assert main([*COMMAND, "--overwrite"]) == 0
    assert len(curve(read_metrics(tmp_path / "a.metrics.jsonl"))) == 6


def test_a_dry_run_shows_what_is_learned_and_reads_no_weights(tmp_path, monkeypatch, capsys):
    monkeypatch.delattr(finetune, "Run")
    (tmp_path / "d.csv").write_text("id;Day;ISO\n1;3 März;007\n", "utf-8")
    before, command = sorted(tmp_path.iterdir()), ["finetune", "model.gguf", "d.csv", "--dry-run"]
    assert main(command) == 1
    assert "it has 'id', 'Day', 'ISO'. Name the fields with --columns" in capsys.readouterr().err
    assert main([*command, "--columns", "prompt=day,completion=iso"]) == 0
    out = capsys.readouterr().out
    assert "1 examples" in out and "4 in the loss; not used: id" in out
    assert "user\n3 März<|im_end|>\n<|im_start|>assistant\n[[007<|im_end|>]]\n" in out
    assert sorted(tmp_path.iterdir()) == before


def test_a_sheet_trains_as_its_records_do_and_a_resumed_run_keeps_its_columns(tmp_path):
    (tmp_path / "d.csv").write_text("a,b\n" + "".join(",".join(record.values()) + "\n" for record in RECORDS))
    command = ["finetune", "model.gguf", "d.csv", "-o", "b.gguf", *FLAGS]
    assert main([*command, "--steps", "2", "--columns", "prompt=a,completion=b"]) == 0
    assert main([*command, "--resume"]) == main(COMMAND) == 0
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_sent_twice_keeps_the_step_that_it_came_in(tmp_path, monkeypatch, capsys, request, number):
    """`timeout` signals the child, and then its group."""
    steps = itertools.count(1)

    def signalled(*arguments, gradient=Trainer.gradient):
        for _ in range(2 * (next(steps) == 3)):
            signal.raise_signal(number)
        return gradient(*arguments)

    monkeypatch.setattr(Trainer, "gradient", signalled)
    earlier = signal.signal(signal.SIGHUP, lambda *_: None)  # The tests themselves may run under nohup.
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, earlier))
    handler = signal.getsignal(signal.SIGINT)
    assert main(COMMAND) == 130
    assert "saved step 3" in capsys.readouterr().err and signal.getsignal(signal.SIGINT) is handler
    assert read_checkpoint(tmp_path / "a.checkpoint").step == 3


def test_a_second_ctrl_c_abandons_only_the_step_in_progress(tmp_path, monkeypatch):
    steps = itertools.count(1)

    def pressed(*arguments, gradient=Trainer.gradient):
        if next(steps) == 3:
            signal.raise_signal(signal.SIGINT)
            time.sleep(0.6)
            signal.raise_signal(signal.SIGINT)
        return gradient(*arguments)

    monkeypatch.setattr(Trainer, "gradient", pressed)
    assert main(COMMAND) == 130 and read_checkpoint(tmp_path / "a.checkpoint").step == 2


def test_another_encoding_is_read_by_a_run_and_by_a_dry_run(tmp_path, capsys):
    (tmp_path / "d.csv").write_text("prompt,completion\nHello,Łódź\n", "cp1250")
    command = ["finetune", "model.gguf", "d.csv", "-o", "b.gguf", *FLAGS]
    assert main([*command, "--dry-run", "--encoding", "cp1250"]) == 0
    assert "[[Łódź<|im_end|>]]" in capsys.readouterr().out
    assert main([*command, "--encoding", "cp1250"]) == main([*command, "--resume", "--steps", "7"]) == 0


def test_python_does_what_the_command_does(tmp_path, capsys):
    assert main(COMMAND) == 0
    capsys.readouterr()
    adapter = llm.finetune("model.gguf", RECORDS, "b.gguf", **OPTIONS | {"lr": np.float64(0.01)})
    said = capsys.readouterr().err
    assert all(
        part in said for part in ("12 examples", "holding out 1", "kernel", "held-out", "wrote b.gguf")
    )
    assert (tmp_path / "b.gguf").read_bytes() == (tmp_path / "a.gguf").read_bytes()
    assert_trees_close(adapter, llm.lora.load("a.gguf", llm.load("model.gguf")[0]), 0)


def test_running_out_of_memory_is_one_line(monkeypatch, capsys):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(Trainer, "evaluate", exhausted)
    assert main(COMMAND) == 1
    assert "lower --batch-size" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([*COMMAND, "--resume"], "no checkpoint a.checkpoint"),
        ([*COMMAND, "--targets", "attn_norm"], "llama.cpp"),
        ([*COMMAND, "--lr", "nan"], "--lr must be"),
        ([*COMMAND, "--held-out", "12"], "leaves none"),
        ([*COMMAND, "--held-out-data", "absent.jsonl"], "absent.jsonl: No such file"),
        ([*COMMAND, "-o", "model.gguf", "--overwrite"], "is an input"),
        ([*COMMAND, "-o", "notes.txt"], "exists and is not a GGUF adapter"),
        ([*COMMAND, "-o", "absent/a.gguf"], "no folder absent"),
        ([*COMMAND, "-o", "."], "is a folder"),
        ([*COMMAND, "--processes", "2"], "needs all of"),
        ([*COMMAND, "--coordinator", "localhost", "--processes", "2", "--process-id", "0"], "HOST:PORT"),
        (["generate", "model.gguf", "-p", "a", "--lora", "model.gguf"], "not a LoRA adapter"),
        (["generate", "model.gguf", "-p", "a", "--lora", "absent.gguf"], "no such file"),
    ],
)
def test_mistakes_are_reported_before_the_weights_are_read(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.delattr(training, "read_model")
    monkeypatch.delattr(shared, "read_model")
    (tmp_path / "notes.txt").write_text("keep")
    before = sorted(tmp_path.iterdir())
    assert main(arguments) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert sorted(tmp_path.iterdir()) == before


@pytest.fixture
def start(tmp_path_factory):
    """Starts the command in a process with one device. None outlives the test."""
    processes = []
    cache = {"XDG_CACHE_HOME": str(tmp_path_factory.getbasetemp()), "JAX_NUM_CPU_DEVICES": "1"}

    def start(*flags, command=COMMAND, **options):
        line = [sys.executable, "-m", "tljax", *command, *flags]
        processes.append(subprocess.Popen(line, env=os.environ | cache, **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def wait_for_steps(process, metrics, count):
    while not metrics.exists() or metrics.read_text().count("\n") <= count:
        assert process.poll() is None
        time.sleep(0.01)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_adapter(tmp_path, start):
    assert start("--steps", "500", "-o", "whole.gguf").wait() == 0
    killed = start("--steps", "500")
    wait_for_steps(killed, tmp_path / "a.metrics.jsonl", 25)
    killed.kill()
    assert killed.wait() == -signal.SIGKILL and 0 < read_checkpoint(tmp_path / "a.checkpoint").step < 500
    assert start("--steps", "500", "--resume").wait() == 0
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()
    assert curve(read_metrics(tmp_path / "a.metrics.jsonl")) == curve(
        read_metrics(tmp_path / "whole.metrics.jsonl")
    )


@pytest.mark.slow
def test_timeout_keeps_every_step_that_was_taken(tmp_path):
    command = ["timeout", "1000", sys.executable, "-m", "tljax", *COMMAND, "--steps", "100000"]
    with subprocess.Popen([*command, "--save-every", "100000"]) as process:
        try:
            wait_for_steps(process, tmp_path / "a.metrics.jsonl", 5)
        finally:
            process.send_signal(signal.SIGALRM)  # Its time is up.
    steps = len(curve(read_metrics(tmp_path / "a.metrics.jsonl")))
    assert process.returncode == 124 and read_checkpoint(tmp_path / "a.checkpoint").step == steps >= 5


def cluster_flags():
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", "2"]
    return [[*cluster, "--process-id", str(index)] for index in range(2)]


@pytest.mark.slow
def test_only_the_first_of_two_processes_gives_results(tmp_path, start, capsys):
    command = ["evaluate", "model.gguf", "data.jsonl", "--activations", "f32"]
    pair = [
        start(*own, "--mesh", "tensor=2", "-o", f"{index}.jsonl", command=command, stdout=subprocess.PIPE)
        for index, own in enumerate(cluster_flags())
    ]
    first, second = (process.communicate(timeout=300)[0].decode() for process in pair)
    assert [process.returncode for process in pair] == [0, 0] and main([*command, "-o", "one.jsonl"]) == 0
    assert "exact match" in first and "exact match" not in second and not (tmp_path / "1.jsonl").exists()
    two, one = (read_metrics(tmp_path / f"{name}.jsonl") for name in ("0", "one"))
    assert curve(two, "answer") == curve(one, "answer")
    np.testing.assert_allclose(curve(two), curve(one), rtol=1e-4)


@pytest.mark.slow
def test_two_processes_stop_together_and_give_one_device_s_curve(tmp_path, start):
    def pair(*flags):
        return [start(*own, *flags) for own in cluster_flags()]

    first, second = pair("--steps", "100000", "--mesh", "fsdp=2")
    wait_for_steps(first, tmp_path / "a.metrics.jsonl", 3)
    second.send_signal(signal.SIGINT)
    assert [first.wait(120), second.wait(120)] == [130, 130]
    steps = str(read_checkpoint(tmp_path / "a.checkpoint").step + 5)
    assert [process.wait(300) for process in pair("--steps", steps, "--resume")] == [0, 0]
    assert start("--steps", steps, "-o", "one.gguf").wait() == 0
    two, one = (curve(read_metrics(tmp_path / f"{name}.metrics.jsonl")) for name in ("a", "one"))
    np.testing.assert_allclose(two, one, rtol=1e-3)
