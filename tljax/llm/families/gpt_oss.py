"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases and a clamp."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from jax import Array

from tljax import ops
from tljax.llm.families import checkpoint_config, gguf_keys
from tljax.llm.families.checkpoint_config import RopeSettings, Written
from tljax.llm.families.family import Family, mapped
from tljax.llm.families.gguf_keys import Changes, Keys
from tljax.llm.files.model_file import FLOAT_DTYPES, ModelFile, Tensor, transposed
from tljax.llm.model.attention import Attention
from tljax.llm.model.block import Block
from tljax.llm.model.config import Config
from tljax.llm.model.feed_forward import Activation, Experts
from tljax.llm.model.routers import SoftmaxRouter

_EXPERTS = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(_bias)?")
_ROPE = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
_OLLAMA_NAMES = {".attn_out.": ".attn_output.", ".ffn_norm.": ".post_attention_norm."}


@dataclass(frozen=True)
class ClampedSwiGLU(Activation):
    def __call__(self, *products: Array) -> Array:
        return self.function(*products)


class GptOss(Family):
    architecture = "gpt-oss"
    other_names = ("gptoss",)
    model_types = {
        "gpt_oss": {
            "head_dim": 64,
            "rms_norm_eps": 1e-5,
            "rope_theta": 150000.0,
            "rope_parameters": _ROPE,
            "sliding_window": 128,
        }
    }
    # llama.cpp has no key for either.
    supported = {**Family.supported, "swiglu_limit": (7.0,), "swiglu_alpha": (1.702,)}
    modules = Family.modules | {
        "self_attn.sinks": "attn_sinks",
        "post_attention_layernorm": "post_attention_norm",
        "mlp.router": "ffn_gate_inp",
    }
    quant_methods = ("mxfp4",)

    def block(self, config: Config, index: int) -> Block:
        return replace(super().block(config, index), norms=("attn_norm", "post_attention_norm"))

    def attention(self, config: Config, index: int) -> Attention:
        return replace(super().attention(config, index), sinks=True)

    def feed_forward(self, config: Config, index: int) -> Experts:
        assert config.experts
        count, used, width, _ = config.experts
        router = SoftmaxRouter(count, used, biased=True)
        return Experts(count, width, router, ClampedSwiGLU(ops.clamped_swiglu), biased=True)

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        keys.positive("expert_count", int)
        changes = gguf_keys.experts(keys, config)
        if changes["experts"].shared_width:
            raise keys.refuse("a shared expert in gpt-oss")
        if keys.positive("rope.freq_base_swa", float, config.rope_base) != config.rope_base:
            raise keys.refuse("a rope.freq_base_swa that differs from rope.freq_base")
        if config.yarn:
            changes["yarn"] = config.yarn._replace(
                truncate=keys.get("rope.scaling.yarn_truncate", bool, True)
            )
        return changes | {"window": gguf_keys.sliding(keys, config, 2)}

    def standardized(self, file: ModelFile) -> ModelFile:
        """Ollama's files have other names, and do not say that they use YaRN and GPT-4o's pre-tokenizer."""
        if file.setting("general.architecture", str) == self.architecture:
            return file
        if any(".ffn_gate_up_exps." in name for name in file.tensors):
            raise ValueError(
                f"{file.path} has Ollama's first layout of gpt-oss's experts, which is not supported: "
                "pull the model again"
            )
        metadata = {re.sub(r"^gptoss\.", "gpt-oss.", key): value for key, value in file.metadata.items()}
        metadata |= {"general.architecture": self.architecture, "tokenizer.ggml.pre": "gpt-4o"}
        metadata.setdefault("gpt-oss.rope.scaling.type", "yarn")
        if (gates := file.tensors.get("blk.0.ffn_gate_exps.weight")) and len(gates.shape) == 3:
            metadata.setdefault("gpt-oss.expert_feed_forward_length", gates.shape[1])
        tensors = [replace(tensor, name=_from_ollama(name)) for name, tensor in file.tensors.items()]
        return ModelFile(file.path, metadata, {tensor.name: tensor for tensor in tensors})

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        keys = checkpoint_config.experts(config)
        keys["attention.sliding_window"] = config.setting("sliding_window", int)
        usual = gguf_keys.all_but_every(2, config.setting("num_hidden_layers", int))
        slides = checkpoint_config.layers_of_type(config, "sliding_attention", usual)
        return keys if tuple(slides) == usual else keys | {"attention.sliding_window_pattern": slides}

    def regrouped(self, tensors: list[Tensor], config: ModelFile) -> tuple[list[Tensor], Written]:
        return [part for tensor in tensors for part in _parts(tensor, config)], {}

    def interleaving(self, stem: str, model: Config) -> np.ndarray | None:
        assert model.experts
        rows = np.arange(2 * model.experts.width)
        return rows.reshape(-1, 2).T.ravel() if stem == "ffn_gate_up_exps" else None


def _parts(tensor: Tensor, config: ModelFile) -> Iterator[Tensor]:
    """In a checkpoint an expert's floats lie as [in, out], and its outputs alternate between gate and up."""
    if (match := _EXPERTS.fullmatch(tensor.name)) is None:
        yield tensor
        return
    module, kinds, is_bias = match[1], match[2].split("_"), bool(match[3])
    fits = len(tensor.shape) == (2 if is_bias else 3) and tensor.type in (*FLOAT_DTYPES, "MXFP4")
    if fits and tensor.type in FLOAT_DTYPES:
        tensor = mapped(tensor, np.asarray) if is_bias else transposed(tensor)
    if not fits or tensor.shape[1] % len(kinds):
        raise ValueError(
            f"{config.path}: {tensor.name} is no stack of experts, but {tensor.type} {tensor.shape}"
        )
    for first, kind in enumerate(kinds):
        name = f"{module}.{kind}_proj.{'bias' if is_bias else 'weight'}"
        yield _outputs(replace(tensor, name=name), first, len(kinds))


def _outputs(tensor: Tensor, first: int, step: int) -> Tensor:
    count, outputs, *inputs = tensor.shape
    return replace(
        tensor,
        shape=(count, outputs // step, *inputs),
        read=lambda: tensor.read().reshape(count * outputs, -1)[first::step].ravel(),
    )


def _from_ollama(name: str) -> str:
    for theirs, ours in _OLLAMA_NAMES.items():
        name = name.replace(theirs, ours)
    return name + ".weight" * name.endswith(".attn_sinks")
