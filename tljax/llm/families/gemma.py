"""Gemma 2 to 4 and EmbeddingGemma: sliding windows in most layers, a norm after each half of one, GELU."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from tljax import ops
from tljax.llm.families import checkpoint_config, gguf_keys
from tljax.llm.families.checkpoint_config import RopeSettings, Written
from tljax.llm.families.family import Family, mapped
from tljax.llm.families.gguf_keys import Changes, Keys
from tljax.llm.files.model_file import HAS_TOWER, ModelFile, Tensor, shown
from tljax.llm.model.attention import Attention
from tljax.llm.model.bidirectional import Bidirectional
from tljax.llm.model.block import Block, FeedForward, Slot, Slots, matrices, norms
from tljax.llm.model.config import Config
from tljax.llm.model.context import Context, Fusions
from tljax.llm.model.ends import Ends
from tljax.llm.model.feed_forward import GEGLU, Experts
from tljax.llm.model.routers import SoftmaxRouter
from tljax.ops.norms import rms_norm_by_row

_DEFAULTS = {
    "head_dim": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
_GEMMA3_1B_LAYERS, _LARGER_GEMMA3_LAYERS = 26, (34, 48, 62)


class LaterGemma(Family):
    """What Gemma 2 to 4 share."""

    supported = {**Family.supported, "hidden_act": None, "hidden_activation": ("gelu_pytorch_tanh",)}
    modules = Family.modules | {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }

    def block(self, config: Config, index: int) -> Block:
        return replace(super().block(config, index), post_norms=("post_attention_norm", "post_ffw_norm"))

    def attention(self, config: Config, index: int) -> Attention:
        return replace(super().attention(config, index), head_norms=True)

    def feed_forward(self, config: Config, index: int) -> FeedForward:
        return replace(self.mlp(config, index), activation=GEGLU)

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        window, base = gguf_keys.sliding(keys, config, 6), keys.positive("rope.freq_base_swa", float, 1e4)
        return {
            "window": window and window._replace(rope_base=base),
            "embedding_scale": config.width**0.5,
            "logit_softcap": keys.optional("final_logit_softcapping", float) or None,
        }

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        local = RopeSettings(config, layer_type="sliding_attention")
        if local.type != "default" or local.share != 1:
            raise ValueError(f"{config.path}: scaled or partial rope in sliding layers is not supported")
        usual = checkpoint_config.periodic_layers(config, "sliding_window_pattern", 6)
        slides = checkpoint_config.layers_of_type(config, "sliding_attention", usual)
        return {
            "attention.sliding_window": config.setting("sliding_window", int),
            "attention.sliding_window_pattern": slides,
            "rope.freq_base_swa": local.base,
            # Without the key, llama.cpp caps Gemma 4's logits at 30.
            "final_logit_softcapping": config.setting("final_logit_softcapping", float, 0.0),
        }


@dataclass(frozen=True)
class Gemma2(LaterGemma):
    """Every other layer slides, with the same rope as the rest, and attention's scores have a soft cap."""

    attention_softcap: float = 50.0

    architecture = "gemma2"
    model_types = {
        "gemma2": _DEFAULTS
        | {
            "max_position_embeddings": 8192,
            "rope_theta": 1e4,
            "sliding_window": 4096,
            "query_pre_attn_scalar": 256,
        }
    }
    supported = {**LaterGemma.supported, "attn_logit_softcapping": None, "tie_word_embeddings": (True,)}

    def attention(self, config: Config, index: int) -> Attention:
        return replace(super().attention(config, index), head_norms=False, softcap=self.attention_softcap)

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        if keys.get("rope.freq_base_swa", float, config.rope_base) != config.rope_base:
            raise keys.refuse("another rope.freq_base_swa than rope.freq_base")
        return {
            "family": replace(self, attention_softcap=keys.positive("attn_logit_softcapping", float, 50.0)),
            "window": gguf_keys.sliding(keys, config, period=2, size=4096),
            "embedding_scale": config.width**0.5,
            "attention_scale": _query_size(config, 46) ** -0.5,
            "logit_softcap": keys.positive("final_logit_softcapping", float, 30.0),
        }

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        usual = gguf_keys.all_but_every(2, config.setting("num_hidden_layers", int))
        slides = checkpoint_config.layers_of_type(config, "sliding_attention", usual)
        return {
            "attention.sliding_window": config.setting("sliding_window", int),
            "attention.sliding_window_pattern": slides,
            **{
                key: config.setting(key, float)
                for key in ("attn_logit_softcapping", "final_logit_softcapping")
            },
        }

    def convert(self, stem: str, tensor: Tensor, model: Config, config: ModelFile) -> Tensor:
        """transformers adds 1 to a norm's weights."""
        if (own := config.setting("query_pre_attn_scalar", float, size := _query_size(model, 46))) != size:
            raise ValueError(f"query_pre_attn_scalar = {own:g} is not supported, since a GGUF cannot hold it")
        return mapped(tensor, lambda w: w + 1) if stem.endswith("norm") else tensor


