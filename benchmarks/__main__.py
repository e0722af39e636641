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
    "kernels",
    "builds",
    "arm",
    "command",
    "lora",
    "quantize",
    "calibration",
    "ops",
    "handles",
)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor()


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    suites = parser.parse_args().suites or SUITES
    if unknown := set(suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()!r}; the suites are {', '.join(SUITES)}")
    print(
        f"{processor()}; kernel {tljax.kernel_name()}; jax {jax.__version__}; llama.cpp of {peers.ARCHIVE}\n"
    )
    print("| Measure | tljax | Peer | Ratio | Target |\n|---|---|---|---|---|", flush=True)
    for suite in suites:
        for row in importlib.import_module(f"benchmarks.{suite}").run():
            print(row, flush=True)


if __name__ == "__main__":
    main()
