"""Writing GGUF files."""

import os
import struct
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tljax.llm.files.disk import Span
from tljax.llm.files.model_file import Tensor
from tljax.llm.files.outputs import check_output, gguf_kind, replacing
from tljax.llm.files.reader import (
    ARRAY,
    DEFAULT_ALIGNMENT,
    MAGIC,
    MAX_DIMENSIONS,
    NUMBER_TYPES,
    STRING,
    padding,
)
from tljax.quant.formats import lookup

_TYPE_CODES = {dtype: code for code, dtype in NUMBER_TYPES.items()}
_MAX_NAME_BYTES = 63  # ggml's limit


def write_gguf(
    path: str | os.PathLike[str],
    metadata: Mapping[str, Any],
    tensors: Iterable[Tensor] | Mapping[str, Tensor],
) -> None:
    """Write a version 3 GGUF, calling each tensor's `read` in turn, so that one is in memory at a time.

    NumPy values keep their type. An `int` is written as uint32 where it fits, a `float` as float32, and a
    list of integers as int32. The file appears under its name only when it is whole. It never replaces a
    file that `tensors` are read from, or one of another kind, such as an adapter with a model.
    """
    listed = list(tensors.values() if isinstance(tensors, Mapping) else tensors)
    alignment = int(metadata.get("general.alignment", DEFAULT_ALIGNMENT))
    if alignment < 1:
        raise ValueError(f"general.alignment must be positive, got {alignment}")
    head = _header(metadata, listed, alignment)
    sources = {tensor.read.path for tensor in listed if isinstance(tensor.read, Span)}
    check_output(path, gguf_kind(metadata), sources)
    with replacing(path) as stream:
        stream.write(head)
        stream.write(bytes(padding(len(head), alignment)))
        for tensor in listed:
            stream.write(_checked_bytes(tensor))
            stream.write(bytes(padding(tensor.nbytes, alignment)))


def file_size(metadata: Mapping[str, Any], tensors: list[Tensor]) -> int:
    """Of what `write_gguf` would write."""
    alignment = int(metadata.get("general.alignment", DEFAULT_ALIGNMENT))
    sizes = [len(_header(metadata, tensors, alignment)), *(tensor.nbytes for tensor in tensors)]
    return sum(size + padding(size, alignment) for size in sizes)


def _checked_bytes(tensor: Tensor) -> memoryview:
    data = np.ascontiguousarray(tensor.read()).reshape(-1).view(np.uint8)
    if data.size != tensor.nbytes:
        raise ValueError(f"tensor {tensor.name} gave {data.size} bytes, expected {tensor.nbytes}")
    return data.data


def _header(metadata: Mapping[str, Any], tensors: list[Tensor], alignment: int) -> bytes:
    parts = [MAGIC, struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        parts += [_string(key), _value(key, value)]
    offset = 0
    names = set()
    for tensor in tensors:
        rank = len(tensor.shape)
        if tensor.name in names or len(tensor.name.encode()) > _MAX_NAME_BYTES:
            raise ValueError(f"tensor name {tensor.name} is repeated or over {_MAX_NAME_BYTES} bytes long")
        if not 1 <= rank <= MAX_DIMENSIONS:
            raise ValueError(f"tensor {tensor.name} has {rank} dimensions; GGUF holds 1 to 4")
        names.add(tensor.name)
        layout = struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], lookup(tensor.type).ggml_id, offset)
        parts += [_string(tensor.name), layout]
        offset += tensor.nbytes + padding(tensor.nbytes, alignment)
    return b"".join(parts)


def _string(text: str) -> bytes:
    encoded = text.encode("utf-8", "surrogateescape")
    return struct.pack("<Q", len(encoded)) + encoded


def _value(key: str, value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _string(value)
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_string, value))
    numbers = np.asarray(value) if isinstance(value, np.ndarray | np.generic) else _narrowed(value)
    if numbers.dtype not in _TYPE_CODES or numbers.ndim > 1:
        raise TypeError(
            f"metadata {key} is {type(value).__name__}; GGUF holds numbers, strings and flat arrays"
        )
    code = _TYPE_CODES[numbers.dtype]
    prefix = struct.pack("<IIQ", ARRAY, code, numbers.size) if numbers.ndim else struct.pack("<I", code)
    return prefix + numbers.tobytes()


def _narrowed(value: Any) -> np.ndarray:
    """Python numbers in the types that llama.cpp expects of settings and of per-token arrays."""
    numbers = np.asarray(value)
    if numbers.dtype.kind == "f":
        return numbers.astype(np.float32)
    if numbers.dtype.kind == "i":
        for dtype in (np.int32,) if numbers.ndim else (np.uint32, np.int32):
            if np.array_equal(numbers.astype(dtype), numbers):
                return numbers.astype(dtype)
    return numbers
