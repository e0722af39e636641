"""The matrices are fitted in the order that they run, so that each makes up for the errors before it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np
from jax import Array

from tljax import ops
from tljax.llm.compress.calibration.gradients import Survey
from tljax.llm.compress.calibration.layerwise import Flow, Layerwise, by_token, hook
from tljax.llm.compress.calibration.objective import Evidence, fit, tempered
from tljax.llm.compress.writing import converted
from tljax.llm.files import Tensor
from tljax.llm.files.values import matrices_of, naming
from tljax.llm.model.hooks import Hooks
from tljax.quant import QTensor
from tljax.quant.matmul import fastest_activations

# The maps whose outputs are added to the residual stream, and the site of what was added before them.
_WRITERS = {"attn_output": None, "ssm_out": None, "ffn_down": "attn_out"}
_EMBEDDING = "token_embd.weight"


def fitted_tensors(
    run: Layerwise,
    types: Mapping[str, str],
    survey: Survey,
    advance: Callable[[float], object],
) -> Iterator[tuple[str, np.ndarray]]:
    """The bytes of the matrices that `types` names, if the tokens pass through them."""
    rounded = run.with_activations(fastest_activations())
    if _EMBEDDING in types:
        table = _embedding(run, types[_EMBEDDING], survey)
        rounded.model = replace(
            run.model, embedding=QTensor.from_bytes(table, types[_EMBEDDING], run.model.embedding.shape)
        )
        yield _EMBEDDING, table
    original, flows = run.embedded(), rounded.embedded()
    for index in range(run.config.layers):
        layer = _Layer(run, rounded, index, original, flows)
        for stage in layer.stages:
            names = {stem: f"blk.{index}.{stem}.weight" for stem in stage}
            if wanted := [stem for stem in stage if names[stem] in types]:
                seen = layer.inputs_of(wanted)
                for stem in wanted:
                    tensor, type = run.file.tensors[names[stem]], types[names[stem]]
                    data = _fit_tensor(
                        tensor, type, layer.evidence(stem, seen, tempered(survey.by_token[tensor.name]))
                    )
                    layer.use(replace(tensor, type=type, read=data.ravel))
                    yield tensor.name, data
                del seen
        original, flows = layer.finish()
        del layer
        advance(1)
    if (name := "output.weight") in types:
        x0, x = (
            by_token(ops.rms_norm(flow.x, run.model.norm, run.config.norm_eps) for flow in own)
            for own in (original, flows)
        )
        evidence = Evidence(x, survey.by_token[name], x0)
        yield name, _fit_tensor(run.file.tensors[name], types[name], lambda _: evidence)


def _embedding(run: Layerwise, type: str, survey: Survey) -> np.ndarray:
    """Every direction of its error counts alike, unless it is the head too. Gradients weigh both roles."""
    tensor, head, embedding = run.file.tensors[_EMBEDDING], survey.head, survey.embedding
    if run.model.head is not None:
        return converted(tensor, type).read()
    assert head and embedding and head.x is not None
    as_head = head.by_row.sum() * np.square(head.x[run.real]).mean() * run.config.width
    evidence = Evidence(head.x, head.by_token)
    return _fit_tensor(tensor, type, lambda _: evidence, embedding.by_row.sum() / max(as_head, 1e-30))


class _Layer:
    """One layer of the original, and of the model whose matrices are replaced as they are fitted."""

    def __init__(
        self, run: Layerwise, rounded: Layerwise, index: int, original: list[Flow], flows: list[Flow]
    ) -> None:
        self._run, self._index, self._flows, self._original = rounded, index, flows, original
        self._block, self._weights = run.config.blocks[index], run.read(run.tensors(index))
        self.stages = run.stages(index, self._weights, original[0])
        sites = {"attn_out", "router", *(f"{stage[0]}.in" for stage in self.stages)}
        self._inputs = {stem: f"{stage[0]}.in" for stage in self.stages for stem in stage}
        steps = [run.step(index, self._weights, batch, flow, sites) for batch, flow in enumerate(original)]
        self._after, self._seen = map(list, zip(*steps, strict=True))

    def inputs_of(self, stems: list[str]) -> dict[str, np.ndarray]:
        """What matrices with one input get, in both models."""
        site = self._inputs[stems[0]]
        earlier = [added for stem in stems if (added := _WRITERS.get(stem))]
        sites = [site, *earlier, *(f"{stem}.experts" for stem in stems)]
        found = [
            self._run.peek(self._index, self._weights, batch, flow, sites, self._routing(batch))
            for batch, flow in enumerate(self._flows)
        ]
        seen = {name: by_token([own.pop(name) for own in found]) for name in list(found[0])}
        return seen | {"original": by_token([own.pop(site) for own in self._seen])}

    def evidence(
        self, stem: str, seen: dict[str, np.ndarray], weights: np.ndarray
    ) -> Callable[[int], Evidence]:
        """For the matrix, or for each of a stack."""
        x, original = (
            seen[name].reshape(-1, seen[name].shape[-1]) for name in (self._inputs[stem], "original")
        )
        whole = Evidence(x, weights, original, self._missing(stem, seen))
        experts = seen.get(f"{stem}.experts")
        return lambda index: whole if experts is None else whole.of_expert(experts, index)

    def use(self, tensor: Tensor) -> None:
        self._weights[tensor.name.split(".", 2)[2]] = QTensor.from_bytes(
            tensor.read(), tensor.type, tensor.shape
        )

    def finish(self) -> tuple[list[Flow], list[Flow]]:
        """Both models' batches after the layer."""
        return self._after, [
            self._run.step(self._index, self._weights, batch, flow, (), self._routing(batch))[0]
            for batch, flow in enumerate(self._flows)
        ]

    def _missing(self, stem: str, seen: dict[str, np.ndarray]) -> np.ndarray | None:
        if stem not in _WRITERS or self._block.post_norms:
            return None
        missing = by_token(flow.x for flow in self._original) - by_token(flow.x for flow in self._flows)
        if site := _WRITERS[stem]:
            missing += by_token(own[site] for own in self._seen) - seen[site]
        return missing / np.float32(self._block.residual_scale)

    def _routing(self, batch: int) -> Hooks:
        """Tokens go to the original's experts, so that an expert meets the same ones in both models."""
        logits = self._seen[batch].get("router")
        return {} if logits is None else hook("router", _first, logits)


def _first(value: Array, _: Array) -> Array:
    return value


def _fit_tensor(
    tensor: Tensor, type: str, evidence: Callable[[int], Evidence], least_damping: float = 0.0
) -> np.ndarray:
    with naming(tensor.name):
        return np.stack([fit(w, type, evidence(i), least_damping) for i, w in enumerate(matrices_of(tensor))])
