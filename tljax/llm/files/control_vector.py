"""Steering vectors as the GGUF files that llama.cpp takes with --control-vector."""

import math
import operator
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from tljax import ops
from tljax.llm.files import Tensor, read_gguf, write_gguf
from tljax.llm.files.model_file import shown
from tljax.llm.model.config import Config
from tljax.llm.model.forward import Model

_ARCHITECTURE = "controlvector"


def save_control_vector(
    path: str | os.PathLike[str], directions: Mapping[int, ArrayLike], model: Model
) -> None:
    """Write vectors [width] that llama.cpp adds at `blk.N.out`, by their layer N. It has none for layer 0."""
    if not directions:
        raise ValueError("there are no directions, so there is nothing to save")
    vectors = {operator.index(layer): np.asarray(vector, np.float32) for layer, vector in directions.items()}
    _check(vectors, model.config)
    metadata = {
        "general.architecture": _ARCHITECTURE,
        "controlvector.model_hint": model.config.architecture,
        "controlvector.layer_count": np.int32(len(vectors)),
    }
    tensors = [Tensor.from_array(f"direction.{layer}", vector) for layer, vector in sorted(vectors.items())]
    write_gguf(Path(path).expanduser(), metadata, tensors)


def load_control_vector(
    path: str | os.PathLike[str], model: Model, strength: float = 1.0
) -> dict[str, Callable[[Array], Array]]:
    """Hooks for `model.with_hooks` that add `strength` times each of the file's directions."""
    return read_control_vector(path, model.config, strength)


def read_control_vector(
    path: str | os.PathLike[str], config: Config, strength: float
) -> dict[str, Callable[[Array], Array]]:
    if isinstance(strength, float) and not math.isfinite(strength):
        raise ValueError(f"the strength must be a finite number, got {strength}")
    file = read_gguf(Path(path).expanduser())
    vectors: dict[int, np.ndarray] = {}
    try:
        for name, tensor in file.tensors.items():
            if (match := re.fullmatch(r"direction\.(\d{1,9})", name)) is None:
                raise ValueError(f"this is no control vector: its tensor {shown(name)} is not direction.N")
            vectors[int(match[1])] = vectors.get(int(match[1]), 0) + tensor.to_array()
        if not vectors:
            raise ValueError("this is no control vector: it holds no tensors")
        _check(vectors, config)
    except ValueError as error:
        raise ValueError(f"{file.path}: {error}") from None
    return {
        f"blk.{layer}.out": jax.tree_util.Partial(_add, ops.mul(vector, strength))
        for layer, vector in vectors.items()
    }


def _add(direction: Array, x: Array) -> Array:
    return ops.add(x, direction)


def _check(vectors: Mapping[int, np.ndarray], config: Config) -> None:
    if config.ends.stream_width != config.width:
        raise ValueError(
            f"llama.cpp applies no control vector to a {config.architecture} model, which has several "
            'residual streams: steer it with a hook on "blk.N.out"'
        )
    for layer, vector in vectors.items():
        if not 0 < layer < config.layers:
            raise ValueError(f"a direction's layer must be from 1 to {config.layers - 1}, got {layer}")
        if vector.shape != (config.width,):
            raise ValueError(
                f"direction {layer} has the shape {vector.shape}, but the model's width is {config.width}"
            )
        if not np.isfinite(vector).all():
            raise ValueError(f"direction {layer} holds NaN or infinity")
