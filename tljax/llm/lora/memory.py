"""Fits a run into the devices' memory before its first step, from what the compiler reports.

Two things can give. A step is split into micro-batches of fewer rows, which costs nothing while they stay
large. Or a batch's layers are computed again in the backward pass, which costs half as much work again.
"""

import math
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from tljax.llm import devices as hardware
from tljax.llm.files import ModelFile
from tljax.llm.lora.batches import Packing, Shape
from tljax.llm.lora.options import Options
from tljax.llm.lora.trainer import Trainer
from tljax.llm.model.config import Config, model_slots
from tljax.llm.model.forward import Model, fields_from, targets_of
from tljax.llm.model.mesh import FSDP, TENSOR, size_of
from tljax.ops.precision import precision_of
from tljax.quant import QTensor

# Vectors of the adapter's size that a device holds beside a program's own memory: the adapter and Adam's
# moments, the same of the step before, the untrained adapter, and the sum of gradients before and after.
_VECTORS = 9
# A CPU's memory is shared with other programs, so there layers are recomputed once they would keep more.
_MOST_KEPT_ON_CPU = 1 << 30
# With fewer tokens on a device, decoding the weights for each micro-batch costs as much as recomputing.
_FEWEST_TOKENS = 1024
_TRIALS = 4  # compiles in the search for a length that fits
_LENGTH_STEP = 16
_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"


def abstract_model(file: ModelFile, config: Config, activations: str) -> Model:
    """The model's shapes and types, without its weights."""
    weights = {
        name: QTensor.abstract(file.tensors[name].type, slot.shape)
        if slot.is_matrix
        else jax.ShapeDtypeStruct(slot.shape, np.float32)
        for name, slot in model_slots(config, file.tensors).items()
        if name in file.tensors
    }
    return Model(**fields_from(weights, config.layers), config=config, activations=activations)


