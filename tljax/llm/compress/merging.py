"""One GGUF file from a model and its adapters, in types that keep the update."""

import os
import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tljax.llm.compress import mixes
from tljax.llm.compress.calibration.run import calibrating, requested
from tljax.llm.compress.quantize import warn_of_yarn_betas
from tljax.llm.compress.writing import write_model
from tljax.llm.data.fields import Columns
from tljax.llm.data.sources import Source
from tljax.llm.evaluation import Comparison
from tljax.llm.files import ModelFile, Tensor, open_model
from tljax.llm.files.adapter import read_adapter
from tljax.llm.files.loading import read_config
from tljax.llm.files.model_file import FLOAT_DTYPES, REPOSITORY
from tljax.llm.files.outputs import check_output
from tljax.llm.files.peft import EMBEDDING, PeftFolder, check_finite, peft_folder
from tljax.llm.files.values import (
    SAMPLED_WEIGHTS,
    bits,
    decoded,
    naming,
    row_blocks,
    stored_rows,
    usual_error,
)
from tljax.llm.model.adapter import Adapter, check_adapter
from tljax.llm.model.config import Config, model_slots, targets_among
from tljax.quant.formats import FORMATS
from tljax.quant.quantizer import WRITABLE, encode

AdapterSource = Adapter | str | os.PathLike[str]

_ENOUGH = 0.9  # of the update
# New error does no harm at this share of the error that the weights have already, or of the weights.
_HARMLESS_BESIDE_ERROR, _HARMLESS_BESIDE_WEIGHTS = 0.4, 0.01
# The types that are fine enough to bear noise: the weights that share a scale, and the largest code.
_DITHERED = {"Q6_K": (16, 32), "Q8_0": (32, 127)}
_FINER_TYPES = ("Q4_K", "Q5_K", "Q6_K", "Q8_0", "F16", "F32")
# llama.cpp cannot adapt these as it runs, but PEFT's "all-linear" trains them.
_ONLY_MERGED = ("per_layer_model_proj.weight", "ffn_gate_inp_shexp.weight")


class Merged(NamedTuple):
    """What `merge` wrote.

    Attributes:
        survived: the share of the update that the file holds, from 0 to 1.
        types: the type of each tensor that changed.
        comparison: after calibrating, the file beside the model with its adapter, on tokens not fitted.
    """

    survived: float
    types: dict[str, str]
    comparison: Comparison | None


class _Update(NamedTuple):
    """One adapter's change `b @ a` to a tensor, with the scale in `b`. Both have an axis for experts."""

    a: np.ndarray
    b: np.ndarray
    magnitude: (
        np.ndarray | None
    )  # DoRA's norm for each row [n, 1], or for each column of the embedding [1, k]


def merge(
    source: str | os.PathLike[str],
    adapter: AdapterSource | Sequence[AdapterSource],
    out: str | os.PathLike[str],
    type: str | None = None,
    progress: bool = False,
    *,
    calibrate: bool | Source = False,
    calibration_tokens: int | None = None,
    columns: Columns | None = None,
    encoding: str | None = None,
) -> Merged:
    """Write the model `source`, quantized or not, with an adapter added to its weights, as a GGUF file.

    `adapter` is a dict of `LowRank`, a GGUF file, a PEFT folder, or a list of those. By default each updated
    tensor gets the smallest type, from its own upwards, that keeps the update, and the others are copied. A
    `type` such as "Q4_K_M" sets the whole mix instead, with a warning if that rounds the update away. One
    tensor is in memory at a time, and `out` appears only when it is whole.

    All that a PEFT folder changes is applied: DoRA, `modules_to_save`, trained biases and tokens, and a saved
    embedding, with the folder's tokenizer if that has new tokens.

    `calibrate` fits the weights to the tuned model's outputs, as in `quantize_file`, which keeps the training
    at the base's own types. The training data suits it best.
    """
    mix, out = None if type is None else mixes.find_mix(type), Path(out).expanduser()
    request = requested(calibrate, calibration_tokens, columns, encoding, bool(mix and mix.needs_data))
    is_plain = request is None
    adapters = [adapter] if isinstance(adapter, Mapping | str | os.PathLike) else adapter
    if not adapters or not all(adapters):
        raise ValueError("the adapter is empty, so there is nothing to merge")
    base = open_model(source)
    check_output(out, "model", [base.path, calibrate, *adapters])
    opened = [_opened(own) for own in adapters]
    file = _with_replacements(base, [own for own in opened if isinstance(own, PeftFolder)])
    config = read_config(file)
    warn_of_yarn_betas(file, out)
    updates = _updates_by_tensor(file, config, opened)
    changed = [name for name, t in file.tensors.items() if name in updates or t is not base.tensors.get(name)]

    if mix:
        types = mixes.tensor_types(mix if is_plain else mixes.when_calibrated(mix), file, config)
        types |= {name: kept for name, kept in mixes.kept_types(file).items() if name not in changed}
    else:
        types = {name: tensor.type for name, tensor in file.tensors.items()}
        for name in changed:
            old_type = base.tensors.get(name, base.tensors[EMBEDDING]).type
            with naming(name):
                types[name] = _default_type(file.tensors[name], updates.get(name, []), old_type, is_plain)
    file_type = mix.file_type if mix else mixes.file_type_of(file, types)

    survival, comparison = _Survival(), None
    if request is None:
        tensors = [
            _merged(t, updates.get(name, []), types[name], survival) for name, t in file.tensors.items()
        ]
        write_model(out, file, file_type, tensors, "merging" * progress)
    else:
        exact = {name: _merged(file.tensors[name], own, "F32", _Survival()) for name, own in updates.items()}
        tuned = replace(file, tensors=file.tensors | exact)
        copied = [name for name, t in file.tensors.items() if types[name] == t.type and name not in changed]
        # The base cannot read tokens that the adapter added.
        before = base if read_config(base).vocab_size == config.vocab_size else file
        request = request.to_fit(file, mixes.size_in(file, types))
        with calibrating(tuned, config, request, out, progress) as calibration:
            write_model(out, file, file_type, calibration.fit(types, copied))
            comparison, (wanted, stored, untuned) = calibration.check(open_model(out), before)
        # The weights are free to differ where no token can tell, so the update is measured in its effect.
        survival.add(wanted - untuned, stored - untuned)
    if survival.share < _ENOUGH:
        advice = "leave out `type`, add `calibrate`" if is_plain else "give a finer `type`"
        warnings.warn(
            f"only {survival.share:.0%} of the update survived rounding to {type or 'its own types'}, "
            f"so {out} may have lost the training: {advice}, or merge into the unquantized model",
            stacklevel=2,
        )
    return Merged(survival.share, {name: types[name] for name in changed}, comparison)


