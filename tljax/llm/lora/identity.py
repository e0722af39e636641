"""What a resumed run must have in common with its checkpoint.

Checkpoints hold these digests, so they cover what the user gave, and not what a release makes of it.
"""

import hashlib
import json
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tljax.llm.data import Examples
from tljax.llm.data.sources import Source
from tljax.llm.files import ModelFile, Tensor
from tljax.llm.files.pretrained.safetensors import read_weights
from tljax.llm.lora.batches import sides_of

Identity = dict[str, Any]

# Adding to these would change stored digests.
_FOLDER_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
)


def model_digest(file: ModelFile) -> str:
    """Covers the weights, settings and tokenizer as they are stored, but no name or description."""
    if not file.path.is_dir():
        return contents_digest(file.metadata, file.tensors)
    files = {name: _file_digest(file.path / name) for name in _FOLDER_FILES}
    return contents_digest(files, read_weights(file.path))


def contents_digest(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for key, value in sorted(metadata.items()):
        if not key.startswith("general."):
            digest.update(json.dumps([key, value], default=lambda numbers: numbers.tolist()).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.type}".encode())
        digest.update(tensor.read().data)
    return digest.hexdigest()


def data_digests(source: Source, examples: Examples, columns: Mapping[str, str] | None) -> dict[str, Any]:
    """Of the source as given, of what its records say, and of the tokens to which they led."""
    given = _file_digest(source) if isinstance(source, Path) else _json_digest(source)  # type: ignore[arg-type]
    tokens = hashlib.sha256()
    for side in (side for item in examples for side in sides_of(item)):
        tokens.update(side.tokens.astype("<i4").tobytes() + side.mask.tobytes())
    return {
        "source": given and _json_digest([given, sorted((columns or {}).items())]),
        "records": examples.digest,
        "tokens": tokens.hexdigest(),
    }


def check_same(checkpoint: Path, then: Identity, now: Identity, reread: Iterable[str] = ()) -> None:
    """Refuse a change by the user, and warn of one in tljax's reading, such as those in `reread`."""
    reread = list(reread)
    for what, value in now.items():
        earlier = then.get(what)
        if isinstance(value, dict) and isinstance(earlier, dict):
            same = any(value[key] and value[key] == earlier.get(key) for key in ("source", "records"))
            reread += [what] * (value["tokens"] != earlier.get("tokens"))
        else:
            same = value == earlier
        if not same:
            numbers = isinstance(earlier, int | float) and isinstance(value, int | float)
            change = f"was {earlier}, and is now {value}" if numbers else "is not the same"
            raise ValueError(f"cannot resume {checkpoint}: the {what} {change}")
    if reread:
        parts = " and the ".join(dict.fromkeys(reread))
        warnings.warn(
            f"{checkpoint} was written by a release that read the {parts} differently: "
            "the run goes on, but its examples, their order and the held-out ones may differ",
            stacklevel=1,
        )


def _file_digest(path: Path) -> str | None:
    """None for what is absent, and for a pipe, which can be read only once."""
    if not path.is_file():
        return None
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _json_digest(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(json.dumps(value, skipkeys=True, default=_plain).encode())
    return digest.hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else repr(value)
