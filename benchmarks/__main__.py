"""Runs the named suites, or all of them, and prints one table."""

import argparse
import importlib
import platform
import re
from pathlib import Path

import jax

import tljax
from benchmarks import peers

SUITES = (
    "models",
    "architectures",
    "gpt_oss",
    "hybrids",
    "kernels",
    "builds",
    "arm",
    "command",
    "lora",
    "half",
    "quantize",
    "calibration",
    "ops",
    "handles",
    "scores",
    "embedding",
)
# Parts of those suites that take a few minutes each.
PARTS = (
    "models.batch",
    "architectures.experts",
    "lora.prompt",
    "lora.short_steps",
    "lora.long_steps",
    "lora.memory_growth",
)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor()


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES + PARTS))
    suites = parser.parse_args().suites or SUITES
    if unknown := set(suites) - {*SUITES, *PARTS}:
        parser.error(f"unknown suite {unknown.pop()!r}; the suites are {', '.join(SUITES + PARTS)}")
    print(
        f"{processor()}; kernel {tljax.kernel_name()}; jax {jax.__version__}; llama.cpp of {peers.ARCHIVE}\n"
    )
    print("| Measure | tljax | Peer | Ratio | Target |\n|---|---|---|---|---|", flush=True)
    for suite in suites:
        module, _, part = suite.partition(".")
        for row in getattr(importlib.import_module(f"benchmarks.{module}"), part or "run")():
            print(row, flush=True)


if __name__ == "__main__":
    main()
