"""The values in a GGUF header, and a cursor that reads them within limits."""

import mmap
import struct
from pathlib import Path
from typing import Any

import numpy as np

from tljax.llm.files.disk import truncated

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
_LENGTH = struct.Struct("<Q")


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

    def _past_end(self, needed: int) -> ValueError:
        self.check_count(needed, MAX_HEADER_BYTES, "bytes of metadata")
        return truncated(self.path, needed, len(self._data))

    def take(self, nbytes: int) -> bytes:
        start, self.position = self.position, self.position + nbytes
        if self.position > self._end:
            raise self._past_end(self.position)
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
        # A vocabulary has up to half a million strings, so this is `string` with the calls taken out.
        data, position, end, length_at = self._data, self.position, self._end, _LENGTH.unpack_from
        strings = []
        for _ in range(count):
            start = position + 8
            position = start + length_at(data, position)[0] if start <= end else start
            if position > end:
                raise self._past_end(position)
            strings.append(data[start:position].decode("utf-8", "surrogateescape"))
        self.position = position
        return strings
