"""Adapters as the folders that Hugging Face's PEFT reads and writes."""

import json
import math
import os
import re
import statistics
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from tljax._extras import require
from tljax.llm.files.disk import read_json
from tljax.llm.files.model_file import ModelFile, Tensor, shown
from tljax.llm.files.outputs import replacing
from tljax.llm.files.peft_layout import PeftLayout
from tljax.llm.files.pretrained.names import is_skipped, without_prefix
from tljax.llm.files.pretrained.safetensors import read_safetensors
from tljax.llm.model.config import Config
from tljax.llm.model.low_rank import Adapter, LowRank, Targets, check_adapter
from tljax.llm.model.transformer import Model, targets_of

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_ROOT = "base_model.model."
_FACTOR_NAME = re.compile(r"(.+)\.lora_(?:embedding_([AB])|([AB])\.weight)")
# Settings under which an adapter is more than `scale · b @ a` on the model as it stands.
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
_CHANGE_THE_BASE = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")


def save_peft(
    folder: str | os.PathLike[str], adapter: Adapter, model: Model, *, multimodal: bool = False
) -> None:
    """Write an adapter for `model` as a folder that `peft.PeftModel.from_pretrained` reads.

    Pass `multimodal` if transformers will load the model with its vision tower, which moves its layers.
    """
    write_peft(Path(folder).expanduser(), adapter, model.config, targets_of(model), multimodal)


def write_peft(folder: Path, adapter: Adapter, config: Config, targets: Targets, multimodal: bool) -> None:
    check_adapter(adapter, targets)
    check_savable(adapter)
    if (folder.exists() and not folder.is_dir()) or (folder / "config.json").exists():
        raise ValueError(f"{folder} is a file or a model's folder: give the adapter a folder of its own")
    layout = PeftLayout(config, targets)
    prefix = "model.language_model." if multimodal or config.architecture == "qwen3vl" else "model."
    updates = layout.exported(adapter)
    arrays: dict[str, np.ndarray] = {}
    modules, parameters, ranks, alphas = [], [], {}, {}
    for name, update in updates.items():
        target = module = layout.module(name, prefix)
        a, b = np.asarray(update.a), np.asarray(update.b)
        if a.ndim == 3:
            # PEFT wraps the experts' module once for each parameter, and the down projection's comes last.
            is_inner = "gate_up" in name and name.replace("gate_up", "down") in updates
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
        "task_type": "CAUSAL_LM",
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


def read_peft(folder: Path, config: Config, targets: Targets) -> dict[str, LowRank]:
    if not (folder / CONFIG).exists():
        raise FileNotFoundError(
            f"{folder} is no adapter: it is neither a GGUF file nor a folder with {CONFIG}"
        )
    settings = ModelFile(
        folder / CONFIG, {k: v for k, v in read_json(folder / CONFIG).items() if v is not None}, {}
    )
    _check_settings(settings)
    if not (folder / WEIGHTS).exists():
        hint = "; pickled weights are not read" if (folder / "adapter_model.bin").exists() else ""
        raise FileNotFoundError(f"{folder} has no {WEIGHTS}{hint}")
    layout, tensors, adapter = PeftLayout(config, targets), read_safetensors(folder / WEIGHTS), {}
    names = {layout.module(name, ""): name for name in layout.targets}
    try:
        factors = _factors(folder, tensors)
        for module, (a, b) in factors.items():
            target = _target(module, factors, settings)
            if (name := names.get(without_prefix(target).removesuffix(".weight"))) is None:
                raise ValueError(
                    f"the adapter updates {shown(target)}, which llama.cpp cannot adapt in this model"
                )
            *stack, _, _ = layout.targets[name]
            if stack and len(a) % stack[0] == 0 == b.shape[1] % stack[0]:
                a, b = a.reshape(*stack, -1, a.shape[1]), b.reshape(len(b), -1, *stack).transpose(2, 0, 1)
            if name.endswith("ffn_gate_inp") and not target.endswith("proj"):
                target += ".weight"
            adapter[name] = LowRank(a, b, _scale(settings, target, b.shape[-1]))  # type: ignore[arg-type]
        check_finite(adapter)
        check_adapter(adapter, layout.targets)
    except ValueError as error:
        raise ValueError(f"{folder}: {error}") from None
    return layout.imported(adapter)


def _check_settings(settings: ModelFile) -> None:
    values = settings.metadata
    refused = [key for key in _UNSUPPORTED if values.get(key)]
    refused += ["peft_type"] * (settings.setting("peft_type", str) != "LORA")
    refused += ["bias"] * (values.get("bias", "none") != "none")
    refused += ["init_lora_weights"] * str(values.get("init_lora_weights")).lower().startswith(
        _CHANGE_THE_BASE
    )
    if refused:
        raise ValueError(
            f"{settings.path}: {refused[0]} = {shown(values[refused[0]])} is not supported, only plain LoRA"
        )


def _factors(folder: Path, tensors: dict[str, Tensor]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """A and B by the path of their module."""
    found: dict[str, dict[str, np.ndarray]] = {}
    outside = 0
    for key, tensor in tensors.items():
        name = key.removeprefix(_ROOT)
        if is_skipped(name):
            outside += 1
        # PEFT stores the frozen table beside an update to the embedding or the head.
        elif not name.endswith(("embed_tokens.base_layer.weight", "lm_head.base_layer.weight")):
            if (match := _FACTOR_NAME.fullmatch(name)) is None or len(tensor.shape) != 2 or 0 in tensor.shape:
                raise ValueError(f"the tensor {shown(key)} is not a matrix lora_A or lora_B")
            found.setdefault(match[1], {})[match[2] or match[3]] = tensor.to_array()
    if not found:
        raise ValueError("the adapter holds no tensors of a language model")
    for module in (module for module, pair in found.items() if len(pair) < 2):
        raise ValueError(f"the adapter has half a pair for {shown(module)}")
    if outside:
        warnings.warn(
            f"{folder}: skipped {outside} tensors of parts that text does not pass through", stacklevel=1
        )
    return {module: (pair["A"], pair["B"]) for module, pair in found.items()}


def _target(module: str, modules: dict[str, Any], settings: ModelFile) -> str:
    """The experts' two parameters share a module, so only the nesting or the settings tell them apart."""
    if module.endswith(".experts.base_layer"):
        return module.removesuffix("base_layer") + "gate_up_proj"
    if not module.endswith(".experts"):
        return module
    down, listed = f"{module}.down_proj", settings.metadata.get("target_parameters")
    named = isinstance(listed, list) and any(f".{down}".endswith(f".{name}") for name in listed)
    return down if named or f"{module}.base_layer" in modules else f"{module}.gate_up_proj"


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
