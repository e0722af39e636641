"""What a family of models says about itself. The base class has Llama's layers, and no optional keys."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from tljax.llm.families import checkpoint_config, gguf_keys
from tljax.llm.families.checkpoint_config import RopeSettings, Written
from tljax.llm.families.gguf_keys import Changes, Keys
from tljax.llm.files.model_file import HAS_TOWER, ModelFile, Tensor, shown
from tljax.llm.model.adapter import Adapter, LowRank, Targets
from tljax.llm.model.attention import Attention
from tljax.llm.model.block import Block, FeedForward
from tljax.llm.model.config import Config, Origin, stem_of
from tljax.llm.model.ends import Ends
from tljax.llm.model.feed_forward import MLP, Experts, SharedExpert
from tljax.llm.model.rope import Rope
from tljax.llm.model.routers import ScoreRouter, SoftmaxRouter

# The axis along which a GGUF reorders a tensor, and the checkpoint's index at each of its places.
Reordering = tuple[int, np.ndarray] | None


@dataclass(frozen=True)
class Family:
    """A subclass sets `architecture` and `model_types`, and overrides whatever differs.

    A setting for which `Config` has no field becomes a field of the subclass, which `read_keys` gives as
    `{"family": replace(self, ...)}`.
    """

    # The layers.

    def block(self, config: Config, index: int) -> Block:
        mixer, ffn = self.attention(config, index), self.feed_forward(config, index)
        return Block(mixer, ffn, residual_scale=config.residual_scale)

    def attention(self, config: Config, index: int) -> Attention:
        window = config.window if config.window and config.window.layers[index] else None
        dim = (window and window.head_dim) or config.head_dim
        rope = Rope(config.rope_dims or dim, config.rope_base, config.rope_interleaved)
        if window and window.rope_base:
            rope = replace(rope, base=window.rope_base)
        else:
            rope = replace(rope, scale=config.rope_scale, magnitude=config.rope_magnitude, yarn=config.yarn)
            rope = replace(rope, long_rope=config.long_rope, factors=config.rope_factors)
        kv_heads = config.layer_kv_heads[index] if config.layer_kv_heads else config.kv_heads
        scale, size = config.attention_scale or dim**-0.5, window.size if window else 0
        return Attention(config.heads, kv_heads, dim, scale, rope, size, query_growth=config.query_growth)

    def feed_forward(self, config: Config, index: int) -> FeedForward:
        if not config.experts or index < config.dense_layers:
            return self.mlp(config, index)
        count, used, width, shared = config.experts
        router = ScoreRouter(count, used, config.routing) if config.routing else SoftmaxRouter(count, used)
        return Experts(count, width, router, shared=SharedExpert(shared) if shared else None)

    def mlp(self, config: Config, index: int) -> MLP:
        return MLP(config.layer_ffn_widths[index] if config.layer_ffn_widths else config.ffn_width)

    def ends(self, config: Config) -> Ends:
        return Ends(config.vocab_size, config.width, config.embedding_scale)

    # The GGUF.

    architecture: ClassVar[str] = ""  # its general.architecture
    other_names: ClassVar[tuple[str, ...]] = ()  # that other converters give it, for `standardized`
    rope_interleaved: ClassVar[bool] = False  # as in `Config`
    norm_eps_key: ClassVar[str] = "attention.layer_norm_rms_epsilon"
    is_hybrid: ClassVar[bool] = False  # a layer may have 0 key heads or hidden units, as it lacks that part
    reads_yarn_keys: ClassVar[bool] = False  # llama.cpp applies YaRN's betas and log multiplier
    fuses_experts: ClassVar[bool] = False  # llama.cpp reads ffn_gate_up_exps, so it is not split

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        """The family's own settings, beyond those already in `config`. A key that stays unread is refused."""
        return {}

    def standardized(self, file: ModelFile) -> ModelFile:
        """Another converter's file in llama.cpp's form, so that what is written from it opens there too."""
        return file

    # The checkpoint.

    # Each model_type of config.json, with those of transformers' defaults that the file may leave out.
    model_types: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    # The same for types that wrap another family's text model, and that llama.cpp's converter goes by.
    outer_types: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    # Settings of which only these values are implemented. () means that it must be absent, and None, any.
    supported: ClassVar[Mapping[str, tuple[Any, ...] | None]] = {
        "hidden_act": ("silu",),
        "rope_interleaved": (False,),
        "is_causal": (True,),
        "use_bidirectional_attention": (False, "vision"),
        "attn_logit_softcapping": (),
        "attn_output_gate": (True,),
        "norm_topk_prob": (True,),
        "decoder_sparse_step": (1,),
        "mlp_only_layers": ([],),
    }
    rope_keys: ClassVar[tuple[str, ...]] = ()  # that its rope settings may have, beyond the usual
    partial_rope: ClassVar[bool] = False
    quant_methods: ClassVar[tuple[str, ...]] = ()  # of a quantization_config, whose tensors it can read
    layer_list: ClassVar[str] = "layers"  # the module that holds the layers
    # transformers' modules, within a layer or the model, and their stems in the GGUF.
    modules: ClassVar[dict[str, str]] = {
        "embed_tokens": "token_embd",
        "norm": "output_norm",
        "lm_head": "output",
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.qkv_proj": "attn_qkv",
        "self_attn.o_proj": "attn_output",
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
        "mlp.gate": "ffn_gate_inp",
        "mlp.experts.gate_proj": "ffn_gate_exps",
        "mlp.experts.up_proj": "ffn_up_exps",
        "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
        "mlp.experts.down_proj": "ffn_down_exps",
    }
    # Whole names of tensors that do not follow from `modules`. Each expert's own are stacked first.
    tensor_names: ClassVar[dict[str, str]] = {}
    fused_modules: ClassVar[tuple[str, ...]] = ("ffn_gate_up_exps",)  # the fusions that transformers has
    peft_refuses: ClassVar[tuple[str, ...]] = ()  # the stems of matrices that PEFT will not adapt

    def interpreted(self, config: ModelFile) -> tuple[ModelFile, "Family"]:
        """config.json with its settings under their usual names, and the family that they call for."""
        return config, self

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        """What `read_keys` reads, from config.json. None removes one of the usual keys."""
        return {}

    def regrouped(self, tensors: list[Tensor], config: ModelFile) -> tuple[list[Tensor], Written]:
        """Tensors under a checkpoint's names, split or joined as the GGUF's are, and any keys they held."""
        return tensors, {}

    def convert(self, stem: str, tensor: Tensor, model: Config, config: ModelFile) -> Tensor:
        """A checkpoint's tensor with the values that the GGUF has, where they differ."""
        return tensor

    def reordering(self, stem: str, shape: tuple[int, ...], model: Config) -> Reordering:
        """transformers rotates row i of a head with row i + head_dim / 2. A GGUF may interleave them."""
        if not self.rope_interleaved or stem not in ("attn_q", "attn_k"):
            return None
        if shape[0] % model.head_dim:
            raise ValueError(f"the rows of {stem} do not make heads of {model.head_dim} in pairs")
        return 0, np.arange(shape[0]).reshape(-1, 2, model.head_dim // 2).swapaxes(1, 2).ravel()

    def interleaving(self, stem: str, model: Config) -> np.ndarray | None:
        """For a fused matrix whose parts take turns: its row at each place of the parts, laid end to end."""
        return None

    def module_of(self, stem: str) -> str:
        """The last entry of `modules` wins, so a family's own come before the usual ones."""
        return {own: module for module, own in self.modules.items()}[stem]

    def split_targets(self, targets: Targets, model: Config) -> Targets:
        """The matrices of transformers that `regrouped` makes several of these `targets` from."""
        return {}

    def split_update(self, name: str, update: LowRank, model: Config) -> Adapter:
        """An update to one of those, as updates to its parts."""
        raise NotImplementedError

    def has_tower(self, config: Config) -> bool:
        """Whether transformers loads it with a vision tower, which moves the layers that PEFT adapts."""
        return False

    # What the readers make of the above. No family overrides these.

    def config(self, keys: Keys) -> Config:
        file = keys.file
        origin = Origin(file.origin(), file.setting(HAS_TOWER, bool) if HAS_TOWER in file.metadata else None)
        given = {"family": self, "rope_interleaved": self.rope_interleaved, "origin": origin}
        config = gguf_keys.sizes(keys, self.norm_eps_key, least=0 if self.is_hybrid else 1, **given)
        config = replace(config, **gguf_keys.rope_scaling(keys, config, self.reads_yarn_keys))
        config = replace(config, **self.read_keys(keys, config))
        gguf_keys.check_heads(keys, config)
        keys.refuse_unread()
        return config

    def gguf_settings(self, config: ModelFile) -> tuple[Written, dict[str, np.ndarray]]:
        """From config.json, the GGUF's keys, and its tensors that hold settings."""
        for key, values in self.supported.items():
            if values is not None and key in config.metadata and config.metadata[key] not in values:
                raise ValueError(f"{config.path}: {key} = {shown(config.metadata[key])} is not supported")
        rope = RopeSettings(config, self.rope_keys)
        if rope.share != 1 and not self.partial_rope:
            raise ValueError(f"{config.path}: partial_rotary_factor = {rope.share} is not supported")
        keys = checkpoint_config.sizes(config, rope) | self.write_keys(config, rope)
        keys = {key: value for key, value in keys.items() if value is not None}
        factors = rope.tensors(checkpoint_config.checked_head_dim(config, keys["attention.key_length"]))
        # Rounded as a GGUF would store them, so that a checkpoint and its GGUF give one Config.
        keys |= {key: float(np.float32(value)) for key, value in keys.items() if isinstance(value, float)}
        return keys, {name: values.astype(np.float32) for name, values in factors.items()}

    def gguf_name(self, name: str) -> str | None:
        """For a tensor of the language model, such as layers.0.mlp.up_proj.weight."""
        match = re.fullmatch(rf"{re.escape(self.layer_list)}\.(\d+)\.(.+)", name)
        prefix, own = (f"blk.{match[1]}.", match[2]) if match else ("", name)
        module, _, suffix = own.rpartition(".") if own.endswith((".weight", ".bias")) else (own, "", "weight")
        found = self.tensor_names.get(own) or (module in self.modules and f"{self.modules[module]}.{suffix}")
        return prefix + found if found else None

    def converted(self, tensor: Tensor, model: Config, config: ModelFile) -> Tensor:
        """`tensor` has its GGUF name already. Vectors and routers become F32, as in llama.cpp's converter."""
        stem = stem_of(re.sub(r"\.(weight|bias|scale)$", "", tensor.name))
        own = self.convert(stem, tensor, model, config)
        own = mapped(own, np.asarray) if len(own.shape) == 1 or stem == "ffn_gate_inp" else own
        if (found := self.reordering(stem, own.shape, model)) is None:
            return own
        axis, order = found
        return replace(
            own, read=lambda: own.read().reshape(*own.shape[: axis + 1], -1).take(order, axis).ravel()
        )


def mapped(tensor: Tensor, function: Callable[[np.ndarray], np.ndarray]) -> Tensor:
    """With a function of its values, in F32."""
    return replace(tensor, type="F32", read=lambda: function(tensor.to_array()).ravel().view(np.uint8))
