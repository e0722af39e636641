"""LFM2: a gated short convolution in most layers, and attention in the others. Dense, or with experts."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from tljax import ops
from tljax.llm.families import checkpoint_config, gguf_keys
from tljax.llm.families.checkpoint_config import RopeSettings, Written
from tljax.llm.families.family import Family, mapped
from tljax.llm.families.gguf_keys import Changes, Keys
from tljax.llm.families.hybrid import where_present
from tljax.llm.files.model_file import ModelFile, Tensor
from tljax.llm.model.block import Block, Mixer, Slot, Slots, matrices
from tljax.llm.model.config import Config, Routing
from tljax.llm.model.context import Context
from tljax.llm.model.ends import Ends
from tljax.llm.model.recurrent import history_after

_FINAL_NORM = "token_embd_norm"  # llama.cpp's name for it, though it comes last
_DEFAULTS = {"rope_theta": 1e6, "tie_word_embeddings": True, "max_position_embeddings": 128000}


@dataclass(frozen=True)
class ShortConv(Mixer):
    """A convolution over the last few tokens, with a gate on each side. Its state is its last inputs."""

    channels: int
    kernel_size: int

    rope = source = None
    kv_heads = 0

    def __call__(self, ctx: Context, x: Array, state: Array | None) -> tuple[Array, Array | None]:
        before, after, x = jnp.split(ctx.linear(x, "shortconv.in_proj")[0], 3, -1)
        x *= before
        y = after * ops.causal_conv1d(x, ctx.weights["shortconv.conv.weight"], state)
        (result,) = ctx.linear(y, "shortconv.out_proj")
        return result, None if state is None else history_after(state, x, ctx.counts)

    def state_types(self, batch_shape: tuple[int, ...], capacity: int, dtype: DTypeLike) -> Any:
        return jax.ShapeDtypeStruct((*batch_shape, self.kernel_size - 1, self.channels), jnp.float32)

    def slots(self, width: int) -> Slots:
        maps = {"shortconv.in_proj": (3 * self.channels, width), "shortconv.out_proj": (width, self.channels)}
        return matrices(False, **maps) | {"shortconv.conv.weight": Slot((self.channels, self.kernel_size))}


class RenamedNorm(Ends):
    def final_norm(self, ctx: Context, x: Array) -> Array:
        return ctx.norm(x, _FINAL_NORM)

    def slots(self) -> Slots:
        return {name.replace("output_norm", _FINAL_NORM): slot for name, slot in super().slots().items()}


@dataclass(frozen=True)
class LFM2(Family):
    kernel_size: int = 0

    architecture = "lfm2"
    is_hybrid = True
    model_types = {"lfm2": _DEFAULTS | {"intermediate_size": 12288}}
    supported = {**Family.supported, "conv_bias": (False,)}
    modules = Family.modules | {
        "embedding_norm": _FINAL_NORM,
        "operator_norm": "attn_norm",
        "ffn_norm": "ffn_norm",
        "self_attn.out_proj": "attn_output",
        "self_attn.q_layernorm": "attn_q_norm",
        "self_attn.k_layernorm": "attn_k_norm",
        "conv.in_proj": "shortconv.in_proj",
        "conv.conv": "shortconv.conv",
        "conv.out_proj": "shortconv.out_proj",
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w3": "ffn_up",
        "feed_forward.w2": "ffn_down",
    }

    def block(self, config: Config, index: int) -> Block:
        attention = replace(self.attention(config, index), head_norms=True)
        mixer = attention if attention.kv_heads else ShortConv(config.width, self.kernel_size)
        return Block(mixer, self.feed_forward(config, index))

    def ends(self, config: Config) -> Ends:
        return RenamedNorm(config.vocab_size, config.width)

    def has_tower(self, config: Config) -> bool:
        return bool(config.origin.has_vision_tower)

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        return {"family": replace(self, kernel_size=keys.positive("shortconv.l_cache", int))}

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        layers = range(config.setting("num_hidden_layers", int))
        attending = config.metadata.get("full_attn_idxs", layers)
        if not isinstance(attending, list | range):
            raise ValueError(f"{config.path}: full_attn_idxs should be a list of layers")
        convolves = checkpoint_config.layers_of_type(config, "conv", [i not in attending for i in layers])
        return {
            "attention.head_count_kv": where_present(
                ~convolves, config.setting("num_key_value_heads", int, 8)
            ),
            "attention.layer_norm_rms_epsilon": config.setting("norm_eps", float, 1e-5),
            "feed_forward_length": self.ffn_width(config),
            "shortconv.l_cache": config.setting("conv_L_cache", int, 3),
        }

    def ffn_width(self, config: ModelFile) -> int:
        """config.json may give the width of an MLP without a gate, of which this one has two thirds."""
        width = config.setting("block_ff_dim", int, config.setting("intermediate_size", int))
        if not config.setting("block_auto_adjust_ff_dim", bool, True):
            return width
        multiple = max(config.setting("block_multiple_of", int, 256), 1)
        if not 0 < (factor := config.setting("block_ffn_dim_multiplier", float, 1.0)) < math.inf:
            raise ValueError(f"{config.path}: block_ffn_dim_multiplier should be positive, got {factor}")
        width = int(factor * (2 * width // 3))
        return width + -width % multiple

    def convert(self, stem: str, tensor: Tensor, model: Config, config: ModelFile) -> Tensor:
        if stem != "shortconv.conv":
            return tensor
        return mapped(replace(tensor, shape=(tensor.shape[0], math.prod(tensor.shape[1:]))), np.asarray)


class LFM2MoE(LFM2):
    architecture = "lfm2moe"
    model_types = {"lfm2_moe": _DEFAULTS}
    supported = {**LFM2.supported, "routed_scaling_factor": (1,), "use_expert_bias": (True,)}
    modules = LFM2.modules | {
        "feed_forward.gate": "ffn_gate_inp",
        "feed_forward.experts.w1": "ffn_gate_exps",
        "feed_forward.experts.w3": "ffn_up_exps",
        "feed_forward.experts.w2": "ffn_down_exps",
        "feed_forward.experts.gate_up_proj": "ffn_gate_up_exps",
        "feed_forward.experts.down_proj": "ffn_down_exps",
    }
    tensor_names = {"feed_forward.expert_bias": "exp_probs_b.bias"}

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        routing = gguf_keys.routing(keys, config, Routing(sigmoid=True, eps=1e-6))
        return super().read_keys(keys, config) | routing

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        own = {
            "leading_dense_block_count": config.setting("num_dense_layers", int, 2),
            "expert_gating_func": 2,
        }
        return super().write_keys(config, rope) | checkpoint_config.experts(config) | own

    def ffn_width(self, config: ModelFile) -> int:
        return config.setting("intermediate_size", int)
