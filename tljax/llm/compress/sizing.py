"""A type for each tensor, so that a file of a given size is as close to the original as it can be."""

import heapq
import math
import re
from collections.abc import Mapping
from dataclasses import replace

from tljax.llm.compress.mixes import MIXES, tensor_types
from tljax.llm.compress.writing import metadata_for
from tljax.llm.files import ModelFile, Tensor
from tljax.llm.files.reader import DEFAULT_ALIGNMENT, padding
from tljax.llm.files.writer import file_size
from tljax.llm.model.config import Config, model_slots

# Q2_K and Q3_K are left out, as a grid is closer at no greater size. Q4_0 is for weights trained for it.
_GRIDS = ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
_LADDERS = {
    256: (*_GRIDS, "IQ4_XS", "Q4_0", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "F16"),
    32: ("IQ4_NL", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "F16"),
    1: ("F16",),
}
_MIXES_BY_SIZE = ("IQ2_XXS", "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(size: int | str) -> int:
    """Bytes, from a count of them or a text such as "80MB" or "3.5 GiB"."""
    match = re.fullmatch(r"(\d[\d_]{0,20}\.?\d*|\.\d+) ?(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not match or isinstance(size, bool):
        raise ValueError(f"`size` should be such as 80MB, 3.5GB or 2GiB, got {size!r}")
    return round(float(match[1].replace("_", "")) * (1024 if match[3] else 1000) ** _POWERS[match[2] or ""])


class Budget:
    """The types that each tensor may have, in a file of at most `size` bytes."""

    def __init__(self, file: ModelFile, config: Config, size: int, by_hand: dict[str, str]) -> None:
        self._file, self._size = file, size
        mixes = [tensor_types(MIXES[name], file, config) | by_hand for name in _MIXES_BY_SIZE]
        # What gradients do not reach, such as an embedding for each layer, has the types of a mix that fits.
        usual = next((types for types in reversed(mixes) if self._size_with(types) <= size), mixes[0])
        slots = model_slots(config, file.tensors)
        self.options = {
            name: _ladder(tensor)
            for name, tensor in file.tensors.items()
            if name in slots
            and usual[name] != "F32"
            and name not in by_hand
            and slots[name].is_matrix
            and name.startswith(("blk.", "token_embd.", "output."))
        }
        self.smallest = usual | {name: ladder[0] for name, ladder in self.options.items()}
        if (least := self._size_with(self.smallest)) > size:
            raise ValueError(
                f"`size` is {size / 1e6:,.6g} MB, "
                f"but the smallest file of this model is {math.ceil(least / 1e4) / 100:,} MB"
            )

    def spend(self, costs: Mapping[str, Mapping[str, float]]) -> dict[str, str]:
        """Take the step that saves the most KL for each byte, until none fits."""
        types = dict(self.smallest)
        steps: list[tuple[float, str, str, int]] = []
        left = self._size - self._size_with(types)

        def offer(name: str) -> None:
            now, tensor = types[name], self._file.tensors[name]
            offers = [
                ((cost - costs[name][now]) / extra, name, type, extra)
                for type, cost in costs[name].items()
                if 0 < (extra := _bytes(tensor, type) - _bytes(tensor, now)) <= left
                and cost <= costs[name][now]
            ]
            if offers:
                heapq.heappush(steps, min(offers))

        for name, own in costs.items():
            least = _bytes(self._file.tensors[name], types[name])
            types[name] = min(
                (t for t in own if _bytes(self._file.tensors[name], t) == least), key=own.__getitem__
            )
            offer(name)
        while steps:
            _, name, type, extra = heapq.heappop(steps)
            if extra <= left:
                types[name], left = type, left - extra
            offer(name)
        return types

    def _size_with(self, types: Mapping[str, str]) -> int:
        tensors = [replace(tensor, type=types[name]) for name, tensor in self._file.tensors.items()]
        return file_size(metadata_for(self._file, 0), tensors)


def _ladder(tensor: Tensor) -> tuple[str, ...]:
    return next(types for block, types in _LADDERS.items() if tensor.shape[-1] % block == 0)


def _bytes(tensor: Tensor, type: str) -> int:
    count = replace(tensor, type=type).nbytes
    return count + padding(count, DEFAULT_ALIGNMENT)
