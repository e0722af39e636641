"""The matrices are fitted in the order that they run, so that each makes up for the errors before it."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from tljax import ops
from tljax.llm.compress.calibration.heads import couplings
from tljax.llm.compress.calibration.journal import Journal
from tljax.llm.compress.calibration.layerwise import Flow, Layerwise, by_token, hook
from tljax.llm.compress.calibration.objective import Evidence, fit
from tljax.llm.compress.writing import converted
from tljax.llm.files import Tensor
from tljax.llm.files.values import matrices_of, naming
from tljax.llm.model.attention import Attention
from tljax.llm.model.block import WiredBlock
from tljax.llm.model.forward import final_norm
from tljax.ops.precision import fastest_activations
from tljax.quant import QTensor
from tljax.quant.quantizer import threads

BYTES = "bytes"  # the one array in a matrix's entry
_PLACE = "place"
# Up to this many inputs, each thread takes whole experts. It then holds a few Hessians of its own.
_SMALL_EXPERT = 4096
# The maps whose outputs are added to the residual stream, and the site of what was added before them.
_WRITERS = {
    **dict.fromkeys(("attn_output", "ssm_out", "shortconv.out_proj")),
    **dict.fromkeys(("ffn_down", "ffn_down_exps"), "attn_out"),
}
# Their inputs settle all before them in their part. The experts' are left out, as they go by the routing.
_LAST_MAPS = {*_WRITERS, "ffn_down_shexp"} - {"ffn_down_exps"}
_EMBEDDING = "token_embd.weight"
# A tied head is the embedding too, where every direction of error counts alike.
_TIED_DAMPING = 0.1
_LEAST_WEIGHT = 0.05
_ATTENTION_INPUTS = ("attn_q", "attn_k", "attn_v", "attn_qkv")
# A sink's stream has this many times the median squared size, and its input counts as so many usual ones.
_SINK_SIZE, _SINK_WEIGHT = 16, 15
# Of a text's only token on its way to becoming a sink. If it fails to, the whole text is lost.
_OPENING_WEIGHT = 3


def fit_in_order(
    run: Layerwise, types: Mapping[str, str], journal: Journal, advance: Callable[[float], object]
) -> None:
    """Enter the bytes of the matrices that `types` names in the journal, if the tokens pass through them.

    It goes on after the last layer that the journal has.
    """
    rounded = run.with_activations(fastest_activations())
    is_tied = run.model.head is None
    if not is_tied and _EMBEDDING in types:
        table = converted(run.file.tensors[_EMBEDDING], types[_EMBEDDING])
        data = journal.once(_EMBEDDING, lambda: {BYTES: table.read()})[BYTES]
        rounded.model = replace(run.model, embedding=QTensor.from_bytes(data, table.type, table.shape))
    start, original, flows = 0, run.embedded(), rounded.embedded()
    if _PLACE in journal:
        start, original, flows = _resumed(journal[_PLACE], len(flows), run.config.layers)
        advance(start)
    for index in range(start, run.config.layers):
        layer = _Layer(run, rounded, index, original, flows)
        for stage in layer.stages:
            names = [f"blk.{index}.{stem}.weight" for stem in stage]
            if tensors := [run.file.tensors[name] for name in names if name in types]:
                for tensor in _fitted(tensors, types, layer.evidence(stage[0]), layer.couplings):
                    layer.use(tensor)
                    journal[tensor.name] = {BYTES: tensor.read()}
        original, flows = layer.finish()
        del layer
        journal[_PLACE] = _place(index + 1, original + flows)
        advance(1)
    if (name := _EMBEDDING if is_tied else "output.weight") in types and name not in journal:
        x0, x = (by_token(final_norm(run.model, flow.x) for flow in own) for own in (original, flows))
        evidence = Evidence(x, run.real.astype(np.float32), None if is_tied else x0)
        (head,) = _fitted([run.file.tensors[name]], types, lambda _: evidence, {}, _TIED_DAMPING * is_tied)
        journal[name] = {BYTES: head.read()}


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


class _Layer:
    """One layer of the original, and of the model whose matrices are replaced as they are fitted."""

    def __init__(
        self, run: Layerwise, rounded: Layerwise, index: int, original: list[Flow], flows: list[Flow]
    ) -> None:
        self._run, self._index, self._flows, self._original = rounded, index, flows, original
        self._block, self._weights = run.config.blocks[index], run.read(index)
        sizes = _squared_sizes(original)
        # A token that arrives with a huge stream is a sink: all later ones read its key and its value.
        self._is_sink = run.real & (sizes > _SINK_SIZE * np.median(sizes[run.real]))
        self.stages = run.stages(index, self._weights, original[0])
        self.couplings = couplings(run, index, self._weights, original)
        sites = {"attn_out", "router", *(f"{stage[0]}.in" for stage in self.stages)}
        steps = [run.step(index, self._weights, batch, flow, sites) for batch, flow in enumerate(original)]
        self._after, self._seen = map(list, zip(*steps, strict=True))
        # Activations that are given and not computed. Tokens go to the original's experts, so that an expert
        # meets the same ones in both models. Inputs that are settled spare computing what leads to them.
        self._given = [_giving({site: own[site] for site in own if site == "router"}) for own in self._seen]

    def evidence(self, stem: str) -> Callable[[int], Evidence]:
        """For the stage that starts with `stem`: for its matrices, or for each of a stack."""
        site, added = f"{stem}.in", _WRITERS.get(stem)
        sites = [site, f"{stem}.experts", *([added] if added else [])]
        found = [
            self._run.peek(self._index, self._weights, batch, flow, sites, self._given[batch])
            for batch, flow in enumerate(self._flows)
        ]
        for given, own in zip(self._given, found, strict=True):
            given |= _giving({site: own[site]}) if stem in _LAST_MAPS else {}
        seen = {name: by_token([own.pop(name) for own in found]) for name in list(found[0])}
        x, original = seen[site], by_token([own.pop(site) for own in self._seen])
        x, original = (own.reshape(-1, own.shape[-1]) for own in (x, original))
        experts = seen.get(f"{stem}.experts")
        weights = self._token_weights(stem, x)
        if experts is not None:
            weights = self._by_choice(weights, stem, experts)
        whole = Evidence(x, weights, original, self._missing(stem, seen))
        return lambda index: whole if experts is None else whole.of_expert(experts, index)

    def use(self, tensor: Tensor) -> None:
        self._weights[tensor.name.split(".", 2)[2]] = QTensor.from_bytes(
            tensor.read(), tensor.type, tensor.shape
        )

    def finish(self) -> tuple[list[Flow], list[Flow]]:
        """Both models' batches after the layer. Each routes by itself, so later layers see that error."""
        for given in self._given:
            given.pop("router", None)
        return self._after, [
            self._run.step(self._index, self._weights, batch, flow, (), self._given[batch])[0]
            for batch, flow in enumerate(self._flows)
        ]

    def _token_weights(self, stem: str, x: np.ndarray) -> np.ndarray:
        """Norms shrink the errors of a token whose stream is huge, but attention keeps reading a sink."""
        real, sizes, batches = self._run.real, _squared_sizes(self._after), self._run.batches
        weights = real * np.clip(4 * np.median(sizes[real]) / sizes, _LEAST_WEIGHT, 1)
        if stem in _ATTENTION_INPUTS and isinstance(self._block.mixer, Attention):
            inputs = np.einsum("tk,tk->t", x, x) + 1e-30
            heavy = np.minimum(_SINK_WEIGHT * np.median(inputs[real]) / inputs, 1e4)
            weights = np.where(self._is_sink, heavy, weights)
        # The many openings are alike once they are sinks, and then count no more than the texts' own.
        is_opening = by_token(np.full(ids.shape, ids.shape[1] == 1) for ids in batches)
        share = sum(len(ids) for ids in batches if ids.shape[1] > 1) / max(is_opening.sum(), 1)
        return np.where(
            is_opening, np.where(self._is_sink, min(share, 1) * weights, _OPENING_WEIGHT), weights
        )

    def _by_choice(self, weights: np.ndarray, stem: str, experts: np.ndarray) -> np.ndarray:
        if not stem.endswith("_exps"):  # The stack has a matrix for each head.
            return weights.repeat(experts.size // len(weights))
        logits = np.take_along_axis(
            by_token(own["router"] for own in self._seen), experts.reshape(len(weights), -1), 1
        )
        return (weights[:, None] * np.square(ops.softmax(logits))).ravel()

    def _missing(self, stem: str, seen: dict[str, np.ndarray]) -> np.ndarray | None:
        if stem not in _WRITERS or self._block.post_norms or isinstance(self._block, WiredBlock):
            return None
        missing = by_token(flow.x for flow in self._original) - by_token(flow.x for flow in self._flows)
        if (site := _WRITERS[stem]) and site in seen:  # A layer may have no mixer.
            missing += by_token(own[site] for own in self._seen) - seen[site]
        return missing / np.float32(self._block.residual_scale)


def _squared_sizes(flows: list[Flow]) -> np.ndarray:
    return np.concatenate([np.square(flow.x).sum(-1).ravel() for flow in flows]) + 1e-30


def _giving(values: Mapping[str, Array]) -> dict[str, Any]:
    return {site: hook(site, _first, value) for site, value in values.items()}


def _first(value: Array, _: Array) -> Array:
    return value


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