class Gemma3(LaterGemma):
    architecture = "gemma3"
    model_types = {
        "gemma3_text": _DEFAULTS
        | {"vocab_size": 262208, "sliding_window": 4096, "query_pre_attn_scalar": 256}
    }

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        return super().read_keys(keys, config) | {"attention_scale": _query_size(config, 62) ** -0.5}

    def convert(self, stem: str, tensor: Tensor, model: Config, config: ModelFile) -> Tensor:
        """transformers adds 1 to a norm's weights. An unusual attention scale goes into the queries' norm."""
        if (own := config.setting("query_pre_attn_scalar", float, _query_size(model, 62))) <= 0:
            raise ValueError(f"query_pre_attn_scalar should be positive, got {own}")
        scale = np.float32((_query_size(model, 62) / own) ** 0.5 if stem == "attn_q_norm" else 1)
        return mapped(tensor, lambda w: (w + 1) * scale) if stem.endswith("norm") else tensor

    def interpreted(self, config: ModelFile) -> tuple[ModelFile, Family]:
        return config, EmbeddingGemma() if config.metadata.get(
            "use_bidirectional_attention"
        ) is True else self

    def has_tower(self, config: Config) -> bool:
        stated = config.origin.has_vision_tower
        return config.layers in _LARGER_GEMMA3_LAYERS if stated is None else stated

    def standardized(self, file: ModelFile) -> ModelFile:
        """Both describe the vision tower in the model's file. Ollama leaves out what its engine assumes."""
        metadata = {
            k: v for k, v in file.metadata.items() if not k.startswith(("gemma3.mm.", "gemma3.vision."))
        }
        tensors = {
            name: tensor for name, tensor in file.tensors.items() if not name.startswith(("v.", "mm."))
        }
        if len(metadata) < len(file.metadata):
            metadata[HAS_TOWER] = True
        if "gemma3.rope.freq_base" in metadata and "gemma3.rope.local.freq_base" not in metadata:
            return ModelFile(file.path, metadata, tensors)

        metadata.setdefault("gemma3.rope.freq_base", metadata.pop("gemma3.rope.global.freq_base", 1e6))
        metadata.setdefault("gemma3.rope.freq_base_swa", metadata.pop("gemma3.rope.local.freq_base", 1e4))
        metadata.setdefault("gemma3.attention.layer_norm_rms_epsilon", float(np.float32(1e-6)))
        layers = file.setting("gemma3.block_count", int)
        if layers == _GEMMA3_1B_LAYERS:  # Its file states a cap that the model does not have.
            metadata.pop("gemma3.final_logit_softcapping", None)
        if layers in _LARGER_GEMMA3_LAYERS and "gemma3.rope.scaling.factor" not in metadata:
            metadata |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
        # The token for an image comes last, and has no row in the embedding.
        for key in (f"tokenizer.ggml.{name}" for name in ("tokens", "scores", "token_type")):
            if isinstance(metadata.get(key), list | np.ndarray) and "token_embd.weight" in tensors:
                metadata[key] = metadata[key][: tensors["token_embd.weight"].shape[0]]
        return ModelFile(file.path, metadata, tensors)


