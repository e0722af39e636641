"""Qwen 2 to 3.5. Qwen 3 norms its queries and keys, and 3.5 has Gated DeltaNet in most layers."""

from dataclasses import replace

import numpy as np

from tljax.llm.families import checkpoint_config, gguf_keys
from tljax.llm.families.checkpoint_config import RopeSettings, Written
from tljax.llm.families.family import Family, Reordering, mapped
from tljax.llm.families.gguf_keys import Changes, Keys
from tljax.llm.files.model_file import ModelFile, Tensor, shown
from tljax.llm.model.attention import Attention
from tljax.llm.model.block import Block
from tljax.llm.model.config import Config, Recurrence
from tljax.llm.model.delta_net import DeltaNet
from tljax.llm.model.feed_forward import Experts, SharedExpert


class Qwen2(Family):
    architecture = "qwen2"
    model_types = {"qwen2": {}}

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        return gguf_keys.window(keys, config)

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        return checkpoint_config.optional_window(config, rope)


class Qwen3(Qwen2):
    architecture = "qwen3"
    model_types = {"qwen3": {"head_dim": 128}}

    def attention(self, config: Config, index: int) -> Attention:
        return replace(super().attention(config, index), head_norms=True)


class Qwen3MoE(Qwen3):
    architecture = "qwen3moe"
    model_types = {"qwen3_moe": {"norm_topk_prob": False}}

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        return super().read_keys(keys, config) | gguf_keys.experts(keys, config)

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        return checkpoint_config.optional_window(config, rope, first=0) | checkpoint_config.experts(config)


class Qwen3VL(Qwen3):
    """For text. A text token has one position on all of an image's axes, so their shares do not matter."""

    architecture = "qwen3vl"
    model_types = {"qwen3_vl_text": {"head_dim": 128, "rope_theta": 5e5}}
    rope_keys = ("mrope_section", "mrope_interleaved")

    def has_tower(self, config: Config) -> bool:
        return config.origin.has_vision_tower is not False

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        for name in ("rope.dimension_sections", "n_deepstack_layers"):
            keys.unread.pop(name, None)
        return {}

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        """llama.cpp asks for the sections all the same."""
        sizes = rope.given.metadata.get("mrope_section", [11, 11, 10])
        if not isinstance(sizes, list) or not all(type(size) is int and 0 <= size < 2**31 for size in sizes):
            raise ValueError(f"{config.path}: mrope_section should be a list of sizes, got {shown(sizes)}")
        return {"rope.dimension_sections": np.array([*sizes, 0, 0, 0, 0][:4], np.int32)}


class Qwen35(Qwen3VL):
    architecture = "qwen35"
    model_types = {"qwen3_5_text": {"head_dim": 256, "partial_rotary_factor": 0.25}}
    partial_rope = True
    modules = Family.modules | {
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
        "mlp.shared_expert.up_proj": "ffn_up_shexp",
        "mlp.shared_expert.down_proj": "ffn_down_shexp",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    }
    tensor_names = {"linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt.bias"}

    def has_tower(self, config: Config) -> bool:
        return False

    def block(self, config: Config, index: int) -> Block:
        assert config.recurrence
        (recurrent, *sizes), ffn = config.recurrence, self.feed_forward(config, index)
        mixer = DeltaNet(*sizes) if recurrent[index] else replace(self.attention(config, index), gated=True)
        if isinstance(ffn, Experts) and isinstance(ffn.shared, SharedExpert):
            ffn = replace(ffn, shared=replace(ffn.shared, gated=True))
        return Block(mixer, ffn, norms=("attn_norm", "post_attention_norm"))

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        layers = gguf_keys.all_but_every(keys.positive("full_attention_interval", int, 4), config.layers)
        if keys.is_array("attention.recurrent_layers"):
            layers = tuple(map(bool, keys.by_layer("attention.recurrent_layers", config.layers, least=0)))
        names = ("group_count", "time_step_rank", "state_size", "conv_kernel", "inner_size")
        key_heads, value_heads, dim, kernel_size, inner = (keys.positive(f"ssm.{own}", int) for own in names)
        if value_heads % key_heads or inner != value_heads * dim:
            raise keys.refuse(
                f"a recurrent layer of {key_heads} key heads of size {dim} and {value_heads} value heads of "
                f"size {inner / value_heads:g}",
                "the sizes must be equal and the value heads a multiple of the key heads",
            )
        recurrence = Recurrence(layers, key_heads, value_heads, dim, kernel_size)
        return super().read_keys(keys, config) | {"recurrence": recurrence}

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        usual = checkpoint_config.periodic_layers(config, "full_attention_interval", 4)
        value_heads = config.setting("linear_num_value_heads", int)
        return super().write_keys(config, rope) | {
            "ssm.conv_kernel": config.setting("linear_conv_kernel_dim", int, 4),
            "ssm.state_size": config.setting("linear_key_head_dim", int),
            "ssm.group_count": config.setting("linear_num_key_heads", int),
            "ssm.time_step_rank": value_heads,
            "ssm.inner_size": value_heads * config.setting("linear_value_head_dim", int),
            "attention.recurrent_layers": checkpoint_config.layers_of_type(config, "linear_attention", usual),
            "full_attention_interval": config.setting("full_attention_interval", int, 4),
        }

    def convert(self, stem: str, tensor: Tensor, model: Config, config: ModelFile) -> Tensor:
        if stem in ("ssm_conv1d", "ffn_gate_inp_shexp"):
            squeezed = tuple(size for size in tensor.shape if size != 1) or (1,)
            return mapped(replace(tensor, shape=squeezed), np.asarray)
        if stem == "ssm_a":
            return mapped(tensor, lambda logarithms: -np.exp(logarithms))
        # transformers multiplies by one more than the weights of these norms.
        return mapped(tensor, lambda w: w + 1) if stem.endswith("norm") and stem != "ssm_norm" else tensor

    def reordering(self, stem: str, shape: tuple[int, ...], model: Config) -> Reordering:
        """transformers groups the value heads of each key head. In the GGUF they take turns."""
        assert model.recurrence
        if stem not in ("attn_qkv", "attn_gate") and (not stem.startswith("ssm_") or stem == "ssm_norm"):
            return None
        (_, key_heads, value_heads, dim, _), axis = model.recurrence, -(stem == "ssm_out")
        first = 2 * key_heads * dim if stem in ("attn_qkv", "ssm_conv1d") else 0
        if shape[axis] <= first or (shape[axis] - first) % value_heads:
            raise ValueError(f"{stem} does not hold {value_heads} value heads on {key_heads} key heads")
        values = np.arange(first, shape[axis]).reshape(key_heads, value_heads // key_heads, -1)
        return axis % len(shape), np.concatenate([np.arange(first), values.swapaxes(0, 1).ravel()])


class Qwen35MoE(Qwen35):
    architecture = "qwen35moe"
    model_types = {"qwen3_5_moe_text": Qwen35.model_types["qwen3_5_text"]}

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        return super().read_keys(keys, config) | gguf_keys.experts(keys, config)

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        return super().write_keys(config, rope) | checkpoint_config.experts(config)
