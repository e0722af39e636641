"""A transformers checkpoint folder in GGUF's form, as llama.cpp's converter would write it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tljax.llm.families import FAMILIES
from tljax.llm.families.family import Family
from tljax.llm.families.gguf_keys import Keys
from tljax.llm.files.disk import read_json
from tljax.llm.files.model_file import HAS_TOWER, OWN_YARN_BETAS, REPOSITORY, ModelFile, Tensor, shown
from tljax.llm.files.pretrained.modules import module_metadata, module_tensors
from tljax.llm.files.pretrained.safetensors import read_weights
from tljax.llm.files.pretrained.tokenizer import generation_metadata, tokenizer_metadata

_FILE_TYPES = {"F32": 0, "F16": 1, "BF16": 32}
# Parts that text does not pass through, and stored rope frequencies, which follow from the settings.
_SKIPPED = re.compile(
    r"(model\.)?(visual|vision_tower|vision_embedder|audio_tower|multi_modal_projector|embed_vision|embed_audio|mtp)"
    r"\..*|.*\.rotary_emb\.inv_freq"
    r"|((nomic_)?bert\.)?(pooler\..*|embeddings\.position_ids)|cls\.(predictions|seq_relationship)\..*"
)
_PREFIX = re.compile(r"(model\.|language_model\.|backbone\.|(nomic_)?bert\.)*")


def check_checkpoint(folder: Path) -> None:
    """Refuse what the small files show to be unsupported, so that no weights are downloaded in vain."""
    config, family = read_config_json(folder / "config.json")
    family.gguf_settings(config)
    tokenizer = tokenizer_metadata(folder, config.metadata, config.setting("vocab_size", int))
    module_metadata(folder, family.architecture, tokenizer)


def read_checkpoint(folder: Path) -> ModelFile:
    if not (folder / "config.json").exists():
        raise FileNotFoundError(f"{folder} is not a model's folder: it has no config.json and no GGUF file")
    config, family = read_config_json(folder / "config.json")
    architecture, (keys, factors) = family.architecture, family.gguf_settings(config)
    tensors, held_keys = family.regrouped(list(read_weights(folder).values()), config)
    repository, keys = _repository(folder), keys | held_keys
    metadata: dict[str, Any] = {
        "general.architecture": architecture,
        "general.type": "model",
        "general.name": repository.rpartition("/")[2] or folder.resolve().name,
        HAS_TOWER: "text_config" in config.metadata,
    }
    if repository:
        metadata[REPOSITORY] = repository
    betas = keys.get("rope.scaling.yarn_beta_fast", 32), keys.get("rope.scaling.yarn_beta_slow", 1)
    if betas != (32, 1) and not family.reads_yarn_keys:
        metadata[OWN_YARN_BETAS] = True
    file = ModelFile(folder, metadata | {f"{architecture}.{key}": value for key, value in keys.items()}, {})
    for tensor in renamed(folder, tensors, family):
        if tensor.name in file.tensors:
            raise ValueError(f"{folder} has two tensors that would both be {shown(tensor.name)}")
        file.tensors[tensor.name] = tensor
    embedding = file.tensors.get("token_embd.weight")
    vocab_size = config.setting("vocab_size", int)
    if embedding is None or embedding.shape[0] != vocab_size or not embedding.nbytes:
        raise ValueError(
            f"{folder} has no model.embed_tokens.weight with the {vocab_size} rows of its vocab_size"
        )
    tokenizer = tokenizer_metadata(folder, config.metadata, vocab_size, metadata["general.name"])
    file.metadata.update(module_metadata(folder, architecture, tokenizer))
    file.tensors.update({tensor.name: tensor for tensor in module_tensors(folder)})
    weights = list(file.tensors.values())
    file.tensors.update({name: Tensor.from_array(name, values) for name, values in factors.items()})
    model = family.config(Keys(file))
    has_head = "output.weight" in file.tensors or config.setting("tie_word_embeddings", bool, False)
    if not has_head and not model.embeds:
        raise ValueError(f"{folder} has no lm_head.weight, and its config.json does not tie the embeddings")
    try:
        file.tensors.update({tensor.name: family.converted(tensor, model, config) for tensor in weights})
    except ValueError as error:
        raise ValueError(f"{folder}: {error}") from None
    file.metadata["general.file_type"] = _FILE_TYPES[embedding.type]
    file.metadata.update(tokenizer)
    file.metadata.update(generation_metadata(folder))
    return file


def _repository(folder: Path) -> str:
    """The hub id of a folder in Hugging Face's cache. Any other folder has none."""
    snapshots = folder.resolve().parent
    kind, _, name = snapshots.parent.name.partition("--")
    return name.replace("--", "/") if (kind, snapshots.name) == ("models", "snapshots") else ""


