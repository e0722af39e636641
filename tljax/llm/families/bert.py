"""BERT and Nomic's BERT: encoders with a LayerNorm after each half of a layer."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from tljax import ops
from tljax.llm.families import gguf_keys
from tljax.llm.families.checkpoint_config import RopeSettings, Written
from tljax.llm.families.family import Family
from tljax.llm.families.gguf_keys import Changes, Keys
from tljax.llm.files.model_file import ModelFile
from tljax.llm.model.attention import Attention
from tljax.llm.model.bidirectional import Bidirectional
from tljax.llm.model.block import Block, Slot, Slots, WiredBlock, matrices
from tljax.llm.model.config import Config
from tljax.llm.model.context import Context
from tljax.llm.model.ends import Ends
from tljax.llm.model.feed_forward import MLP, Activation
from tljax.ops._rows import skip_padding
from tljax.ops.norms import layer_norm_by_row

_DEFAULTS = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "layer_norm_eps": 1e-12,
    "type_vocab_size": 2,
}
_EMBEDDINGS = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
}


@dataclass(frozen=True)
class PostNormEncoder(Family):
    """What the two share."""

    token_types: int = 0  # the rows of their table, if there is one

    norm_eps_key = "attention.layer_norm_epsilon"

    def block(self, config: Config, index: int) -> Block:
        return PostNormBlock(self.attention(config, index), self.feed_forward(config, index), norms=None)

    def attention(self, config: Config, index: int) -> Attention:
        return Bidirectional.of(super().attention(config, index))

    def ends(self, config: Config) -> "NormedEmbedding":
        return NormedEmbedding(config.vocab_size, config.width, token_types=self.token_types)

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        # The converter copies labels even where there is no classifier. One that has tensors is refused.
        keys.unread.pop("classifier.output_labels", None)
        table = keys.file.tensors.get("token_types.weight")
        count = 0 if table is None else (1, *table.shape)[-2]
        return {"family": replace(self, token_types=count)} | gguf_keys.encoder(keys)

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        eps = config.setting("layer_norm_eps", float)
        return {Family.norm_eps_key: None, self.norm_eps_key: eps, "attention.causal": False}


class Bert(PostNormEncoder):
    """It has a table of positions, and no rope. llama.cpp takes tanh's approximation of its GELU."""

    architecture = "bert"
    model_types = {"bert": _DEFAULTS | {"vocab_size": 30522, "max_position_embeddings": 512}}
    supported = {
        "hidden_act": ("gelu",),
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "is_causal": (False,),
        "add_cross_attention": (False,),
    }
    layer_list = "encoder.layer"
    modules = _EMBEDDINGS | {
        "embeddings.position_embeddings": "position_embd",
        "attention.self.query": "attn_q",
        "attention.self.key": "attn_k",
        "attention.self.value": "attn_v",
        "attention.output.dense": "attn_output",
        "attention.output.LayerNorm": "attn_output_norm",
        "intermediate.dense": "ffn_up",
        "output.dense": "ffn_down",
        "output.LayerNorm": "layer_output_norm",
    }
    # The first checkpoints have TensorFlow's names.
    tensor_names = {
        f"{module}.{old}": f"{stem}.{new}"
        for module, stem in modules.items()
        for old, new in (("gamma", "weight"), ("beta", "bias"))
        if stem.endswith("norm")
    }

    def attention(self, config: Config, index: int) -> Attention:
        return replace(super().attention(config, index), rope=None)

    def mlp(self, config: Config, index: int) -> MLP:
        return replace(super().mlp(config, index), activation=Activation(ops.gelu_erf, gated=False))

    def ends(self, config: Config) -> "NormedEmbedding":
        return replace(super().ends(config), positions=config.context_length)

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        return super().write_keys(config, rope) | dict.fromkeys(["rope.dimension_count", "rope.freq_base"])


