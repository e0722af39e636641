"""Each tensor's type, as llama-quantize chooses it: by a named mix, or by patterns that the user gives."""

import fnmatch
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from tljax.llm.files import ModelFile, Tensor
from tljax.llm.model.config import Config
from tljax.llm.model.hooks import listed
from tljax.quant.formats import FORMATS
from tljax.quant.quantizer import WRITABLE

# From a tensor's place among those of its role, their count and the model, to a type or None for the usual.
_Rule = Callable[[int, int, Config], str | None]


@dataclass(frozen=True)
class Mix:
    file_type: int  # the value of general.file_type
    usual: str
    exceptions: Mapping[str, _Rule] = field(default_factory=dict, repr=False)
    head: str = "Q6_K"  # of the matrix that makes logits, below 8 bits
    needs_data: bool = False  # Rounded plainly, the model would be of no use.

    @property
    def is_iq2(self) -> bool:
        """llama-quantize has rules of their own for these."""
        return self.usual.startswith("IQ2")


def _always(type: str) -> _Rule:
    return lambda place, total, config: type


def _first(count: int, type: str, otherwise: str | None = None) -> _Rule:
    return lambda place, total, config: type if place < count else otherwise


def _first_part(parts: int, type: str, otherwise: str | None = None) -> _Rule:
    return lambda place, total, config: type if place < total // parts else otherwise


def _if_heads_share_values(type: str, otherwise: str | None = None) -> _Rule:
    def rule(place: int, total: int, config: Config) -> str | None:
        kv_heads = config.layer_kv_heads[0] if config.layer_kv_heads else config.kv_heads
        return type if kv_heads and config.heads // kv_heads >= 4 else otherwise

    return rule


def _boosted(place: int, total: int, config: Config) -> str | None:
    """Q6_K in the first and last eighths of the model, and in every third layer between."""
    start, end = total // 8, 7 * total // 8
    return "Q6_K" if not start <= place < end or (place - start) % 3 == 2 else None


def _middle(type: str) -> _Rule:
    return lambda place, total, config: type if total // 8 <= place < 7 * total // 8 else None


def _iq2(file_type: int, usual: str, finer: str) -> Mix:
    def values(place: int, total: int, config: Config) -> str | None:
        has_experts = config.experts and config.experts.count >= 4
        return "Q4_K" if has_experts else _if_heads_share_values("Q4_K", finer)(place, total, config)

    rules = {"token_embd": _always(finer), "attn_v": values, "ffn_down": _first_part(8, finer)}
    return Mix(
        file_type, usual, rules | {"attn_output": _always(finer)} if finer == "IQ3_S" else rules, "Q5_K", True
    )


def _iq3_m_down(place: int, total: int, config: Config) -> str | None:
    return (
        "Q4_K"
        if place < total // 8 or (_has_eight_experts(config) and _boosted(place, total, config))
        else None
    )


def _has_eight_experts(config: Config) -> bool:
    return config.experts is not None and config.experts.count == 8


