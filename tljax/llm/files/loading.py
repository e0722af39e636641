"""From a model file to a Model."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import jax

from tljax.llm.files import ModelFile, Tensor, open_model
from tljax.llm.files.inventory import ROPE_FACTORS, read_factors
from tljax.llm.model.config import Config
from tljax.llm.model.tensors import model_slots
from tljax.llm.model.transformer import Model, fields_from
from tljax.llm.text import Tokenizer
from tljax.quant import QTensor, memory
from tljax.quant.matmul import check_activations
from tljax.quant.qtensor import make_spec, repack_into

# Each reader holds one tensor's bytes beside the model.
_READERS = 2


def load(source: str | os.PathLike[str], activations: str = "f32") -> tuple[Model, Tokenizer]:
    """Open a GGUF file, a checkpoint folder, a hub id, or `owner/repo:Q4_K_M`. The weights stay packed.

    `activations="int8"` is ggml's mode, and faster on a CPU.
    """
    check_activations(activations)
    file = open_model(source)
    config, tokenizer = Config.from_file(file), Tokenizer.from_file(file)
    return read_model(file, config, activations), tokenizer


def read_model(file: ModelFile, config: Config, activations: str) -> Model:
    slots = {name: slot for name, slot in model_slots(config, file.tensors).items() if name in file.tensors}
    dense = {
        name: file.tensors[name].to_array().reshape(slot.shape)
        for name, slot in slots.items()
        if not slot.is_matrix
    }
    matrices = _read_matrices({name: file.tensors[name] for name, slot in slots.items() if slot.is_matrix})
    return Model(
        **fields_from(jax.device_put(dense) | matrices, config.layers),
        rope_factors=read_factors(file, ROPE_FACTORS, config) if ROPE_FACTORS in file.tensors else None,
        config=config,
        activations=activations,
    )


def _read_matrices(tensors: Mapping[str, Tensor]) -> dict[str, QTensor]:
    specs = {name: make_spec(tensor.type, tensor.shape) for name, tensor in tensors.items()}
    shapes = [(*tensors[name].shape[:-2], *spec.tiles_shape) for name, spec in specs.items()]
    rooms = dict(zip(specs, memory.reserve(shapes), strict=True))

    def read(name: str) -> None:
        repack_into(rooms[name], tensors[name].read(), specs[name])

    # The largest go first, while the rest of the model takes no memory yet.
    with ThreadPoolExecutor(_READERS) as readers:
        list(readers.map(read, sorted(specs, key=lambda name: -rooms[name].size)))
    return {name: QTensor(tiles, specs[name]) for name, tiles in jax.device_put(rooms).items()}