class NomicBert(PostNormEncoder):
    """It has rope and SwiGLU. Its checkpoints have the names of Nomic's own code, or transformers'."""

    architecture = "nomic-bert"
    model_types = {
        "nomic_bert": _DEFAULTS | {"vocab_size": 30528, "max_position_embeddings": 2048, "rope_theta": 1e3}
    }
    supported = {
        "hidden_act": ("silu",),
        "activation_function": ("swiglu",),
        "causal": (False,),
        "is_causal": (False,),
        "prenorm": (False,),
        "parallel_block": (False,),
        "use_rms_norm": (False,),
        "moe_every_n_layers": (0,),
        "rotary_emb_fraction": (1,),
        "rotary_emb_interleaved": (False,),
        "rotary_emb_scale_base": (),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    }
    modules = _EMBEDDINGS | {
        "emb_ln": "token_embd_norm",
        "attn.Wqkv": "attn_qkv",
        "attn.out_proj": "attn_output",
        "norm1": "attn_output_norm",
        "mlp.fc11": "ffn_up",
        "mlp.fc12": "ffn_gate",
        "mlp.fc2": "ffn_down",
        "norm2": "layer_output_norm",
        **{f"self_attn.{own}_proj": f"attn_{own}" for own in "qkv"},
        "self_attn.o_proj": "attn_output",
        "post_attention_layernorm": "attn_output_norm",
        **{f"mlp.{own}_proj": f"ffn_{own}" for own in ("gate", "up", "down")},
        "post_mlp_layernorm": "layer_output_norm",
    }

    def interpreted(self, config: ModelFile) -> tuple[ModelFile, Family]:
        """Rope is stretched, if at all, only past the trained positions. Those are the context."""
        names = {
            "n_embd": "hidden_size",
            "n_layer": "num_hidden_layers",
            "n_head": "num_attention_heads",
            "n_inner": "intermediate_size",
            "layer_norm_epsilon": "layer_norm_eps",
            "rotary_emb_base": "rope_theta",
            "max_trained_positions": "max_position_embeddings",
        }
        usual = {new: config.metadata[old] for old, new in names.items() if old in config.metadata}
        return replace(config, metadata=config.metadata | usual), self

    def gguf_name(self, name: str) -> str | None:
        return super().gguf_name(name.removeprefix("encoder."))


@dataclass(frozen=True)
class NormedEmbedding(Ends):
    """A token's, its type's and its position's embeddings are summed and normed. No norm or head is last."""

    token_types: int = 0  # every token has the first
    positions: int = 0

    def embed(self, ctx: Context, ids: Array) -> Array:
        x = ctx.look_up(ids, "token_embd")
        if self.token_types:
            x = ops.add(x, ctx.weights["token_types.weight"].reshape(-1, self.width)[0])
        if self.positions:
            x += ctx.look_up(jnp.cumsum(ids >= 0, -1, jnp.int32) - 1, "position_embd")
        return _layer_norm(ctx, x, "token_embd_norm")

    def final_norm(self, ctx: Context, x: Array) -> Array:
        return x

    def slots(self) -> Slots:
        slots = matrices(token_embd=(self.vocab_size, self.width)) | _norm_slots(
            self.width, "token_embd_norm"
        )
        tables = {"token_types.weight": self.token_types, "position_embd.weight": self.positions}
        # A GGUF may hold a table of one row as a vector.
        shapes = {name: (rows, self.width)[rows == 1 :] for name, rows in tables.items() if rows}
        return slots | {name: Slot(shape) for name, shape in shapes.items()}


class PostNormBlock(WiredBlock):
    """Each part reads the stream as it is, and the stream is normed once the part's result is added."""

    def __call__(self, ctx: Context, x: Array, state: Any) -> tuple[Array, Any]:
        y, state = self.mixer(ctx, ctx.site("attn_in", x), state)
        x = _layer_norm(ctx, x + ctx.site("attn_out", y), "attn_output_norm")
        y = self.ffn(ctx, ctx.site("ffn_in", x), stream=x)
        return _layer_norm(ctx, x + ctx.site("ffn_out", y), "layer_output_norm"), state

    def own_slots(self, width: int) -> Slots:
        return super().own_slots(width) | _norm_slots(width, "attn_output_norm", "layer_output_norm")


def _layer_norm(ctx: Context, x: Array, stem: str) -> Array:
    y = layer_norm_by_row(x, ctx.weights[f"{stem}.weight"], ctx.weights[f"{stem}.bias"], ctx.eps)
    return skip_padding(y, ctx.real)


def _norm_slots(width: int, *stems: str) -> Slots:
    return {f"{stem}.{part}": Slot((width,)) for stem in stems for part in ("weight", "bias")}
