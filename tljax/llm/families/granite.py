"""Granite 3: Llama with four scales, dense or with experts."""

from tljax.llm.families import checkpoint_config, gguf_keys
from tljax.llm.families.checkpoint_config import RopeSettings, Written
from tljax.llm.families.family import Family
from tljax.llm.families.gguf_keys import Changes, Keys
from tljax.llm.files.model_file import ModelFile
from tljax.llm.model.config import Config


class Granite(Family):
    architecture = "granite"
    model_types = {"granite": {}}
    rope_interleaved = True

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        if not keys.get("rope.scaling.finetuned", bool, True):  # Granite's switch for rope as a whole.
            raise keys.refuse("a Granite model without rope")
        # Granite 4 writes these even where no layer uses them. Any tensors of such layers are refused.
        for name in [name for name in keys.unread if name.startswith("ssm.")]:
            del keys.unread[name]
        if not keys.file.metadata.get(f"{keys.architecture}.expert_count"):
            keys.unread.pop("expert_shared_feed_forward_length", None)
        return gguf_keys.rope_factors(keys, config) | {
            "embedding_scale": keys.optional("embedding_scale", float) or 1.0,
            "residual_scale": keys.optional("residual_scale", float) or 1.0,
            "attention_scale": keys.optional("attention.scale", float) or None,
            "logit_scale": 1 / (keys.optional("logit_scale", float) or 1.0),
        }

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        names = {
            "embedding_scale": "embedding_multiplier",
            "residual_scale": "residual_multiplier",
            "attention.scale": "attention_multiplier",
            "logit_scale": "logits_scaling",
        }
        return {key: config.setting(name, float, 1.0) for key, name in names.items()}


class GraniteMoE(Granite):
    architecture = "granitemoe"
    model_types = {"granitemoe": {}}
    modules = Family.modules | {
        "block_sparse_moe.router": "ffn_gate_inp",
        "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps",
        "block_sparse_moe.experts.down_proj": "ffn_down_exps",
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
