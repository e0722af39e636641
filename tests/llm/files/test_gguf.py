"""The reader and the writer, each against the gguf package."""

import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import pytest

from tests.llm.refusals import refused
from tests.llm.tiny_models import write_tiny_model
from tljax.llm.files import Tensor, open_model, read_gguf, write_gguf
from tljax.quant.formats import FORMATS

Kind = gguf.GGUFValueType
VALUES = {
    "u8": (200, Kind.UINT8),
    "i8": (-100, Kind.INT8),
    "u16": (60000, Kind.UINT16),
    "i16": (-30000, Kind.INT16),
    "u32": (4_000_000_000, Kind.UINT32),
    "i32": (7, Kind.INT32),
    "u64": (5, Kind.UINT64),
    "i64": (-(2**40), Kind.INT64),
    "f32": (0.25, Kind.FLOAT32),
    "f64": (0.1, Kind.FLOAT64),
    "flag": (True, Kind.BOOL),
    "text": ("naïve 猫\n", Kind.STRING),
    "texts": (["a", "", "\0", "猫" * 300], Kind.ARRAY),
    "ints": ([1, -2, 3], Kind.ARRAY),
    "floats": ([0.5, -2.0], Kind.ARRAY),
    "flags": ([True, False], Kind.ARRAY),
}