class Planner:
    """`fit` settles `packing` and the trainer's `remat_above`. The run reuses what it compiles.

    Every figure is in bytes on one device, and is the same in all processes, so they all choose alike.
    """

    def __init__(self, trainer: Trainer, packing: Packing, options: Options, devices: Sequence[Any]) -> None:
        self.trainer, self.packing, self._options = trainer, packing, options
        self._devices, self._free = devices, hardware.free_memory(devices)
        self._weights = sum(map(_bytes_on_device, jax.tree.leaves(trainer.model)))
        self._state = _VECTORS * 4 * trainer.layout.size
        self._kept = self._kept_for_each_token()
        self._peak = 0.0
        self._too_large: tuple[Shape, bool, float] = ((), False, 0.0)  # the last program that did not fit
        if options.remat is not None:
            trainer.remat_above = 0 if options.remat else math.inf
        elif devices[0].platform == "cpu" or self._free == math.inf:
            trainer.remat_above = _MOST_KEPT_ON_CPU / self._kept

    @property
    def _room(self) -> float:
        """For a program's own memory."""
        return self._free - self._weights - self._state

    def fit(self, trained: Collection[int], evaluated: Collection[int]) -> bool:
        """Whether batches of these buckets can be made to fit."""
        while self._room > 0:
            if self._all_fit(trained, evaluated):
                return True
            if not self._shrink(*self._too_large):
                break
        return False

    def summary(self, trained: Collection[int]) -> str:
        line = f"memory: up to {_size(self._weights + self._state + self._peak)}"
        line += f" of {_size(self._free)}" * (self._free < math.inf)
        line += " on each device" * bool(self.trainer.model.mesh)
        if shapes := [self.packing.shape(bucket) for bucket in sorted(trained)]:
            rows, longest = min(shapes[-1][0], self.packing.size), shapes[-1][-1] - 1
            line += f", in micro-batches of {rows} x {longest:,} tokens at the longest"
            line += ", with `remat`" * any(map(self.trainer.remats, shapes))
        return line

    def _all_fit(self, trained: Collection[int], evaluated: Collection[int]) -> bool:
        trainer, self._peak = self.trainer, 0.0
        programs = [(self.packing.shape(bucket), True) for bucket in trained]
        programs += [(self.packing.shape(bucket), False) for bucket in evaluated]
        roomy: list[tuple[Shape, int]] = []
        for shape, differentiate in sorted(programs, key=lambda own: (own[1], math.prod(own[0]), own[0]))[
            ::-1
        ]:
            remat, tokens = trainer.remats(shape), trainer.tokens_on_device(shape)
            keeps = differentiate + (differentiate and not remat)
            # What is smaller in every way than a program that fits twice over is compiled when it is needed.
            if any(keeps <= k and shape[-1] <= s[-1] and math.prod(shape) <= math.prod(s) for s, k in roomy):
                continue
            is_hopeless = keeps == 2 and self._options.remat is None and self._kept * tokens > self._room
            scratch = self._kept * tokens if is_hopeless else self._scratch(shape, differentiate, remat)
            if scratch > self._room:
                self._too_large = shape, differentiate, scratch
                return False
            roomy += [(shape, keeps)] * (2 * scratch <= self._room)
            self._peak = max(self._peak, scratch)
        return True

    def _shrink(self, shape: Shape, differentiate: bool, scratch: float) -> bool:
        """Makes such a batch take less, if that can be done. Memory is about proportional to its tokens."""
        trainer, share = self.trainer, max(self._room, 0) / scratch if scratch < math.inf else 0.5
        rows, tokens = shape[0] // trainer.shards, trainer.tokens_on_device(shape)
        fewer = int(rows * share)
        may_remat = differentiate and self._options.remat is None and not trainer.remats(shape)
        if may_remat and tokens * fewer // rows < _FEWEST_TOKENS:
            trainer.remat_above = tokens * share
        elif rows > 1:
            self.packing = replace(self.packing, budget=max(fewer, 1) * (shape[-1] - 1))
        else:
            return False
        return True

    def _scratch(self, shape: Shape, differentiate: bool, remat: bool) -> float:
        try:
            found = self.trainer.program(shape, differentiate, remat).memory_analysis()
            parts = ("temp", "output", "generated_code")
            size = sum(getattr(found, f"{part}_size_in_bytes", 0) for part in parts)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            size = math.inf  # A TPU's compiler refuses a program that is too large.
        self._free = hardware.free_memory(self._devices)  # The compiler keeps some memory for itself.
        return max(hardware.from_all_processes(size))

    def _kept_for_each_token(self) -> float:
        """The matmul outputs that a gradient keeps without `remat`."""
        model = self.trainer.model
        used = model.config.experts.used if model.config.experts else 1
        shapes = [shape for name, shape in targets_of(model).items() if name.startswith("blk.")]
        outputs = sum(shape[-2] * (used if len(shape) == 3 else 1) for shape in shapes)
        return (2 if precision_of(model.activations).half else 4) * outputs / size_of(model.mesh, TENSOR)

    # When nothing fits

    def refusal(self) -> MemoryError:
        """After `fit` has failed: what is too large, and what would fit."""
        shape, differentiate, scratch = self._too_large
        needs = [f"{_size(self._weights)} for the weights", f"{_size(self._state)} for the adapter and Adam"]
        remedies = []
        if shape:
            what = f"one {'held-out ' * (not differentiate)}{'pair' if len(shape) == 3 else 'example'}"
            amount = _size(scratch) if scratch < math.inf else "more than the rest"
            needs.append(f"{amount} for {what} of {shape[-1] - 1:,} tokens")
            if (
                differentiate
                and self._options.remat is False
                and self._scratch(shape, True, True) <= self._room
            ):
                remedies.append("`remat`, which is turned off")
            if length := self._longest_that_fits(shape, scratch):
                remedies.append(f"a `max_length` of {length}")
        excess = scratch - self._room
        if excess < self._state and (rank := int(self._options.rank * (1 - excess / self._state))):
            remedies.append(f"a `rank` of {rank}" + " or less, or fewer `targets`" * (not shape))
        if self._devices[0].platform == "gpu" and excess < self._free / 4 and _FRACTION not in os.environ:
            remedies.append(f"{_FRACTION}=0.95, since JAX takes only 75% of a card")
        mesh = self.trainer.model.mesh
        if excess < self._weights:
            parts = size_of(mesh, FSDP) * size_of(mesh, TENSOR)
            count = math.ceil(parts * self._weights / (self._weights - excess))
            remedies.append(f"the weights split over about {count} such devices, with `mesh` fsdp={count}")
        where = f"each device of the {hardware.described(mesh, ())}" if mesh else "the device"
        # Only a step that was compiled shows that a remedy is enough.
        advice = f"it {'would fit with' if shape else 'needs at least'} {', or '.join(remedies)}"
        return MemoryError(
            f"the run does not fit the {_size(self._free)} that are free on {where}, since it takes "
            f"{', '.join(needs[:-1])} and {needs[-1]}: {advice if remedies else 'train a smaller model'}"
        )

    def _longest_that_fits(self, shape: Shape, scratch: float) -> int | None:
        """Follows the line through the last two lengths that were compiled, which starts at the origin."""
        last, length = (0, 0.0), shape[-1] - 1
        for _ in range(_TRIALS):
            slope = (scratch - last[1]) / (length - last[0])
            guess = length - (scratch - self._room) / slope if 0 < slope < math.inf else length / 2
            last, length = (length, scratch), int(0.95 * guess) // _LENGTH_STEP * _LENGTH_STEP
            if (length := max(length, _LENGTH_STEP)) >= last[0]:
                break
            scratch = self._scratch((*shape[:-1], length + 1), True, self._options.remat is not False)
            if scratch <= self._room:
                return length
        return None


def _bytes_on_device(leaf: Any) -> int:
    shape = leaf.sharding.shard_shape(leaf.shape) if leaf.sharding else leaf.shape
    return int(math.prod(shape) * leaf.dtype.itemsize)


def _size(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"