def read_config_json(path: Path) -> tuple[ModelFile, Family]:
    """The language model's settings, which may lie beside those of a vision tower, and its family."""
    outer = _given(read_json(path))
    nested = outer.get("text_config")
    values = outer | _given(nested) if isinstance(nested, dict) else outer
    if values is not outer and values.get("model_type") == outer.get("model_type"):
        values["model_type"] = f"{outer.get('model_type')}_text"
    model_type = ModelFile(path, values, {}).setting("model_type", str)
    families = {name: family for family in FAMILIES.values() for name in family.model_types}
    if (family := families.get(model_type)) is None:
        raise ValueError(
            f"{path}: the architecture {shown(model_type)} is not supported; "
            f"the supported ones are {', '.join(families)}"
        )
    quantization = values.get("quantization_config")
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    if quantization is not None and method not in family.quant_methods:
        raise ValueError(
            f"{path} has a quantization_config (GPTQ, AWQ, bitsandbytes and the like), which is not "
            "supported: use the unquantized checkpoint or a GGUF"
        )
    defaults = family.model_types[model_type]
    for other in FAMILIES.values():
        if outer_defaults := other.outer_types.get(str(outer.get("model_type"))):
            family, outer = other, {**outer_defaults, **outer}
    # transformers 5 goes by the outer setting, and 4 by the inner.
    if outer.get("tie_word_embeddings") is True:
        values["tie_word_embeddings"] = True
    return family.interpreted(ModelFile(path, {**defaults, **values}, {}))


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def is_skipped(name: str) -> bool:
    return bool(_SKIPPED.fullmatch(name))


def without_prefix(name: str) -> str:
    return _PREFIX.sub("", name, count=1)


def renamed(folder: Path, tensors: Iterable[Tensor], family: Family) -> Iterator[Tensor]:
    for tensor in _stacked(folder, (tensor for tensor in tensors if not is_skipped(tensor.name))):
        if (name := family.gguf_name(without_prefix(tensor.name))) is None:
            raise ValueError(f"{folder} has the unsupported tensor {shown(tensor.name)}")
        if ".ffn_gate_up_exps." in name and len(tensor.shape) == 3 and not family.fuses_experts:
            yield from (
                _half(tensor, name.replace("gate_up", part), i) for i, part in enumerate(("gate", "up"))
            )
        else:
            yield replace(tensor, name=name)


def _stacked(folder: Path, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    stacks: dict[str, dict[int, Tensor]] = {}
    for tensor in tensors:
        if match := re.fullmatch(r"(.+\.experts)\.(\d{1,9})(\..+)", tensor.name):
            stacks.setdefault(match[1] + match[3], {})[int(match[2])] = tensor
        else:
            yield tensor
    for name, experts in stacks.items():
        if max(experts) != len(experts) - 1 or len({(t.type, t.shape) for t in experts.values()}) > 1:
            raise ValueError(f"{folder}: the experts of {shown(name)} have gaps, or differ in shape or type")
        yield _stack(name, [experts[index] for index in range(len(experts))])


def _stack(name: str, parts: list[Tensor]) -> Tensor:
    def read() -> np.ndarray:
        rows = np.empty((len(parts), parts[0].nbytes), np.uint8)
        for row, part in zip(rows, parts, strict=True):
            row[:] = part.read()
        return rows.ravel()

    return Tensor(name, parts[0].type, (len(parts), *parts[0].shape), read)


def _half(fused: Tensor, name: str, index: int) -> Tensor:
    count, rows, width = fused.shape
    return Tensor(
        name,
        fused.type,
        (count, rows // 2, width),
        lambda: fused.read().reshape(count, 2, -1)[:, index].flatten(),
    )