def random_blocks():
    random = np.random.default_rng(0)
    sizes = {name: gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]] for name in FORMATS}
    return {
        name: random.integers(0, 256, (3, 256 // n * size), np.uint8) for name, (n, size) in sizes.items()
    }


def write_with_gguf_package(path, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, (value, kind) in VALUES.items():
        writer.add_key_value(key, value, kind)
    for name, blocks in random_blocks().items():
        writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def assert_holds_the_samples(file):
    for key, (value, _) in VALUES.items():
        read = file.metadata[key]
        assert (read if isinstance(read, list | str) else np.asarray(read).tolist()) == value
    assert list(file.tensors) == list(FORMATS)
    for name, blocks in random_blocks().items():
        tensor = file.tensors[name]
        assert (tensor.name, tensor.type, tensor.shape, tensor.nbytes) == (name, name, (3, 256), blocks.size)
        np.testing.assert_array_equal(tensor.read(), blocks.ravel(), strict=True)


@pytest.mark.parametrize("alignment", [None, 1, 8, 4096])
def test_reads_what_the_gguf_package_writes_and_writes_the_same_bytes(tmp_path, alignment):
    theirs = write_with_gguf_package(tmp_path / "theirs.gguf", alignment)
    file = read_gguf(theirs)
    assert_holds_the_samples(file)
    write_gguf(tmp_path / "ours.gguf", file.metadata, file.tensors.values())
    assert (tmp_path / "ours.gguf").read_bytes() == theirs.read_bytes()


def test_alignment_need_not_be_a_power_of_two(tmp_path):
    file = read_gguf(write_with_gguf_package(tmp_path / "theirs.gguf"))
    write_gguf(tmp_path / "ours.gguf", file.metadata | {"general.alignment": 24}, file.tensors)
    assert_holds_the_samples(read_gguf(tmp_path / "ours.gguf"))


def test_version_2(tmp_path):
    path = write_with_gguf_package(tmp_path / "a.gguf")
    path.write_bytes(b"GGUF\2" + path.read_bytes()[5:])
    assert_holds_the_samples(read_gguf(path))


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_split_file_opens_by_any_shard_or_its_folder_and_is_written_back_whole(tmp_path, small_first_shard):
    write_with_gguf_package(tmp_path / "a.gguf", split_max_tensors=9, small_first_shard=small_first_shard)
    shards = sorted(tmp_path.iterdir())
    assert len(shards) == 3 + small_first_shard
    for source in (*shards, tmp_path):
        file = open_model(source)
        assert_holds_the_samples(file)
        assert file.path == shards[0]
    write_gguf(tmp_path / "whole.gguf", file.metadata, file.tensors)
    assert_holds_the_samples(read_gguf(tmp_path / "whole.gguf"))


def test_missing_misplaced_and_renamed_shards(tmp_path):
    write_with_gguf_package(tmp_path / "a.gguf", split_max_tensors=9)
    first, second, third = sorted(tmp_path.iterdir())
    second.write_bytes(second.read_bytes()[:-100])
    with refused(f"{second.name} is truncated"):
        read_gguf(first)
    second.unlink()
    with refused(f"shard 2 of 3 is missing: .*{second.name}"):
        read_gguf(first)
    second.write_bytes(third.read_bytes())
    with refused("is not shard 2 of this model"):
        read_gguf(first)
    with refused("is one of 3 shards, but its name"):
        read_gguf(first.rename(tmp_path / "renamed.gguf"))


def test_big_endian_file(tmp_path):
    with refused("big-endian"):
        read_gguf(write_with_gguf_package(tmp_path / "a.gguf", endianess=gguf.GGUFEndian.BIG))


def test_python_values_get_the_types_that_llama_cpp_expects(tmp_path):
    expected = [
        (3, [Kind.UINT32]),
        (-3, [Kind.INT32]),
        (2**40, [Kind.INT64]),
        (16.0, [Kind.FLOAT32]),
        (False, [Kind.BOOL]),
        (np.uint16(3), [Kind.UINT16]),
        ([1, 3], [Kind.ARRAY, Kind.INT32]),
        ([0.5], [Kind.ARRAY, Kind.FLOAT32]),
    ]
    write_gguf(tmp_path / "a.gguf", {f"key{i}": value for i, (value, _) in enumerate(expected)}, [])
    fields = gguf.GGUFReader(tmp_path / "a.gguf").fields
    assert [(fields[f"key{i}"].contents(), fields[f"key{i}"].types) for i in range(len(expected))] == expected


@pytest.mark.parametrize(
    "odd", ["é", "", "\0", "a\0\0b", "\1" + "\0" * 7 + "a", "a" * 256, "a" * 65536], ids=len
)
@pytest.mark.parametrize("at", [0, 100, 4095, 4096, 8999])
def test_long_array_with_one_odd_string(tmp_path, odd, at):
    strings = [f"Ġ{index}" for index in range(9000)]
    strings[at] = odd
    metadata = {"strings": strings, "after": ["x"] * 3}
    write_gguf(tmp_path / "a.gguf", metadata, [])
    assert read_gguf(tmp_path / "a.gguf").metadata == metadata


def test_strings_that_are_not_utf8_survive(tmp_path):
    write_gguf(tmp_path / "a.gguf", {"one": "<?>", "many": ["<?>"]}, [])
    raw = (tmp_path / "a.gguf").read_bytes().replace(b"<?>", b"<\xff>")
    (tmp_path / "a.gguf").write_bytes(raw)
    write_gguf(tmp_path / "b.gguf", read_gguf(tmp_path / "a.gguf").metadata, [])
    assert (tmp_path / "b.gguf").read_bytes() == raw


def test_reads_are_fresh_safe_from_threads_and_leave_nothing_mapped(tmp_path, monkeypatch):
    write_with_gguf_package(tmp_path / "a.gguf")
    monkeypatch.chdir(tmp_path)
    file = read_gguf("a.gguf")
    monkeypatch.chdir(tmp_path.parent)
    file.tensors["Q4_K"].read()[:] = 0
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(assert_holds_the_samples, [file] * 8))
    if Path("/proc/self/maps").exists():
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_file_that_changes_after_opening(tmp_path):
    path = write_tiny_model(tmp_path / "a.gguf")
    os.utime(path, (0, 0))
    file = read_gguf(path)
    write_tiny_model(path, seed=1)
    with refused("changed after it was opened"):
        file.tensors["output_norm.weight"].read()


def test_writer_holds_one_tensor_at_a_time(tmp_path):
    size = 1 << 20
    tensors = [Tensor(f"t{i}", "F32", (size // 4,), lambda: np.zeros(size, np.uint8)) for i in range(8)]
    tracemalloc.start()
    write_gguf(tmp_path / "a.gguf", {}, iter(tensors))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size < peak < 1.5 * size
    assert len(read_gguf(tmp_path / "a.gguf").tensors) == 8


def interrupt():
    raise KeyboardInterrupt


ONES = Tensor.from_array("ones", np.ones(4, np.float32))


@pytest.mark.parametrize(
    ("metadata", "tensor", "error", "message"),
    [
        ({}, Tensor("t", "F32", (4,), interrupt), KeyboardInterrupt, None),
        ({}, Tensor("t", "F32", (5,), ONES.read), ValueError, "gave 16 bytes, expected 20"),
        ({}, Tensor("t", "Q4_K", (4,), ONES.read), ValueError, "multiple of 256"),
        ({}, Tensor("t" * 64, "F32", (4,), ONES.read), ValueError, "over 63 bytes"),
        ({}, Tensor("t", "F32", (1, 1, 1, 1, 4), ONES.read), ValueError, "5 dimensions"),
        ({}, ONES, ValueError, "repeated"),
        ({"key": None}, ONES, TypeError, "metadata key is NoneType"),
        ({"key": [[1]]}, ONES, TypeError, "flat arrays"),
    ],
)
def test_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path, metadata, tensor, error, message):
    path = tmp_path / "a.gguf"
    write_gguf(path, {}, [ONES])
    old = path.read_bytes()
    with pytest.raises(error, match=message):
        write_gguf(path, metadata, [ONES, tensor])
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == old


def test_bad_destinations(tmp_path):
    with refused("there is no folder"):
        write_gguf(tmp_path / "absent" / "a.gguf", {}, [])
    with refused("not a regular file"):
        write_gguf(tmp_path, {}, [])
