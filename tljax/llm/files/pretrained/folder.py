"""A transformers checkpoint folder in GGUF's form, as llama.cpp's converter would write it."""

from pathlib import Path
from typing import Any

from tljax.llm.files.model_file import HAS_TOWER, OWN_YARN_BETAS, REPOSITORY, ModelFile, Tensor, shown
from tljax.llm.files.pretrained.conventions import converted
from tljax.llm.files.pretrained.names import renamed
from tljax.llm.files.pretrained.safetensors import read_weights
from tljax.llm.files.pretrained.settings import model_settings, read_settings
from tljax.llm.files.pretrained.tokenizer import generation_metadata, tokenizer_metadata
from tljax.llm.files.settings import READS_YARN_KEYS

_FILE_TYPES = {"F32": 0, "F16": 1, "BF16": 32}


def check_checkpoint(folder: Path) -> None:
    """Refuse what the small files show to be unsupported, so that no weights are downloaded in vain."""
    config, family = read_settings(folder / "config.json")
    model_settings(config, family)
    tokenizer_metadata(folder, config.metadata, config.setting("vocab_size", int))


def read_checkpoint(folder: Path) -> ModelFile:
    if not (folder / "config.json").exists():
        raise FileNotFoundError(f"{folder} is not a model's folder: it has no config.json and no GGUF file")
    config, family = read_settings(folder / "config.json")
    architecture, (keys, factors) = family.architecture, model_settings(config, family)
    repository = _repository(folder)
    metadata: dict[str, Any] = {
        "general.architecture": architecture,
        "general.type": "model",
        "general.name": repository.rpartition("/")[2] or folder.resolve().name,
        HAS_TOWER: "text_config" in config.metadata,
    }
    if repository:
        metadata[REPOSITORY] = repository
    betas = keys.get("rope.scaling.yarn_beta_fast", 32), keys.get("rope.scaling.yarn_beta_slow", 1)
    if betas != (32, 1) and architecture not in READS_YARN_KEYS:
        metadata[OWN_YARN_BETAS] = True
    file = ModelFile(folder, metadata | {f"{architecture}.{key}": value for key, value in keys.items()}, {})
    for tensor in renamed(folder, read_weights(folder).values(), architecture):
        if tensor.name in file.tensors:
            raise ValueError(f"{folder} has two tensors that would both be {shown(tensor.name)}")
        file.tensors[tensor.name] = converted(tensor, architecture, keys, config)
    embedding = file.tensors.get("token_embd.weight")
    vocab_size = config.setting("vocab_size", int)
    if embedding is None or embedding.shape[0] != vocab_size or not embedding.nbytes:
        raise ValueError(
            f"{folder} has no model.embed_tokens.weight with the {vocab_size} rows of its vocab_size"
        )
    if "output.weight" not in file.tensors and not config.setting("tie_word_embeddings", bool, False):
        raise ValueError(f"{folder} has no lm_head.weight, and its config.json does not tie the embeddings")
    file.tensors.update({name: Tensor.from_array(name, values) for name, values in factors.items()})
    file.metadata["general.file_type"] = _FILE_TYPES[embedding.type]
    file.metadata.update(tokenizer_metadata(folder, config.metadata, vocab_size, metadata["general.name"]))
    file.metadata.update(generation_metadata(folder))
    return file


def _repository(folder: Path) -> str:
    """The hub id of a folder in Hugging Face's cache. Any other folder has none."""
    snapshots = folder.resolve().parent
    kind, _, name = snapshots.parent.name.partition("--")
    return name.replace("--", "/") if (kind, snapshots.name) == ("models", "snapshots") else ""
