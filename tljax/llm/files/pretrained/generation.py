"""generation_config.json as GGUF metadata, with the keys and types of llama.cpp's converter."""

from pathlib import Path
from typing import Any

import numpy as np

from tljax.llm.files.disk import read_json

# Of two names for one key, the later wins.
_KEYS: dict[str, tuple[str, type]] = {
    "top_k": ("top_k", np.int32),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "temperature": ("temp", float),
    "repetition_penalty": ("penalty_repeat", float),
    "penalty_repeat": ("penalty_repeat", float),
    "penalty_last_n": ("penalty_last_n", np.int32),
    "xtc_probability": ("xtc_probability", float),
    "xtc_threshold": ("xtc_threshold", float),
    "mirostat": ("mirostat", np.int32),
    "mirostat_tau": ("mirostat_tau", float),
    "mirostat_eta": ("mirostat_eta", float),
    "sequence": ("sequence", str),
}


def generation_metadata(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    given, metadata = read_json(path), {}
    for name, value in ((name, given.get(name)) for name in (*_KEYS, "suppress_tokens")):
        try:
            if value is not None and name in _KEYS:
                metadata[f"general.sampling.{_KEYS[name][0]}"] = _KEYS[name][1](value)
            elif value:
                metadata["tokenizer.ggml.suppress_tokens"] = np.array(value, np.int32).reshape(len(value))
        except (TypeError, ValueError, OverflowError):
            raise ValueError(f"{path}: {name} cannot be {value!r:.60}") from None
    return metadata
