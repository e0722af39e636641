"""The matrices are fitted in the order that they run, so that each makes up for the errors before it."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from tljax.llm.compress.calibration.journal import Journal
from tljax.llm.compress.calibration.layer import Layer
from tljax.llm.compress.calibration.layerwise import Flow, Layerwise
from tljax.llm.compress.calibration.objective import Evidence, fit
from tljax.llm.compress.calibration.record import Record
from tljax.llm.compress.writing import converted
from tljax.llm.files import Tensor
from tljax.llm.files.values import matrices_of, naming
from tljax.llm.model.forward import final_norm
from tljax.ops.precision import fastest_activations
from tljax.quant import QTensor
from tljax.quant.quantizer import threads

BYTES = "bytes"  # the one array in a matrix's entry
_PLACE = "place"
# Up to this many inputs, each thread takes whole experts. It then holds a few Hessians of its own.
_SMALL_EXPERT = 4096
_EMBEDDING = "token_embd.weight"
# A tied head is the embedding too, where every direction of error counts alike.
_TIED_DAMPING = 0.1


def fit_in_order(
    run: Layerwise, types: Mapping[str, str], journal: Journal, advance: Callable[[float], object]
) -> None:
    """Enter the bytes of the matrices that `types` names in the journal, if the tokens pass through them.

    It goes on after the last layer that the journal has.
    """
    is_tied = run.model.head is None
    if (last := _EMBEDDING if is_tied else "output.weight") in journal:
        advance(run.config.layers)
        return
    rounded = run.with_activations(fastest_activations())
    if not is_tied and _EMBEDDING in types:
        table = converted(run.file.tensors[_EMBEDDING], types[_EMBEDDING])
        data = journal.once(_EMBEDDING, lambda: {BYTES: table.read()})[BYTES]
        rounded.model = replace(run.model, embedding=QTensor.from_bytes(data, table.type, table.shape))
    start, original, flows = 0, run.embedded(), rounded.embedded()
    if _PLACE in journal:
        start, original, flows = _resumed(journal[_PLACE], len(flows), run.config.layers)
        advance(start)
    for index in range(start, run.config.layers):
        layer = Layer(run, rounded, index, original, flows)
        for stage in layer.stages:
            names = [f"blk.{index}.{stem}.weight" for stem in stage]
            if tensors := [run.file.tensors[name] for name in names if name in types]:
                for tensor in _fitted(tensors, types, layer.evidence(stage[0]), layer.couplings):
                    layer.use(tensor)
                    journal[tensor.name] = {BYTES: tensor.read()}
        layer.finish()
        del layer
        journal[_PLACE] = _place(index + 1, original + flows)
        advance(1)
    if last in types:
        x0 = None if is_tied else _head_inputs(run, original)
        evidence = Evidence(_head_inputs(run, flows), run.real.astype(np.float32), x0)
        (head,) = _fitted([run.file.tensors[last]], types, lambda _: evidence, {}, _TIED_DAMPING * is_tied)
        journal[last] = {BYTES: head.read()}


def _head_inputs(run: Layerwise, flows: list[Flow]) -> np.ndarray:
    record = Record(run.batches)
    for batch, flow in enumerate(flows):
        record[batch] = final_norm(run.model, flow.x)
    return record.rows


def _place(layer: int, flows: list[Flow]) -> dict[str, np.ndarray]:
    """Both models' batches before a layer, with any keys and values that later ones read."""
    arrays = {"layer": np.array(layer)}
    for batch, flow in enumerate(flows):
        arrays[f"{batch}"] = np.asarray(flow.x)
        arrays |= {f"{batch}.{i}": np.stack(own) for i, own in enumerate(flow.states) if own is not None}
    return arrays


def _resumed(
    arrays: Mapping[str, np.ndarray], batches: int, layers: int
) -> tuple[int, list[Flow], list[Flow]]:
    def flow(batch: int) -> Flow:
        states = [arrays.get(f"{batch}.{i}") for i in range(layers)]
        return Flow(jnp.asarray(arrays[f"{batch}"]), [own if own is None else tuple(own) for own in states])

    flows = list(map(flow, range(2 * batches)))
    return int(arrays["layer"]), flows[:batches], flows[batches:]


def _fitted(
    tensors: list[Tensor],
    types: Mapping[str, str],
    evidence: Callable[[int], Evidence],
    couplings: Mapping[str, np.ndarray],
    least_damping: float = 0.0,
) -> list[Tensor]:
    wanted = [types[tensor.name] for tensor in tensors]
    coupled = [couplings.get(tensor.name) for tensor in tensors]
    with naming(" or ".join(tensor.name for tensor in tensors)):
        stacks = enumerate(zip(*map(matrices_of, tensors), strict=True))
        step, parts = 2 * threads.count() if tensors[0].shape[-1] <= _SMALL_EXPERT else 1, []
        while some := list(itertools.islice(stacks, step)):
            parts += threads.each(
                lambda own: fit(own[1], wanted, evidence(own[0]), least_damping, coupled), some
            )
    return [
        replace(tensor, type=type, read=np.stack(own).ravel)
        for tensor, type, own in zip(tensors, wanted, zip(*parts, strict=True), strict=True)
    ]
