"""The devices that a command runs on: their free memory, the mesh that they form, and their processes."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import Mesh

from tljax.llm.files import ModelFile
from tljax.llm.model.mesh import AXES, DATA, FSDP, TENSOR

# The share of a device's free memory that weights may take. The rest is for a step, or for a KV cache.
_IN_TRAINING, _IN_DECODING = 0.5, 0.8
_USABLE = 0.95  # An allocator loses the rest between its blocks.


def parse_mesh(text: str) -> dict[str, int]:
    """The sizes in a text such as "fsdp=4,tensor=2", in the order of `AXES`."""
    sizes: dict[str, int] = {}
    for item in text.split(","):
        if not (match := re.fullmatch(r"\s*(\w+)\s*=\s*([1-9][0-9]{0,8})\s*", item)):
            raise ValueError(f"`mesh` should be axes with sizes from 1, as in fsdp=4,tensor=2, got {text!r}")
        if (axis := match[1]) not in AXES:
            raise ValueError(f"`mesh` has the unknown axis {axis!r}; the axes are {', '.join(AXES)}")
        if axis in sizes:
            raise ValueError(f"`mesh` gives the axis {axis} twice")
        sizes[axis] = int(match[2])
    return {axis: sizes[axis] for axis in AXES if axis in sizes}


def make_mesh(sizes: Mapping[str, int], devices: Sequence[Any]) -> Mesh | None:
    """A mesh of all the devices. One device needs none."""
    if (count := math.prod(sizes.values())) != len(devices):
        raise ValueError(
            f"`mesh` {_spelt(sizes)} is for {count:,} device{'s' * (count > 1)}, but JAX has {len(devices)} "
            f"({devices[0].device_kind}): the sizes must multiply to {len(devices)}"
        )
    if count == 1:
        return None
    shape = tuple(sizes.values())
    if devices[0].platform == "tpu" and len({getattr(device, "slice_index", 0) for device in devices}) == 1:
        return Mesh(mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True), (*sizes,))
    return Mesh(np.reshape(devices, shape), (*sizes,))  # The last axis talks most, and stays within a host.


def training_meshes(file: ModelFile, devices: Sequence[Any]) -> list[Mesh | None]:
    """The meshes to try in turn: the one that splits the weights no more than they need, and all the way."""
    count, room = len(devices), _IN_TRAINING * free_memory(devices)
    least = next((n for n in range(1, count) if count % n == 0 and _weight_bytes(file) <= n * room), count)
    splits = ({DATA: count // parts, FSDP: parts} for parts in sorted({least, count}))
    return [make_mesh({axis: n for axis, n in own.items() if n > 1}, devices) for own in splits]


def decoding_mesh(files: Sequence[ModelFile], devices: Sequence[Any]) -> Mesh | None:
    """None if one device holds the weights, since it then waits for no other."""
    if len(devices) == 1 or sum(map(_weight_bytes, files)) <= _IN_DECODING * free_memory(_local(devices)[:1]):
        return None
    return make_mesh({TENSOR: len(devices)}, devices)


def _weight_bytes(file: ModelFile) -> int:
    return sum(tensor.nbytes for tensor in file.tensors.values())


def described(mesh: Mesh | None, devices: Sequence[Any]) -> str:
    if mesh is not None:
        return f"mesh {_spelt(mesh.shape)}"
    return "1 device" if len(devices) == 1 else f"1 of {len(devices)} devices"


def _spelt(sizes: Mapping[str, int]) -> str:
    return ",".join(f"{axis}={size}" for axis, size in sizes.items())


# Memory


def free_memory(devices: Sequence[Any]) -> float:
    """The bytes that each of the devices can still take, or infinity if unknown. All processes agree."""
    local = _local(devices)
    if local[0].platform == "cpu":
        free = _free_on_host() / len(local)  # Virtual devices share it.
    else:
        stats = [device.memory_stats() or {} for device in local]
        free = min(own.get("bytes_limit", math.inf) - own.get("bytes_in_use", 0) for own in stats)
    return min(from_all_processes(_USABLE * max(free, 0)))


def _local(devices: Sequence[Any]) -> list[Any]:
    return [device for device in devices if device.process_index == jax.process_index()]


def _free_on_host(root: Path = Path("/")) -> float:
    """The machine's memory or its container's, less what this process holds.

    Other programs are not counted, or the same command would choose differently from one run to the next.
    """
    if not hasattr(os, "sysconf"):
        return math.inf
    held = re.search(r"RssAnon:\s*(\d+) kB", _text(root / "proc/self/status"))
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *_cgroup_limits(root)]) - (1024 * int(held[1]) if held else 0)


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Those of the process's group and of every group above it, in both versions of cgroups."""
    for controller, group in re.findall(r"^\d+:(memory|):/(.*)$", _text(root / "proc/self/cgroup"), re.M):
        name = "memory.limit_in_bytes" if controller else "memory.max"
        for folder in (Path(group), *Path(group).parents):
            if (limit := _text(root / "sys/fs/cgroup" / controller / folder / name).strip()).isdecimal():
                yield int(limit)


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


# Processes. Each of them must call these at the same point.


def from_all_processes(number: float) -> list[float]:
    return _gathered(np.float64(number).tobytes()).view(np.float64).ravel().tolist()


def in_any_process(flag: bool) -> bool:
    return any(from_all_processes(flag))


def same_in_all_processes(value: Any) -> bool:
    digests = _gathered(hashlib.sha256(json.dumps(value).encode()).digest())
    return bool((digests == digests[0]).all())


def _gathered(own: bytes) -> np.ndarray:
    """A row of bytes for each process, since JAX would round a float64."""
    row = np.frombuffer(own, np.uint8)
    return row[None] if jax.process_count() == 1 else np.array(multihost_utils.process_allgather(row))
