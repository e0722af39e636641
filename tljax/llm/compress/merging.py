"""One GGUF file from a model and its adapters."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tljax.llm.comparison import Comparison
from tljax.llm.compress.calibration.run import TOKENS, calibrating, requested
from tljax.llm.compress.mixes import file_type_of, find_mix, tensor_types, when_calibrated
from tljax.llm.compress.survival import ENOUGH, Survival, smallest_type, summed, update_rows
from tljax.llm.compress.writing import is_part_of, refuse_inputs, write_model
from tljax.llm.data.fields import Columns
from tljax.llm.data.sources import Source
from tljax.llm.files import ModelFile, Tensor, open_model
from tljax.llm.files.adapter import read_adapter
from tljax.llm.files.disk import check_downloaded, check_writable
from tljax.llm.files.peft import check_finite
from tljax.llm.files.reader import MAGIC
from tljax.llm.files.values import decoded, naming, row_blocks, stored_rows
from tljax.llm.model.config import Config
from tljax.llm.model.low_rank import Adapter, LowRank, check_adapter, targets_among
from tljax.quant.formats import FORMATS
from tljax.quant.quantizer import WRITABLE, encode

AdapterSource = Adapter | str | os.PathLike[str]


class Merged(NamedTuple):
    survived: float  # the share of the update that the file holds, from 0 to 1
    types: dict[str, str]  # of the updated tensors
    comparison: Comparison | None  # after calibrating, beside the model with its adapter on tokens not fitted


def merge(
    source: str | os.PathLike[str],
    adapter: AdapterSource | Sequence[AdapterSource],
    out: str | os.PathLike[str],
    type: str | None = None,
    progress: bool = False,
    *,
    calibrate: bool | Source = False,
    calibration_tokens: int = TOKENS,
    columns: Columns | None = None,
    encoding: str | None = None,
) -> Merged:
    """Write the model `source`, quantized or not, with an adapter added to its weights, as a GGUF file.

    `adapter` is a dict of `LowRank`, a GGUF file, a PEFT folder, or a list of those. By default each updated
    tensor gets the smallest type, from its own upwards, that keeps the update, and the others are copied. A
    `type` such as "Q4_K_M" sets the whole mix instead, with a warning if that rounds the update away. One
    tensor is in memory at a time, and `out` appears only when it is whole.

    `calibrate` fits the weights to the tuned model's outputs, as in `quantize_file`, which keeps the training
    at the base's own types. The training data suits it best.
    """
    request = requested(calibrate, calibration_tokens, columns, encoding)
    is_plain = request is None
    mix, out = None if type is None else find_mix(type), Path(out).expanduser()
    file = open_model(source)
    if is_part_of(out, file.path):
        raise ValueError(f"{out} is part of the model being merged: choose another name for the output")
    if out.is_file() and check_downloaded(out)[: len(MAGIC)] not in (MAGIC, b""):
        raise ValueError(f"{out} exists and is not a GGUF file: choose another name for the output")
    refuse_inputs(out, calibrate)
    check_writable(out)
    config = Config.from_file(file)
    adapters = [adapter] if isinstance(adapter, Mapping | str | os.PathLike) else adapter
    updates = _updates_by_tensor(file, config, adapters, out)
    if mix:
        types = tensor_types(mix if is_plain else when_calibrated(mix), file, config)
    else:
        types = {name: tensor.type for name, tensor in file.tensors.items()}
        for name, own in updates.items():
            if is_plain or types[name] not in WRITABLE:
                with naming(name):
                    types[name] = smallest_type(file.tensors[name], own)
    file_type, survival, comparison = mix.file_type if mix else file_type_of(file, types), Survival(), None
    if request is None:
        tensors = [
            _merged(t, updates.get(name, ()), types[name], survival) for name, t in file.tensors.items()
        ]
        write_model(out, file, file_type, tensors, "merging" * progress)
    else:
        exact = {name: _merged(file.tensors[name], own, "F32", Survival()) for name, own in updates.items()}
        tuned = replace(file, tensors=file.tensors | exact)
        copied = [name for name, t in file.tensors.items() if types[name] == t.type and name not in updates]
        with calibrating(tuned, config, request, out, progress) as calibration:
            write_model(out, file, file_type, calibration.fit(types, copied))
            comparison, (wanted, stored, base) = calibration.check(open_model(out), file)
        # The weights are free to differ where no token can tell, so the update is measured in its effect.
        survival.add(wanted - base, stored - base)
    if survival.share < ENOUGH:
        advice = "leave out `type`, add `calibrate`" if is_plain else "give a finer `type`"
        warnings.warn(
            f"only {survival.share:.0%} of the update survived rounding to {type or 'its own types'}, "
            f"so {out} may have lost the training: {advice}, or merge into the unquantized model",
            stacklevel=2,
        )
    return Merged(survival.share, {name: types[name] for name in updates}, comparison)


def _merged(tensor: Tensor, updates: Sequence[LowRank], type: str, survival: Survival) -> Tensor:
    """`tensor` with its updates, in `type`. The work is done when it is read, and noted in `survival`."""

    def read() -> np.ndarray:
        old = stored_rows(tensor)
        new = np.empty((*old.shape[:2], FORMATS[type].row_bytes(tensor.shape[-1])), np.uint8)
        for matrix, rows in row_blocks(tensor):
            weights, update = decoded(old[matrix, rows], tensor.type), update_rows(updates, matrix, rows)
            with naming(tensor.name):
                new[matrix, rows] = encode(summed(weights, update, tensor.type, type), type)
            if updates:
                survival.add(update, decoded(new[matrix, rows], type) - weights)
        return new.ravel()

    return replace(tensor, type=type, read=read) if updates or type != tensor.type else tensor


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
