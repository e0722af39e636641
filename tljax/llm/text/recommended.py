"""The sampling settings that a model's file recommends."""

import warnings

import numpy as np

from tljax.llm.files import ModelFile

PREFIX = "general.sampling."
SUPPRESSED = "tokenizer.ggml.suppress_tokens"
_NAMES: dict[str, tuple[str, type]] = {
    "temp": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repeat_penalty", float),
    "penalty_last_n": ("repeat_last_n", int),
}
# Each switches on a part of llama.cpp's sampler that tljax lacks.
_UNSUPPORTED = ("mirostat", "xtc_probability", "sequence")


def sampling_settings(file: ModelFile) -> dict[str, float]:
    if ignored := [PREFIX + key for key in _UNSUPPORTED if np.any(file.metadata.get(PREFIX + key))]:
        warnings.warn(f"{file.path} sets {', '.join(ignored)}, which tljax does not apply", stacklevel=4)
    settings: dict[str, float] = {
        name: file.setting(PREFIX + key, kind)
        for key, (name, kind) in _NAMES.items()
        if PREFIX + key in file.metadata
    }
    if "top_k" in settings:  # llama.cpp takes any that is not positive as no limit.
        settings["top_k"] = max(settings["top_k"], 0)
    return settings


def suppressed_ids(file: ModelFile, vocab_size: int) -> frozenset[int]:
    ids = np.asarray(file.metadata.get(SUPPRESSED, ()))
    if ids.size and (ids.ndim != 1 or ids.dtype.kind not in "iu"):
        raise ValueError(f"{file.path}: {SUPPRESSED} should be an array of token ids")
    return frozenset(index for index in ids.tolist() if 0 <= index < vocab_size)
