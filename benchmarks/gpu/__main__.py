"""Check tljax on this machine's GPU or TPU, time it, and print one table."""

import argparse
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

import tljax as tl
from benchmarks.gpu import attention, correctness, setting, speed, training
from benchmarks.gpu.setting import Check, Setting
from tljax.ops.precision import default_activations
from tljax.quant.kernels.pallas import cards

# No check starts after this, so that the whole ends within ten minutes.
_LAST_START_SECONDS = 8 * 60


def main() -> int:
    parser = argparse.ArgumentParser("scripts/gpu_check", description=__doc__)
    parser.add_argument("--activations", choices=("bf16", "f16"), help="default: the device's own")
    on_cpu = parser.add_mutually_exclusive_group()
    on_cpu.add_argument("--quick", action="store_true", help="run small on the CPU, without the GPU kernel")
    on_cpu.add_argument("--interpret", action="store_true", help="run only the GPU kernel, on the CPU")
    options = parser.parse_args()
    if options.interpret or options.quick:
        jax.config.update("jax_platforms", "cpu")
    if options.interpret:
        chosen = setting.interpreted()
        return _run(chosen, [*correctness.checks(chosen), *speed.checks(chosen)])
    if options.quick:
        jax.config.update("jax_num_cpu_devices", 2)
        os.environ["TLJAX_KERNEL"] = "xla"  # The CPU's own kernels would hide the code that a TPU runs.
        chosen = setting.quick(options.activations or "bf16")
    else:
        # The references are computed on the CPU, which a list such as JAX_PLATFORMS=tpu leaves out.
        if (platforms := jax.config.jax_platforms) and "cpu" not in platforms.split(","):
            jax.config.update("jax_platforms", f"{platforms},cpu")
        if jax.default_backend() == "cpu":
            parser.error("jax sees no GPU or TPU; install jax for one, or pass --quick or --interpret")
        chosen = setting.on_accelerator(options.activations or default_activations())
    return _run(chosen, _checks(chosen))


def _checks(chosen: Setting) -> Iterator[Check]:
    """In order of worth, since the last may be skipped for lack of time."""
    if chosen.card:
        yield "kernel", lambda: _kernel(chosen.card)
    yield from training.error_checks(chosen)
    yield from correctness.half_checks(chosen)
    yield from attention.checks(chosen)
    yield from training.speed_checks(chosen)
    if chosen.in_float32:
        yield from correctness.checks(chosen)
    if chosen.card:
        yield from speed.checks(chosen)


def _kernel(card: Any) -> tuple[str, bool]:
    name = tl.kernel_name()
    obstacle = cards.obstacle(card, insist=False) or "TLJAX_KERNEL asks for it"
    return (name, True) if name != "xla" else (f"xla, because {obstacle}", False)


def _run(chosen: Setting, checks: Iterable[Check]) -> int:
    start, statuses = time.monotonic(), []
    print(f"| Check on {chosen.name}, jax {jax.__version__} | Result | Status |\n|---|---|---|")
    for title, check in checks:
        result, status = "out of time", "skipped"
        if jax.default_backend() == "cpu" or time.monotonic() - start < _LAST_START_SECONDS:
            result, passed = _outcome(check)
            status = "ok" if passed else "FAILED"
        statuses.append(status)
        print(f"| {title} | {result} | {status} |", flush=True)
    counts = ", ".join(f"{statuses.count(status)} {status.lower()}" for status in ("ok", "FAILED", "skipped"))
    failed = "FAILED" in statuses
    print(f"| all | {counts}, in {time.monotonic() - start:.0f} s | {'FAILED' if failed else 'ok'} |")
    return int(failed)


def _outcome(check: Callable[[], tuple[str, bool]]) -> tuple[str, bool]:
    """A kernel that fails its own check leaves XLA's right results and a warning, which counts as a fault."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result, passed = check()
    except Exception as error:  # One fault must not hide the rest of a run that is hard to come by.
        return " ".join(f"{type(error).__name__}: {error}".split())[:300], False
    faults = [str(warning.message) for warning in caught if "failed its check" in str(warning.message)]
    return "; ".join([result, *faults]), passed and not faults


if __name__ == "__main__":
    sys.exit(main())
