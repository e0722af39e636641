"""Adapters as the folders that Hugging Face's PEFT reads and writes."""

import json
import math
import os
import re
import statistics
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tljax._extras import require
from tljax.llm.families import FAMILIES, family_of
from tljax.llm.files.disk import read_json
from tljax.llm.files.model_file import ModelFile, Tensor, shown
from tljax.llm.files.outputs import check_output, replacing
from tljax.llm.files.peft_layout import PeftLayout, is_unused
from tljax.llm.files.pretrained.folder import is_skipped, read_config_json, renamed, without_prefix
from tljax.llm.files.pretrained.safetensors import read_safetensors
from tljax.llm.files.pretrained.tokenizer import tokenizer_metadata
from tljax.llm.files.values import decoded, differs_by_rounding, stored_rows
from tljax.llm.model.adapter import Adapter, LowRank, Targets, check_adapter
from tljax.llm.model.config import Config, stem_of
from tljax.llm.model.forward import Model, targets_of

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
EMBEDDING, HEAD = "token_embd.weight", "output.weight"
_ROOT = "base_model.model."
_FACTOR_NAME = re.compile(r"(.+)\.lora_(?:embedding_([AB])|([AB])\.weight|(m)agnitude_vector(?:\.weight)?)")
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_USE_MERGE = ": write the tuned model with tljax merge, or llm.merge in Python, and use that"
# The variants of LoRA that not even `merge` applies.
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "use_bdlora",
    "use_qalora",
)
_LATENT_ATTENTION = ("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
_CHANGE_THE_BASE = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")


def save_peft(
    folder: str | os.PathLike[str], adapter: Adapter, model: Model, *, multimodal: bool | None = None
) -> None:
    """Write an adapter for `model` as a folder that `peft.PeftModel.from_pretrained` reads.

    It replaces an earlier adapter in `folder`, and refuses a model's folder.

    Args:
        multimodal: whether transformers will load the model with its vision tower, which moves its layers.
            By default the adapter fits the model as it is published.
    """
    write_peft(Path(folder).expanduser(), adapter, model.config, targets_of(model), multimodal)


def write_peft(
    folder: Path, adapter: Adapter, config: Config, targets: Targets, multimodal: bool | None
) -> None:
    check_adapter(adapter, targets)
    check_savable(adapter)
    check_output(folder, "peft")
    if refused := [name for name in adapter if stem_of(name) in FAMILIES[config.architecture].peft_refuses]:
        raise ValueError(f"PEFT does not adapt {refused[0]} in a {config.architecture} model{_USE_MERGE}")
    layout = PeftLayout(config, targets)
    has_tower = FAMILIES[config.architecture].has_tower(config) if multimodal is None else multimodal
    prefix = "model.language_model." if has_tower else "model."
    prefix = prefix.removeprefix("model.") if config.embeds else prefix  # It is loaded without a head.
    updates = layout.exported(adapter)
    arrays: dict[str, np.ndarray] = {}
    modules, parameters, ranks, alphas = [], [], {}, {}
    for name, update in updates.items():
        target = module = layout.module(name, prefix)
        a, b = np.asarray(update.a), np.asarray(update.b)
        if a.ndim == 3:
            # PEFT wraps the experts' module once for each parameter, and the down projection's comes last.
            is_inner = "_up" in name and re.sub("(gate_)?up", "down", name) in updates
            module = target.rpartition(".")[0] + ".base_layer" * is_inner
            a, b = a.reshape(-1, a.shape[-1]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)
            parameters.append(target)
        elif name.endswith("ffn_gate_inp") and not target.endswith("proj"):  # This router is no nn.Linear.
            parameters.append(target := f"{module}.weight")
        else:
            modules.append(target)
        form = "lora_embedding_{}" if name == "token_embd" else "lora_{}.weight"
        arrays |= {
            f"{_ROOT}{module}.{form.format(k)}": np.ascontiguousarray(v) for k, v in (("A", a), ("B", b))
        }
        ranks[target], alphas[target] = update.b.shape[-1], float(update.scale * update.b.shape[-1])
    rank, alpha = (statistics.mode(values.values()) for values in (ranks, alphas))
    settings = {
        "peft_type": "LORA",
        "task_type": "FEATURE_EXTRACTION" if config.embeds else "CAUSAL_LM",
        "base_model_name_or_path": config.origin.name or None,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {target: own for target, own in ranks.items() if own != rank},
        "alpha_pattern": {target: own for target, own in alphas.items() if own != alpha},
        "target_modules": modules,
    } | ({"target_parameters": parameters} if parameters else {})
    folder.mkdir(exist_ok=True)
    with replacing(folder / CONFIG) as described, replacing(folder / WEIGHTS) as weights:
        weights.write(require("safetensors.numpy").save(arrays, {"format": "pt"}))
        described.write(json.dumps(settings, indent=2).encode() + b"\n")


def check_savable(adapter: Adapter) -> None:
    if not adapter:
        raise ValueError("the adapter is empty, so there is nothing to save")
    check_finite(adapter)


def check_finite(adapter: Adapter) -> None:
    for name, update in adapter.items():
        if not all(np.isfinite(np.asarray(x, np.float32)).all() for x in (update.a, update.b, update.scale)):
            raise ValueError(f"the adapter's {shown(name)} holds NaN or infinity")


def peft_folder(path: Path) -> Path | None:
    """The folder that `path` names, itself or by its weights. None for any other file."""
    if path.suffix == ".safetensors" and path.name != WEIGHTS:
        raise ValueError(f"{path} is neither a GGUF adapter nor a PEFT folder")
    return path if path.is_dir() else path.parent if path.name == WEIGHTS else None


class PeftFolder:
    """A folder's low-rank updates, and the whole tensors and trained token rows that it saves beside them."""

    def __init__(self, folder: Path) -> None:
        if not (folder / CONFIG).exists():
            raise FileNotFoundError(
                f"{folder} is no adapter: it is neither a GGUF file nor a folder with {CONFIG}"
            )
        given = {key: value for key, value in read_json(folder / CONFIG).items() if value is not None}
        self._folder, self._settings = folder, ModelFile(folder / CONFIG, given, {})
        _check_settings(self._settings)
        if not (folder / WEIGHTS).exists():
            hint = "; pickled weights are not read" if (folder / "adapter_model.bin").exists() else ""
            raise FileNotFoundError(f"{folder} has no {WEIGHTS}{hint}")
        # All by transformers' names. A module's factors are "A", "B", and for DoRA the magnitude "m".
        self._factors: dict[str, dict[str, np.ndarray]] = {}
        self._saved: dict[str, Tensor] = {}
        self._token_rows: dict[str, Tensor] = {}
        tensors = {key.removeprefix(_ROOT): t for key, t in read_safetensors(folder / WEIGHTS).items()}
        for name, tensor in tensors.items():
            if not is_skipped(name):
                self._sort(name, tensor)
        if not (self._factors or self._saved or self._token_rows):
            raise self._error("the adapter holds no tensors of a language model")
        if skipped := sum(map(is_skipped, tensors)):
            warnings.warn(
                f"{folder}: skipped {skipped} tensors of parts that text does not pass through", stacklevel=1
            )

    def _sort(self, name: str, tensor: Tensor) -> None:
        if match := _FACTOR_NAME.fullmatch(name):
            if len(tensor.shape) != (1 if match[4] else 2) or 0 in tensor.shape:
                raise self._error(f"the tensor {shown(name)} has the shape {tensor.shape}")
            self._factors.setdefault(match[1], {})[match[2] or match[3] or match[4]] = tensor.to_array()
        elif name.endswith(_TOKEN_ROWS):
            self._token_rows[name.removesuffix(_TOKEN_ROWS)] = tensor
        elif ".original_module." not in name:  # the frozen module of which PEFT trained a copy
            name = re.sub(r"\.(base_layer|token_adapter|modules_to_save)(?=\.)", "", name)
            self._saved[name] = replace(tensor, name=name)

    def adapter(self, config: Config, targets: Targets, base: Mapping[str, Tensor]) -> dict[str, LowRank]:
        """The updates of a folder that changes nothing else. `base` has the model's embedding and head."""
        changes = ["has DoRA's magnitudes (use_dora)" for own in self._factors.values() if "m" in own]
        changes += [f"trains rows of {shown(name)} (trainable_token_indices)" for name in self._token_rows]
        for name, tensor in self._saved.items():
            # PEFT saves the frozen table beside an update to the embedding or the head.
            own = _gguf_name(name, config)
            is_table = own in (EMBEDDING, HEAD)
            if not is_table or not differs_by_rounding(tensor, base.get(own, base[EMBEDDING])):
                changes.append(f"replaces {shown(name)} (by modules_to_save, bias or a saved embedding)")
        if changes:
            raise self._error(f"the adapter {changes[0]}, which plain LoRA cannot hold{_USE_MERGE}")
        return self.updates(config, targets)[0]

    def updates(self, config: Config, targets: Targets) -> tuple[dict[str, LowRank], dict[str, np.ndarray]]:
        """The updates by GGUF name, and DoRA's magnitudes [out, 1], which are 0 in rows that have none."""
        layout, adapter, magnitudes = PeftLayout(config, targets), {}, {}
        names = {layout.module(name, ""): name for name in layout.targets}
        try:
            for module, factors in self._factors.items():
                target = _target(module, self._factors, self._settings, names)
                if "A" not in factors or "B" not in factors:
                    raise ValueError(f"the adapter has half a pair for {shown(module)}")
                if (name := names.get(without_prefix(target).removesuffix(".weight"))) is None:
                    if is_unused(_gguf_name(target, config), config):
                        continue
                    raise ValueError(_cannot_adapt(target))
                a, b, (*stack, _, k) = factors["A"], factors["B"], layout.targets[name]
                if stack and len(a) % stack[0] == 0 == b.shape[1] % stack[0]:
                    a, b = a.reshape(*stack, -1, a.shape[1]), b.reshape(len(b), -1, *stack).transpose(2, 0, 1)
                if name.endswith("ffn_gate_inp") and not target.endswith("proj"):
                    target += ".weight"
                adapter[name] = LowRank(a, b, _scale(self._settings, target, b.shape[-1]))  # type: ignore[arg-type]
                if "m" in factors and name in layout.split:
                    raise ValueError(f"DoRA is not supported on {shown(target)}, which a GGUF holds in parts")
                if "m" in factors:  # As the b of an update, they are reordered and joined like its rows.
                    magnitudes[name] = LowRank(np.ones((1, k), np.float32), factors["m"][:, None])  # type: ignore[arg-type]
            for found in (adapter, magnitudes):
                check_finite(found)
                check_adapter(found, layout.targets)
        except ValueError as error:
            raise self._error(str(error)) from None
        return layout.imported(adapter), {
            name: np.asarray(m.b) for name, m in layout.imported(magnitudes).items()
        }

    def replacements(self, file: ModelFile, config: Config) -> dict[str, Tensor]:
        """The tensors that take the place of those in `file`, in GGUF's form. A head may be untied."""
        family, settings = family_of(file), ModelFile(file.path, {}, {})
        if file.path.is_dir():
            settings, _ = read_config_json(file.path / "config.json")
        saved, _ = family.regrouped(list(self._saved.values()), settings)
        found = {
            tensor.name: family.converted(tensor, config, settings)
            for tensor in renamed(self._folder, saved, family)
            if not is_unused(tensor.name, config)
        }
        for name in found.keys() - file.tensors.keys() - {HEAD}:
            raise self._error(f"the adapter replaces {name}, which is no tensor of this model")
        is_tied = HEAD not in file.tensors
        for module, rows in self._token_rows.items():
            if (name := _gguf_name(module, config)) not in (EMBEDDING, HEAD):
                raise self._error(f"trainable tokens in {shown(module)} are not supported")
            table = found.get(name) or file.tensors[EMBEDDING if is_tied else name]
            found[name] = self._with_rows(replace(table, name=name), module, rows)
            if is_tied and not self._has_own_copy(HEAD):
                found[HEAD] = replace(found[name], name=HEAD)
        return self._untied(found, file.tensors[EMBEDDING]) if is_tied else found

    def tokenizer(self, file: ModelFile, vocab_size: int) -> dict[str, Any]:
        """The keys that change in `file` if the folder was saved with a tokenizer that has other tokens."""
        architecture, tokens = file.setting("general.architecture", str), "tokenizer.ggml.tokens"
        own = tokenizer_metadata(self._folder, {"model_type": architecture}, vocab_size)
        if tokens not in own and vocab_size != (size := file.tensors[EMBEDDING].shape[0]):
            raise self._error(
                f"its embedding has {vocab_size:,} rows and the model's {size:,}, but it has no tokenizer "
                "to name them: save the tokenizer into the folder"
            )
        if own.get(tokens) in (None, file.metadata.get(tokens)):
            return {}
        kept = ("general.name", "tokenizer.ggml.pre")
        return {key: value for key, value in own.items() if key not in kept} | {
            f"{architecture}.vocab_size": vocab_size
        }

    def _untied(self, found: dict[str, Tensor], table: Tensor) -> dict[str, Tensor]:
        """On a tied model, a saved table is both embedding and head, unless PEFT trained a copy of one."""
        shared = next(
            (found[n] for n in (EMBEDDING, HEAD) if n in found and not self._has_own_copy(n)), table
        )
        embedding, head = (found.pop(name, shared) for name in (EMBEDDING, HEAD))
        if embedding is not table:
            found[EMBEDDING] = replace(embedding, name=EMBEDDING)
        is_adapted = any(module.endswith(("embed_tokens", "lm_head")) for module in self._factors)
        if is_adapted or (head is not embedding and not np.array_equal(head.read(), embedding.read())):
            found[HEAD] = replace(head, name=HEAD)
        return found

    def _has_own_copy(self, name: str) -> bool:
        values, module = self._settings.metadata, "embed_tokens" if name == EMBEDDING else "lm_head"
        listed = values.get("modules_to_save")
        is_listed = isinstance(listed, list) and any(str(own).endswith(module) for own in listed)
        return is_listed and not values.get("ensure_weight_tying")

    def _with_rows(self, table: Tensor, module: str, rows: Tensor) -> Tensor:
        ids = self._settings.metadata.get("trainable_token_indices")
        if isinstance(ids, dict):
            ids = next((own for key, own in ids.items() if module.endswith(key)), None)
        are_ids = isinstance(ids, list) and all(type(i) is int and 0 <= i < table.shape[0] for i in ids)
        if not are_ids or rows.shape != (len(ids or ()), table.shape[1]):
            raise self._error(f"trainable_token_indices does not match the rows saved for {shown(module)}")

        def read() -> np.ndarray:
            values = decoded(stored_rows(table)[0], table.type)
            values[ids] = rows.to_array()
            return values.ravel().view(np.uint8)

        return replace(table, type="F32", read=read)

    def _error(self, reason: str) -> ValueError:
        return ValueError(f"{self._folder}: {reason}")


def _gguf_name(name: str, config: Config) -> str:
    return FAMILIES[config.architecture].gguf_name(without_prefix(name)) or ""


def _cannot_adapt(target: str) -> str:
    can_merge = target.endswith(
        ("embed_tokens", "lm_head", "shared_expert_gate", "per_layer_model_projection", *_LATENT_ATTENTION)
    )
    hint = _USE_MERGE * can_merge
    return f"the adapter updates {shown(target)}, which llama.cpp cannot adapt in this model{hint}"


def _check_settings(settings: ModelFile) -> None:
    values = settings.metadata
    refused = [key for key in _UNSUPPORTED if values.get(key)]
    refused += ["peft_type"] * (settings.setting("peft_type", str) != "LORA")
    refused += ["init_lora_weights"] * str(values.get("init_lora_weights")).lower().startswith(
        _CHANGE_THE_BASE
    )
    if refused:
        raise ValueError(f"{settings.path}: {refused[0]} = {shown(values[refused[0]])} is not supported")


def _target(module: str, modules: dict[str, Any], settings: ModelFile, known: Collection[str]) -> str:
    """The experts' two parameters share a module, so only the nesting or the settings tell them apart."""
    first = "up_proj" if any(name.endswith(".experts.up_proj") for name in known) else "gate_up_proj"
    if module.endswith(".experts.base_layer"):
        return module.removesuffix("base_layer") + first
    if not module.endswith(".experts"):
        return module
    down, listed = f"{module}.down_proj", settings.metadata.get("target_parameters")
    named = isinstance(listed, list) and any(f".{down}".endswith(f".{name}") for name in listed)
    return down if named or f"{module}.base_layer" in modules else f"{module}.{first}"


def _scale(settings: ModelFile, target: str, rank: int) -> float:
    patterns = settings.metadata.get("alpha_pattern", {})
    if not isinstance(patterns, dict):
        raise ValueError("alpha_pattern should be an object")
    try:
        own = next((key for key in patterns if re.fullmatch(rf"(.*\.)?({key})", target)), None)
    except re.error as error:
        raise ValueError(f"alpha_pattern has a key that is no regular expression: {error}") from None
    alpha = (
        ModelFile(settings.path, patterns, {}).setting(own, float)
        if own
        else settings.setting("lora_alpha", float, 8)
    )
    return alpha / (math.sqrt(rank) if settings.setting("use_rslora", bool, False) else rank)
