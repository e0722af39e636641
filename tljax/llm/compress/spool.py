"""Arrays that wait on disk."""

import tempfile
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np


class Spool:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._places: dict[Hashable, tuple[int, tuple[int, ...], np.dtype]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._places

    def __setitem__(self, key: Hashable, array: np.ndarray) -> None:
        self._places[key] = self._stream.seek(0, 2), array.shape, array.dtype
        self._stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def __getitem__(self, key: Hashable) -> np.ndarray:
        start, shape, dtype = self._places[key]
        array = np.empty(shape, dtype)
        self._stream.seek(start)
        self._stream.readinto(array.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
        return array


@contextmanager
def spool_in(folder: Path) -> Iterator[Spool]:
    """Its file has no name, so none is left however the process ends. /tmp may be memory, or too small."""
    with tempfile.TemporaryFile(dir=folder) as stream:
        yield Spool(stream)
