"""Nemotron-H: each layer is Mamba 2, attention without rope, or a feed-forward part with a squared ReLU."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from tljax import ops
from tljax.llm.families import gguf_keys
from tljax.llm.families.checkpoint_config import RopeSettings, Written
from tljax.llm.families.family import Family
from tljax.llm.families.gguf_keys import Changes, Keys
from tljax.llm.families.hybrid import MambaHybrid, mamba_modules, mamba_tensors, where_present
from tljax.llm.files.model_file import ModelFile, shown
from tljax.llm.model.block import Block, FeedForward, Mixer, Slots, WiredBlock
from tljax.llm.model.config import Config, Routing
from tljax.llm.model.context import Context
from tljax.llm.model.feed_forward import MLP, Activation, Experts, SharedExpert

# The kinds of layer as hybrid_override_pattern spells them, by their names in layers_block_type.
_LETTERS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
}


def _squared_relu(x: Array) -> Array:
    return ops.relu(x) ** 2


SQUARED_RELU = Activation(_squared_relu, gated=False)


@dataclass(frozen=True)
class Absent(Mixer, FeedForward):  # type: ignore[misc]
    """Stands for the part that a layer lacks."""

    rope = source = None
    kv_heads = 0

    def slots(self, width: int) -> Slots:
        return {}

    def state_types(self, batch_shape: tuple[int, ...], capacity: int, dtype: DTypeLike) -> None:
        return None

    def overwrites(self, capacity: int) -> bool:
        return False


@dataclass(frozen=True)
class HalfBlock(WiredBlock):
    """One norm and one part. The other part is `Absent`."""

    norms: tuple[str, str] = ("attn_norm", "attn_norm")  # one tensor, whichever part it serves

    def __call__(self, ctx: Context, x: Array, state: Any) -> tuple[Array, Any]:
        normed = ctx.norm(x, "attn_norm")
        if isinstance(self.mixer, Absent):
            return x + ctx.site("ffn_out", self.ffn(ctx, ctx.site("ffn_in", normed), stream=x)), None
        y, state = self.mixer(ctx, ctx.site("attn_in", normed), state)
        return x + ctx.site("attn_out", y), state

    @property
    def sites(self) -> tuple[str, ...]:
        half, part = ("ffn", self.ffn) if isinstance(self.mixer, Absent) else ("attn", self.mixer)
        return (f"{half}_in", *part.sites, f"{half}_out", "out")


class NemotronH(MambaHybrid):
    architecture = "nemotron_h"
    # The list of layers gives their number.
    model_types = {"nemotron_h": {"num_hidden_layers": 0, "max_position_embeddings": 4096}}
    supported = {
        **MambaHybrid.supported,
        "mamba_hidden_act": ("silu",),
        "mlp_hidden_act": ("relu2",),
        "norm_topk_prob": None,
        "moe_latent_size": (),
        "sliding_window": (),
    }
    partial_rope = True  # Some config.json files describe a rope that is never applied.
    modules = mamba_modules("mixer") | {
        "embeddings": "token_embd",
        "norm_f": "output_norm",
        "lm_head": "output",
        "norm": "attn_norm",
        "mixer.q_proj": "attn_q",
        "mixer.k_proj": "attn_k",
        "mixer.v_proj": "attn_v",
        "mixer.o_proj": "attn_output",
        "mixer.up_proj": "ffn_up",
        "mixer.down_proj": "ffn_down",
        "mixer.gate": "ffn_gate_inp",
        "mixer.experts.up_proj": "ffn_up_exps",
        "mixer.experts.down_proj": "ffn_down_exps",
        "mixer.shared_experts.up_proj": "ffn_up_shexp",
        "mixer.shared_experts.down_proj": "ffn_down_shexp",
    }
    tensor_names = mamba_tensors("mixer") | {"mixer.gate.e_score_correction_bias": "exp_probs_b.bias"}
    peft_refuses = ("ssm_out",)

    def block(self, config: Config, index: int) -> Block:
        if not self.mlp(config, index).width:
            return HalfBlock(self.mixer(config, index), Absent())
        ffn = self.feed_forward(config, index)
        assert isinstance(ffn, MLP | Experts)
        if isinstance(ffn, Experts) and isinstance(ffn.shared, SharedExpert):
            ffn = replace(ffn, shared=replace(ffn.shared, activation=SQUARED_RELU))
        return HalfBlock(Absent(), replace(ffn, activation=SQUARED_RELU))

    def standardized(self, file: ModelFile) -> ModelFile:
        """The norms' epsilon may be under LayerNorm's key alone."""
        key, other = (f"{self.architecture}.attention.layer_norm_{end}" for end in ("rms_epsilon", "epsilon"))
        if key in file.metadata or other not in file.metadata:
            return file
        return replace(file, metadata=file.metadata | {key: file.metadata[other]})

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        return self.read_mamba(keys, has_rope=False) | {"rope_dims": None}

    def interpreted(self, config: ModelFile) -> tuple[ModelFile, Family]:
        return config, NemotronHMoE() if "E" in _pattern(config) else self

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        def either(name: str, other: str, usual: int) -> int:
            return config.setting(name, int, config.setting(other, int, usual))

        def only_in(letters: str, size: int) -> np.ndarray:
            return where_present([letter in letters for letter in pattern], size)

        pattern, eps = _pattern(config), config.setting("layer_norm_epsilon", float, 1e-5)
        heads, head_dim = (
            config.setting("mamba_num_heads", int),
            either("head_dim", "attention_head_dim", 128),
        )
        ffn_width = config.setting("moe_intermediate_size" if "E" in pattern else "intermediate_size", int)
        return {
            "block_count": len(pattern),
            "feed_forward_length": only_in("-E", ffn_width),
            "attention.head_count_kv": only_in("*", config.setting("num_key_value_heads", int, 8)),
            "attention.key_length": head_dim,
            "attention.value_length": head_dim,
            "attention.layer_norm_epsilon": eps,
            "attention.layer_norm_rms_epsilon": eps,
            "rope.dimension_count": head_dim,
            "rope.scaling.finetuned": False,
            "ssm.conv_kernel": either("mamba_d_conv", "conv_kernel", 4),
            "ssm.state_size": config.setting("ssm_state_size", int, 128),
            "ssm.group_count": either("mamba_n_groups", "n_groups", 8),
            "ssm.time_step_rank": heads,
            "ssm.inner_size": heads * config.setting("mamba_head_dim", int, 64),
        }


class NemotronHMoE(NemotronH):
    architecture = "nemotron_h_moe"
    model_types = {}

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        keys.unread.pop("expert_shared_count", None)  # The shared width is given whole.
        routing = gguf_keys.routing(keys, config, Routing(sigmoid=True, normalized=False))
        return super().read_keys(keys, config) | routing

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        return super().write_keys(config, rope) | {
            "expert_count": config.setting("n_routed_experts", int),
            "expert_used_count": config.setting("num_experts_per_tok", int),
            "expert_feed_forward_length": config.setting("moe_intermediate_size", int),
            "expert_shared_feed_forward_length": config.setting("moe_shared_expert_intermediate_size", int),
            "expert_weights_norm": config.setting("norm_topk_prob", bool, True),
            "expert_weights_scale": config.setting("routed_scaling_factor", float, 1.0),
            "expert_group_count": config.setting("n_group", int, 1),
            "expert_group_used_count": config.setting("topk_group", int, 1),
        }


def _pattern(config: ModelFile) -> str:
    """A letter for each layer."""
    if (types := config.metadata.get("layers_block_type")) is None:
        types, letters = (
            config.setting("hybrid_override_pattern", str),
            {own: own for own in _LETTERS.values()},
        )
    elif isinstance(types, list):
        letters = _LETTERS
    else:
        raise ValueError(f"{config.path}: layers_block_type should name the type of each layer")
    if others := [kind for kind in types if str(kind) not in letters]:
        raise ValueError(f"{config.path}: the layer type {shown(others[0])} is not supported")
    pattern = "".join(letters[kind] for kind in types)
    if "-" in pattern and "E" in pattern:
        raise ValueError(f"{config.path}: a model with both MLP layers and expert layers is not supported")
    return pattern
