import io
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from tests.llm.lora.runs import random_adapter
from tests.llm.tiny_models import write_tiny_model
from tljax import llm
from tljax.cli import main
from tljax.llm import devices


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_tiny_model(tmp_path_factory.mktemp("model") / "tiny.gguf", tied=False))


@pytest.fixture
def tljax(capsys):
    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_generate_prints_only_the_answer(tljax, model):
    status, out, err = tljax("generate", model, "-p", "Hello", "-n", 6, "--seed", 3)
    assert (status, out) == (0, llm.generate(*llm.load(model, "int8"), "Hello", max_tokens=6, seed=3) + "\n")
    assert "kernel: native" in err


def test_generate_says_when_a_limit_cut_an_answer(tljax, model, monkeypatch):
    def messages(*flags):
        return tljax("generate", model, "--temp", 0, *flags)[2].splitlines()[1:]

    cut = "was cut at its limit of tokens: allow more with -n"
    assert messages("-p", "Hello", "-n", 3) == [f"tljax: the answer {cut}"]
    assert messages("-p", "Hello", "-p", "Hello", "-n", 3) == [f"tljax: answer {n} {cut}" for n in (1, 2)]
    assert messages("--raw", "-p", "x" * 254) == [
        "tljax: the answer was cut because the model's context is full"
    ]
    assert messages("-p", "Hello", "--stop", tljax("generate", model, "--temp", 0, "-p", "Hello")[1][0]) == []
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    assert messages("-n", 3) == [f"tljax: the answer {cut}"]


def test_generate_passes_on_its_flags(tljax, model):
    options = {"max_tokens": 9, "temp": 0, "system": "Be brief.", "repeat_penalty": 2}
    whole = llm.generate(*llm.load(model, "int8"), "Hello", **options)
    flags = "-n", 9, "--temp", 0, "--system", "Be brief.", "--repeat-penalty", 2, "--seed", -1, "--no-think"
    out = tljax("generate", model, "-p", "Hello", *flags, f"--stop={whole[-2:]}", "--stop", "never")[1]
    assert out == whole[: whole.index(whole[-2:])] + "\n"


