"""One layer, for training, prefill and decoding alike."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from jax import Array

from tljax import ops
from tljax.llm.model.attention import Attention
from tljax.llm.model.delta_net import DeltaNet
from tljax.llm.model.feed_forward import DenseBesideExperts, Experts, FeedForward
from tljax.llm.model.hooks import listed
from tljax.llm.model.scope import Call, Fusions, Inputs, Scope
from tljax.llm.model.tensors import Slot, Slots, matrices, norms


@dataclass(frozen=True)
class Block:
    """A mixer of tokens and a feed-forward part, each behind a norm and added to the residual stream."""

    width: int
    eps: float
    mixer: Attention | DeltaNet
    ffn: FeedForward | Experts | DenseBesideExperts
    ffn_norm: str = "ffn_norm"
    post_norms: bool = False  # each half's result is normed too
    residual_scale: float = 1.0
    per_layer_width: int = 0  # of an embedding that a third part gates into the stream
    output_scale: bool = False  # it may have a weight that scales the whole stream

    def __call__(
        self, call: Call, x: Array, inputs: Inputs, state: Any
    ) -> tuple[Array, Any, dict[str, Array]]:
        """The stream [..., seq, width] after this layer, the mixer's state, and the recorded sites."""
        self._check_names(inputs.weights.keys())
        scope = Scope(call, inputs, self.eps, self.fusions)

        def before(half: str, stem: str) -> Array:
            normed = scope.site(f"{half}_in", scope.norm(x, stem))
            # Skipping padding saves nothing in a decode step, which is bound by reading the weights.
            return normed if x.shape[-2] == 1 else scope.without_padding(normed)

        def after(half: str, stem: str, result: Array) -> Array:
            result = scope.norm(result, stem) if self.post_norms else result
            return scope.site(
                f"{half}_out", result if self.residual_scale == 1 else result * self.residual_scale
            )

        mixed, state = self.mixer(scope, before("attn", "attn_norm"), state)
        x += after("attn", "post_attention_norm", mixed)
        x += after("ffn", "post_ffw_norm", self.ffn(scope, before("ffn", self.ffn_norm), x))
        if inputs.embedding is not None:
            gate = ops.gelu(scope.project(scope.without_padding(x), "inp_gate")[0], exact_grad=True)
            x += scope.norm(scope.project(gate * inputs.embedding, "proj")[0], "post_norm")
        if (scale := inputs.weights.get("layer_output_scale.weight")) is not None:
            x = ops.mul(x, scale)
        return x, state, scope.seen

    @property
    def sites(self) -> tuple[str, ...]:
        return ("attn_in", *self.mixer.sites, "attn_out", "ffn_in", *self.ffn.sites, "ffn_out", "out")

    @property
    def fusions(self) -> Fusions:
        return self.mixer.fusions | self.ffn.fusions

    def slots(self, present: Collection[str]) -> Slots:
        """Its tensors, with a fused matrix in place of its parts where that is the one `present`."""
        width = self.width
        slots = norms(width, "attn_norm", self.ffn_norm) | self.mixer.slots(width) | self.ffn.slots(width)
        if self.post_norms:
            slots |= norms(width, "post_attention_norm", "post_ffw_norm")
        if own := self.per_layer_width:
            slots |= matrices(inp_gate=(own, width), proj=(width, own)) | norms(width, "post_norm")
        if self.output_scale:
            slots["layer_output_scale.weight"] = Slot((1,), required=False)
        for fused, parts in self.fusions.items():
            first = next(iter(parts))
            if f"{fused}.weight" in present and f"{first}.weight" not in present:
                *stack, _, k = slots[f"{first}.weight"].shape
                whole = matrices(f"{first}.bias" in slots, **{fused: (*stack, sum(parts.values()), k)})
                slots = {
                    name: slot for name, slot in slots.items() if name.split(".")[0] not in parts
                } | whole
        return slots

    def _check_names(self, present: Collection[str]) -> None:
        slots = self.slots(present)
        if unknown := [name for name in present if name not in slots]:
            raise ValueError(f"{unknown[0]!r} is no weight of this layer; its weights are {listed(slots)}")
