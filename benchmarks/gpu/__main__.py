"""Check qmatmul on this machine's GPU, time it, and print one table."""

import argparse
import itertools
import sys
import time

import jax

import tljax as tl
from benchmarks.gpu import correctness, setting, speed

# No check starts after this, so that the whole ends within eight minutes.
_LAST_START_SECONDS = 7 * 60


def main() -> int:
    parser = argparse.ArgumentParser("scripts/gpu_check", description=__doc__)
    parser.add_argument(
        "--interpret", action="store_true", help="run small, in Pallas's interpreter on the CPU"
    )
    if parser.parse_args().interpret:
        jax.config.update("jax_platforms", "cpu")
        return _run(setting.interpreted(), ("kernel", lambda: ("pallas (interpreted)", True)))
    if jax.default_backend() != "gpu":
        parser.error("jax sees no GPU; install jax with CUDA support, or pass --interpret")
    return _run(setting.on_gpu(), ("kernel", lambda: (tl.kernel_name(), tl.kernel_name() != "xla")))


def _run(chosen: setting.Setting, kernel: setting.Check) -> int:
    start, statuses = time.monotonic(), []
    print(f"| Check on {chosen.card.name}, jax {jax.__version__} | Result | Status |\n|---|---|---|")
    for title, check in itertools.chain([kernel], correctness.checks(chosen), speed.checks(chosen)):
        result, status = "out of time", "skipped"
        if chosen.interpret or time.monotonic() - start < _LAST_START_SECONDS:
            try:
                result, passed = check()
            except Exception as error:  # One fault must not hide the rest of a run that is hard to come by.
                result, passed = " ".join(f"{type(error).__name__}: {error}".split())[:300], False
            status = "ok" if passed else "FAILED"
        statuses.append(status)
        print(f"| {title} | {result} | {status} |", flush=True)
    counts = ", ".join(f"{statuses.count(status)} {status.lower()}" for status in ("ok", "FAILED", "skipped"))
    failed = "FAILED" in statuses
    print(f"| all | {counts}, in {time.monotonic() - start:.0f} s | {'FAILED' if failed else 'ok'} |")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
