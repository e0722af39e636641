import math
import os
from types import SimpleNamespace

import jax
import pytest

from tljax.llm import devices

GB = 10**9


class Card:
    platform, device_kind, process_index = "gpu", "a card", 0

    def __init__(self, **stats):
        self.memory_stats = lambda: stats or None


def model_of(size):
    return SimpleNamespace(tensors={"weight": SimpleNamespace(nbytes=size * GB)})


@pytest.mark.parametrize(
    ("size", "training", "decoding"),
    [
        (5, [{"data": 8}, {"fsdp": 8}], None),
        (11, [{"data": 4, "fsdp": 2}, {"fsdp": 8}], None),
        (18, [{"data": 2, "fsdp": 4}, {"fsdp": 8}], {"tensor": 8}),
        (43, [{"fsdp": 8}], {"tensor": 8}),
    ],
)
def test_weights_are_split_only_as_far_as_they_need(monkeypatch, size, training, decoding):
    monkeypatch.setattr(devices, "make_mesh", lambda sizes, _: sizes)
    cards = [Card(bytes_limit=16 * GB, bytes_in_use=0)] * 8
    assert devices.training_meshes(model_of(size), cards) == training
    assert devices.decoding_mesh([model_of(size)], cards) == decoding


def test_one_device_needs_no_mesh():
    cards = [Card(bytes_limit=GB)]
    assert devices.training_meshes(model_of(5), cards) == [None]
    assert devices.decoding_mesh([model_of(5)], cards) is None


def test_the_fullest_card_decides_and_virtual_devices_share_the_host(monkeypatch):
    cards = [Card(bytes_limit=16 * GB, bytes_in_use=used * GB) for used in (1, 6)]
    assert devices.free_memory(cards) == pytest.approx(9.5 * GB)
    assert devices.free_memory([Card()]) == math.inf
    monkeypatch.setattr(devices, "_free_on_host", lambda: GB)
    assert devices.free_memory(jax.devices()[:2]) == devices.free_memory(jax.devices()[:1]) / 2


@pytest.mark.parametrize(
    ("group", "limits", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "5000000"}, 5_000_000),
        ("0::/", {"memory.max": "6000000"}, 6_000_000),
        ("4:memory:/docker/x\n0::/", {"memory/memory.limit_in_bytes": "7000000"}, 7_000_000),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": str(2**63 - 4096)}, None),
        ("", {}, None),
    ],
)
def test_a_container_s_limit_counts(tmp_path, group, limits, expected):
    files = {"proc/self/cgroup": group, "proc/self/status": "RssAnon:\t 1000 kB"}
    for name, text in (files | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert devices._free_on_host(tmp_path) == (expected or machine) - 1_024_000
