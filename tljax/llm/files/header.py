"""The values in a GGUF header, and a cursor that reads them within limits."""

import mmap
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
