"""Granite: Llama with four scales, dense or with experts. Granite 4.0 H has Mamba 2 in most layers."""

from dataclasses import dataclass, field, replace

import numpy as np

from tljax.llm.families import checkpoint_config, gguf_keys
from tljax.llm.families.checkpoint_config import RopeSettings, Written
from tljax.llm.families.family import Family
from tljax.llm.families.gguf_keys import Changes, Keys
from tljax.llm.families.hybrid import MambaHybrid, mamba_modules, mamba_tensors, where_present
from tljax.llm.files.model_file import ModelFile, Tensor, shown
from tljax.llm.model.block import Block
from tljax.llm.model.config import Config

_SHARED_MLP = {"ffn_up": "shared_mlp.input_linear", "ffn_down": "shared_mlp.output_linear"}


@dataclass(frozen=True)
class Granite(Family):
    # In transformers, each layer of Granite 4 has a shared MLP. Without experts it is the GGUF's plain one.
    has_shared_mlp: bool = field(default=False, compare=False)

    architecture = "granite"
    model_types = {"granite": {}}
    rope_interleaved = True

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        if not keys.get("rope.scaling.finetuned", bool, True):  # Granite's switch for rope as a whole.
            raise keys.refuse("a Granite model without rope")
        # Granite 4 writes these even where no layer uses them. Any tensors of such layers are refused.
        for name in (unused := [name for name in keys.unread if name.startswith("ssm.")]):
            del keys.unread[name]
        return _read_scales(keys, config) | {"family": replace(self, has_shared_mlp=bool(unused))}

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        names = {
            "embedding_scale": "embedding_multiplier",
            "residual_scale": "residual_multiplier",
            "attention.scale": "attention_multiplier",
            "logit_scale": "logits_scaling",
        }
        keys = {key: config.setting(name, float, 1.0) for key, name in names.items()}
        return keys | _fourth_keys(config) if self.has_shared_mlp else keys

    def regrouped(self, tensors: list[Tensor], config: ModelFile) -> tuple[list[Tensor], Written]:
        parent = "shared_mlp" if config.metadata.get("num_local_experts") else "mlp"
        return [part for tensor in tensors for part in _unfused(config, tensor, parent)], {}

    def module_of(self, stem: str) -> str:
        own = _SHARED_MLP.get(stem.removesuffix("_shexp")) if self.has_shared_mlp else None
        return own or super().module_of(stem)

    @property
    def fused_modules(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*Family.fused_modules, *["ffn_up", "ffn_up_shexp"] * self.has_shared_mlp)


class GraniteMoE(Granite):
    architecture = "granitemoe"
    model_types = {"granitemoe": {}}
    modules = Family.modules | {
        "block_sparse_moe.router": "ffn_gate_inp",
        "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps",
        "block_sparse_moe.experts.down_proj": "ffn_down_exps",
        **{f"shared_mlp.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    }
    tensor_names = {
        "block_sparse_moe.router.layer.weight": "ffn_gate_inp.weight",
        "block_sparse_moe.input_linear.weight": "ffn_gate_up_exps.weight",
        "block_sparse_moe.output_linear.weight": "ffn_down_exps.weight",
    }

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        return super().read_keys(keys, config) | gguf_keys.experts(keys, config)

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        return super().write_keys(config, rope) | checkpoint_config.experts(config)


@dataclass(frozen=True)
class GraniteHybrid(MambaHybrid, Granite):
    has_shared_mlp: bool = True

    architecture = "granitehybrid"
    model_types = {"granitemoehybrid": {"num_local_experts": 8, "num_experts_per_tok": 2}}
    modules = GraniteMoE.modules | mamba_modules("mamba")
    tensor_names = GraniteMoE.tensor_names | mamba_tensors("mamba")

    def block(self, config: Config, index: int) -> Block:
        return replace(super().block(config, index), mixer=self.mixer(config, index))

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        mamba = self.read_mamba(keys, has_rope=keys.get("rope.scaling.finetuned", bool, True))
        return mamba | _read_scales(keys, config) | gguf_keys.experts(keys, config)

    def interpreted(self, config: ModelFile) -> tuple[ModelFile, Family]:
        """Granite 4.0 without the H has this model_type too, but llama.cpp runs it only as plain Granite."""
        if _mamba_layers(config).any():
            return config, self
        plain = GraniteMoE if config.setting("num_local_experts", int) else Granite
        return config, plain(has_shared_mlp=True)

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        kv_heads = config.setting("num_key_value_heads", int, config.setting("num_attention_heads", int))
        attending = {"attention.head_count_kv": where_present(~_mamba_layers(config), kv_heads)}
        return super().write_keys(config, rope) | attending


def _read_scales(keys: Keys, config: Config) -> Changes:
    if not keys.file.metadata.get(f"{keys.architecture}.expert_count"):
        keys.unread.pop("expert_shared_feed_forward_length", None)
    return gguf_keys.rope_factors(keys, config) | {
        "embedding_scale": keys.optional("embedding_scale", float) or 1.0,
        "residual_scale": keys.optional("residual_scale", float) or 1.0,
        "attention_scale": keys.optional("attention.scale", float) or None,
        "logit_scale": 1 / (keys.optional("logit_scale", float) or 1.0),
    }


def _mamba_layers(config: ModelFile) -> np.ndarray:
    """Published checkpoints have the names that transformers 4 gave the layers."""
    if not isinstance(types := config.metadata.get("layer_types"), list):
        raise ValueError(f"{config.path}: layer_types should name the type of each layer")
    names = {"mamba": "linear_attention", "attention": "full_attention"}
    renamed = config.metadata | {"layer_types": [names.get(str(kind), kind) for kind in types]}
    return checkpoint_config.layers_of_type(replace(config, metadata=renamed), "linear_attention", ())


def _fourth_keys(config: ModelFile) -> Written:
    """What Granite 4 has beyond Granite 3."""
    shared = config.setting("shared_intermediate_size", int, 1024)
    keys = {
        "rope.scaling.finetuned": config.setting("position_embedding_type", str, "") == "rope",
        "ssm.conv_kernel": config.setting("mamba_d_conv", int, 4),
        "ssm.state_size": config.setting("mamba_d_state", int, 256),
        "ssm.group_count": config.setting("mamba_n_groups", int, 1),
        "ssm.time_step_rank": config.setting("mamba_n_heads", int, 128),
        "ssm.inner_size": config.setting("mamba_expand", int, 2) * config.setting("hidden_size", int),
    }
    if not config.setting("num_local_experts", int):
        return keys | {"feed_forward_length": shared}
    return keys | checkpoint_config.experts(config) | {"expert_shared_feed_forward_length": shared}


def _unfused(config: ModelFile, tensor: Tensor, parent: str) -> list[Tensor]:
    """A matrix of the shared MLP as Llama's maps in the module `parent`."""
    layer, _, own = tensor.name.partition("shared_mlp.")
    if own == "output_linear.weight":
        return [replace(tensor, name=f"{layer}{parent}.down_proj.weight")]
    if own != "input_linear.weight":
        return [tensor]
    if len(tensor.shape) != 2 or tensor.shape[0] % 2:
        raise ValueError(f"{config.path}: {shown(tensor.name)} should hold two matrices, got {tensor.shape}")

    def half(index: int, name: str) -> Tensor:
        shape = (tensor.shape[0] // 2, tensor.shape[1])
        return Tensor(name, tensor.type, shape, lambda: np.split(tensor.read(), 2)[index])

    return [half(index, f"{layer}{parent}.{part}_proj.weight") for index, part in enumerate(("gate", "up"))]
