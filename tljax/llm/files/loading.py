"""From a model file to its Config and its Model."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from tljax.llm.families import family_of
from tljax.llm.families.gguf_keys import Keys
from tljax.llm.files import ModelFile, Tensor, open_model
from tljax.llm.files.disk import Span
from tljax.llm.files.model_file import FLOAT_DTYPES, shown
from tljax.llm.model.config import Config, model_slots
from tljax.llm.model.forward import Model, fields_from
from tljax.llm.text import Tokenizer
from tljax.ops.precision import precision_of
from tljax.quant import QTensor, memory
from tljax.quant.layout import TILE_ROWS
from tljax.quant.qtensor import Spec, make_spec, repack_into

_READERS = 2
# A reader holds about this much beside the model, or one tensor where a checkpoint's must be converted.
_PIECE_BYTES = 1 << 21


class _Piece(NamedTuple):
    room: np.ndarray
    read: Callable[[], np.ndarray]
    spec: Spec


def load(source: str | os.PathLike[str], activations: str = "f32") -> tuple[Model, Tokenizer]:
    """Open a GGUF file, a checkpoint folder, a hub id, or `owner/repo:Q4_K_M`. The weights stay packed.

    `activations="int8"` is ggml's mode, and faster on a CPU. "integer" also makes gradients faster.
    """
    precision_of(activations)
    file = open_model(source)
    config, tokenizer = read_config(file), Tokenizer.from_file(file)
    return read_model(file, config, activations), tokenizer


def read_model(file: ModelFile, config: Config, activations: str) -> Model:
    """Layers whose tensors `file` does not list are left empty."""
    return Model(
        **fields_from(read_weights(file.tensors, config), config.layers),
        config=config,
        activations=activations,
    )


def read_weights(tensors: Mapping[str, Tensor], config: Config) -> dict[str, Any]:
    slots = {name: slot for name, slot in model_slots(config, tensors).items() if name in tensors}
    dense = {
        name: tensors[name].to_array().reshape(slot.shape)
        for name, slot in slots.items()
        if not slot.is_matrix
    }
    matrices = _read_matrices({name: tensors[name] for name, slot in slots.items() if slot.is_matrix})
    return jax.device_put(dense) | matrices


def _read_matrices(tensors: Mapping[str, Tensor]) -> dict[str, QTensor]:
    specs = {name: make_spec(tensor.type, tensor.shape) for name, tensor in tensors.items()}
    shapes = [(*tensors[name].shape[:-2], *spec.tiles_shape) for name, spec in specs.items()]
    rooms = dict(zip(specs, memory.reserve(shapes), strict=True))

    # The largest go first, while the rest of the model takes no memory yet.
    names = sorted(specs, key=lambda name: -rooms[name].size)
    pieces = [piece for name in names for piece in _pieces(rooms[name], tensors[name].read, specs[name])]
    with ThreadPoolExecutor(_READERS) as readers:
        list(readers.map(lambda piece: repack_into(piece.room, piece.read(), piece.spec), pieces))
    return {name: QTensor(tiles, specs[name]) for name, tiles in jax.device_put(rooms).items()}


def _pieces(room: np.ndarray, read: Callable[[], np.ndarray], spec: Spec) -> Iterator[_Piece]:
    if not isinstance(read, Span):
        yield _Piece(room, read, spec)
        return
    row_bytes = spec.format.row_bytes(spec.k)
    step = max(_PIECE_BYTES // (TILE_ROWS * row_bytes), 1)
    for index, matrix in enumerate(room.reshape(-1, *spec.tiles_shape)):
        for tile in range(0, len(matrix), step):
            first = tile * TILE_ROWS
            rows = min(step * TILE_ROWS, spec.n - first)
            part = read.part((index * spec.n + first) * row_bytes, rows * row_bytes)
            yield _Piece(matrix[tile : tile + step], part, replace(spec, n=rows))


def read_config(file: ModelFile) -> Config:
    """Read the settings, and refuse any setting or tensor that the model would not honour."""
    keys = Keys(file)
    config = family_of(file).config(keys)
    slots = model_slots(config, file.tensors)
    for name, tensor in file.tensors.items():
        if (slot := slots.get(name)) is None:
            if name in keys.read_tensors or _is_unused(file, config, name):
                continue
            raise ValueError(
                f"{file.path}: the tensor {shown(name)} is not supported in this {config.architecture} model"
            )
        # Some converters write a vector as a matrix of one row.
        if tensor.shape != slot.shape and (slot.is_matrix or tensor.shape != (1, *slot.shape)):
            raise ValueError(
                f"{file.path}: {name} has the shape {tensor.shape}, but the settings imply {slot.shape}"
            )
        if not slot.is_matrix and tensor.type not in FLOAT_DTYPES:
            raise ValueError(
                f"{file.path}: {name} is {tensor.type}; norms and biases must be F32, F16 or BF16"
            )
    for name, slot in slots.items():
        if slot.required and name not in file.tensors:
            raise ValueError(f"{file.path} lacks the tensor {name}")
    tokens = file.metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list) and len(tokens) != config.vocab_size:
        raise ValueError(f"{file.path} has {len(tokens)} tokens but an embedding of {config.vocab_size} rows")
    return config


def _is_unused(file: ModelFile, config: Config, name: str) -> bool:
    """Whether llama.cpp leaves the tensor unused too."""
    if (match := re.fullmatch(r"blk\.(\d{1,9})\.(.+)", name)) is None:
        return False
    if (layer := int(match[1])) >= config.layers:
        return layer < config.layers + file.setting(f"{config.architecture}.nextn_predict_layers", int, 0)
    own_keys = ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")
    return config.blocks[layer].mixer.source is not None and match[2] in own_keys
