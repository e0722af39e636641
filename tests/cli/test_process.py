"""The command as a process: signals, closed streams, a full disk and a damaged cache."""

import os
import signal
import subprocess
import sys

import pytest

from tests.llm.tiny_models import write_tiny_model

TLJAX = [sys.executable, "-m", "tljax"]


@pytest.fixture
def model(tmp_path):
    return str(write_tiny_model(tmp_path / "tiny.gguf"))


def run(*arguments, setup="pass", **options):
    return subprocess.run(after(setup, *TLJAX, *arguments), capture_output=True, text=True, **options)


def after(setup, *command):
    """A command that runs some Python first, since a process that has JAX must not fork."""
    code = f"import os, resource, signal, sys; {setup}; os.execv(sys.argv[1], sys.argv[1:])"
    return [sys.executable, "-c", code, *map(str, command)]


def test_ctrl_c_while_jax_is_imported():
    setup = "signal.signal(signal.SIGINT, signal.SIG_DFL)"
    command = after(setup, sys.executable, "-X", "importtime", *TLJAX[1:], "--version")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "numpy" in line)
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read()
    assert process.returncode == 130 and rest.endswith("tljax: interrupted\n") and "Traceback" not in rest


TERMINATED_WHILE_WRITING = """
import os, signal, sys
from tljax.cli import main
from tljax.llm.compress import writing
writing.encode = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
sys.exit(main())
"""


def test_sigterm_leaves_no_partial_file(model, tmp_path):
    command = [sys.executable, "-c", TERMINATED_WHILE_WRITING, "quantize", model, tmp_path / "out.gguf"]
    assert subprocess.run(command, capture_output=True).returncode == 143
    assert os.listdir(tmp_path) == ["tiny.gguf"]


def test_a_write_error_names_the_users_file(model, tmp_path):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
    done = run(
        "quantize",
        model,
        tmp_path / "out.gguf",
        setup=limit,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert done.stderr.endswith(f"tljax: {tmp_path / 'out.gguf'}: File too large\n")
    assert os.listdir(tmp_path) == ["tiny.gguf"]


def test_closed_streams(model):
    done = run("generate", model, setup="os.closerange(0, 2)")
    assert done.returncode == 0 and "Traceback" not in done.stderr


def test_a_platform_that_is_not_there(model):
    done = run(
        "generate",
        model,
        "-p",
        "Hello",
        env=os.environ | {"JAX_PLATFORMS": "cuda", "CUDA_VISIBLE_DEVICES": ""},
    )
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "JAX_PLATFORMS is cuda" in done.stderr


@pytest.mark.slow
def test_a_truncated_compile_cache_heals(model, tmp_path):
    settings = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    first = run("generate", model, "-p", "Hello", "-n", 2, env=settings)
    (entry,) = tmp_path.glob("cache/jit_decode_step*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    again = run("generate", model, "-p", "Hello", "-n", 2, env=settings)
    assert (again.stdout, again.stderr) == (first.stdout, first.stderr)
    assert entry.stat().st_size > 100
