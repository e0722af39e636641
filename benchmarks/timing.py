"""Interleaved timing, and the rows that every suite reports."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import jax


@dataclass(frozen=True)
class Row:
    """One figure beside a peer's. `target` bounds the ratio, as in ">= 1.25" or "<= 1.05"."""

    measure: str
    unit: str
    ours: float
    peer_name: str
    peer: float
    target: str = ""

    def __str__(self) -> str:
        figures = f"{self.ours:.4g} {self.unit} | {self.peer:.4g} {self.unit}, {self.peer_name}"
        return f"| {self.measure} | {figures} | {self.ours / self.peer:.2f} | {self.target} |"


def seconds(call: Callable[[], object], repeats: int = 1) -> float:
    """The mean time of one call, waiting for any JAX arrays that the last one returns."""
    start = time.perf_counter()
    for _ in range(repeats):
        result = call()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / repeats


def interleave(*measures: Callable[[], float], rounds: int) -> list[float]:
    """The median of each measure. They take turns, so that a drifting machine affects all alike."""
    samples = [[measure() for measure in measures] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def race(*calls: Callable[[], object], rounds: int = 7, repeats: int = 1) -> list[float]:
    """The median seconds of each call, interleaved, after one warm-up."""
    for call in calls:
        seconds(call)
    return interleave(*(lambda call=call: seconds(call, repeats) for call in calls), rounds=rounds)
