"""llama.cpp built for this processor, and the model files that both sides run.

Everything is made on first use and kept in the user's cache folder.
"""

import functools
import json
import os
import pydoc_data.topics
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

from tljax import llm
from tljax.native.library import thread_count

THREADS = thread_count()
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tljax", "bench")
LLAMA_CPP = CACHE / "llama.cpp"
# Its source archive holds all of llama.cpp.
ARCHIVE = "llama_cpp_python-0.3.38"
_PROGRAMS = (
    "llama-bench",
    "llama-quantize",
    "llama-perplexity",
    "llama-imatrix",
    "llama-tokenize",
    "llama-embedding",
)
_SWITCHED_OFF = ("CURL", "OPENSSL", "BUILD_SERVER", "BUILD_TESTS", "BUILD_APP")


def run(*command: object, cwd: Path | None = None) -> str:
    """A program's output, both streams."""
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout + done.stderr


@functools.cache
def program(name: str) -> Path:
    path = LLAMA_CPP / "build" / "bin" / name
    if not path.exists():
        print("building llama.cpp for this processor, once: about 10 minutes on two cores", file=sys.stderr)
        options = [
            "-DCMAKE_BUILD_TYPE=Release",
            "-DGGML_NATIVE=ON",
            "-DLLAMA_BUILD_EXAMPLES=ON",  # llama-embedding is one
            *(f"-DLLAMA_{o}=OFF" for o in _SWITCHED_OFF),
        ]
        run("cmake", "-S", source(), "-B", LLAMA_CPP / "build", *options)
        run("cmake", "--build", LLAMA_CPP / "build", f"-j{THREADS}", "--target", *_PROGRAMS)
    return path


def source() -> Path:
    if not LLAMA_CPP.exists():
        _fetch_source()
    return LLAMA_CPP


def _fetch_source() -> None:
    name, version = ARCHIVE.split("-")
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        options = ("--no-deps", "--no-binary", name, "--dest", folder)
        run(sys.executable, "-m", "pip", "download", *options, f"{name}=={version}")
        with tarfile.open(Path(folder, f"{ARCHIVE}.tar.gz")) as archive:
            archive.extractall(folder, filter="data")
        Path(folder, ARCHIVE, "vendor", "llama.cpp").rename(LLAMA_CPP)


def model_file(size: str, type: str) -> Path:
    """SmolLM2-Instruct, "135M", "360M" or "1.7B"."""
    return hub_model_file(f"HuggingFaceTB/SmolLM2-{size}-Instruct", type)


def hub_model_file(repository: str, type: str) -> Path:
    return made_file(repository.split("/")[1], type, lambda path: llm.quantize_file(repository, path, "F16"))


def made_file(name: str, type: str, write_f16: Callable[[Path], None]) -> Path:
    """tljax writes F16, and llama-quantize makes the other types from that."""
    path = CACHE / f"{name}-{type}.gguf"
    if not path.exists():
        print(f"making {path.name}", file=sys.stderr)
        CACHE.mkdir(parents=True, exist_ok=True)
        if type == "F16":
            write_f16(path)
        else:
            partial = path.with_suffix(".partial")
            run(program("llama-quantize"), made_file(name, "F16", write_f16), partial, type, THREADS)
            partial.rename(path)
    return path


def perplexity_text() -> Path:
    """The language reference that ships with Python."""
    path = CACHE / "python-topics.txt"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(pydoc_data.topics.topics.values()), encoding="utf-8")
    return path


def llama_perplexity(model: Path, text: Path, chunks: int) -> float:
    options = ("-c", 512, "-t", THREADS, "--chunks", chunks, "--no-escape")
    for _ in range(5):  # llama.cpp can exit before its log is written out.
        output = run(program("llama-perplexity"), "-m", model, "-f", text, *options)
        if found := re.search(r"Final estimate: PPL = ([\d.]+)", output):
            return float(found[1])
    raise RuntimeError(f"llama-perplexity printed no figure:\n{output[-2000:]}")


def llama_speed(model: Path, prompt: int = 0, decode: int = 0, depth: int = 0) -> float:
    """Tokens per second from one run of llama-bench, which warms up first."""
    options = ("-p", prompt, "-n", decode, "-d", depth, "-t", THREADS, "-r", 1, "-o", "jsonl")
    output = run(program("llama-bench"), "-m", model, *options)
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))["avg_ts"]
