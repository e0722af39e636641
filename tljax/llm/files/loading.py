"""From a model file to its Config and its Model."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from tljax.llm.families import family_of
from tljax.llm.families.gguf_keys import Keys
from tljax.llm.files import ModelFile, Tensor, open_model
from tljax.llm.files.disk import Joined, Span
from tljax.llm.files.model_file import FLOAT_DTYPES, shown
from tljax.llm.model.config import Config, model_slots
from tljax.llm.model.forward import Model, fields_from
from tljax.llm.model.mesh import check_mesh
from tljax.llm.model.shards import copied, planned
from tljax.llm.text import Tokenizer
from tljax.ops.precision import default_activations, precision_of
from tljax.quant import QTensor, memory
from tljax.quant.layout import TILE_ROWS
from tljax.quant.qtensor import Spec, make_spec, repack_into

_READERS = 2
# A reader holds about this much beside the model, or one tensor where a checkpoint's must be converted.
_PIECE_BYTES = 1 << 21


# Takes the start and the length of some of a tensor's bytes, and gives what reads them.
_Part = Callable[[int, int], Callable[[], np.ndarray]]


class _Piece(NamedTuple):
    room: np.ndarray
    read: Callable[[], np.ndarray]
    spec: Spec


def load(
    source: str | os.PathLike[str], activations: str | None = None, mesh: Mesh | None = None
) -> tuple[Model, Tokenizer]:
    """Open a GGUF file, a checkpoint folder, a hub id, or `owner/repo:Q4_K_M`. The weights stay packed.

    `activations` is "f32" by default on a CPU, and the device's 16-bit type, "bf16" or "f16", elsewhere.
    "int8" is ggml's mode, and faster on a CPU. "integer" also makes gradients faster.

    On a `mesh` with `data`, `fsdp` and `tensor` axes, each device reads only its own part of the weights.
    """
    if mesh is not None:
        check_mesh(mesh)
    if activations is None:
        activations = default_activations(None if mesh is None else mesh.local_devices[0])
    precision_of(activations)
    file = open_model(source)
    config, tokenizer = read_config(file), Tokenizer.from_file(file)
    return read_model(file, config, activations, mesh), tokenizer


def read_model(file: ModelFile, config: Config, activations: str, mesh: Mesh | None = None) -> Model:
    """Layers whose tensors `file` does not list are left empty."""
    fields = fields_from(read_weights(file.tensors, config, mesh), config.layers)
    return Model(**fields, config=config, activations=activations, mesh=mesh)


def read_weights(tensors: Mapping[str, Tensor], config: Config, mesh: Mesh | None = None) -> dict[str, Any]:
    slots = {name: slot for name, slot in model_slots(config, tensors).items() if name in tensors}
    dense = {
        name: tensors[name].to_array().reshape(slot.shape)
        for name, slot in slots.items()
        if not slot.is_matrix
    }
    matrices = {name: tensors[name] for name, slot in slots.items() if slot.is_matrix}
    with ThreadPoolExecutor(_READERS) as readers:
        if mesh is not None:
            shards = {name: _read_shards(name, tensor, mesh, readers) for name, tensor in matrices.items()}
            return copied(dense, mesh) | shards
        if jax.default_backend() == "cpu":
            return jax.device_put(dense) | _read_matrices(matrices, readers)
        # The host may have less memory than the accelerator, so it holds one matrix at a time.
        each = {name: _read_matrices({name: tensor}, readers)[name] for name, tensor in matrices.items()}
        return jax.device_put(dense) | each


def _read_matrices(tensors: Mapping[str, Tensor], readers: Executor) -> dict[str, QTensor]:
    specs = {name: make_spec(tensor.type, tensor.shape) for name, tensor in tensors.items()}
    shapes = [(*tensors[name].shape[:-2], *spec.tiles_shape) for name, spec in specs.items()]
    rooms = dict(zip(specs, memory.reserve(shapes), strict=True))

    # The largest go first, while the rest of the model takes no memory yet.
    names = sorted(specs, key=lambda name: -rooms[name].size)
    _fill(
        [piece for name in names for piece in _whole(rooms[name], tensors[name].read, specs[name])], readers
    )
    on_device = jax.block_until_ready(jax.device_put(rooms))
    return {name: QTensor(tiles, specs[name]) for name, tiles in on_device.items()}


def _read_shards(name: str, tensor: Tensor, mesh: Mesh, readers: Executor) -> QTensor:
    """Reads the rows that this process's devices hold, each once."""
    plan = planned(name, QTensor.abstract(tensor.type, tensor.shape), mesh)
    spec, shape = plan.whole, plan.data.shape
    part = tensor.read.part if isinstance(tensor.read, Span | Joined) else _in_memory(tensor.read())

    @functools.cache
    def rows(*ranges: range) -> np.ndarray:
        (room,) = memory.reserve([(*map(len, ranges), *shape[-2:])])
        *stack, tiles = ranges
        room[..., max(spec.tiles_shape[0] - tiles.start, 0) :, :, :] = 0
        _fill(_pieces(room, part, spec, stack[0].start if stack else 0, tiles.start), readers)
        return room

    def shard(index: Any) -> np.ndarray:
        ranges = (range(size)[own] for size, own in zip(shape[:-2], index, strict=False))
        return np.ascontiguousarray(rows(*ranges)[..., index[-2], :])

    data = jax.make_array_from_callback(shape, plan.data.sharding, shard)
    return replace(plan, data=jax.block_until_ready(data))


def _in_memory(raw: np.ndarray) -> _Part:
    return lambda start, count: lambda: raw.reshape(-1)[start : start + count]


def _fill(pieces: Iterable[_Piece], readers: Executor) -> None:
    list(readers.map(lambda piece: repack_into(piece.room, piece.read(), piece.spec), pieces))


def _whole(room: np.ndarray, read: Callable[[], np.ndarray], spec: Spec) -> Iterable[_Piece]:
    return _pieces(room, read.part, spec) if isinstance(read, Span | Joined) else [_Piece(room, read, spec)]


def _pieces(
    room: np.ndarray, part: _Part, spec: Spec, first_matrix: int = 0, first_tile: int = 0
) -> Iterator[_Piece]:
    """`room` takes a stack's matrices and their tiles from these on."""
    row_bytes = spec.format.row_bytes(spec.k)
    step = max(_PIECE_BYTES // (TILE_ROWS * row_bytes), 1)
    for index, matrix in enumerate(room.reshape(-1, *room.shape[-3:]), first_matrix):
        stored = matrix[: max(spec.tiles_shape[0] - first_tile, 0)]
        for tile in range(0, len(stored), step):
            piece, first = stored[tile : tile + step], (first_tile + tile) * TILE_ROWS
            rows = min(len(piece) * TILE_ROWS, spec.n - first)
            yield _Piece(
                piece, part((index * spec.n + first) * row_bytes, rows * row_bytes), replace(spec, n=rows)
            )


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