@dataclass(frozen=True)
class EmbeddingGemma(Gemma3):
    """Gemma 3 as an encoder. Most files have two linear maps that follow the pooling."""

    projection_width: int = 0  # between those maps

    architecture = "gemma-embedding"
    model_types = {}
    supported = {**Gemma3.supported, "use_bidirectional_attention": (True,)}

    def attention(self, config: Config, index: int) -> Attention:
        """The window's size counts both sides."""
        causal = super().attention(config, index)
        return Bidirectional.of(replace(causal, window=causal.window and causal.window // 2 + 1))

    def ends(self, config: Config) -> Ends:
        return Projecting(config.vocab_size, config.width, config.embedding_scale, self.projection_width)

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        changes, first = super().read_keys(keys, config), keys.file.tensors.get("dense_2.weight")
        between = first.shape[0] if first else 0
        sizes = {
            "2_feat_in": config.width,
            "2_feat_out": between,
            "3_feat_in": between,
            "3_feat_out": config.width,
        }
        for name, size in sizes.items():
            if (stated := keys.optional(f"dense_{name}", int)) not in (0, size):
                raise keys.invalid(f"dense_{name}", f"is {stated}, but the tensors imply {size}")
        window = changes["window"] and changes["window"]._replace(
            size=keys.get("attention.sliding_window", int)
        )
        own = {"family": replace(self, projection_width=between), "window": window}
        return changes | own | gguf_keys.encoder(keys)

    def has_tower(self, config: Config) -> bool:
        return False

    def standardized(self, file: ModelFile) -> ModelFile:
        return file


@dataclass(frozen=True)
class Projecting(Ends):
    """It has the two maps that `pooled` applies."""

    between: int = 0

    def slots(self) -> Slots:
        maps = matrices(dense_2=(self.between, self.width), dense_3=(self.width, self.between))
        own = {name: slot._replace(adaptable=False) for name, slot in maps.items()}
        return super().slots() | (own if self.between else {})


def _query_size(config: Config, layers_of_27b: int) -> int:
    """Scores are divided by its square root. No key holds it, so llama.cpp tells the 27B by its depth."""
    return max(config.width // config.heads, 1) if config.layers == layers_of_27b else config.head_dim


class Gemma4(LaterGemma):
    """Late layers share earlier keys, each layer may have its own embedding, and sizes differ by layer."""

    architecture = "gemma4"
    model_types = {
        "gemma4_text": _DEFAULTS | {"sliding_window": 512},
        "gemma4_unified_text": _DEFAULTS
        | {"max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0},
    }
    partial_rope = fuses_experts = True
    modules = LaterGemma.modules | {
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "router.proj": "ffn_gate_inp",
        "experts.gate_up_proj": "ffn_gate_up_exps",
        "experts.down_proj": "ffn_down_exps",
    }
    tensor_names = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}

    def has_tower(self, config: Config) -> bool:
        return config.origin.has_vision_tower is not False

    def block(self, config: Config, index: int) -> Block:
        return replace(super().block(config, index), last=OwnEmbedding(config.per_layer_width))

    def ends(self, config: Config) -> Ends:
        if not config.per_layer_width:
            return super().ends(config)
        own = (config.layers, config.per_layer_width)
        return PerLayerEmbeddings(config.vocab_size, config.width, config.embedding_scale, own)

    def attention(self, config: Config, index: int) -> Attention:
        own = config.layers - config.shared_kv_layers
        slides = config.window.layers if config.window else (False,) * config.layers
        # A late layer reads the keys and values of the last layer of its kind that has its own.
        sources = {slides[i]: i for i in range(own)}
        return replace(
            super().attention(config, index),
            value_norm=True,
            source=sources[slides[index]] if index >= own else None,
            is_source=sources.get(slides[index]) == index and slides[index] in slides[own:],
        )

    def feed_forward(self, config: Config, index: int) -> FeedForward:
        dense = super().feed_forward(config, index)
        if not config.experts:
            return dense
        count, used, width, _ = config.experts
        return DenseBesideExperts(dense, Experts(count, width, NormedRouter(count, used), GEGLU, sites=()))

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        changes, shared = super().read_keys(keys, config), keys.optional("attention.shared_kv_layers", int)
        dim = keys.positive("attention.key_length_swa", int, config.head_dim)
        implied = {"attention.value_length_swa": dim, "rope.dimension_count_swa": config.rope_dims or dim}
        for name, usual in implied.items():
            if (size := keys.get(name, int, usual)) != usual:
                raise keys.refuse(f"{name} = {size} with sliding heads of size {dim}")
        window = changes["window"] and changes["window"]._replace(head_dim=dim)
        slides = window.layers if window else (False,) * config.layers
        if shared >= config.layers or set(slides[: config.layers - shared]) != set(slides):
            raise keys.invalid(
                "attention.shared_kv_layers", f"= {shared} leaves a layer with no keys to share"
            )
        changes |= gguf_keys.experts(keys, config) | gguf_keys.rope_factors(keys, config)
        return changes | {
            "window": window,
            "attention_scale": 1.0,
            "shared_kv_layers": shared,
            "per_layer_width": keys.optional("embedding_length_per_layer_input", int),
        }

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        keys = super().write_keys(config, rope)
        keys |= checkpoint_config.experts(config) if config.setting("enable_moe_block", bool, False) else {}
        slides = keys["attention.sliding_window_pattern"]
        shared = config.setting("num_kv_shared_layers", int, 0)
        dim, kv_heads = config.setting("head_dim", int), config.setting("num_key_value_heads", int)
        full = _of_full_layers(config, slides)
        usual_dim = config.setting(
            "global_head_dim", int, dim if "per_layer_config" in config.metadata else 512
        )
        own_heads = config.setting("attention_k_eq_v", bool, False)
        usual_heads = config.setting("num_global_key_value_heads", int, kv_heads) if own_heads else kv_heads
        for name in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            keys |= {name: full.setting("head_dim", int, usual_dim), f"{name}_swa": dim}
        heads = [kv_heads if own else full.setting("num_key_value_heads", int, usual_heads) for own in slides]
        ffn, doubled = (
            config.setting("intermediate_size", int),
            config.setting("use_double_wide_mlp", bool, False),
        )
        widths = [ffn * (1 + (doubled and i >= len(slides) - shared)) for i in range(len(slides))]
        return keys | {
            "attention.head_count_kv": np.array(heads, np.int32),
            "attention.shared_kv_layers": shared,
            "embedding_length_per_layer_input": config.setting("hidden_size_per_layer_input", int, 256),
            "feed_forward_length": np.array(widths, np.int32),
        }


def _of_full_layers(config: ModelFile, slides: np.ndarray) -> ModelFile:
    """transformers 5 lists Gemma 4's sizes layer by layer."""
    listed = config.metadata.get("per_layer_config", {})
    if not isinstance(listed, dict) or not all(isinstance(own, dict) for own in listed.values()):
        raise ValueError(f"{config.path}: per_layer_config should hold an object for each layer")
    if unknown := {key for own in listed.values() for key in own} - {"head_dim", "num_key_value_heads"}:
        raise ValueError(f"{config.path}: {shown(min(unknown))} in per_layer_config is not supported")
    first: Any = listed.get(str(slides.argmin())) or next(iter(listed.values()), {})
    return ModelFile(config.path, first, {})


@dataclass(frozen=True)
class PerLayerEmbeddings(Ends):
    """Each layer has its own embedding of the tokens, mixed with a projection of the common one."""

    own_shape: tuple[int, int] = (0, 0)  # the layers, and the width of each one's embedding

    embeds_each_layer = True

    def layer_embeddings(self, ctx: Context, x: Array, ids: Array) -> tuple[Array, ...]:
        shape = (*ids.shape, *self.own_shape)
        own = ctx.look_up(ids, "per_layer_token_embd").reshape(shape) * shape[-1] ** 0.5
        common = ctx.linear(x, "per_layer_model_proj")[0].reshape(shape) * self.width**-0.5
        return jnp.unstack((own + ctx.norm(common, "per_layer_proj_norm")) * 0.5**0.5, axis=-2)

    def slots(self) -> Slots:
        layers, width = self.own_shape
        table, projection = (self.vocab_size, layers * width), (layers * width, self.width)
        own = matrices(per_layer_token_embd=table, per_layer_model_proj=projection)
        return super().slots() | own | norms(width, "per_layer_proj_norm")


@dataclass(frozen=True)
class OwnEmbedding(FeedForward):
    """Gates the layer's own embedding, if it has one, into the stream. A weight may then scale that."""

    width: int

    def __call__(self, ctx: Context, x: Array, stream: Array) -> Array:
        if ctx.embedding is not None:
            gate = ops.gelu(ctx.linear(x, "inp_gate")[0])
            x += ctx.norm(ctx.linear(gate * ctx.embedding, "proj")[0], "post_norm")
        return ops.mul(x, ctx.weights["layer_output_scale.weight"]) if ctx.has("layer_output_scale") else x

    def slots(self, width: int) -> Slots:
        own = matrices(inp_gate=(self.width, width), proj=(width, self.width)) | norms(width, "post_norm")
        return (own if self.width else {}) | {"layer_output_scale.weight": Slot((1,), required=False)}


@dataclass(frozen=True)
class NormedRouter(SoftmaxRouter):
    """It norms the residual stream for itself."""

    def __call__(self, ctx: Context, x: Array, stream: Array) -> tuple[Array, Array]:
        normed = rms_norm_by_row(stream, ctx.weights["ffn_gate_inp.scale"], ctx.eps) * x.shape[-1] ** -0.5
        return super().__call__(ctx, normed, stream)

    def slots(self, width: int) -> Slots:
        return super().slots(width) | {"ffn_gate_inp.scale": Slot((width,))}


@dataclass(frozen=True)
class DenseBesideExperts(FeedForward):
    dense: FeedForward
    experts: Experts

    sites = ("router", "ffn_hidden")

    def __call__(self, ctx: Context, x: Array, stream: Array) -> Array:
        routed = self.experts(ctx, ctx.norm(stream, "pre_ffw_norm_2"), stream)
        return ctx.norm(self.dense(ctx, x, stream), "post_ffw_norm_1") + ctx.norm(routed, "post_ffw_norm_2")

    @property
    def fusions(self) -> Fusions:
        return self.dense.fusions | self.experts.fusions

    def slots(self, width: int) -> Slots:
        own = norms(width, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
        return self.dense.slots(width) | self.experts.slots(width) | own
