"""The named mixes of block formats, which give each matrix the type that llama-quantize gives it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tljax.llm.model.config import Config
from tljax.quant.formats import FORMATS

__all__ = ["MIXES", "Mix", "find_mix", "matrix_type"]

# From a layer's number and the model to a type, or to None for the mix's usual one.
_Rule = Callable[[int, Config], str | None]


@dataclass(frozen=True)
class Mix:
    file_type: int  # the value of general.file_type
    usual: str
    exceptions: Mapping[str, _Rule] = field(default_factory=dict, repr=False)


def _always(type: str) -> _Rule:
    return lambda layer, config: type


def _first(count: int, type: str, otherwise: str | None = None) -> _Rule:
    return lambda layer, config: type if layer < count else otherwise


def _first_part(parts: int, type: str, otherwise: str | None = None) -> _Rule:
    return lambda layer, config: type if layer < config.layers // parts else otherwise


def _if_heads_share_values(type: str, otherwise: str | None = None) -> _Rule:
    return lambda layer, config: type if config.heads // config.kv_heads >= 4 else otherwise


def _boosted(layer: int, config: Config) -> str | None:
    """Q6_K in the first and last eighths of the model, and in every third layer between."""
    start, end = config.layers // 8, 7 * config.layers // 8
    return "Q6_K" if not start <= layer < end or (layer - start) % 3 == 2 else None


_MEDIUM = {"attn_v": _boosted, "ffn_down": _boosted}
_IQ4 = {"attn_v": _if_heads_share_values("Q5_K"), "ffn_down": _first_part(8, "Q5_K")}
_Q2_K = {
    "attn_v": _if_heads_share_values("Q4_K", "Q3_K"),
    "attn_output": _always("Q3_K"),
    "ffn_down": _always("Q3_K"),
}
_Q3_K_M = {
    "attn_v": _first(2, "Q5_K", "Q4_K"),
    "attn_output": _always("Q4_K"),
    "ffn_down": _first_part(16, "Q5_K", "Q4_K"),
}

MIXES = {
    "Q2_K": Mix(10, "Q2_K", _Q2_K),
    "Q3_K_S": Mix(11, "Q3_K"),
    "Q3_K_M": Mix(12, "Q3_K", _Q3_K_M),
    "Q3_K_L": Mix(13, "Q3_K", dict.fromkeys(_Q3_K_M, _always("Q5_K"))),
    "IQ4_XS": Mix(30, "IQ4_XS", _IQ4),
    "IQ4_NL": Mix(25, "IQ4_NL", _IQ4),
    "Q4_0": Mix(2, "Q4_0"),
    "Q4_1": Mix(3, "Q4_1"),
    "Q4_K_S": Mix(14, "Q4_K", {"attn_v": _first(4, "Q5_K"), "ffn_down": _first_part(8, "Q5_K")}),
    "Q4_K_M": Mix(15, "Q4_K", _MEDIUM),
    "Q5_0": Mix(8, "Q5_0"),
    "Q5_1": Mix(9, "Q5_1"),
    "Q5_K_S": Mix(16, "Q5_K"),
    "Q5_K_M": Mix(17, "Q5_K", _MEDIUM),
    "Q6_K": Mix(18, "Q6_K"),
    "Q8_0": Mix(7, "Q8_0"),
    "F16": Mix(1, "F16"),
    "BF16": Mix(32, "BF16"),
    "F32": Mix(0, "F32"),
}
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
# For rows that are no multiple of 256 values.
_SMALLER_BLOCKS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    "IQ4_XS": "IQ4_NL",
}


def find_mix(name: str) -> Mix:
    key = str(name).upper()
    mix = MIXES.get(_ALIASES.get(key, key))
    if mix is None:
        raise ValueError(f"unknown quantization type {name!r}; the types are {', '.join(MIXES)}")
    return mix


def matrix_type(mix: Mix, name: str, row_length: int, config: Config, tied: bool) -> str:
    """The format of the matrix `name`, in a model whose embedding is `tied` to its output or not."""
    if FORMATS[mix.usual].is_float:
        return mix.usual
    wanted = _wanted_type(mix, name, config, tied)
    options = wanted, _SMALLER_BLOCKS.get(wanted, wanted), "F16"
    return next(type for type in options if row_length % FORMATS[type].block_size == 0)


def _wanted_type(mix: Mix, name: str, config: Config, tied: bool) -> str:
    if name == ("token_embd.weight" if tied else "output.weight"):
        return "Q8_0" if mix.usual == "Q8_0" else "Q6_K"
    if not name.startswith("blk."):
        return mix.usual
    _, layer, role, _ = name.split(".")
    rule = mix.exceptions.get(role)
    wanted = (rule and rule(int(layer), config)) or mix.usual
    return "Q5_K" if role == "attn_v" and wanted in ("Q3_K", "Q4_K") and _is_70b(config) else wanted


def _is_70b(config: Config) -> bool:
    """As llama.cpp tells: by the depth, and from LLaMA-65B by the grouped heads."""
    grouped_llama = config.architecture == "llama" and config.heads != config.kv_heads
    return config.layers == 80 and (grouped_llama or config.architecture == "qwen2")
