"""Where transformers keeps each matrix that an adapter may update, and in which order its rows are."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tljax.llm.files.pretrained.conventions import reordering
from tljax.llm.files.pretrained.names import module_name
from tljax.llm.files.regrouping import Groups, regrouped
from tljax.llm.model.config import Config
from tljax.llm.model.low_rank import Adapter, LowRank, Targets

# Where an architecture's modules have other names than the usual.
_OWN_MODULES = {
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "granitemoe": {
        "ffn_gate_inp": "block_sparse_moe.router",
        "ffn_gate_up_exps": "block_sparse_moe.experts.gate_up_proj",
        "ffn_down_exps": "block_sparse_moe.experts.down_proj",
    },
    "gemma4": {"ffn_gate_inp": "router.proj"},
    **{name: {"attn_qkv": "linear_attn.in_proj_qkv"} for name in ("qwen35", "qwen35moe")},
}


class PeftLayout:
    """`targets` are the model's matrices as transformers fuses them, but under GGUF's names."""

    def __init__(self, config: Config, targets: Targets) -> None:
        self._config = config
        self._ours = {name: self._parts(name, targets) for name in targets}
        shapes = {
            part: (*targets[name][:-2], rows, targets[name][-1])
            for name, parts in self._ours.items()
            for part, rows in parts.items()
        }
        theirs = {part: {part: shape[-2]} for part, shape in shapes.items()}
        fused = ["ffn_gate_up_exps", *(("attn_qkv", "ffn_up") if config.architecture == "phi3" else ())]
        for name in (f"blk.{layer}.{stem}" for layer in range(config.layers) for stem in fused):
            if (parts := self._fusion(name)) and parts.keys() <= theirs.keys():
                theirs = {other: own for other, own in theirs.items() if other not in parts} | {name: parts}
        self._theirs: Groups = theirs
        self.targets: Targets = {}
        for name, parts in theirs.items():
            *stack, _, k = shapes[next(iter(parts))]
            self.targets[name] = (*stack, sum(parts.values()), k)
        self._apart = {part: {part: shape[-2]} for part, shape in shapes.items()}

    def exported(self, adapter: Adapter) -> dict[str, LowRank]:
        return self._moved(adapter, self._ours, self._theirs, undo=True)

    def imported(self, adapter: Adapter) -> dict[str, LowRank]:
        return self._moved(adapter, self._theirs, self._ours, undo=False)

    def module(self, name: str, prefix: str) -> str:
        """The path of a target's module. For experts, that of their parameter."""
        if not name.startswith("blk."):
            return "lm_head" if name == "output" else prefix + module_name(name)
        _, layer, stem = name.split(".")
        own = _OWN_MODULES.get(self._config.architecture, {}).get(stem) or module_name(stem)
        in_mlp = own.startswith("experts.") and self._config.architecture != "gemma4"
        return f"{prefix}layers.{layer}.{'mlp.' * in_mlp}{own}"

    def _fusion(self, name: str) -> dict[str, int]:
        if not name.startswith("blk."):
            return {}
        _, layer, stem = name.split(".")
        parts = self._config.blocks[int(layer)].fusions.get(stem, {})
        return {f"blk.{layer}.{part}": rows for part, rows in parts.items()}

    def _parts(self, name: str, targets: Targets) -> dict[str, int]:
        parts = self._fusion(name)
        return parts if parts and next(iter(parts)) not in targets else {name: targets[name][-2]}

    def _moved(self, adapter: Adapter, before: Groups, after: Groups, undo: bool) -> dict[str, LowRank]:
        parts = regrouped(adapter, before, self._apart)
        return regrouped(
            {name: self._reordered(name, part, undo) for name, part in parts.items()}, self._apart, after
        )

    def _reordered(self, name: str, update: LowRank, undo: bool) -> LowRank:
        config, shape = self._config, (update.b.shape[-2], update.a.shape[-1])
        keys = {"attention.key_length": config.head_dim}
        if sizes := config.recurrence:
            keys |= {
                "ssm.group_count": sizes.key_heads,
                "ssm.time_step_rank": sizes.value_heads,
                "ssm.state_size": sizes.head_dim,
            }
        if (found := reordering(name, shape, config.architecture, keys, Path("the adapter"))) is None:
            return update
        order = np.argsort(found[1]) if undo else found[1]
        return replace(update, a=update.a[:, order]) if found[0] else replace(update, b=update.b[order])
