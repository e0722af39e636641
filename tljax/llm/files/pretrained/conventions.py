"""Where a GGUF holds a checkpoint's values in another order or form."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tljax.llm.files.model_file import ModelFile, Tensor
from tljax.llm.files.settings import gemma3_query_size
from tljax.llm.model.architectures import ARCHITECTURES

# transformers multiplies by one more than these architectures' norm weights.
_NORMS_AROUND_ZERO = ("qwen35", "qwen35moe", "gemma3")


def converted(tensor: Tensor, architecture: str, keys: Mapping[str, Any], config: ModelFile) -> Tensor:
    """`tensor` has its GGUF name already, and `keys` are the architecture's."""
    stem = _stem(tensor.name)
    if stem in ("ssm_conv1d", "ffn_gate_inp_shexp"):
        tensor = replace(tensor, shape=tuple(size for size in tensor.shape if size != 1) or (1,))
    if len(tensor.shape) == 1 or stem in ("ssm_conv1d", "ffn_gate_inp"):
        tensor = _mapped(tensor, lambda values: values)
    if stem == "ssm_a":
        tensor = _mapped(tensor, lambda logarithms: -np.exp(logarithms))
    if architecture in _NORMS_AROUND_ZERO and stem.endswith("norm") and stem != "ssm_norm":
        tensor = _mapped(tensor, lambda weights: weights + 1)
    if architecture == "gemma3" and stem == "attn_q_norm":
        tensor = _mapped(tensor, lambda weights: weights * _query_correction(keys, config))
    if found := reordering(tensor.name, tensor.shape, architecture, keys, config.path.parent):
        tensor = _reordered(tensor, *found)
    return tensor


def reordering(
    name: str, shape: tuple[int, ...], architecture: str, keys: Mapping[str, Any], source: Path
) -> tuple[int, np.ndarray] | None:
    """The axis along which a GGUF reorders this tensor, and the checkpoint's index at each of its places."""
    stem = _stem(name)
    if stem in ("attn_q", "attn_k") and ARCHITECTURES[architecture].rope_interleaved:
        # transformers rotates row i of a head with row i + head_dim / 2; the GGUF has them side by side.
        if (dim := keys["attention.key_length"]) % 2 or shape[0] % dim:
            raise ValueError(f"{source}: the rows of {name} do not make heads of {dim} in pairs")
        return 0, np.arange(shape[0]).reshape(-1, 2, dim // 2).swapaxes(1, 2).ravel()
    by_value_head = stem in ("attn_qkv", "attn_gate") or (stem.startswith("ssm_") and stem != "ssm_norm")
    if not by_value_head or "ssm.group_count" not in keys:
        return None
    # transformers groups the value heads of each key head; in the GGUF they take turns.
    key_heads, value_heads, axis = keys["ssm.group_count"], keys["ssm.time_step_rank"], -(stem == "ssm_out")
    first = 2 * key_heads * keys["ssm.state_size"] if stem in ("attn_qkv", "ssm_conv1d") else 0
    if (
        not 0 < key_heads <= value_heads <= shape[axis] - first
        or value_heads % key_heads
        or (shape[axis] - first) % value_heads
    ):
        raise ValueError(f"{source}: {name} does not hold {value_heads} value heads on {key_heads} key heads")
    values = np.arange(first, shape[axis]).reshape(key_heads, value_heads // key_heads, -1)
    return axis % len(shape), np.concatenate([np.arange(first), values.swapaxes(0, 1).ravel()])


def _stem(name: str) -> str:
    return name.split(".")[2 if name.startswith("blk.") else 0]


def _query_correction(keys: Mapping[str, Any], config: ModelFile) -> np.float32:
    """A GGUF has no key for Gemma 3's attention scale, so an unusual one goes into the queries' norm."""
    names = ("block_count", "embedding_length", "attention.head_count", "attention.key_length")
    assumed = gemma3_query_size(*(keys[name] for name in names))
    if (own := config.setting("query_pre_attn_scalar", float)) <= 0:
        raise ValueError(f"{config.path}: query_pre_attn_scalar should be positive, got {own}")
    return np.float32((assumed / own) ** 0.5)


def _mapped(tensor: Tensor, function: Callable[[np.ndarray], np.ndarray]) -> Tensor:
    return replace(tensor, type="F32", read=lambda: function(tensor.to_array()).ravel().view(np.uint8))


def _reordered(tensor: Tensor, axis: int, order: np.ndarray) -> Tensor:
    return replace(
        tensor, read=lambda: tensor.read().reshape(*tensor.shape[: axis + 1], -1).take(order, axis).ravel()
    )
