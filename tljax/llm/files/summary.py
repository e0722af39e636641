"""A model file described for a person."""

import math
from collections import defaultdict
from typing import Any

import jax
import numpy as np

from tljax.llm.files import ModelFile, Tensor
from tljax.llm.files.loading import read_config
from tljax.llm.model.block import Mixer
from tljax.llm.model.cache import state_types
from tljax.llm.model.config import Config
from tljax.llm.text import Tokenizer
from tljax.ops.precision import precision_of

__all__ = ["describe"]

_TYPICAL_CONTEXT = 4096


def describe(file: ModelFile) -> str:
    """The architecture, the type mix and the memory needed. A model that cannot be run is an error."""
    config = read_config(file)
    tensors = list(file.tensors.values())
    name = "".join(filter(str.isprintable, file.setting("general.name", str, file.path.name)))
    is_tied = config.causal and "output.weight" not in file.tensors
    rows = {
        "name": [name],
        "architecture": [config.architecture],
        "parameters": [f"{_parameters(tensors):,}" + ", tied embeddings" * is_tied],
        "layers": [f"{config.layers} of width {config.width}, feed-forward {config.ffn_width}"],
        "attention": [
            f"{config.heads} heads of size {config.head_dim}, {config.kv_heads} for keys and values"
        ],
        **_further_parts(config),
        "rope": [_rope(config)] if config.ropes else [],
        "context": [f"{config.context_length:,} tokens"],
        "tokenizer": [_tokenizer(config, file)],
        "types": _type_mix(tensors),
        "memory": _memory(config, sum(tensor.nbytes for tensor in tensors)),
    }
    return "\n".join(
        f"{'' if index else label:<14}{line}"
        for label, lines in rows.items()
        for index, line in enumerate(lines)
    )


def _parameters(tensors: list[Tensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)


def _further_parts(config: Config) -> dict[str, list[str]]:
    rows = {}
    if window := config.window:
        rows["window"] = [f"{window.size:,} tokens, in {sum(window.layers)} layers"]
    if latent := config.latent:
        rows["latent"] = [
            f"{latent.rank} values a token, from which each head makes its key and a value of size "
            f"{latent.value_dim}"
        ]
    if states := [size for block in config.blocks if (size := _recurrent_bytes(block.mixer))]:
        rows["recurrent"] = [
            f"{len(states)} layers, which keep {_size(sum(states))} for a text of any length"
        ]
    if experts := config.experts:
        shared = f", and a shared one of width {experts.shared_width}" if experts.shared_width else ""
        rows["experts"] = [
            f"{experts.used} of {experts.count} for each token, of width {experts.width}{shared}"
        ]
    if config.embeds:
        rows["embeddings"] = [
            f"{config.pooling or 'mean'} pooling" + ", from an encoder" * (not config.causal)
        ]
    return rows


def _recurrent_bytes(mixer: Mixer) -> int:
    """Only a recurrence overwrites its state even in the shortest text."""
    return _bytes(mixer.state_types((), 1, np.float32)) if mixer.overwrites(1) else 0


def _bytes(types: Any) -> int:
    return sum(math.prod(kind.shape) * kind.dtype.itemsize for kind in jax.tree.leaves(types))


def _rope(config: Config) -> str:
    kind = "YaRN" if config.yarn else "linear"
    scaled = (
        ", LongRoPE"
        if config.long_rope
        else f", {kind} scaling by {1 / config.rope_scale:g}" * (config.rope_scale != 1)
    )
    partial = f", on {config.rope_dims} of a head's {config.head_dim}" if config.rope_dims else ""
    factors = ", a factor for each frequency" if config.rope_factors else ""
    return f"base {config.rope_base:,.0f}{scaled}{factors}{partial}"


def _tokenizer(config: Config, file: ModelFile) -> str:
    tokenizer = Tokenizer.from_file(file)
    template = "a chat template" if tokenizer.has_chat_template else "no chat template"
    return f"{tokenizer.kind}, {config.vocab_size:,} tokens, {template}"


def _type_mix(tensors: list[Tensor]) -> list[str]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.type].append(tensor)
    total = _parameters(tensors)
    lines = [
        f"{name:<7}{_parameters(group) / total:6.1%} of the parameters, {_size(sum(t.nbytes for t in group))}"
        for name, group in sorted(groups.items(), key=lambda item: -_parameters(item[1]))
    ]
    return [*lines, f"{8 * sum(tensor.nbytes for tensor in tensors) / total:.2f} bits a parameter"]


def _memory(config: Config, weights: int) -> list[str]:
    """The cache is float16 with int8 activations, and float32 without."""
    if not config.causal:
        return [f"{_size(weights)} of weights"]

    def total(length: int, activations: str) -> str:
        return _size(weights + _bytes(state_types(config, (), length, precision_of(activations).cache_dtype)))

    lengths = sorted({min(_TYPICAL_CONTEXT, config.context_length), config.context_length})
    totals = [
        f"{total(n, 'int8')} with a cache of {n:,} tokens, or {total(n, 'f32')} with f32 activations"
        for n in lengths
    ]
    return [f"{_size(weights)} of weights", *totals]


def _size(nbytes: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} bytes"