def test_with_no_prompt_each_line_is_a_turn(tljax, model, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\r\n\nWhy?\n"))
    chat = llm.Chat(*llm.load(model, "int8"), max_tokens=4)
    assert tljax("generate", model, "-n", 4)[:2] == (0, f"{chat.say('Hello')}\n{chat.say('Why?')}\n")


def test_quantize_then_inspect_then_perplexity(tljax, model, tmp_path):
    out, text = tmp_path / "q8.gguf", "the cat and the system\n" * 20
    assert tljax("quantize", model, out, "--type", "Q8_0")[:2] == (0, "")
    assert "Q8_0" in tljax("inspect", out)[1]
    (tmp_path / "text").write_text(text, "utf-16", newline="\r\n")
    printed = tljax("perplexity", out, "-f", tmp_path / "text", "-c", 32)[1]
    assert float(printed.split()[-1]) == pytest.approx(llm.perplexity(*llm.load(out, "int8"), text, 32))


@pytest.mark.slow
def test_every_command_gives_one_device_s_results_on_a_mesh(tljax, model, tmp_path, monkeypatch):
    (text := tmp_path / "text").write_text("the cat and the system\n" * 8)
    (data := tmp_path / "data.jsonl").write_text('{"prompt": "Hello", "completion": "the cat"}\n' * 2)
    loaded = llm.load(model)[0]
    llm.lora.save(adapter := tmp_path / "a.gguf", random_adapter(loaded), loaded)
    llm.save_control_vector(vector := tmp_path / "v.gguf", {1: np.ones(loaded.config.width)}, loaded)
    flags = "--lora", adapter, "--control-vector", vector, "--activations", "f32"
    commands = {
        ("generate", model, "-p", "Hello", "-n", 6): "tensor=2",
        ("generate", model, "-n", 6): "tensor=2",
        ("evaluate", model, data): "fsdp=2",
        ("perplexity", model, "-f", text, "-c", 32): "data=2",
        ("compare", model, model, "-f", text, "-c", 32): "tensor=2",
    }

    def words(*arguments):
        monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\nWhy?\n"))
        status, out, err = tljax(*arguments, *flags)
        assert status == 0
        parts = re.split(r"(\d+\.\d+)", out)
        return parts[::2], list(map(float, parts[1::2])), err

    for command, mesh in commands.items():
        (text, figures, alone), (own_text, own, said) = words(*command), words(*command, "--mesh", mesh)
        assert "1 of 2 devices" in alone and f"mesh {mesh}" in said
        assert own_text == text and own == pytest.approx(figures, rel=1e-3, abs=2e-4)
    monkeypatch.setattr(devices, "free_memory", lambda _: os.path.getsize(model) / 2)
    assert "mesh tensor=2" in words("bench", model, "-p", 8, "-n", 2)[2]


def test_bench_prints_json(tljax, model):
    figures = json.loads(tljax("bench", model, "-p", 70, "-n", 4, "--json")[1])
    assert figures["prompt_tps"] > 0
    assert figures["decode_tps"] > 0
    assert figures["activations"] == "int8"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("generate", "absent.gguf", "-p", "x"), "absent.gguf"),
        (("generate", "MODEL", "-p", "x" * 300), "no room in the model's context"),
        (("generate", "MODEL", "--raw", "-p", ""), "prompt is empty"),
        (("generate", "MODEL", "--raw"), "give a prompt"),
        (("generate", "MODEL", "-n", "-1"), "at least 0"),
        (("generate", "MODEL", "--top-p", "7"), "top_p must be"),
        (("perplexity", "MODEL", "-f", "absent.txt"), "absent.txt: No such file"),
        (("perplexity", "MODEL", "-f", __file__), "context must be from 4 to the model's 256"),
        (("quantize", "MODEL", "out.gguf", "--type", "Q9"), "Q9"),
        (("bench", "MODEL"), "512 tokens do not fit"),
        (("generate", "MODEL", "--mesh", "fsdp:2"), "--mesh: should be axes with sizes"),
        (("bench", "MODEL", "--mesh", "tensor=0"), "sizes from 1"),
        (("finetune", "MODEL", "x", "--mesh", "model=2"), "unknown axis 'model'; the axes are data, fsdp"),
        (("evaluate", "MODEL", "x", "--mesh", "data=1,data=2"), "gives the axis data twice"),
        (("generate", "MODEL", "--mesh", "tensor=2,fsdp=2"), "--mesh fsdp=2,tensor=2 is for 4 devices"),
        (("quantize", "MODEL", "out.gguf", "--mesh", "data=2"), "unrecognized arguments: --mesh"),
        (("dance",), "invalid choice"),
    ],
)
def test_a_mistake_gets_one_line(tljax, model, arguments, message):
    status, out, err = tljax(*(model if argument == "MODEL" else argument for argument in arguments))
    assert status != 0
    assert out == ""
    assert message in err
    assert err.count("\n") == 1


def test_version_names_jax_the_device_and_the_kernel(tljax):
    assert all(word in tljax("--version")[1] for word in ("jax 0.", "device cpu", "kernel native"))


def test_a_second_run_reuses_the_compiled_programs(model, tmp_path):
    settings = {key: value for key, value in os.environ.items() if not key.startswith("JAX_")}
    settings["XDG_CACHE_HOME"] = str(tmp_path)

    def run():
        command = [sys.executable, "-m", "tljax", "generate", model, "-p", "Hello", "-n", "3"]
        done = subprocess.run(command, env=settings, capture_output=True, check=True)
        return done.stdout, done.stderr.count(b"\n"), sorted(tmp_path.rglob("jit_decode_step*"))

    first = run()
    assert first[1] == 2  # the kernel, and that the answer was cut
    assert first[2]
    assert run() == first
