"""DeepSeek V2, V3 and R1, Kimi K2 and GLM-4.7-Flash: latent attention, and experts beside shared ones."""

import re
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from tljax.llm.families import gguf_keys
from tljax.llm.families.checkpoint_config import RopeSettings, Written
from tljax.llm.families.family import Family, Reordering
from tljax.llm.families.gguf_keys import Changes, Keys
from tljax.llm.files.model_file import FLOAT_DTYPES, ModelFile, Tensor, shown, transposed
from tljax.llm.model.adapter import Adapter, LowRank, Targets
from tljax.llm.model.block import Block, Slots
from tljax.llm.model.config import Config, Latent, Routing
from tljax.llm.model.ends import Ends
from tljax.llm.model.latent_attention import LatentAttention
from tljax.llm.model.rope import yarn_magnitude
from tljax.quant import QTensor, dequantize

_V2 = {"scoring_func": "softmax", "topk_method": "greedy", "norm_topk_prob": False, "n_shared_experts": 2}
_V3 = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True, "n_shared_experts": 1}
_V3 |= {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3}
_GLM = _V3 | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8, "first_k_dense_replace": 1}
# The layers and the vocabulary by which llama.cpp knows GLM-4.7-Flash, whose files do not name its sigmoid.
_GLM_SIZES = ((47, 154880), (48, 154880))
# A key of tljax's own. V2 ranks a group by its best expert, where llama.cpp always sums the best two.
_GROUP_BY = "expert_group_score_count"


@dataclass(frozen=True)
class FixedHead(Ends):
    """llama.cpp applies no adapter to this family's head."""

    def slots(self) -> Slots:
        slots = super().slots()
        return slots | {"output.weight": slots["output.weight"]._replace(adaptable=False)}


