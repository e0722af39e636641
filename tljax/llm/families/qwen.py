"""Qwen 2 to 3.5. Qwen 3 norms its queries and keys, and Next and 3.5 are mostly Gated DeltaNet."""

from dataclasses import dataclass, replace
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tljax.llm.families import checkpoint_config, gguf_keys
from tljax.llm.families.checkpoint_config import RopeSettings, Written
from tljax.llm.families.family import Family, Reordering, mapped
from tljax.llm.families.gguf_keys import Changes, Keys
from tljax.llm.files.model_file import FLOAT_DTYPES, ModelFile, Tensor, shown, transposed
from tljax.llm.model.attention import Attention
from tljax.llm.model.block import Block, FeedForward, Mixer, Slots, matrices
from tljax.llm.model.config import Config, Recurrence, Routing
from tljax.llm.model.context import Context, Fusions
from tljax.llm.model.delta_net import DeltaNet
from tljax.llm.model.feed_forward import Experts, SharedExpert

_SHARED_EXPERT = {
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}


class Qwen2(Family):
    architecture = "qwen2"
    model_types = {"qwen2": {}}

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        return gguf_keys.window(keys, config)

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        return checkpoint_config.optional_window(config, rope)


class Qwen2MoE(Family):
    """The chosen experts keep their shares of a softmax over all, and a shared expert is gated."""

    architecture = "qwen2moe"
    model_types = {"qwen2_moe": {"shared_expert_intermediate_size": 5632}}
    supported = {**Family.supported, "norm_topk_prob": (False,), "use_sliding_window": (False,)}
    modules = Family.modules | _SHARED_EXPERT

    def feed_forward(self, config: Config, index: int) -> FeedForward:
        return _with_gated_shared_expert(super().feed_forward(config, index))

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        """The first files give no widths for their experts."""
        used = keys.positive("expert_used_count", int)
        keys.positive("expert_count", int)
        experts = gguf_keys.experts(keys, replace(config, ffn_width=config.ffn_width // used))["experts"]
        experts = experts._replace(shared_width=experts.shared_width or config.ffn_width)
        return {"experts": experts, "routing": Routing(normalized=False)}

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        return checkpoint_config.experts(config)

    def convert(self, stem: str, tensor: Tensor, model: Config, config: ModelFile) -> Tensor:
        return squeezed(tensor) if stem == "ffn_gate_inp_shexp" else tensor


class Qwen2VL(Qwen2):
    """Qwen2-VL and Qwen2.5-VL, for text."""

    architecture = "qwen2vl"
    model_types = {
        name: {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_window_layers": 80}
        for name in ("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text")
    }
    rope_keys = ("mrope_section",)

    def has_tower(self, config: Config) -> bool:
        return True

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        _skip_image_keys(keys)
        return super().read_keys(keys, config)

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        return super().write_keys(config, rope) | _image_keys(rope, [16, 24, 24])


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
    """For text."""

    architecture = "qwen3vl"
    model_types = {"qwen3_vl_text": {"head_dim": 128, "rope_theta": 5e5}}
    rope_keys: ClassVar[tuple[str, ...]] = ("mrope_section", "mrope_interleaved")

    def has_tower(self, config: Config) -> bool:
        return config.origin.has_vision_tower is not False

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        _skip_image_keys(keys)
        return {}

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        return _image_keys(rope, [11, 11, 10])


class Qwen3VLMoE(Qwen3VL):
    architecture = "qwen3vlmoe"
    model_types = {"qwen3_vl_moe_text": {"rope_theta": 5e5}}

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        return super().read_keys(keys, config) | gguf_keys.experts(keys, config)

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        return super().write_keys(config, rope) | checkpoint_config.experts(config)

    def regrouped(self, tensors: list[Tensor], config: ModelFile) -> tuple[list[Tensor], Written]:
        """Published experts are transposed. As in transformers, their shapes tell."""

        def upright(tensor: Tensor) -> Tensor:
            if not tensor.name.endswith((".experts.gate_up_proj", ".experts.down_proj")):
                return tensor
            width, hidden = config.setting("hidden_size", int), config.setting("moe_intermediate_size", int)
            wanted = (width, hidden) if tensor.name.endswith("down_proj") else (2 * hidden, width)
            is_turned = tensor.shape[1:] != wanted and tensor.shape[:0:-1] == wanted
            return transposed(tensor) if is_turned and tensor.type in FLOAT_DTYPES else tensor

        return list(map(upright, tensors)), {}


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
        **_SHARED_EXPERT,
    }
    tensor_names = {"linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt.bias"}

    def has_tower(self, config: Config) -> bool:
        return False

    def block(self, config: Config, index: int) -> Block:
        mixer, ffn = self.mixer(config, index), self.feed_forward(config, index)
        return Block(mixer, ffn, norms=("attn_norm", "post_attention_norm"))

    def mixer(self, config: Config, index: int) -> Mixer:
        assert config.recurrence
        if config.recurrence.layers[index]:
            return self.delta_net(config, index)
        return replace(self.attention(config, index), gated=True)

    def delta_net(self, config: Config, index: int) -> DeltaNet:
        assert config.recurrence
        return DeltaNet(*config.recurrence[1:])

    def feed_forward(self, config: Config, index: int) -> FeedForward:
        return _with_gated_shared_expert(super().feed_forward(config, index))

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
            return squeezed(tensor)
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


class Qwen3Next(Qwen35MoE):
    """Qwen 3.5's forerunner, whose GGUF keeps the checkpoint's order of heads."""

    architecture = "qwen3next"
    model_types = {"qwen3_next": Qwen35.model_types["qwen3_5_text"]}
    rope_keys = ()
    modules = Qwen35.modules | {"linear_attn.in_proj_qkvz": "ssm_in", "linear_attn.in_proj_ba": "ssm_ba"}
    fused_modules = (*Family.fused_modules, "ssm_in")

    def delta_net(self, config: Config, index: int) -> DeltaNet:
        assert config.recurrence
        return GroupedDeltaNet(*config.recurrence[1:])

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        keys = super().write_keys(config, rope)
        return {key: value for key, value in keys.items() if key != "rope.dimension_sections"}

    def regrouped(self, tensors: list[Tensor], config: ModelFile) -> tuple[list[Tensor], Written]:
        def parts(tensor: Tensor) -> list[Tensor]:
            if not tensor.name.endswith(".in_proj_qkvz.weight"):
                return [tensor]
            names = ("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim")
            key_heads, value_heads, dim = (config.setting(name, int) for name in names)
            fits = min(key_heads, value_heads, dim) > 0 and value_heads % key_heads == 0
            # One of another shape stays whole, and is refused with the shape that it should have.
            if not fits or tensor.shape[:-1] != (2 * (key_heads + value_heads) * dim,):
                return [tensor]
            qkv, z = np.split(_qkvz_rows(key_heads, value_heads, dim), [-value_heads * dim])
            return [rows_of(tensor, "qkvz", "qkv", qkv), rows_of(tensor, "qkvz", "z", z)]

        return [part for tensor in tensors for part in parts(tensor)], {}

    def reordering(self, stem: str, shape: tuple[int, ...], model: Config) -> Reordering:
        return None

    def interleaving(self, stem: str, model: Config) -> np.ndarray | None:
        assert model.recurrence
        return _qkvz_rows(*model.recurrence[1:4]) if stem == "ssm_in" else None


@dataclass(frozen=True)
class GroupedDeltaNet(DeltaNet):
    """Each key head serves a run of value heads, and fused matrices hold one key head's rows after another.

    The first files have ssm_in in place of attn_qkv and attn_gate.
    """

    def project(self, ctx: Context, x: Array) -> list[Array]:
        group = self.value_heads // self.key_heads
        if ctx.has("ssm_in"):
            qkvz, ba = ctx.linear(x, "ssm_in", "ssm_ba")
            *parts, gate = self._apart(qkvz, np.cumsum([1, 1, group]) * self.dim)
            qkv = jnp.concatenate(parts, -1)
        else:
            qkv, gate, ba = ctx.linear(x, "attn_qkv", "attn_gate", "ssm_ba")
        return [qkv, gate, *self._apart(ba, np.array([group]))]

    def _apart(self, fused: Array, bounds: np.ndarray) -> list[Array]:
        by_key_head = fused.reshape(*fused.shape[:-1], self.key_heads, fused.shape[-1] // self.key_heads)
        return [lax.collapse(part, -2) for part in jnp.split(by_key_head, bounds, -1)]

    def by_value_head(self, key_heads: Array) -> Array:
        return jnp.repeat(key_heads, self.value_heads // self.key_heads, -2)

    @property
    def fusions(self) -> Fusions:
        return {"ssm_in": super().fusions["attn_qkv_gate"]}

    def slots(self, width: int) -> Slots:
        return super().slots(width) | matrices(ssm_ba=(2 * self.value_heads, width))


def _qkvz_rows(key_heads: int, value_heads: int, dim: int) -> np.ndarray:
    """Where the rows of q, k, v and the gate lie in their fused matrix."""
    rows = np.arange(2 * (key_heads + value_heads) * dim).reshape(key_heads, -1)
    parts = np.split(rows, np.cumsum([1, 1, value_heads // key_heads]) * dim, -1)
    return np.concatenate([part.ravel() for part in parts])


def rows_of(matrix: Tensor, whole: str, part: str, rows: np.ndarray) -> Tensor:
    """Some rows of a matrix, with `part` in place of `whole` in its name."""
    return Tensor(
        matrix.name.replace(whole, part),
        matrix.type,
        (len(rows), matrix.shape[1]),
        lambda: matrix.read().reshape(matrix.shape[0], -1)[rows].ravel(),
    )


def squeezed(tensor: Tensor) -> Tensor:
    """In F32, without its axes of size 1."""
    return mapped(
        replace(tensor, shape=tuple(size for size in tensor.shape if size != 1) or (1,)), np.asarray
    )


def _with_gated_shared_expert(ffn: FeedForward) -> FeedForward:
    if isinstance(ffn, Experts) and isinstance(ffn.shared, SharedExpert):
        return replace(ffn, shared=replace(ffn.shared, gated=True))
    return ffn


def _skip_image_keys(keys: Keys) -> None:
    """A text token has one position on all of an image's axes, so their shares of rope do not matter."""
    for name in ("rope.dimension_sections", "n_deepstack_layers"):
        keys.unread.pop(name, None)


def _image_keys(rope: RopeSettings, usual: list[int]) -> Written:
    """llama.cpp asks for those shares all the same."""
    sizes = rope.given.metadata.get("mrope_section", usual)
    if not isinstance(sizes, list) or not all(type(size) is int and 0 <= size < 2**31 for size in sizes):
        raise ValueError(f"{rope.given.path}: mrope_section should be a list of sizes, got {shown(sizes)}")
    return {"rope.dimension_sections": np.array([*sizes, 0, 0, 0, 0][:4], np.int32)}
