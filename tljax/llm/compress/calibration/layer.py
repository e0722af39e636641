"""One layer of the original beside that of the rounded model: what each matrix meets, and should give."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from tljax import ops
from tljax.llm.compress.calibration.heads import couplings
from tljax.llm.compress.calibration.layerwise import Flow, Layerwise, by_token, hook
from tljax.llm.compress.calibration.objective import Evidence
from tljax.llm.compress.calibration.record import Record
from tljax.llm.files import Tensor
from tljax.llm.model.attention import Attention
from tljax.llm.model.block import WiredBlock
from tljax.llm.model.hooks import Hook
from tljax.quant import QTensor

# The maps whose outputs are added to the residual stream, and the site of what was added before them.
_WRITERS = {
    **dict.fromkeys(("attn_output", "ssm_out", "shortconv.out_proj")),
    **dict.fromkeys(("ffn_down", "ffn_down_exps"), "attn_out"),
}
# They end a part, and aim at the original's outputs. The others go by its inputs, which are narrower.
_LAST_MAPS = (*_WRITERS, "ffn_down_shexp")
_LEAST_WEIGHT = 0.05
_ATTENTION_INPUTS = ("attn_q", "attn_k", "attn_v", "attn_qkv")
# A sink's stream has this many times the median squared size, and its input counts as so many usual ones.
_SINK_SIZE, _SINK_WEIGHT = 16, 15
# Of a text's only token on its way to becoming a sink. If it fails to, the whole text is lost.
_OPENING_WEIGHT = 3


class Layer:
    """It moves the batches of `original` past the layer at once, and those of `flows` in `finish`."""

    def __init__(
        self, run: Layerwise, rounded: Layerwise, index: int, original: list[Flow], flows: list[Flow]
    ) -> None:
        self._run, self._index, self._flows = rounded, index, flows
        self._block, self._weights = run.config.blocks[index], run.read(index)
        self._adds_plainly = not (self._block.post_norms or isinstance(self._block, WiredBlock))
        self.stages = run.stages(index, self._weights, original[0])
        self.couplings = couplings(run, index, self._weights, original)
        sizes = _squared_sizes(original)
        # A token that arrives with a huge stream is a sink: all later ones read its key and its value.
        self._is_sink = run.real & (sizes > _SINK_SIZE * np.median(sizes[run.real]))
        # By stem, the original's inputs, or the outputs that a last map should give.
        self._wanted: dict[str, Record] = defaultdict(lambda: Record(run.batches))
        self._routers: list[Array] = []
        self._settled: dict[str, Record] = {}  # inputs by site, which spare computing what leads to them
        self._run_original(run, original)
        sizes = _squared_sizes(original)
        # Norms shrink the errors of a token whose stream is huge.
        self._by_size = run.real * np.clip(4 * np.median(sizes[run.real]) / sizes, _LEAST_WEIGHT, 1)

    def _run_original(self, run: Layerwise, original: list[Flow]) -> None:
        stems, sites = [stage[0] for stage in self.stages], {"attn_out", "router"}
        for stem in stems:
            sites |= {f"{stem}.out", f"{stem}.experts"} if stem in _LAST_MAPS else {f"{stem}.in"}
        for batch, flow in enumerate(original):
            original[batch], seen = run.step(self._index, self._weights, batch, flow, sites)
            self._routers += [seen["router"]] if "router" in seen else []
            for stem in stems:
                wanted = self._product(stem, seen) if stem in _LAST_MAPS else seen[f"{stem}.in"]
                if stem in _WRITERS and self._adds_plainly:
                    lacking = flow.x - self._flows[batch].x + seen.get(_WRITERS[stem] or "", 0)
                    wanted = self._adding(wanted, lacking)
                self._wanted[stem][batch] = wanted

    def _product(self, stem: str, seen: Mapping[str, Array]) -> Array:
        """A map's outputs without its bias and its experts' scales."""
        y, experts = seen[f"{stem}.out"], seen.get(f"{stem}.experts")
        if (scales := self._weights.get(f"{stem}.scale")) is not None and experts is not None:
            y /= ops.embedding(scales[:, None], experts)
        if (bias := self._weights.get(f"{stem}.bias")) is not None:
            y -= jnp.broadcast_to(bias, y.shape) if experts is None else ops.embedding(bias, experts)
        return y

    def _adding(self, outputs: Array, lacking: Array) -> Array:
        """The shares of a token's experts sum to one, so each has to add all that the stream lacks."""
        lacking = jnp.expand_dims(lacking, range(2, outputs.ndim - 1))
        return outputs + lacking / self._block.residual_scale

    def evidence(self, stem: str) -> Callable[[int], Evidence]:
        """For the stage that starts with `stem`: for its matrices, or for each of a stack."""
        x, wanted, choices = Record(self._run.batches), self._wanted.pop(stem), []
        site, added = f"{stem}.in", _WRITERS.get(stem) if self._adds_plainly else None
        sites = [site, f"{stem}.experts", *([added] if added else [])]
        for batch, flow in enumerate(self._flows):
            # Tokens go to the original's experts, so that an expert meets the same ones in both models.
            routing = {"router": hook("router", _first, self._routers[batch])} if self._routers else {}
            seen = self._run.peek(
                self._index, self._weights, batch, flow, sites, self._given(batch) | routing
            )
            x[batch] = seen[site]
            choices += [seen[f"{stem}.experts"]] if f"{stem}.experts" in seen else []
            if added and added in seen:  # A layer may have no mixer.
                wanted[batch] = self._adding(wanted[batch], -seen[added])
        if stem in _LAST_MAPS and not choices:
            self._settled[site] = x
        weights = self._token_weights(stem, x)
        aims = (None, wanted.rows) if stem in _LAST_MAPS else (wanted.rows, None)
        if not choices:
            return lambda _: Evidence(x.rows, weights, *aims)
        experts = by_token(choices)
        stack = Evidence(x.rows, self._by_choice(weights, stem, experts), *aims)
        return lambda index: stack.of_expert(experts, index)

    def use(self, tensor: Tensor) -> None:
        self._weights[tensor.name.split(".", 2)[2]] = QTensor.from_bytes(
            tensor.read(), tensor.type, tensor.shape
        )

    def finish(self) -> None:
        """Here the rounded model routes by itself, so that later layers see that error."""
        for batch, flow in enumerate(self._flows):
            self._flows[batch], _ = self._run.step(
                self._index, self._weights, batch, flow, (), self._given(batch)
            )

    def _given(self, batch: int) -> dict[str, tuple[Hook]]:
        return {site: hook(site, _first, record[batch]) for site, record in self._settled.items()}

    def _token_weights(self, stem: str, x: Record) -> np.ndarray:
        run, weights = self._run, self._by_size
        if stem in _ATTENTION_INPUTS and isinstance(self._block.mixer, Attention):  # It keeps reading a sink.
            inputs = by_token(_squares(x[batch]) for batch in range(len(run.batches)))
            heavy = np.minimum(_SINK_WEIGHT * np.median(inputs[run.real]) / inputs, 1e4)
            weights = np.where(self._is_sink, heavy, weights)
        # The many openings are alike once they are sinks, and then count no more than the texts' own.
        share = sum(len(run.batches[batch]) for batch in run.texts) / max(run.is_opening.sum(), 1)
        as_opening = np.where(self._is_sink, min(share, 1) * weights, _OPENING_WEIGHT)
        return np.where(run.is_opening, as_opening, weights)

    def _by_choice(self, weights: np.ndarray, stem: str, experts: np.ndarray) -> np.ndarray:
        if not stem.endswith("_exps"):  # The stack has a matrix for each head.
            return weights.repeat(experts.size // len(weights))
        logits = np.take_along_axis(by_token(self._routers), experts.reshape(len(weights), -1), 1)
        return (weights[:, None] * np.square(ops.softmax(logits))).ravel()


def _squared_sizes(flows: list[Flow]) -> np.ndarray:
    return by_token(_squares(flow.x) for flow in flows)


def _squares(x: Array) -> np.ndarray:
    return np.einsum("...k,...k->...", x, x) + 1e-30


def _first(value: Array, _: Array) -> Array:
    return value
