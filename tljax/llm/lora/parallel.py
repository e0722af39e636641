"""Data parallelism: every device holds the whole model and takes some of a batch's rows."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

AXIS = "data"
WHOLE, BY_ROWS = jax.P(), jax.P(AXIS)


def connect(coordinator: str, processes: int, process_id: int) -> None:
    """Join the other processes of a run. Call it before anything uses a device."""
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"the coordinator should be HOST:PORT, got {coordinator!r}")
    if process_id >= processes:
        raise ValueError(f"the process id must be from 0 to {processes - 1}, got {process_id}")
    # JAX would listen on every interface, which a run on one host has no need of.
    local = host in ("localhost", "[::1]") or host.startswith("127.")
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if local else None,
    )


def mesh_of(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.array(devices), (AXIS,))


def replicate(values: Any, mesh: Mesh) -> Any:
    """Every process has the same values, so unlike `jax.device_put` this sends nothing between them."""

    def place(x: Any) -> jax.Array:
        copies = [jax.device_put(x, device) for device in mesh.local_devices]
        return jax.make_array_from_single_device_arrays(x.shape, NamedSharding(mesh, WHOLE), copies)

    return jax.tree.map(place, values)


def split_rows(arrays: Any, mesh: Mesh) -> Any:
    sharding = NamedSharding(mesh, BY_ROWS)
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), arrays)


def to_host(replicated: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x.addressable_data(0)), replicated)


def in_any_process(flag: bool) -> bool:
    return flag if jax.process_count() == 1 else bool(multihost_utils.process_allgather(np.array(flag)).any())


def same_in_all_processes(value: Any) -> bool:
    if jax.process_count() == 1:
        return True
    digest = np.frombuffer(hashlib.sha256(json.dumps(value).encode()).digest(), np.uint8)
    return bool((multihost_utils.process_allgather(digest) == digest).all())
