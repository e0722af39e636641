"""What the families with attention in only some layers share, and the base of those with Mamba 2."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from tljax.llm.families.family import Family, mapped
from tljax.llm.families.gguf_keys import Changes, Keys
from tljax.llm.files.model_file import ModelFile, Tensor
from tljax.llm.model.block import Mixer
from tljax.llm.model.config import Config
from tljax.llm.model.mamba import Mamba2

# config.json's range for the step sizes, as transformers 4 and 5 write it. llama.cpp has no other.
_UNLIMITED = ([0, math.inf], [0, {"__float__": "Infinity"}])


def where_present(present: Iterable[bool], size: int) -> np.ndarray:
    """A GGUF's size for each layer, with 0 where a layer lacks the part. llama.cpp reads only int32."""
    return np.array([size if own else 0 for own in present], np.int32 if abs(size) < 2**31 else None)


def mamba_modules(parent: str) -> dict[str, str]:
    own = {"in_proj": "ssm_in", "conv1d": "ssm_conv1d", "norm": "ssm_norm", "out_proj": "ssm_out"}
    return {f"{parent}.{module}": stem for module, stem in own.items()}


def mamba_tensors(parent: str) -> dict[str, str]:
    return {f"{parent}.A_log": "ssm_a", f"{parent}.D": "ssm_d", f"{parent}.dt_bias": "ssm_dt.bias"}


@dataclass(frozen=True)
class MambaHybrid(Family):
    mamba: Mamba2 | None = None
    has_rope: bool = False

    is_hybrid = True
    rope_interleaved = True  # llama.cpp's converter reorders q and k even where there is no rope
    supported = {**Family.supported, "time_step_limit": _UNLIMITED, "mamba_dt_limit": _UNLIMITED}

    def mixer(self, config: Config, index: int) -> Mixer:
        assert self.mamba
        attention = self.attention(config, index)
        if not attention.kv_heads:
            return self.mamba
        return attention if self.has_rope else replace(attention, rope=None)

    def read_mamba(self, keys: Keys, has_rope: bool) -> Changes:
        names = ("time_step_rank", "inner_size", "group_count", "state_size", "conv_kernel")
        heads, inner, groups, size, kernel_size = (keys.positive(f"ssm.{name}", int) for name in names)
        if inner % heads or heads % groups:
            raise keys.refuse(
                f"a Mamba layer of width {inner} with {heads} heads in {groups} groups",
                "the width must be a multiple of the heads, and those of the groups",
            )
        mamba = Mamba2(heads, inner // heads, groups, size, kernel_size)
        return {"family": replace(self, mamba=mamba, has_rope=has_rope)}

    def convert(self, stem: str, tensor: Tensor, model: Config, config: ModelFile) -> Tensor:
        assert isinstance(model.family, MambaHybrid) and model.family.mamba
        if stem not in ("ssm_a", "ssm_d", "ssm_norm", "ssm_conv1d") or tensor.name.endswith(".bias"):
            return tensor
        slot = model.family.mamba.slots(model.width)[tensor.name.split(".", 2)[-1]]
        if math.prod(tensor.shape) == math.prod(slot.shape):  # Any other is refused by its shape.
            tensor = replace(tensor, shape=slot.shape)
        return mapped(tensor, (lambda logarithms: -np.exp(logarithms)) if stem == "ssm_a" else np.asarray)