_SHARED_VALUES = {"attn_v": _if_heads_share_values("Q4_K")}
_IQ3_XXS = {
    **dict.fromkeys(("attn_q", "attn_k"), _always("IQ2_S")),
    **dict.fromkeys(("token_embd", "attn_output"), _always("IQ3_S")),
}
_IQ3_XS = {
    **dict.fromkeys(("attn_q", "attn_k"), _always("IQ3_XXS")),
    **dict.fromkeys(("ffn_gate", "ffn_up"), _middle("IQ3_XXS")),
}
_IQ3_M = dict.fromkeys(("attn_v", "attn_output"), _always("Q4_K")) | {"ffn_down": _iq3_m_down}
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
    "IQ2_XXS": _iq2(19, "IQ2_XXS", "Q2_K"),
    "IQ2_XS": _iq2(20, "IQ2_XS", "Q2_K"),
    "IQ2_S": _iq2(28, "IQ2_XS", "IQ3_S"),
    "IQ2_M": _iq2(29, "IQ2_S", "IQ3_S"),
    "Q2_K": Mix(10, "Q2_K", _Q2_K),
    "Q2_K_S": Mix(21, "Q2_K", _SHARED_VALUES | {"ffn_down": _first_part(8, "Q4_K")}, needs_data=True),
    "IQ3_XXS": Mix(23, "IQ3_XXS", _SHARED_VALUES | _IQ3_XXS, "Q5_K", needs_data=True),
    "IQ3_S": Mix(26, "IQ3_S", _SHARED_VALUES),
    "IQ3_XS": Mix(22, "IQ3_S", _SHARED_VALUES | _IQ3_XS, needs_data=True),
    "IQ3_M": Mix(27, "IQ3_S", _IQ3_M),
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
    "Q8_0": Mix(7, "Q8_0", head="Q8_0"),
    "MXFP4_MOE": Mix(38, "MXFP4", head="Q8_0"),
    "F16": Mix(1, "F16"),
    "BF16": Mix(32, "BF16"),
    "F32": Mix(0, "F32"),
}
_UNKNOWN_FILE_TYPE = 1024  # llama.cpp's "guessed"
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
# Tensors that are treated as another.
_ROLES = {
    "attn_qkv": "attn_v",
    "attn_qkv_gate": "attn_v",
    **{f"ffn_{map}_{of}": f"ffn_{map}" for map in ("gate", "up", "down") for of in ("exps", "shexp")},
    "ffn_gate_up_exps": "ffn_gate",
    "hc_ffn_up": "ffn_up",
    "per_layer_token_embd": "token_embd",
    "hc_ffn_down": "ffn_down",  # llama-quantize looks for that text anywhere in a name
    "hc_ffn_down_inject": "ffn_down",
}
_ALWAYS_F32 = (
    "position_embd",
    "token_types",
    "ffn_gate_inp",
    "ssm_conv1d",
    "indexer",
    "ssm_a",
    "ssm_d",
    "ssm_norm",
)
# With exactly eight experts, as Mixtral has, attention is so small a share that it gets more bits.
_BESIDE_EIGHT_EXPERTS = (
    "Q2_K",
    "Q3_K_S",
    "Q3_K_M",
    "Q4_K_S",
    "Q4_K_M",
    "IQ4_NL",
    "IQ4_XS",
    "IQ3_XXS",
    "IQ3_XS",
    "IQ3_S",
    "IQ3_M",
)
# For rows that are no multiple of 256 values.
_SMALLER_BLOCKS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS"), "IQ4_NL"),
}


def find_mix(name: str) -> Mix:
    key = str(name).upper()
    mix = MIXES.get(_ALIASES.get(key, key))
    if mix is None:
        raise ValueError(f"unknown quantization type {name!r}; the types are {', '.join(MIXES)}")
    return mix


def when_calibrated(mix: Mix) -> Mix:
    """The IQ4 mixes guard their first `ffn_down`s with more bits only for want of an importance matrix."""
    return replace(mix, exceptions={"attn_v": _IQ4["attn_v"]}) if mix.exceptions is _IQ4 else mix


def with_imatrix(mix: Mix) -> Mix:
    """Given an importance matrix, llama-quantize also adds offsets to the first `ffn_down`s of two mixes."""
    if finer := {"Q4_0": "Q4_1", "Q5_0": "Q5_1"}.get(mix.usual):
        return replace(mix, exceptions={"ffn_down": _first_part(8, finer)})
    return when_calibrated(mix)


def is_quantizable(tensor: Tensor) -> bool:
    """Vectors, biases, norms, routers, indexers, convolutions and BERT's small tables are always F32."""
    is_matrix = math.prod(tensor.shape[:-1]) > 1 and not tensor.name.endswith((".bias", ".conv.weight"))
    return is_matrix and _role(tensor.name) not in _ALWAYS_F32


def kept_types(file: ModelFile) -> dict[str, str]:
    """A model that was trained in MXFP4 has no finer original, so every mix copies those tensors."""
    return {name: tensor.type for name, tensor in file.tensors.items() if tensor.type == "MXFP4"}


def size_in(file: ModelFile, types: Mapping[str, str]) -> int:
    """The bytes of the tensors in these types."""
    return sum(replace(tensor, type=types[name]).nbytes for name, tensor in file.tensors.items())


def file_type_of(file: ModelFile, types: Mapping[str, str]) -> int:
    """The model's own if no type changes, and otherwise that of the mix named after the commonest."""
    if "general.file_type" in file.metadata and all(
        types[name] == t.type for name, t in file.tensors.items()
    ):
        return file.setting("general.file_type", int)
    sizes: Counter[str] = Counter()
    for name, tensor in file.tensors.items():
        sizes[types[name]] += math.prod(tensor.shape)
    commonest = sizes.most_common(1)[0][0]
    named = [mix.file_type for mix in MIXES.values() if mix.usual == commonest]
    # No mix is named after a type that tljax only reads.
    return named[0] if named else file.setting("general.file_type", int, _UNKNOWN_FILE_TYPE)


