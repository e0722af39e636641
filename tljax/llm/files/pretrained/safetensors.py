"""The weights of a safetensors checkpoint, under their own names.

The safetensors package maps the whole file, which would count towards peak memory, and its NumPy reader
cannot give raw bytes.
"""

import itertools
import math
import os
from pathlib import Path
from typing import Any

from tljax.llm.files.disk import (
    MAX_TEXT_BYTES,
    Span,
    check_downloaded,
    parse_json,
    read_json,
    truncated,
)
from tljax.llm.files.model_file import FLOAT_DTYPES, Tensor, shown
from tljax.llm.files.pretrained import mxfp4

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
# The bytes of an element. A model may also hold the parts of MXFP4 matrices, and constants.
_FLOATS = {name: dtype.itemsize for name, dtype in FLOAT_DTYPES.items()}
_INTEGERS = {mxfp4.BYTES: 1, "I64": 8}


def weight_files(folder: Path) -> list[str]:
    """The names of the files that should hold the weights."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    placement = read_json(folder / INDEX).get("weight_map")
    if not isinstance(placement, dict) or not placement:
        raise ValueError(f"{folder / INDEX} has no weight_map")
    for name in placement.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise ValueError(f"{folder / INDEX} names {shown(name)}, which is not a file beside it")
    return sorted(set(placement.values()))


def read_weights(folder: Path) -> dict[str, Tensor]:
    names = weight_files(folder)
    if names == [SINGLE] and not (folder / SINGLE).exists():
        pickled = any(folder.glob("*.bin")) or any(folder.glob("*.pth"))
        hint = "; its pickled PyTorch weights are not read, so save them as safetensors" if pickled else ""
        raise FileNotFoundError(f"{folder} has no {SINGLE} or {INDEX}{hint}")
    tensors: dict[str, Tensor] = {}
    for number, name in enumerate(names, 1):
        if not (folder / name).exists():
            raise FileNotFoundError(f"shard {number} of {len(names)} is missing: {folder / name}")
        shard = read_safetensors(folder / name, integers=True)
        if repeated := tensors.keys() & shard.keys():
            raise ValueError(f"{folder} holds tensor {shown(min(repeated))} in two shards")
        tensors |= shard
    return mxfp4.joined(folder, tensors)


def read_safetensors(path: Path, integers: bool = False) -> dict[str, Tensor]:
    """With `integers`, a tensor that is no module's weight or bias need not be floats."""
    length = int.from_bytes(check_downloaded(path)[:8], "little")
    if length > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is not a safetensors file: it claims a header of {length:,} bytes")
    with path.open("rb") as stream:
        opened = os.fstat(stream.fileno())
        if 8 + length > opened.st_size:
            raise truncated(path, 8 + length, opened.st_size)
        stream.seek(8)
        entries = parse_json(path, stream.read(length))
    entries.pop("__metadata__", None)
    tensors = {
        name: _tensor(path, opened, 8 + length, name, entry, integers) for name, entry in entries.items()
    }
    # The format has no gaps, which is all that shows bytes to have moved.
    bounds = [0, *itertools.chain(*sorted(entry["data_offsets"] for entry in entries.values()))]
    if bounds[::2] != [*bounds[1::2], opened.st_size - 8 - length]:
        raise ValueError(f"{path} is corrupt: its tensors overlap, or do not fill it")
    return tensors


def _tensor(path: Path, opened: os.stat_result, start: int, name: str, entry: Any, integers: bool) -> Tensor:
    sizes = _FLOATS | _INTEGERS if integers and not name.endswith((".weight", ".bias")) else _FLOATS
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(begin), int(end)]} if (
            begin >= 0 and all(isinstance(size, int) and size >= 0 for size in shape)
        ):
            if dtype not in sizes:
                raise ValueError(f"{path}: tensor {shown(name)} is {shown(dtype)}; expected F32, F16 or BF16")
            read = Span(path.absolute(), opened, start + begin, end - begin)
            tensor = Tensor(name, dtype, tuple(shape) or (1,), read)
            if start + end > opened.st_size:
                raise truncated(path, start + end, opened.st_size)
            if math.prod(shape) * sizes[dtype] == end - begin:
                return tensor
    raise ValueError(f"{path} has a corrupt header: the entry of tensor {shown(name)} is inconsistent")
