"""An estimate of the Arm kernels' speed beside ggml's, with no Arm machine.

qemu lists the instructions that a product runs, and llvm-mca counts their cycles on a model of a core whose
caches never miss. It needs Debian's qemu-user and g++-aarch64-linux-gnu, and micromamba.
"""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import peers
from benchmarks.timing import Row

COLUMNS, DEPTH, MANY_ROWS = 8, 2048, 32
# Graviton 2, and Graviton 4. llvm-mca has no true model of Apple's cores.
CORES = {"neoverse-n1": "armv8.2-a+dotprod", "neoverse-v2": "armv8.2-a+dotprod+i8mm"}
SOURCES = Path(__file__).parents[2] / "tljax" / "native" / "src"


def run() -> Iterator[Row]:
    for core, features in CORES.items():
        with tempfile.TemporaryDirectory() as folder:
            program = _build(Path(folder), features)
            for type in ("Q4_K", "Q6_K"):
                for rows in (1, MANY_ROWS):
                    ours, theirs = (
                        _cycles(core, _trace(program, side, type, rows)) / (rows * COLUMNS * DEPTH)
                        for side in ("tljax", "ggml")
                    )
                    measure = f"{type}, {rows} row{'s' * (rows > 1)}, {core}, estimated"
                    yield Row(measure, "cycles a weight", ours, "ggml, repacked", theirs, "<= 1")


def _build(folder: Path, features: str) -> Path:
    ggml = peers.source() / "ggml"
    includes = [f"-I{path}" for path in (SOURCES, ggml / "include", ggml / "src", ggml / "src" / "ggml-cpu")]
    peers.run(
        "aarch64-linux-gnu-g++",
        *("-std=c++17", "-O3", "-DNDEBUG", "-fno-strict-aliasing", "-w", f"-march={features}", *includes),
        *(f"-DCOLUMNS={COLUMNS}", f"-DDEPTH={DEPTH}", "-static", "-ffunction-sections", "-Wl,--gc-sections"),
        *(Path(__file__).with_name("products.cc"), ggml / "src/ggml-cpu/arch/arm/repack.cpp"),
        *("-o", folder / "products"),
    )
    return folder / "products"


def _trace(program: Path, *arguments: object) -> Path:
    """The instructions between the marks, as assembly."""
    listing = peers.run("aarch64-linux-gnu-objdump", "-d", "--no-show-raw-insn", "-j", ".text", program)
    code = {int(at, 16): text for at, text in re.findall(r"^ +(\w+):\t([^/\n]*)", listing, re.MULTILINE)}
    mark = int(re.findall(r"(\w+) <mark>:", listing)[0], 16)
    log, assembly = program.with_suffix(".log"), program.with_suffix(".s")
    peers.run("qemu-aarch64", "-singlestep", "-d", "exec,nochain", "-D", log, program, *arguments)
    visited = [int(at, 16) for at in re.findall(r"\[\w+/(\w+)/", log.read_text())]
    first, last = (i for i, at in enumerate(visited) if at == mark)
    # llvm-mca charges a call 100 cycles, so calls become plain branches.
    lines = (re.sub(r"^bl(r?)\b", r"b\1", code.get(at, "nop")) for at in visited[first:last])
    assembly.write_text("here:\n" + "\n".join(re.sub(r"\w+ <.*", "here", line) for line in lines) + "\n")
    return assembly


def _cycles(core: str, assembly: Path) -> int:
    if not (tools := peers.CACHE / "llvm").exists():
        peers.run(
            "micromamba", "create", "--yes", "--prefix", tools, "--channel", "conda-forge", "llvm-tools=22"
        )
    options = "-mtriple=aarch64", f"-mcpu={core}", "-iterations=1", "-all-views=false", "-summary-view"
    report = peers.run(tools / "bin" / "llvm-mca", *options, assembly)
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0])
