"""Reading GGUF files, whole or split."""

import mmap
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from tljax._extras import require
from tljax.llm.files import header
from tljax.llm.files.disk import Span, check_downloaded, truncated
from tljax.llm.files.header import Cursor
from tljax.llm.files.model_file import ModelFile, Tensor, shown
from tljax.quant.formats import FORMATS, Format

SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")
_FORMATS_BY_ID = {row.ggml_id: row for row in FORMATS.values()}


class _Entry(NamedTuple):
    name: str
    format: Format
    shape: tuple[int, ...]
    offset: int
    nbytes: int


def read_gguf(path: str | os.PathLike[str]) -> ModelFile:
    """Open a GGUF file, or a split one by any of its shards. Only headers are read."""
    file = _read_shard(Path(path))
    count = file.setting("split.count", int, 1)
    if count > 1:
        file = _join_shards(file, count)
    metadata = {key: value for key, value in file.metadata.items() if not key.startswith("split.")}
    return ModelFile(file.path, metadata, file.tensors)


def shard_names(name: str) -> list[str]:
    """The names of all the files that belong with `name`, in order."""
    match = SHARD_NAME.fullmatch(name)
    if match is None:
        return [name]
    return [f"{match['stem']}-{n + 1:05}-of-{match['count']}.gguf" for n in range(int(match["count"]))]


def _join_shards(given: ModelFile, count: int) -> ModelFile:
    paths = [given.path.with_name(name) for name in shard_names(given.path.name)]
    if len(paths) != count:
        raise ValueError(
            f"{given.path} is one of {count} shards, but its name does not lead to the others: "
            f"name them NAME-00001-of-{count:05}.gguf and so on"
        )
    for number, path in enumerate(paths, 1):
        if not path.exists():
            raise FileNotFoundError(f"shard {number} of {count} is missing: {path}")
    shards = [given if path == given.path else _read_shard(path) for path in paths]
    tensors: dict[str, Tensor] = {}
    for index, shard in enumerate(shards):
        if shard.setting("split.no", int) != index or tensors.keys() & shard.tensors.keys():
            raise ValueError(f"{shard.path} is not shard {index + 1} of this model")
        tensors |= shard.tensors
    expected = shards[0].setting("split.tensors.count", int, len(tensors))
    if len(tensors) != expected:
        raise ValueError(f"the shards of {paths[0]} hold {len(tensors)} tensors, expected {expected}")
    return ModelFile(paths[0], shards[0].metadata, tensors)


def _read_shard(path: Path) -> ModelFile:
    _check_start(path, check_downloaded(path))
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        opened = os.fstat(stream.fileno())
        cursor = Cursor(path, data)
        metadata, entries = _read_header(cursor)
    file = ModelFile(path, metadata, {})
    alignment = file.setting("general.alignment", int, header.DEFAULT_ALIGNMENT)
    if alignment < 1:
        raise cursor.corrupt(f"its alignment is {alignment}")
    start = cursor.position + header.padding(cursor.position, alignment)
    end = 0
    for entry in sorted(entries, key=lambda entry: entry.offset):
        if entry.offset < end or entry.offset % alignment:
            raise cursor.corrupt(f"tensor {shown(entry.name)} overlaps another or is not aligned")
        end = entry.offset + entry.nbytes
    if entries and start + end > opened.st_size:
        raise truncated(path, start + end, opened.st_size)
    for entry in entries:
        if entry.name in file.tensors:
            raise cursor.corrupt(f"tensor {shown(entry.name)} appears twice")
        read = Span(path.absolute(), opened, start + entry.offset, entry.nbytes)
        file.tensors[entry.name] = Tensor(entry.name, entry.format.name, entry.shape, read)
    return file


def _check_start(path: Path, start: bytes) -> None:
    if not start:
        raise ValueError(f"{path} is empty: download it again")
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        raise ValueError(f"{path} is in the old GGML format, which GGUF replaced: get a GGUF of this model")
    if start[8:9] == b"{" and not start.startswith(header.MAGIC):
        raise ValueError(f"{path} is a safetensors file, not a GGUF: give the folder that holds it")
    if not header.MAGIC.startswith(start[:4]):
        raise ValueError(f"{path} is not a GGUF file: it starts with {start[:4]!r}, not b'GGUF'")


def _read_header(cursor: Cursor) -> tuple[dict[str, Any], list[_Entry]]:
    cursor.take(len(header.MAGIC))
    version = cursor.u32()
    if version and not version & 0xFFFF:
        raise ValueError(f"{cursor.path} is a big-endian GGUF; only little-endian files are supported")
    if version not in (2, 3):
        raise ValueError(f"{cursor.path} is GGUF version {version}; versions 2 and 3 are supported")
    tensor_count, key_count = cursor.u64(), cursor.u64()
    cursor.check_count(tensor_count, header.MAX_ENTRIES, "tensors")
    cursor.check_count(key_count, header.MAX_ENTRIES, "metadata keys")
    metadata = {}
    for _ in range(key_count):
        key = cursor.string()
        if key in metadata:
            raise cursor.corrupt(f"key {shown(key)} appears twice")
        metadata[key] = cursor.value()
    return metadata, [_read_entry(cursor) for _ in range(tensor_count)]


def _read_entry(cursor: Cursor) -> _Entry:
    name, rank = cursor.string(), cursor.u32()
    cursor.check_count(rank, header.MAX_DIMENSIONS, f"dimensions for tensor {shown(name)}")
    sizes = [cursor.u64() for _ in range(rank)] or [1]
    type_id, offset = cursor.u32(), cursor.u64()
    if type_id not in _FORMATS_BY_ID:
        raise ValueError(
            f"{cursor.path}: tensor {shown(name)} has {_name_type(type_id)}; "
            f"the supported types are {', '.join(FORMATS)}"
        )
    row = _FORMATS_BY_ID[type_id]
    if sizes[0] % row.block_size:
        raise cursor.corrupt(f"tensor {shown(name)} has rows of {sizes[0]}, which {row.name} cannot hold")
    nbytes = row.row_bytes(sizes[0])
    for size in sizes[1:]:
        nbytes *= size
    cursor.check_count(offset + nbytes, header.MAX_FILE_BYTES, f"bytes up to the end of tensor {shown(name)}")
    return _Entry(name, row, tuple(reversed(sizes)), offset, nbytes)


def _name_type(type_id: int) -> str:
    known = {member.value: member.name for member in require("gguf").GGMLQuantizationType}
    return f"the unsupported type {known[type_id]}" if type_id in known else f"the unknown type {type_id}"
