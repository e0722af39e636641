"""One GGUF file from a model and its adapters."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tljax.llm.compress.mixes import MIXES, find_mix, tensor_types
from tljax.llm.compress.survival import ENOUGH, Survival, smallest_type, summed, update_rows
from tljax.llm.compress.writing import is_part_of, metadata_for, progress_bar
from tljax.llm.files import ModelFile, Tensor, open_model, write_gguf
from tljax.llm.files.adapter import read_adapter
from tljax.llm.files.disk import check_downloaded
from tljax.llm.files.header import MAGIC
from tljax.llm.files.peft import check_finite
from tljax.llm.files.values import decoded, row_blocks, stored_rows
from tljax.llm.model.config import Config
from tljax.llm.model.low_rank import Adapter, LowRank, check_adapter, targets_among
from tljax.quant.formats import FORMATS
from tljax.quant.quantizer import encode

AdapterSource = Adapter | str | os.PathLike[str]
# From a tensor as it will be written, the index of a matrix in it (an expert's) and some of that matrix's
# rows, to their bytes. A quantizer that uses calibration data plugs in here.
Encoder = Callable[[Tensor, int, np.ndarray], np.ndarray]
_UNKNOWN_FILE_TYPE = 1024  # llama.cpp's "guessed"


class Merged(NamedTuple):
    survived: float  # the share of the update that the file holds, from 0 to 1
    types: dict[str, str]  # of the updated tensors


def merge(
    source: str | os.PathLike[str],
    adapter: AdapterSource | Sequence[AdapterSource],
    out: str | os.PathLike[str],
    type: str | None = None,
    progress: bool = False,
) -> Merged:
    """Write the model `source`, quantized or not, with an adapter added to its weights, as a GGUF file.

    `adapter` is a dict of `LowRank`, a GGUF file, a PEFT folder, or a list of those. By default each updated
    tensor gets the smallest type, from its own upwards, that keeps the update, and the others are copied. A
    `type` such as "Q4_K_M" sets the whole mix instead, with a warning if that rounds the update away. One
    tensor is in memory at a time, and `out` appears only when it is whole.
    """
    mix, out = None if type is None else find_mix(type), Path(out).expanduser()
    file = open_model(source)
    if is_part_of(out, file.path):
        raise ValueError(f"{out} is part of the model being merged: choose another name for the output")
    if out.is_file() and check_downloaded(out)[: len(MAGIC)] not in (MAGIC, b""):
        raise ValueError(f"{out} exists and is not a GGUF file: choose another name for the output")
    config = Config.from_file(file)
    adapters = [adapter] if isinstance(adapter, Mapping | str | os.PathLike) else adapter
    updates = _updates_by_tensor(file, config, adapters, out)
    if mix:
        types = tensor_types(mix, file, config)
    else:
        types = {name: tensor.type for name, tensor in file.tensors.items()}
        for name, own in updates.items():
            with _naming(name):
                types[name] = smallest_type(file.tensors[name], own)
    metadata = metadata_for(file, mix.file_type if mix else _file_type(file, types))
    survival = Survival()
    with progress_bar("merging", file, progress) as advance:
        tensors = [
            merged_tensor(tensor, updates.get(name, ()), types[name], _round_to_nearest, survival, advance)
            for name, tensor in file.tensors.items()
        ]
        write_gguf(out, metadata, tensors)
    if survival.share < ENOUGH:
        warnings.warn(
            f"only {survival.share:.0%} of the update survived rounding to {type}, so {out} may have lost "
            "the training: leave out `type`, or merge into the unquantized model",
            stacklevel=2,
        )
    return Merged(survival.share, {name: types[name] for name in updates})


def merged_tensor(
    tensor: Tensor,
    updates: Sequence[LowRank],
    type: str,
    encoder: Encoder,
    survival: Survival,
    advance: Callable[[int], object],
) -> Tensor:
    """`tensor` with its updates, in `type`. The work is done when it is read, and noted in `survival`."""

    def read() -> np.ndarray:
        stored = stored_rows(tensor)
        if updates or type != tensor.type:
            old, stored = (
                stored,
                np.empty((*stored.shape[:2], FORMATS[type].row_bytes(tensor.shape[-1])), np.uint8),
            )
            for matrix, rows in row_blocks(tensor):
                weights, update = decoded(old[matrix, rows], tensor.type), update_rows(updates, matrix, rows)
                with _naming(tensor.name):
                    stored[matrix, rows] = encoder(result, matrix, summed(weights, update, tensor.type, type))
                if updates:
                    survival.add(update, decoded(stored[matrix, rows], type) - weights)
        advance(tensor.nbytes)
        return stored.ravel()

    result = replace(tensor, type=type, read=read)
    return result


def _round_to_nearest(tensor: Tensor, matrix: int, rows: np.ndarray) -> np.ndarray:
    return encode(rows, tensor.type)


def _updates_by_tensor(
    file: ModelFile, config: Config, adapters: Sequence[AdapterSource], out: Path
) -> dict[str, list[LowRank]]:
    targets = targets_among(config, file.tensors)
    found: dict[str, list[LowRank]] = {}
    if not adapters or not all(adapters):
        raise ValueError("the adapter is empty, so there is nothing to merge")
    for adapter in adapters:
        if not isinstance(adapter, Mapping):
            path, adapter = Path(adapter).expanduser(), read_adapter(adapter, config, targets)
            if is_part_of(out, path):
                raise ValueError(f"{out} is the adapter being merged: choose another name for the output")
        check_adapter(adapter, targets)
        check_finite(adapter)
        for name, update in adapter.items():
            a, b = np.asarray(update.a, np.float32), np.asarray(update.b, np.float32)
            if update.scale and a.any() and b.any():
                a, b = (b.T, a.T) if name == "token_embd" else (a, b)  # The table has a row for each input.
                found.setdefault(f"{name}.weight", []).append(replace(update, a=a, b=b))  # type: ignore[arg-type]
    return found


def _file_type(file: ModelFile, types: Mapping[str, str]) -> int:
    """The model's own if no type changes, and otherwise that of the mix named after the commonest."""
    if "general.file_type" in file.metadata and all(
        types[name] == t.type for name, t in file.tensors.items()
    ):
        return file.setting("general.file_type", int)
    sizes: Counter[str] = Counter()
    for name, tensor in file.tensors.items():
        sizes[types[name]] += int(np.prod(tensor.shape))
    commonest = sizes.most_common(1)[0][0]
    named = [mix.file_type for mix in MIXES.values() if mix.usual == commonest]
    # No mix is named after a type that tljax only reads.
    return named[0] if named else file.setting("general.file_type", int, _UNKNOWN_FILE_TYPE)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"tensor {name}: {error}") from error
