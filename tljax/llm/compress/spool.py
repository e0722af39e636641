"""Arrays that wait on disk."""

import os
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from tljax.llm.files.disk import writing_to


class Spool:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._turn = stream, threading.Lock()
        self._places: dict[Hashable, tuple[int, tuple[int, ...], np.dtype]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._places

    def __setitem__(self, key: Hashable, array: np.ndarray) -> None:
        with self._turn:
            start = self._stream.seek(0, os.SEEK_END)
            self._stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            self._places[key] = start, array.shape, array.dtype

    def __getitem__(self, key: Hashable) -> np.ndarray:
        start, shape, dtype = self._places[key]
        array = np.empty(shape, dtype)
        with self._turn:
            self._stream.seek(start)
            self._stream.readinto(array.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
        return array

    def once(self, compute: Callable[[], np.ndarray]) -> Callable[[], np.ndarray]:
        """`compute`, whose result is kept here."""

        def read() -> np.ndarray:
            if compute not in self:
                self[compute] = compute()
            return self[compute]

        return read


@contextmanager
def spool_in(folder: Path) -> Iterator[Spool]:
    """Its file has no name, so none is left however the process ends. /tmp may be memory, or too small."""
    with ExitStack() as stack:
        try:
            stream = stack.enter_context(tempfile.TemporaryFile(dir=folder))
        except OSError as error:
            raise type(error)(error.errno, error.strerror, str(folder)) from None
        with writing_to(folder):
            yield Spool(stream)