def _opened(adapter: AdapterSource) -> AdapterSource | PeftFolder:
    folder = None if isinstance(adapter, Mapping) else peft_folder(Path(adapter).expanduser())
    return PeftFolder(folder) if folder else adapter


def _with_replacements(base: ModelFile, folders: Sequence[PeftFolder]) -> ModelFile:
    """`base` with the whole tensors that PEFT saved. The low-rank updates are then added to those."""
    metadata, config = base.metadata | {REPOSITORY: ""}, read_config(base)
    found: dict[str, Tensor] = {}
    for folder in folders:
        for name, tensor in folder.replacements(base, config).items():
            if name in found and not np.array_equal(found[name].read(), tensor.read()):
                raise ValueError(f"two of the adapters each replace {name}, so they cannot add up")
            found[name] = tensor
            if name == EMBEDDING:
                metadata |= folder.tokenizer(base, tensor.shape[0])
    return ModelFile(base.path, metadata, base.tensors | found)


def _updates_by_tensor(
    file: ModelFile, config: Config, adapters: Sequence[AdapterSource | PeftFolder]
) -> dict[str, list[_Update]]:
    targets = targets_among(config, file.tensors)
    slots = model_slots(config, file.tensors)
    targets |= {
        name.removesuffix(".weight"): (1, *tensor.shape)[-2:]
        for name, tensor in file.tensors.items()
        if name.endswith(_ONLY_MERGED)
    }
    targets |= {
        name.removesuffix(".weight"): slot.shape
        for name, slot in slots.items()
        if slot.is_matrix and not slot.adaptable and name in file.tensors
    }
    found: dict[str, list[_Update]] = {}
    for adapter in adapters:
        magnitudes: dict[str, np.ndarray] = {}
        if isinstance(adapter, PeftFolder):
            adapter, magnitudes = adapter.updates(config, targets)
        elif not isinstance(adapter, Mapping):
            adapter = read_adapter(adapter, config, targets, file.tensors)
        check_adapter(adapter, targets)
        check_finite(adapter)
        for name, update in adapter.items():
            a, b = (np.asarray(x, np.float32).reshape(-1, *x.shape[-2:]) for x in (update.a, update.b))
            magnitude = magnitudes.get(name)
            if name == "token_embd":  # The table has a row for each input.
                a, b, magnitude = b.mT, a.mT, None if magnitude is None else magnitude.T
            if magnitude is not None or (update.scale and a.any() and b.any()):
                own = _Update(a, b * np.float32(update.scale), magnitude)
                found.setdefault(f"{name}.weight", []).append(own)
    return found


