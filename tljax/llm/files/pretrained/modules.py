"""What sentence-transformers keeps beside a checkpoint: the pooling, later linear maps, and prompts."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tljax.llm.families.gguf_keys import POOLING_TYPES
from tljax.llm.files.disk import parse_json, read_json, read_whole
from tljax.llm.files.model_file import ModelFile, Tensor, shown
from tljax.llm.files.pretrained.safetensors import SINGLE, read_safetensors
from tljax.llm.files.token_table import DEFAULT_PROMPT, PROMPTS, USUAL_LENGTH

MODULES = "modules.json"
MODULE_SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")
_PLAIN, _WITH_MAPS = ["Transformer", "Pooling"], ["Transformer", "Pooling", "Dense", "Dense"]
_HAS_MAPS = "gemma-embedding"
# A vector of length 1 does not show by what the sum was divided.
_POOLINGS = {"mean": "mean", "mean_sqrt_len_tokens": "mean", "cls": "cls", "lasttoken": "last"}
_OLDER_NAMES = {"mean_tokens": "mean", "cls_token": "cls"}
# Settings of which only these values are implemented, beside null.
_TRANSFORMER = {
    "transformer_task": ["feature-extraction"],
    "module_output_name": ["token_embeddings"],
    "modality_config": [{"text": {"method": "forward", "method_output_name": "last_hidden_state"}}],
    "processing_kwargs": [{}],
    "query_length": [],
    "document_length": [],
    "query_expansion": [],
    "model_type": ["SentenceTransformer"],
    "truncate_dim": [],
}
_DENSE = {
    "bias": [False],
    "activation_function": ["torch.nn.modules.linear.Identity"],
    "use_residual": [False],
    "module_input_name": ["sentence_embedding"],
    "module_output_name": ["sentence_embedding"],
}


def module_files(folder: Path) -> list[str]:
    """The files in the modules' own folders that are read."""
    needed = {"Pooling": ["config.json"], "Dense": ["config.json", SINGLE]}
    return [f"{path}/{name}" for kind, path in _modules(folder) for name in needed.get(kind, ())]


def module_metadata(folder: Path, architecture: str, tokenizer: dict[str, Any]) -> dict[str, Any]:
    """The GGUF's keys. `tokenizer` has the tokenizer's."""
    if not (modules := _modules(folder)):
        return {}
    kinds = [kind for kind, _ in modules]
    allowed = [_PLAIN, *[_WITH_MAPS] * (architecture == _HAS_MAPS)]
    if kinds[: -1 if kinds[-1] == "Normalize" else None] not in allowed or modules[0][1]:
        raise ValueError(
            f"{folder / MODULES}: the modules {shown(', '.join(kinds))} are not supported: only Transformer, "
            "Pooling and Normalize are, and EmbeddingGemma's two Dense"
        )
    pooling = _pooling(_settings(folder / modules[1][1] / "config.json"))
    keys = {"pooling_type": POOLING_TYPES[pooling]}
    for stem, path in _maps(folder):
        dense = _settings(path / "config.json", bias=True, activation_function="torch.nn.Tanh")
        _check(dense, _DENSE)
        keys |= {f"{stem}_feat_{end}": dense.setting(f"{end}_features", int) for end in ("in", "out")}
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    return metadata | _text_settings(folder, tokenizer)


def module_tensors(folder: Path) -> Iterator[Tensor]:
    for stem, path in _maps(folder):
        tensors = read_safetensors(path / SINGLE)
        if list(tensors) != ["linear.weight"]:
            raise ValueError(f"{path / SINGLE} should hold linear.weight and nothing else")
        yield replace(tensors["linear.weight"], name=f"{stem}.weight")


def _modules(folder: Path) -> list[tuple[str, str]]:
    """Each one's class and folder."""
    if not (path := folder / MODULES).exists():
        return []
    modules = []
    for module in parse_json(path, read_whole(path), list):
        match module:
            case {"type": str(kind), "path": str(own)} if Path(own).name == own != "..":
                is_usual = kind.startswith("sentence_transformers.")
                modules.append((kind.rpartition(".")[2] if is_usual else kind, own))
            case _:
                raise ValueError(f"{path} should list modules, each with a type and a folder beside it")
    return modules


def _maps(folder: Path) -> Iterator[tuple[str, Path]]:
    paths = [folder / path for kind, path in _modules(folder) if kind == "Dense"]
    return zip(("dense_2", "dense_3"), paths, strict=False)


def _settings(path: Path, required: bool = True, **defaults: Any) -> ModelFile:
    if required and not path.exists():
        raise FileNotFoundError(f"{path} is missing, though {MODULES} names its folder")
    given = {key: value for key, value in read_json(path).items() if value is not None}
    return ModelFile(path, defaults | given, {})


def _check(settings: ModelFile, supported: dict[str, Any]) -> None:
    for key, values in supported.items():
        if key in settings.metadata and settings.metadata[key] not in values:
            raise ValueError(f"{settings.path}: {key} = {shown(settings.metadata[key])} is not supported")


def _pooling(settings: ModelFile) -> str:
    switched = (key for key, on in settings.metadata.items() if key.startswith("pooling_mode_") and on)
    older = [_OLDER_NAMES.get(name := key.removeprefix("pooling_mode_"), name) for key in switched]
    modes = settings.metadata.get("pooling_mode", older or "mean")
    mode = " with ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _POOLINGS:
        raise ValueError(
            f"{settings.path}: the pooling {shown(mode)} is not supported: mean, cls and lasttoken are"
        )
    if mode != "lasttoken":
        _check(settings, {"include_prompt": [True]})
    return _POOLINGS[mode]


def _text_settings(folder: Path, tokenizer: dict[str, Any]) -> dict[str, Any]:
    transformer, model = (_settings(folder / name, required=False) for name in MODULE_SETTINGS)
    _check(transformer, _TRANSFORMER)
    _check(model, _TRANSFORMER)
    if not tokenizer.get("tokenizer.ggml.normalizer.lowercase"):
        _check(transformer, {"do_lower_case": [False]})
    prompts = model.metadata.get("prompts", {})
    if not isinstance(prompts, dict) or not all(isinstance(text, str | None) for text in prompts.values()):
        raise ValueError(f"{model.path}: prompts should hold a text for each name")
    metadata: dict[str, Any] = {PROMPTS + name: text or "" for name, text in prompts.items()}
    if name := model.setting("default_prompt_name", str, ""):
        if name not in prompts:
            raise ValueError(
                f"{model.path}: default_prompt_name is {shown(name)}, which is none of its prompts"
            )
        metadata[DEFAULT_PROMPT] = prompts[name] or ""
    # Later releases keep the length with the tokenizer, where a huge one stands for none.
    length = read_json(folder / "tokenizer_config.json").get("model_max_length")
    length = transformer.metadata.get("max_seq_length", length)
    return metadata | {USUAL_LENGTH: length} if type(length) is int and 0 < length < 1 << 31 else metadata
