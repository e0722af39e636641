"""Writing a model: its tensors rounded as they are read, and a spool for those that must wait on disk."""

import functools
import os
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from tljax._extras import require
from tljax.llm.files import ModelFile, Tensor, write_gguf
from tljax.llm.files.disk import Joined, Span, writing_to
from tljax.llm.files.model_file import FLOAT_DTYPES
from tljax.llm.files.values import decoded, naming, row_blocks, stored_rows
from tljax.quant.quantizer import encode

_QUANTIZATION_VERSION = 2  # of ggml's block layouts
_MOST_READ = 1 << 28  # bytes of a matrix at once


def metadata_for(file: ModelFile, file_type: int) -> dict[str, Any]:
    metadata = file.metadata | {
        "general.file_type": file_type,
        "general.quantization_version": _QUANTIZATION_VERSION,
    }
    metadata.pop("general.alignment", None)  # llama.cpp reads only some; the default suits every reader
    return metadata


def converted(tensor: Tensor, type: str) -> Tensor:
    """`tensor` rounded to another type. The work is done when it is read."""

    def read() -> np.ndarray:
        if isinstance(tensor.read, Span | Joined) and len(tensor.shape) == 2 and tensor.nbytes > _MOST_READ:
            return _in_pieces(tensor, tensor.read, type)
        stored = stored_rows(tensor)
        with naming(tensor.name):
            if tensor.type in FLOAT_DTYPES:
                return encode(
                    stored.view(FLOAT_DTYPES[tensor.type]).reshape(-1, tensor.shape[-1]), type
                ).ravel()
            parts = [encode(decoded(stored[block], tensor.type), type) for block in row_blocks(tensor)]
        return np.concatenate(parts).ravel()

    is_kept = type == tensor.type and type not in FLOAT_DTYPES
    return tensor if is_kept else replace(tensor, type=type, read=read)


def _in_pieces(tensor: Tensor, source: Span | Joined, type: str) -> np.ndarray:
    """Holds only the result whole. A table of n-grams may take 100 GB before it is rounded."""
    (n, k), size = tensor.shape, tensor.nbytes // tensor.shape[0]
    out, step = (
        np.empty(replace(tensor, type=type).nbytes, np.uint8).reshape(n, -1),
        max(_MOST_READ // size, 1),
    )
    for first in range(0, n, step):
        rows = out[first : first + step]
        piece = replace(
            tensor, shape=(len(rows), k), read=source.part(first * size, len(rows) * size).__call__
        )
        rows[:] = converted(piece, type).read().reshape(rows.shape)
    return out.ravel()


def write_model(
    out: Path, file: ModelFile, file_type: int, tensors: Sequence[Tensor], title: str = ""
) -> None:
    """Write `tensors` with the metadata of `file`. With a `title`, a bar counts the bytes of `file`."""
    if not title:
        return write_gguf(out, metadata_for(file, file_type), tensors)
    total = sum(tensor.nbytes for tensor in file.tensors.values())
    with require("tqdm").tqdm(desc=title, total=total, unit="B", unit_scale=True, leave=False) as bar:

        def read(tensor: Tensor) -> np.ndarray:
            data = tensor.read()
            bar.update(file.tensors[tensor.name].nbytes)
            return data

        write_model(
            out, file, file_type, [replace(own, read=functools.partial(read, own)) for own in tensors]
        )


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
