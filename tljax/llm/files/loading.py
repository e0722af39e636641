"""From a model file to a Model."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from tljax.llm.files import ModelFile, open_model
from tljax.llm.model.config import Config
from tljax.llm.model.transformer import Model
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
    vectors = {name: tensor.to_array() for name, tensor in file.tensors.items() if len(tensor.shape) == 1}
    tensors: dict[str, Any] = jax.device_put(vectors) | _read_matrices(file)

    def with_prefix(prefix: str) -> dict[str, Any]:
        return {
            name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)
        }

    return Model(
        embedding=tensors["token_embd.weight"],
        layers=tuple(with_prefix(f"blk.{index}.") for index in range(config.layers)),
        norm=tensors["output_norm.weight"],
        head=tensors.get("output.weight"),
        rope_factors=tuple(vectors["rope_freqs.weight"].tolist()) if "rope_freqs.weight" in vectors else None,
        config=config,
        activations=activations,
    )


def _read_matrices(file: ModelFile) -> dict[str, QTensor]:
    specs = {name: make_spec(t.type, t.shape) for name, t in file.tensors.items() if len(t.shape) == 2}
    rooms = dict(zip(specs, memory.reserve([spec.tiles_shape for spec in specs.values()]), strict=True))

    def read(name: str) -> None:
        repack_into(rooms[name], file.tensors[name].read(), specs[name])

    # The largest go first, while the rest of the model takes no memory yet.
    with ThreadPoolExecutor(_READERS) as readers:
        list(readers.map(read, sorted(specs, key=lambda name: -rooms[name].size)))
    return {name: QTensor(tiles, specs[name]) for name, tiles in jax.device_put(rooms).items()}