class _Change:
    """A tensor's weights and the sum of their updates, some rows at a time."""

    def __init__(self, tensor: Tensor, updates: Sequence[_Update]) -> None:
        self._tensor, self._updates, self.stored = tensor, updates, stored_rows(tensor)
        self._gains = [self._gain(update) for update in updates]

    def rows(self, matrix: int, rows: slice | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights = decoded(self.stored[matrix, rows], self._tensor.type)
        total = np.zeros_like(weights)
        for (a, b, _), gain in zip(self._updates, self._gains, strict=True):
            product = b[matrix, rows] @ a[matrix]
            total += product if gain is None else gain[rows] * (weights + product) - weights
        return weights, total

    def _gain(self, update: _Update) -> np.ndarray | None:
        """DoRA scales the updated weights so that their norms are its magnitudes."""
        if update.magnitude is None:
            return None
        squares = np.zeros(update.magnitude.shape)
        for _, rows in row_blocks(self._tensor):
            values = decoded(self.stored[0, rows], self._tensor.type) + update.b[0, rows] @ update.a[0]
            if self._tensor.name == EMBEDDING:
                squares += np.square(values).sum(0, float)
            else:
                squares[rows, 0] = np.square(values).sum(1, float)
        gain = np.ones(squares.shape, np.float32)
        np.divide(update.magnitude, np.sqrt(squares), out=gain, where=update.magnitude * squares != 0)
        return np.broadcast_to(gain, (self.stored.shape[1], self._tensor.shape[-1]))


@dataclass
class _Survival:
    """Sums over weights, by which the change that was stored is compared with the update."""

    update: float = 0.0  # its squares
    along: float = 0.0  # its products with the stored change

    def add(self, update: np.ndarray, stored_change: np.ndarray) -> None:
        self.update += _dot(update, update)
        self.along += _dot(update, stored_change)

    @property
    def share(self) -> float:
        """The stored change's component along the update. Rounding back to the old codes gives 0."""
        return min(max(self.along / self.update, 0.0), 1.0) if self.update else 1.0


def _merged(tensor: Tensor, updates: Sequence[_Update], type: str, survival: _Survival) -> Tensor:
    """`tensor` with its updates, in `type`. The work is done when it is read, and noted in `survival`."""

    def read() -> np.ndarray:
        change = _Change(tensor, updates)
        new = np.empty((*change.stored.shape[:2], FORMATS[type].row_bytes(tensor.shape[-1])), np.uint8)
        for block in row_blocks(tensor):
            weights, update = change.rows(*block)
            with naming(tensor.name):
                new[block] = _rounded(weights, update, tensor.type, type)
            if updates:
                survival.add(update, decoded(new[block], type) - weights)
        return new.ravel()

    # Floats pass through too, which finds NaN in a tensor that an adapter saved.
    is_kept = not updates and type == tensor.type and type not in FLOAT_DTYPES
    return tensor if is_kept else replace(tensor, type=type, read=read)


def _rounded(weights: np.ndarray, update: np.ndarray, source: str, type: str) -> np.ndarray:
    """The bytes of the sum in `type`, for weights that were stored in the type `source`.

    Quantized weights lie on a grid, to which rounding pulls a small update back. Noise of half a step either
    way (dither) makes each weight round up as often as its update asks, so the update is kept on average.
    """
    values = weights + update
    if type in _DITHERED and source not in FLOAT_DTYPES and update.any():
        group, top = _DITHERED[type]
        steps = np.abs(values).reshape(len(values), -1, group).max(-1).repeat(group, -1) / top
        noise = np.random.default_rng(zlib.crc32(update[0].tobytes())).random(values.shape, np.float32) - 0.5
        values += np.where(update != 0, noise * steps, 0)
    return encode(values, type)


def _default_type(tensor: Tensor, updates: Sequence[_Update], old_type: str, is_plain: bool) -> str:
    """For a tensor that changes, and that has `old_type` in the base."""
    if not mixes.is_quantizable(tensor):
        return "F32"
    if not is_plain and old_type in WRITABLE:
        return old_type
    if tensor.type in FLOAT_DTYPES and old_type not in FLOAT_DTYPES:
        return mixes.fitting_type("Q8_0", tensor)  # Saved floats have no old codes to fall back to.
    return _smallest_type(tensor, updates) if updates else tensor.type


def _smallest_type(tensor: Tensor, updates: Sequence[_Update]) -> str:
    """The tensor's own type or a finer one: the first that keeps the update, and does not bury it in error.

    The file's header names every type before any weight is written, so this goes by a sample of rows.
    """
    change, k = _Change(tensor, updates), tensor.shape[-1]
    # An embedding or a stack of experts may be updated in only a few places.
    places = np.argwhere(sum(np.abs(own.b).sum(-1) + (own.magnitude is not None) for own in updates))
    places = places[:: max(len(places) * k // SAMPLED_WEIGHTS, 1)]
    samples = [change.rows(matrix, places[places[:, 0] == matrix, 1]) for matrix in np.unique(places[:, 0])]
    weights, update = map(np.concatenate, zip(*samples, strict=True))
    harmless = max(_HARMLESS_BESIDE_ERROR * usual_error(tensor.type), _HARMLESS_BESIDE_WEIGHTS)
    most_error = max(_dot(update, update), harmless**2 * _dot(weights, weights))
    fitting = (name for name in _FINER_TYPES if k % FORMATS[name].block_size == 0)
    own = [tensor.type] if tensor.type in WRITABLE else []
    *trials, last = dict.fromkeys([*own, *(name for name in fitting if bits(name) >= bits(tensor.type))])
    for type in trials:
        stored = decoded(_rounded(weights, update, tensor.type, type), type) - weights
        survival = _Survival()
        survival.add(update, stored)
        if survival.share >= _ENOUGH and _dot(stored - update, stored - update) <= most_error:
            return type
    return last


def _dot(x: np.ndarray, y: np.ndarray) -> float:
    return float(np.einsum("ij,ij", x, y, dtype=np.float64))
