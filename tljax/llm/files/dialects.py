"""GGUF files from Ollama's and Google's converters, in the form that llama.cpp's converter writes.

A file is translated when it is opened, so what `quantize` and `merge` write from it opens in llama.cpp too.
"""

from collections.abc import Callable

import numpy as np

from tljax.llm.files.model_file import HAS_TOWER, ModelFile

_GEMMA3_1B_LAYERS, _LARGER_GEMMA3_LAYERS = 26, (34, 48, 62)


def standardized(file: ModelFile) -> ModelFile:
    translate = _DIALECTS.get(file.setting("general.architecture", str, ""))
    return translate(file) if translate else file


def _llama(file: ModelFile) -> ModelFile:
    """Ollama states the head size under a key of its own, and takes the width over the heads for rope's."""
    if "llama.attention.head_dim" not in file.metadata:
        return file
    metadata, size = dict(file.metadata), file.setting("llama.attention.head_dim", int)
    del metadata["llama.attention.head_dim"]
    for key in ("llama.attention.key_length", "llama.attention.value_length"):
        if (own := file.setting(key, int, size)) != size:
            raise ValueError(f"{file.path}: llama.attention.head_dim is {size}, but {key} is {own}")
        metadata[key] = size
    heads = max(file.setting("llama.attention.head_count", int), 1)
    if (
        file.setting("llama.rope.dimension_count", int, 0)
        == file.setting("llama.embedding_length", int) // heads
    ):
        metadata["llama.rope.dimension_count"] = size
    return ModelFile(file.path, metadata, file.tensors)


def _gemma3(file: ModelFile) -> ModelFile:
    """Both describe the vision tower in the model's file. Ollama leaves out what its engine assumes."""
    metadata = {k: v for k, v in file.metadata.items() if not k.startswith(("gemma3.mm.", "gemma3.vision."))}
    tensors = {name: tensor for name, tensor in file.tensors.items() if not name.startswith(("v.", "mm."))}
    if len(metadata) < len(file.metadata):
        metadata[HAS_TOWER] = True
    if "gemma3.rope.freq_base" in metadata and "gemma3.rope.local.freq_base" not in metadata:
        return ModelFile(file.path, metadata, tensors)

    metadata.setdefault("gemma3.rope.freq_base", metadata.pop("gemma3.rope.global.freq_base", 1e6))
    metadata.setdefault("gemma3.rope.freq_base_swa", metadata.pop("gemma3.rope.local.freq_base", 1e4))
    metadata.setdefault("gemma3.attention.layer_norm_rms_epsilon", float(np.float32(1e-6)))
    layers = file.setting("gemma3.block_count", int)
    if layers == _GEMMA3_1B_LAYERS:  # Its file states a cap that the model does not have.
        metadata.pop("gemma3.final_logit_softcapping", None)
    if layers in _LARGER_GEMMA3_LAYERS and "gemma3.rope.scaling.factor" not in metadata:
        metadata |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    # The token for an image comes last, and has no row in the embedding.
    for key in (f"tokenizer.ggml.{name}" for name in ("tokens", "scores", "token_type")):
        if isinstance(metadata.get(key), list | np.ndarray) and "token_embd.weight" in tensors:
            metadata[key] = metadata[key][: tensors["token_embd.weight"].shape[0]]
    return ModelFile(file.path, metadata, tensors)


_DIALECTS: dict[str, Callable[[ModelFile], ModelFile]] = {"llama": _llama, "gemma3": _gemma3}