class DeepSeek2(Family):
    architecture = "deepseek2"
    model_types = {
        "deepseek_v2": _V2,
        "deepseek_v3": _V3,
        "kimi_k2": _V3,
        "glm4_moe_lite": _GLM | {"rms_norm_eps": 1e-5},
    }
    rope_interleaved = True
    supported = {
        **Family.supported,
        "norm_topk_prob": None,
        "rope_interleave": (True,),
        "moe_layer_freq": (1,),
    }
    modules = Family.modules | {
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": "attn_kv_b",
        "self_attn.k_b_proj": "attn_k_b",
        "self_attn.v_b_proj": "attn_v_b",
        "mlp.shared_experts.gate_proj": "ffn_gate_shexp",
        "mlp.shared_experts.up_proj": "ffn_up_shexp",
        "mlp.shared_experts.down_proj": "ffn_down_shexp",
    }
    tensor_names = {"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}

    def block(self, config: Config, index: int) -> Block:
        usual, latent = self.attention(config, index), config.latent
        assert latent and usual.rope
        sizes = config.heads, config.head_dim, latent.value_dim, latent.rank, latent.query_rank
        return Block(LatentAttention(*sizes, usual.scale, usual.rope), self.feed_forward(config, index))

    def ends(self, config: Config) -> Ends:
        return FixedHead(config.vocab_size, config.width)

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        """The usual keys describe the cache: one head, which is the latent and the key that rope turns."""
        rank = keys.positive("attention.kv_lora_rank", int)
        turned = keys.positive("rope.dimension_count", int)
        dim, value_dim = (keys.positive(f"attention.{own}_length_mla", int) for own in ("key", "value"))
        if (config.kv_heads, config.head_dim) != (1, rank + turned) or turned >= dim:
            raise keys.refuse(
                f"latent attention of rank {rank} with {config.kv_heads} key heads "
                f"of size {config.head_dim}, and rope on {turned} of a query's {dim} values"
            )
        latent = Latent(rank, keys.optional("attention.q_lora_rank", int), value_dim)
        return {"head_dim": dim, "latent": latent} | _scales(keys, config, dim) | _experts(keys, config)

    def standardized(self, file: ModelFile) -> ModelFile:
        """Older files describe each head's keys and values, and have one matrix for both."""
        fused = [tensor for name, tensor in file.tensors.items() if name.endswith(".attn_kv_b.weight")]
        if not fused:
            return file

        def size(name: str, default: int | None = None) -> int:
            return file.setting(f"deepseek2.{name}", int, default)

        heads, rank = size("attention.head_count"), size("attention.kv_lora_rank")
        turned = size("rope.dimension_count")
        dim, value_dim = (
            size(f"attention.{own}_length_mla", size(f"attention.{own}_length")) for own in ("key", "value")
        )
        tensors = dict(file.tensors)
        for tensor in fused:
            del tensors[tensor.name]
            tensors |= {own.name: own for own in _split(file, tensor, heads, dim - turned, value_dim)}
        keys = _attention_keys(rank, dim, value_dim, turned)
        return ModelFile(file.path, file.metadata | {f"deepseek2.{k}": v for k, v in keys.items()}, tensors)

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        rank, unturned, turned, value_dim = (
            config.setting(name, int)
            for name in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        )
        keys = _attention_keys(rank, unturned + turned, value_dim, turned)
        keys["attention.q_lora_rank"] = config.setting("q_lora_rank", int, 0)
        if rope.type not in ("default", "yarn"):
            raise ValueError(f"{config.path}: rope scaling {shown(rope.type)} is not supported in this model")
        if rope.type == "yarn":
            rate, given = rope.positive("mscale_all_dim"), rope.given.metadata
            if given.get("mscale") != rate or given.get("attention_factor", 1) != 1:
                raise ValueError(
                    f"{config.path}: YaRN is supported in this model only with an mscale that equals "
                    "mscale_all_dim, and no attention_factor"
                )
            keys |= {"rope.scaling.yarn_log_multiplier": 0.1 * rate, "rope.scaling.attn_factor": 1.0}
        return keys | _expert_keys(config)

    def regrouped(self, tensors: list[Tensor], config: ModelFile) -> tuple[list[Tensor], Written]:
        """Without the layers after the last, which draft further tokens."""
        drafts = config.setting("num_nextn_predict_layers", int, config.setting("num_mtp_layers", int, 0))
        layers, found = config.setting("num_hidden_layers", int) if drafts else 0, []
        for tensor in tensors:
            layer = re.search(r"layers\.(\d{1,9})\.", tensor.name)
            if layer and layers <= int(layer[1]) < layers + drafts:
                continue
            if tensor.name.endswith(".kv_b_proj.weight"):
                names = "num_attention_heads", "qk_nope_head_dim", "v_head_dim"
                found += _split(config, tensor, *(config.setting(name, int) for name in names))
            else:
                found.append(tensor)
        return found, {}

    def split_targets(self, targets: Targets, model: Config) -> Targets:
        assert model.latent and model.rope_dims
        shape = model.heads * (model.head_dim - model.rope_dims + model.latent.value_dim), model.latent.rank
        return {name.replace("_k_b", "_kv_b"): shape for name in targets if name.endswith(".attn_k_b")}

    def split_update(self, name: str, update: LowRank, model: Config) -> Adapter:
        assert model.latent
        a = jnp.broadcast_to(update.a, (model.heads, *update.a.shape))
        b = update.b.reshape(model.heads, -1, len(update.a))
        k, v = b[:, : -model.latent.value_dim], b[:, -model.latent.value_dim :]
        parts = {"_k_b": replace(update, a=k.mT, b=a.mT), "_v_b": replace(update, a=a, b=v)}
        return {name.replace("_kv_b", part): own for part, own in parts.items()}

    def reordering(self, stem: str, shape: tuple[int, ...], model: Config) -> Reordering:
        """The checkpoint's rope pairs neighbours already."""
        return None


def _attention_keys(rank: int, dim: int, value_dim: int, turned: int) -> Written:
    return {
        "attention.head_count_kv": 1,
        "attention.kv_lora_rank": rank,
        "attention.key_length": rank + turned,
        "attention.value_length": rank,
        "attention.key_length_mla": dim,
        "attention.value_length_mla": value_dim,
        "rope.dimension_count": turned,
    }


def _scales(keys: Keys, config: Config, dim: int) -> Changes:
    """YaRN's magnitude scales the whole of each score, and not only the part that rope turns."""
    if keys.positive("rope.scaling.attn_factor", float, 1.0) != 1:
        raise keys.refuse("rope.scaling.attn_factor with latent attention")
    if config.rope_scale == 1:
        return {}
    rate = 10 * keys.optional("rope.scaling.yarn_log_multiplier", float)
    if not (config.yarn and rate):
        raise keys.refuse("this rope scaling with latent attention", "YaRN with a yarn_log_multiplier is")
    scale = yarn_magnitude(1 / config.rope_scale, rate) ** 2 * dim**-0.5
    return {"rope_magnitude": 1.0, "attention_scale": scale}


def _experts(keys: Keys, config: Config) -> Changes:
    usual = Routing(
        sigmoid=(config.layers, config.vocab_size) in _GLM_SIZES,
        normalized=False,
        group_by=keys.positive(_GROUP_BY, int, 2),
    )
    shared, changes = keys.optional("expert_shared_count", int), gguf_keys.routing(keys, config, usual)
    if not changes:  # A dense model has this key too.
        keys.optional("expert_feed_forward_length", int)
        return {}
    experts = changes["experts"]
    if experts.shared_width not in (0, shared * experts.width):
        raise keys.invalid("expert_shared_feed_forward_length", f"is not that of {shared} experts")
    return changes | {"experts": experts._replace(shared_width=shared * experts.width)}


def _expert_keys(config: ModelFile) -> Written:
    scores, method = config.setting("scoring_func", str), config.setting("topk_method", str)
    if (scores, method) not in (
        ("softmax", "greedy"),
        ("softmax", "group_limited_greedy"),
        ("sigmoid", "noaux_tc"),
    ):
        raise ValueError(
            f"{config.path}: scoring_func = {shown(scores)} with topk_method = {shown(method)} "
            "is not supported"
        )
    if (normalized := config.setting("norm_topk_prob", bool)) and scores == "softmax":
        # transformers ignores it there, and DeepSeek's own code then leaves out the scale.
        raise ValueError(f"{config.path}: norm_topk_prob = True with a softmax is not supported")
    dense, layers = config.setting("first_k_dense_replace", int, 0), config.setting("num_hidden_layers", int)
    if isinstance(kinds := config.metadata.get("mlp_layer_types"), list):
        dense = kinds.count("dense")
        if kinds != ["dense"] * dense + ["sparse"] * (layers - dense):
            raise ValueError(f"{config.path}: mlp_layer_types is supported only with the dense layers first")
    keys: Written = {
        "leading_dense_block_count": dense,
        "expert_count": config.setting("n_routed_experts", int),
        "expert_used_count": config.setting("num_experts_per_tok", int),
        "expert_feed_forward_length": config.setting("moe_intermediate_size", int),
        "expert_shared_count": config.setting("n_shared_experts", int),
        "expert_gating_func": 2 if scores == "sigmoid" else 1,
        "expert_weights_scale": config.setting("routed_scaling_factor", float, 1.0),
        "expert_weights_norm": normalized,
    }
    if method == "greedy":
        return keys
    keys["expert_group_count"] = config.setting("n_group", int)
    keys["expert_group_used_count"] = config.setting("topk_group", int)
    return keys | {_GROUP_BY: 1} if scores == "softmax" else keys


def _split(file: ModelFile, fused: Tensor, heads: int, unturned: int, value_dim: int) -> list[Tensor]:
    """The stacks k_b and v_b, from a matrix kv_b with each head's keys and then its values.

    A head's keys are transposed, across a quantized matrix's blocks. So those become F16.
    """
    if min(heads, unturned, value_dim) < 1 or fused.shape[:-1] != (heads * (unturned + value_dim),):
        raise ValueError(
            f"{file.path}: {fused.name} has the shape {fused.shape}, but the settings imply "
            f"{heads} heads of {unturned} + {value_dim} rows"
        )

    def part(name: str, first: int, rows: int) -> Tensor:
        return Tensor(
            fused.name.replace("kv_b", name),
            fused.type,
            (heads, rows, fused.shape[-1]),
            lambda: fused.read().reshape(heads, unturned + value_dim, -1)[:, first : first + rows].flatten(),
        )

    keys = part("k_b", 0, unturned)
    return [
        transposed(keys if keys.type in FLOAT_DTYPES else _in_f16(keys)),
        part("v_b", unturned, value_dim),
    ]


def _in_f16(tensor: Tensor) -> Tensor:
    def read() -> np.ndarray:
        values = dequantize(QTensor.from_bytes(tensor.read(), tensor.type, tensor.shape))
        return np.asarray(values).astype(np.float16).ravel().view(np.uint8)

    return replace(tensor, type="F16", read=read)
