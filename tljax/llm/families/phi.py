"""Phi-3 and Phi-4: fused matrices, and LongRoPE."""

from tljax.llm.families import checkpoint_config, gguf_keys
from tljax.llm.families.checkpoint_config import RopeSettings, Written
from tljax.llm.families.family import Family
from tljax.llm.families.gguf_keys import Changes, Keys
from tljax.llm.files.model_file import ModelFile
from tljax.llm.model.config import Config
from tljax.llm.model.rope import LongRope


class Phi3(Family):
    architecture = "phi3"
    model_types = {"phi3": {"rms_norm_eps": 1e-5}}
    partial_rope = True
    modules = Family.modules | {"mlp.gate_up_proj": "ffn_up"}
    fused_modules = ("attn_qkv", "ffn_up")

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        changes = gguf_keys.window(keys, config)
        if "rope_factors_long.weight" in keys.file.tensors:
            short, long = (keys.factors(f"rope_factors_{kind}.weight", config) for kind in ("short", "long"))
            changes["long_rope"] = LongRope(gguf_keys.original_context(keys, config), short, long)
        return changes

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        """llama.cpp asks for both keys."""
        keys = {"attention.sliding_window": 0, "rope.scaling.original_context_length": rope.original_context}
        return keys | checkpoint_config.window(config, rope)
