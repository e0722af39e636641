"""llama.cpp's importance matrices: the mean square of each input of each matrix."""

import os
import struct
from pathlib import Path

import numpy as np

from tljax.llm.files.disk import check_downloaded
from tljax.llm.files.model_file import shown
from tljax.llm.files.reader import MAGIC, read_gguf

_SUMS = ".in_sum2"
_MOST_LEGACY_BYTES = 2 << 30


def read_imatrix(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Flat sums of squares by tensor name, from a GGUF or the older .dat. Only their proportions matter."""
    path = Path(path).expanduser()
    entries = _from_gguf(path) if check_downloaded(path).startswith(MAGIC) else _from_legacy(path)
    for name, sums in entries.items():
        if not (np.isfinite(sums) & (sums >= 0)).all():
            raise ValueError(
                f"{path} is damaged: the entry {shown(name)} holds a negative number or none at all"
            )
    return entries


def _from_gguf(path: Path) -> dict[str, np.ndarray]:
    tensors = read_gguf(path).tensors
    if not (names := [name for name in tensors if name.endswith(_SUMS)]):
        raise ValueError(f"{path} is a GGUF file, but no importance matrix: llama-imatrix writes those")
    return {name.removesuffix(_SUMS): tensors[name].to_array().ravel() for name in names}


def _from_legacy(path: Path) -> dict[str, np.ndarray]:
    """A count of entries, each of which is a name, a count of calls, and floats. Lengths are int32."""
    unreadable = ValueError(f"{path} is no importance matrix, or a truncated one: llama-imatrix writes those")
    if (size := path.stat().st_size) > _MOST_LEGACY_BYTES:
        raise unreadable
    with path.open("rb") as stream:

        def take(count: int) -> bytes:
            if not 0 < count <= size - stream.tell():
                raise unreadable
            return stream.read(count)

        def integer() -> int:
            return struct.unpack("<i", take(4))[0]

        entries = {}
        for _ in range(integer()):
            name, _ = take(integer()).decode(errors="replace"), integer()
            entries[name] = np.frombuffer(take(4 * integer()), "<f4")
    if not entries:
        raise unreadable
    return entries
