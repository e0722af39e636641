"""The state of a run on disk."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tljax.llm.files import Tensor, read_gguf, write_gguf
from tljax.llm.lora.options import Options

VERSION = 2
_KIND = "tljax.checkpoint"


class State(NamedTuple):
    """The adapter and Adam's two moments, each as one vector: by sorted name, `a` and then `b`."""

    parameters: Any
    mean: Any
    variance: Any


class Checkpoint(NamedTuple):
    step: int
    state: State
    options: Options
    identity: dict[str, Any]  # what a resumed run must have in common with this one
    version: int = VERSION


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    metadata: dict[str, Any] = {
        "general.type": _KIND,
        f"{_KIND}.version": VERSION,
        f"{_KIND}.step": checkpoint.step,
        f"{_KIND}.options": json.dumps(dataclasses.asdict(checkpoint.options)),
        f"{_KIND}.identity": json.dumps(checkpoint.identity),
    }
    metadata[f"{_KIND}.sha256"] = _digest(metadata, checkpoint.state)
    write_gguf(path, metadata, [Tensor.from_array(*named) for named in checkpoint.state._asdict().items()])
    with path.open("rb+") as stream:
        os.fsync(stream.fileno())


def read_checkpoint(path: Path) -> Checkpoint:
    if not path.exists():
        raise FileNotFoundError(f"there is no checkpoint {path} to resume: leave out `resume` to start a run")
    damaged = ValueError(f"{path} is damaged, or is no checkpoint: start again with `overwrite`")
    try:
        file = read_gguf(path)
        version = file.setting(f"{_KIND}.version", int)
    except ValueError as error:
        raise damaged from error
    if version > VERSION:
        raise ValueError(f"{path} is a checkpoint of version {version}, newer than {VERSION}: update tljax")
    try:
        state = State(*(file.tensors[name].to_array() for name in State._fields))
        options, identity = (
            json.loads(file.setting(f"{_KIND}.{key}", str)) for key in ("options", "identity")
        )
        options["targets"] = tuple(options["targets"])
        checkpoint = Checkpoint(
            file.setting(f"{_KIND}.step", int), state, Options(**options), identity, version
        )
    except (KeyError, TypeError, ValueError) as error:
        raise damaged from error
    if file.metadata.get(f"{_KIND}.sha256") != _digest(file.metadata, state):
        raise damaged
    return checkpoint


def _digest(metadata: Mapping[str, Any], state: State) -> str:
    digest = hashlib.sha256()
    fields = [metadata[f"{_KIND}.{key}"] for key in ("version", "step", "options", "identity")]
    if fields[0] != 1:  # Version 1 covers only the state.
        digest.update(json.dumps(list(map(str, fields))).encode())
    for vector in state:
        digest.update(np.ascontiguousarray(vector).data)
    return digest.hexdigest()
