"""A checkpoint's tensors under their GGUF names, with experts in stacks."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from tljax.llm.files.model_file import Tensor, shown

# Parts that text does not pass through, and stored rope frequencies, which follow from the settings.
_SKIPPED = re.compile(
    r"(model\.)?(visual|vision_tower|vision_embedder|audio_tower|multi_modal_projector|embed_vision|embed_audio|mtp)"
    r"\..*|.*\.rotary_emb\.inv_freq"
)
_PREFIX = re.compile(r"(model\.|language_model\.)*")
_OUTER = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
}
_IN_LAYER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm": "post_ffw_norm",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "router.proj": "ffn_gate_inp",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.router": "ffn_gate_inp",
    "block_sparse_moe.input_linear": "ffn_gate_up_exps",
    "block_sparse_moe.output_linear": "ffn_down_exps",
    "experts.gate_proj": "ffn_gate_exps",
    "experts.up_proj": "ffn_up_exps",
    "experts.gate_up_proj": "ffn_gate_up_exps",
    "experts.down_proj": "ffn_down_exps",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale",
}
_WHOLE_NAMES = {
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
_KEEP_POST_ATTENTION_NORM = ("qwen35", "qwen35moe", "gemma3", "gemma4")


def is_skipped(name: str) -> bool:
    return bool(_SKIPPED.fullmatch(name))


def without_prefix(name: str) -> str:
    return _PREFIX.sub("", name, count=1)


def module_name(stem: str) -> str:
    """The usual name in transformers, within a layer or the model, of what a GGUF calls `stem`."""
    names = [module for module, own in (_OUTER | _IN_LAYER).items() if own == stem]
    return next(module for module in names if not module.startswith("block_sparse_moe"))


def gguf_name(name: str, architecture: str) -> str | None:
    """The GGUF's name for a tensor of a language model, if it has one."""
    name = without_prefix(name)
    match = re.fullmatch(r"layers\.(\d+)\.(?:(?:mlp|block_sparse_moe)\.(?=experts\.))?(.+)", name)
    prefix, own, table = (f"blk.{match[1]}.", match[2], _IN_LAYER) if match else ("", name, _OUTER)
    if match and own in _WHOLE_NAMES:
        return prefix + _WHOLE_NAMES[own]
    stem, _, suffix = own.rpartition(".") if own.endswith((".weight", ".bias")) else (own, "", "weight")
    if match and stem == "post_attention_layernorm" and architecture in _KEEP_POST_ATTENTION_NORM:
        return f"{prefix}post_attention_norm.{suffix}"
    return f"{prefix}{table[stem]}.{suffix}" if stem in table else None


def renamed(folder: Path, tensors: Iterable[Tensor], architecture: str) -> Iterator[Tensor]:
    for tensor in _stacked(folder, (tensor for tensor in tensors if not is_skipped(tensor.name))):
        if (name := gguf_name(tensor.name, architecture)) is None:
            raise ValueError(f"{folder} has the unsupported tensor {shown(tensor.name)}")
        # llama.cpp reads fused experts in only some architectures, and its converter splits the rest.
        if ".ffn_gate_up_exps." in name and len(tensor.shape) == 3 and architecture != "gemma4":
            yield from (
                _half(tensor, name.replace("gate_up", part), i) for i, part in enumerate(("gate", "up"))
            )
        else:
            yield replace(tensor, name=name)


def _stacked(folder: Path, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    stacks: dict[str, dict[int, Tensor]] = {}
    for tensor in tensors:
        if match := re.fullmatch(r"(.+\.experts)\.(\d{1,9})(\..+)", tensor.name):
            stacks.setdefault(match[1] + match[3], {})[int(match[2])] = tensor
        else:
            yield tensor
    for name, experts in stacks.items():
        if max(experts) != len(experts) - 1 or len({(t.type, t.shape) for t in experts.values()}) > 1:
            raise ValueError(f"{folder}: the experts of {shown(name)} have gaps, or differ in shape or type")
        yield _stack(name, [experts[index] for index in range(len(experts))])


def _stack(name: str, parts: list[Tensor]) -> Tensor:
    def read() -> np.ndarray:
        rows = np.empty((len(parts), parts[0].nbytes), np.uint8)
        for row, part in zip(rows, parts, strict=True):
            row[:] = part.read()
        return rows.ravel()

    return Tensor(name, parts[0].type, (len(parts), *parts[0].shape), read)


def _half(fused: Tensor, name: str, index: int) -> Tensor:
    count, rows, width = fused.shape
    return Tensor(
        name,
        fused.type,
        (count, rows // 2, width),
        lambda: fused.read().reshape(count, 2, -1)[:, index].flatten(),
    )
