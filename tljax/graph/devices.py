"""Backends: JAX's devices, each with the ops that it may run and a memory budget."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import jax


@dataclass(frozen=True)
class Backend:
    """One device. `ops` names the ops that it runs and `memory` is its budget in bytes; None is no limit."""

    device: Any
    ops: frozenset[str] | None = None
    memory: int | None = None

    @property
    def name(self) -> str:
        """Such as "cpu:0" or "gpu:1"."""
        return f"{self.device.platform}:{self.device.id}"

    def supports(self, op: str) -> bool:
        """Whether the op of this name may be placed here."""
        return self.ops is None or op in self.ops

    def __str__(self) -> str:
        return self.name


def backends() -> list[Backend]:
    """Every backend of this process, best first: accelerators, then CPUs."""
    devices = dict.fromkeys([*jax.local_devices(), *jax.local_devices(backend="cpu")])
    return [Backend(device, memory=(device.memory_stats() or {}).get("bytes_limit")) for device in devices]


def best_backend() -> Backend:
    """The first accelerator, or the CPU where there is none."""
    return backends()[0]


def backend(
    name: str, *, ops: Iterable[str | Callable[..., Any]] | None = None, memory: int | None = None
) -> Backend:
    """The backend called `name` ("cpu:1"), or the first of a platform ("cpu", "gpu").

    `ops` limits it to some ops, given as functions or by name, and `memory` to a number of bytes.
    """
    known = backends()
    found = next((each for each in known if str(name).lower() in (each.name, each.device.platform)), None)
    if found is None:
        raise ValueError(f"there is no backend {name!r}; the backends are {', '.join(map(str, known))}")
    if memory is not None:
        if memory < 0:
            raise ValueError(f"memory is a number of bytes, at least 0, got {memory}")
        found = replace(found, memory=int(memory))
    if ops is not None:
        if isinstance(ops, str) or callable(ops):
            raise TypeError(f"ops is a collection of ops or of their names, got {ops!r}; put it in a list")
        found = replace(found, ops=frozenset(op if isinstance(op, str) else op_name(op) for op in ops))
    return found


def op_name(op: Callable[..., Any]) -> str:
    """The name by which backends know an op. A `functools.partial` has the name of what it wraps."""
    return getattr(getattr(op, "func", op), "__name__", type(op).__name__)