def tensor_types(mix: Mix, file: ModelFile, config: Config) -> dict[str, str]:
    """The format of each of the model's tensors."""
    values, downs = (
        sorted((name for name in file.tensors if _role(name) == role), key=_layer_and_name)
        for role in ("attn_v", "ffn_down")
    )
    blocks = file.setting(f"{config.architecture}.block_count", int)

    def type_of(tensor: Tensor) -> str:
        role = _role(tensor.name)
        if not is_quantizable(tensor):
            return "F32"
        if FORMATS[mix.usual].is_float:
            return mix.usual
        if role == "per_layer_model_proj":
            return tensor.type
        if role == "output" or (role == "token_embd" and "output.weight" not in file.tensors):
            wanted = mix.head if tensor.shape[-1] % FORMATS[mix.head].block_size == 0 else "Q8_0"
        elif mix.usual == "MXFP4":
            wanted = mix.usual if "_exps." in tensor.name else "Q8_0"
        elif role == "attn_v":
            wanted = _wanted_type(mix, role, values.index(tensor.name), len(values), config)
        else:  # Without experts llama-quantize counts tensors, which tells where some layers have no MLP.
            is_counted = role == "ffn_down" and (mix.is_iq2 or not config.experts)
            place = downs.index(tensor.name) if is_counted else _layer(tensor.name)
            wanted = _wanted_type(mix, role, place, blocks, config)
        return fitting_type(wanted, tensor)

    return {name: type_of(tensor) for name, tensor in file.tensors.items()}


def fitting_type(wanted: str, tensor: Tensor) -> str:
    """`wanted`, or what llama-quantize falls back to when the tensor's rows do not fill its blocks."""
    options = wanted, _SMALLER_BLOCKS.get(wanted, wanted), "F16"
    return next(type for type in options if tensor.shape[-1] % FORMATS[type].block_size == 0)


def _role(name: str) -> str:
    stem = name.split(".")[2 if name.startswith("blk.") else 0]
    return "" if name.endswith(".bias") else _ROLES.get(stem, stem)


def _layer(name: str) -> int:
    return int(name.split(".")[1]) if name.startswith("blk.") else 0


def _layer_and_name(name: str) -> tuple[int, str]:
    return _layer(name), name


def _wanted_type(mix: Mix, role: str, place: int, total: int, config: Config) -> str:
    if _has_eight_experts(config):
        if role in ("attn_k", "attn_v"):
            return "Q4_K" if mix.is_iq2 else "Q8_0"
        if role == "attn_output":
            is_finer = mix.is_iq2 or any(
                MIXES[name].file_type == mix.file_type for name in _BESIDE_EIGHT_EXPERTS
            )
            return "Q5_K" if is_finer else mix.usual
    rule = mix.exceptions.get(role)
    wanted = (rule and rule(place, total, config)) or mix.usual
    is_finer = role == "attn_v" and wanted in ("Q3_K", "Q4_K") and _is_70b(config) and not mix.is_iq2
    return "Q5_K" if is_finer else wanted


def _is_70b(config: Config) -> bool:
    """As llama.cpp tells: by the depth, and from LLaMA-65B by the grouped heads."""
    grouped_llama = config.architecture == "llama" and config.heads != config.kv_heads
    return config.layers == 80 and (grouped_llama or config.architecture == "qwen2")


def types_by_pattern(patterns: Mapping[str, str], file: ModelFile) -> dict[str, str]:
    """As in llama-quantize, a pattern may match anywhere in a name, and the first that does so decides."""
    matrices = [name for name, tensor in file.tensors.items() if is_quantizable(tensor)]
    types: dict[str, str] = {}
    for pattern, type in patterns.items():
        if str(type).upper() not in WRITABLE:
            raise ValueError(f"{pattern}={type}: a tensor's type is one of {', '.join(WRITABLE)}")
        if not (names := list(filter(_compiled(pattern).search, matrices))):
            raise ValueError(
                f"the pattern {pattern!r} matches no matrix; the matrices are {listed(matrices)}"
            )
        for name in names:
            types.setdefault(name, fitting_type(type.upper(), file.tensors[name]))
    return types


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error:  # Such as *ffn_down*, which can only be meant as a shell's pattern.
        return re.compile(fnmatch.translate(pattern))
