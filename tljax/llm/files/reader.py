"""Reading GGUF files, whole or split. Every count in a header is checked before anything is allocated."""

import mmap
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tljax._extras import require
from tljax.llm.files.disk import Span, check_downloaded, truncated
from tljax.llm.files.model_file import ModelFile, Tensor, shown
from tljax.quant.formats import FORMATS, Format

MAGIC = b"GGUF"
DEFAULT_ALIGNMENT = 32
MAX_DIMENSIONS = 4
MAX_ENTRIES = 1 << 16
MAX_STRINGS = 1 << 21
MAX_HEADER_BYTES = 128 << 20
MAX_FILE_BYTES = 4 << 40

STRING, ARRAY = 8, 9
NUMBER_TYPES = {
    code: np.dtype(name)
    for code, name in enumerate(
        ["u1", "i1", "<u2", "<i2", "<u4", "<i4", "<f4", "?", "", "", "<u8", "<i8", "<f8"]
    )
    if name
}
_PLAIN_PYTHON = (np.uint32, np.float32, np.bool_)
SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")
_FORMATS_BY_ID = {row.ggml_id: row for row in FORMATS.values()}
_BATCH = 4096
_WINDOW_BYTES_PER_STRING = 40  # ample for tokens and merges


def padding(position: int, alignment: int) -> int:
    return -position % alignment


class Cursor:
    """Checks every count against a limit and the file's size before it allocates anything."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path = path
        self.position = 0
        self._data = data
        self._end = min(len(data), MAX_HEADER_BYTES)
        self._strings_left = MAX_STRINGS

    def corrupt(self, reason: str) -> ValueError:
        return ValueError(f"{self.path} has a corrupt header: {reason}")

    def check_count(self, count: int, limit: int, what: str) -> None:
        if count > limit:
            raise self.corrupt(f"it claims {count:,} {what}, and the limit is {limit:,}")

    def take(self, nbytes: int) -> bytes:
        start, self.position = self.position, self.position + nbytes
        if self.position > self._end:
            self.check_count(self.position, MAX_HEADER_BYTES, "bytes of metadata")
            raise truncated(self.path, self.position, len(self._data))
        return self._data[start : self.position]

    def u32(self) -> int:
        return int.from_bytes(self.take(4), "little")

    def u64(self) -> int:
        return int.from_bytes(self.take(8), "little")

    def string(self) -> str:
        return self.take(self.u64()).decode("utf-8", "surrogateescape")

    def value(self) -> Any:
        code = self.u32()
        if code == STRING:
            return self.string()
        if code != ARRAY:
            number = self._numbers(code, 1)[0]
            return number.item() if isinstance(number, _PLAIN_PYTHON) else number
        code, count = self.u32(), self.u64()
        return self._strings(count) if code == STRING else self._numbers(code, count)

    def _numbers(self, code: int, count: int) -> np.ndarray:
        if code not in NUMBER_TYPES:
            raise self.corrupt("an array of arrays" if code == ARRAY else f"unknown value type {code}")
        return np.frombuffer(self.take(count * NUMBER_TYPES[code].itemsize), NUMBER_TYPES[code])

    def _strings(self, count: int) -> list[str]:
        self.check_count(count, self._strings_left, "strings")
        self._strings_left -= count
        strings: list[str] = []
        while batch := min(count - len(strings), _BATCH):
            strings += self._plain_strings(batch) or [self.string() for _ in range(batch)]
        return strings

    def _plain_strings(self, count: int) -> list[str] | None:
        """Read strings in bulk, since a vocabulary has up to half a million. None unless all are plain.

        Plain text is not empty and has no zero byte, so it starts where the high zeros of its length end.
        That guess is then checked against the lengths themselves.
        """
        stop = min(self._end, self.position + count * _WINDOW_BYTES_PER_STRING)
        window = np.frombuffer(self._data[self.position : stop], np.uint8).copy()
        zero = window == 0
        starts = np.flatnonzero(zero[:-2] & zero[1:-1] & ~zero[2:])[:count] + 2
        if len(starts) < count or starts[0] != 8:
            return None
        length_bytes = starts[:, None] + np.arange(-8, 0)
        lengths = window[length_bytes].view("<i8").ravel()
        end = int(starts[-1]) + int(lengths[-1])
        if (np.diff(starts) - 8 != lengths[:-1]).any() or not starts[-1] < end <= len(window):
            return None
        window[length_bytes] = 0
        if np.count_nonzero(window[:end]) != end - 8 * count:
            return None
        self.position += end
        return window[8:end].tobytes().decode("utf-8", "surrogateescape").split("\0" * 8)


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
    alignment = file.setting("general.alignment", int, DEFAULT_ALIGNMENT)
    if alignment < 1:
        raise cursor.corrupt(f"its alignment is {alignment}")
    start = cursor.position + padding(cursor.position, alignment)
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
    if start[8:9] == b"{" and not start.startswith(MAGIC):
        raise ValueError(f"{path} is a safetensors file, not a GGUF: give the folder that holds it")
    if not MAGIC.startswith(start[:4]):
        raise ValueError(f"{path} is not a GGUF file: it starts with {start[:4]!r}, not b'GGUF'")


def _read_header(cursor: Cursor) -> tuple[dict[str, Any], list[_Entry]]:
    cursor.take(len(MAGIC))
    version = cursor.u32()
    if version and not version & 0xFFFF:
        raise ValueError(f"{cursor.path} is a big-endian GGUF; only little-endian files are supported")
    if version not in (2, 3):
        raise ValueError(f"{cursor.path} is GGUF version {version}; versions 2 and 3 are supported")
    tensor_count, key_count = cursor.u64(), cursor.u64()
    cursor.check_count(tensor_count, MAX_ENTRIES, "tensors")
    cursor.check_count(key_count, MAX_ENTRIES, "metadata keys")
    metadata = {}
    for _ in range(key_count):
        key = cursor.string()
        if key in metadata:
            raise cursor.corrupt(f"key {shown(key)} appears twice")
        metadata[key] = cursor.value()
    return metadata, [_read_entry(cursor) for _ in range(tensor_count)]


def _read_entry(cursor: Cursor) -> _Entry:
    name, rank = cursor.string(), cursor.u32()
    cursor.check_count(rank, MAX_DIMENSIONS, f"dimensions for tensor {shown(name)}")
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
    cursor.check_count(offset + nbytes, MAX_FILE_BYTES, f"bytes up to the end of tensor {shown(name)}")
    return _Entry(name, row, tuple(reversed(sizes)), offset, nbytes)


def _name_type(type_id: int) -> str:
    known = {member.value: member.name for member in require("gguf").GGMLQuantizationType}
    return f"the unsupported type {known[type_id]}" if type_id in known else f"the unknown type {type_id}"
