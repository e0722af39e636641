"""The state of a run on disk, and the digests that tell whether a resumed run is the same one.

Checkpoints hold these digests, so what they cover must not change.
"""

import dataclasses
import hashlib
import json
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tljax.llm.data import Examples, Source
from tljax.llm.data.passages import Matches
from tljax.llm.files import Tensor, read_gguf, write_gguf
from tljax.llm.files.pretrained.safetensors import read_weights
from tljax.llm.lora.batches import sides_of
from tljax.llm.lora.loss_scale import LossScale
from tljax.llm.lora.options import Options

VERSION = 3
_KIND = "tljax.checkpoint"
_FOLDER_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
)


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
    replaces: str = ""  # the digest of the adapter file that this run wrote, or was allowed to replace
    loss_scale: LossScale = LossScale()
    version: int = VERSION


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    options = {name: own for name, own in dataclasses.asdict(checkpoint.options).items() if own is not None}
    metadata: dict[str, Any] = {
        "general.type": _KIND,
        f"{_KIND}.version": VERSION,
        f"{_KIND}.step": checkpoint.step,
        f"{_KIND}.options": json.dumps(options),
        f"{_KIND}.identity": json.dumps(checkpoint.identity),
        f"{_KIND}.replaces": checkpoint.replaces,
    }
    if checkpoint.loss_scale != LossScale():
        metadata[f"{_KIND}.loss_scale"] = json.dumps(checkpoint.loss_scale._asdict())
    metadata[f"{_KIND}.sha256"] = _checksum(metadata, checkpoint.state)
    write_gguf(path, metadata, [Tensor.from_array(*named) for named in checkpoint.state._asdict().items()])


def read_checkpoint(path: Path) -> Checkpoint:
    if not path.exists():
        raise FileNotFoundError(f"there is no checkpoint {path} to resume: leave out `resume` to start a run")
    try:
        file = read_gguf(path)
        if (version := file.setting(f"{_KIND}.version", int)) <= VERSION:
            state = State(*(file.tensors[name].to_array() for name in State._fields))
            if file.metadata[f"{_KIND}.sha256"] != _checksum(file.metadata, state):
                raise ValueError("its checksum differs")
            options, identity = (json.loads(file.metadata[f"{_KIND}.{k}"]) for k in ("options", "identity"))
            options = Options(**options | {"targets": tuple(options["targets"])})
            step, replaces = file.setting(f"{_KIND}.step", int), file.setting(f"{_KIND}.replaces", str, "")
            scale = LossScale(**json.loads(file.setting(f"{_KIND}.loss_scale", str, "{}")))
            return Checkpoint(step, state, options, identity, replaces, scale, version)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is no checkpoint: remove it, and start again") from error
    raise ValueError(f"{path} is a checkpoint of version {version}, newer than {VERSION}: update tljax")


def check_same_run(
    path: Path,
    checkpoint: Checkpoint,
    now: Mapping[str, Any],
    has_folder: bool,
    same_bytes: Mapping[str, str],
) -> None:
    """Refuse what the user changed since `checkpoint`, and warn of what tljax now reads differently.

    `same_bytes` holds the `source_digest` of each present data set, with the checkpoint's own options.
    """
    then, trusted, reread = checkpoint.identity, [], []
    is_first = checkpoint.version == 1
    if now.get("DPO beta") and not then.get("DPO beta"):
        raise ValueError(
            f"cannot resume {path}: it did not train on pairs, and the data holds pairs; "
            "if the data is the same, leave them out with `columns` chosen=,rejected="
        )
    for what, value in now.items():
        earlier = then.get(what)
        if is_first and isinstance(value, dict) and isinstance(earlier, str):
            # Version 1 digested records and folders as it read them, so a mismatch proves nothing.
            trusted += [what] * (earlier != value["records"])
        elif is_first and what == "model" and has_folder:
            trusted.append(what)
        elif isinstance(value, dict) and isinstance(earlier, dict):
            if earlier["records"] != value["records"] and earlier["source"] != same_bytes.get(what, ""):
                if not then.get("reading of version 1"):
                    raise ValueError(f"cannot resume {path}: the {what} is not the same")
                trusted.append(what)
            elif earlier["tokens"] != value["tokens"]:
                reread.append(what)
        elif earlier != value:
            numbers = isinstance(earlier, int | float) and isinstance(value, int | float)
            change = f"was {earlier}, and is now {value}" if numbers else "is not the same"
            raise ValueError(f"cannot resume {path}: the {what} {change}")
    if trusted:
        warnings.warn(
            f"{path} comes from a checkpoint of version 1, which cannot vouch for the "
            f"{' and the '.join(trusted)}: the run goes on, trusting that you gave the same files",
            stacklevel=1,
        )
    if reread:
        warnings.warn(
            f"{path} was written by a release that read the {' and the '.join(reread)} differently: "
            "the run goes on, but its examples, their order and the held-out ones may differ",
            stacklevel=1,
        )


def model_digest(path: Path) -> str:
    """Covers the weights, settings and tokenizer as they are stored, but no name or description."""
    if path.is_dir():
        metadata, tensors = {name: file_digest(path / name) for name in _FOLDER_FILES}, read_weights(path)
    else:
        metadata, tensors = (file := read_gguf(path)).metadata, file.tensors
    settings = sorted(item for item in metadata.items() if not item[0].startswith("general."))
    digest = _json_digest(settings)
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.type}".encode())
        digest.update(tensor.read().data)
    return digest.hexdigest()


def data_digests(source: Source, examples: Examples | Matches, options: Options) -> dict[str, Any]:
    """Of the source as given, of what its records say, and of the tokens to which they led."""
    tokens = hashlib.sha256()
    for side in (side for item in examples for side in sides_of(item)):
        tokens.update(side.tokens.astype("<i4").tobytes() + side.mask.tobytes())
    return {
        "source": source_digest(source, options),
        "records": examples.digest,
        "tokens": tokens.hexdigest(),
    }


def source_digest(source: Any, options: Options) -> str | None:
    """Of a file's bytes or a list of records, with the options that say how to read them."""
    given = file_digest(source) if isinstance(source, Path) else _json_digest(source).hexdigest()
    how = [sorted((options.columns or {}).items()), *filter(None, [options.encoding])]
    return given and _json_digest([given, *how]).hexdigest()


def file_digest(path: Path) -> str | None:
    """None for what is absent, and for a pipe, which can be read only once."""
    if not path.is_file():
        return None
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _json_digest(values: Iterable[Any]) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        return value.tolist() if hasattr(value, "tolist") else repr(value)

    digest = hashlib.sha256()
    for value in values:
        digest.update(json.dumps(value, skipkeys=True, default=plain).encode())
    return digest


def _checksum(metadata: Mapping[str, Any], state: State) -> str:
    fields = [metadata[f"{_KIND}.{key}"] for key in ("version", "step", "options", "identity")]
    fields += filter(None, [metadata.get(f"{_KIND}.loss_scale")])
    digest = _json_digest([] if fields[0] == 1 else [list(map(str, fields))])  # Version 1 covers the state.
    for vector in state:
        digest.update(np.ascontiguousarray(vector).data)
    return str(digest.hexdigest())
