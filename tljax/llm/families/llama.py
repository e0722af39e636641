"""Llama, and the models that differ from it in a detail: Mistral, Mixtral, Mistral 3 and SmolLM3."""

from dataclasses import replace

from tljax.llm.families import checkpoint_config, gguf_keys
from tljax.llm.families.checkpoint_config import RopeSettings, Written
from tljax.llm.families.family import Family
from tljax.llm.families.gguf_keys import Changes, Keys
from tljax.llm.files.model_file import ModelFile
from tljax.llm.model.attention import Attention
from tljax.llm.model.config import Config


class Llama(Family):
    architecture = "llama"
    model_types = {"llama": {}, "mistral": {}, "mixtral": {"rope_theta": 1e6, "rms_norm_eps": 1e-5}}
    rope_interleaved = True
    tensor_names = {
        "block_sparse_moe.gate.weight": "ffn_gate_inp.weight",
        "block_sparse_moe.experts.w1.weight": "ffn_gate_exps.weight",
        "block_sparse_moe.experts.w2.weight": "ffn_down_exps.weight",
        "block_sparse_moe.experts.w3.weight": "ffn_up_exps.weight",
    }

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        changes = gguf_keys.window(keys, config) | gguf_keys.rope_factors(keys, config)
        return changes | gguf_keys.experts(keys, config)

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        model_type = config.metadata["model_type"]
        keys = {} if model_type == "llama" else checkpoint_config.window(config, rope)
        return keys | checkpoint_config.experts(config) if model_type == "mixtral" else keys

    def standardized(self, file: ModelFile) -> ModelFile:
        """Ollama has its own key for the head size, and gives width / heads as rope's size."""
        if "llama.attention.head_dim" not in file.metadata:
            return file
        metadata, size = dict(file.metadata), file.setting("llama.attention.head_dim", int)
        del metadata["llama.attention.head_dim"]
        for key in ("llama.attention.key_length", "llama.attention.value_length"):
            if (own := file.setting(key, int, size)) != size:
                raise ValueError(f"{file.path}: llama.attention.head_dim is {size}, but {key} is {own}")
            metadata[key] = size
        heads = max(file.setting("llama.attention.head_count", int), 1)
        if (
            file.setting("llama.rope.dimension_count", int, 0)
            == file.setting("llama.embedding_length", int) // heads
        ):
            metadata["llama.rope.dimension_count"] = size
        return ModelFile(file.path, metadata, file.tensors)


class Mistral3(Family):
    """Its queries grow with the position."""

    architecture = "mistral3"
    model_types = {"ministral3": {"head_dim": 128}}
    outer_types = {"mistral3": {"tie_word_embeddings": True}}
    rope_interleaved = reads_yarn_keys = True
    rope_keys = ("llama_4_scaling_beta",)

    def has_tower(self, config: Config) -> bool:
        return config.origin.has_vision_tower is not False

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        rate = keys.optional("attention.temperature_scale", float)
        growth = {"query_growth": (rate, gguf_keys.original_context(keys, config)) if rate else None}
        return gguf_keys.window(keys, config) | gguf_keys.rope_factors(keys, config) | growth

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        keys = checkpoint_config.window(config, rope)
        if rate := rope.given.setting("llama_4_scaling_beta", float, 0.0):
            keys["attention.temperature_scale"] = rate
            keys["rope.scaling.original_context_length"] = rope.original_context
        return keys


class SmolLM3(Family):
    """Every fourth layer has no rope."""

    architecture = "smollm3"
    model_types = {"smollm3": {"rope_theta": 2e6, "tie_word_embeddings": True}}
    rope_interleaved = True

    def attention(self, config: Config, index: int) -> Attention:
        attention = super().attention(config, index)
        return attention if (index + 1) % 4 else replace(attention, rope=None)

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        name, usual = "attention.rope_pattern", gguf_keys.all_but_every(4, config.layers)
        if keys.is_array(name) and keys.by_layer(name, config.layers, least=0) != usual:
            raise keys.refuse(f"{name} other than every fourth layer without rope")
        return gguf_keys.window(keys, config)

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        layers = config.setting("num_hidden_layers", int)
        turns = checkpoint_config.periodic_layers(config, "no_rope_layer_interval", 4)
        pattern = config.metadata.get("no_rope_layers") or list(turns)
        if pattern != list(gguf_keys.all_but_every(4, layers)):
            raise ValueError(f"{config.path}: no_rope_layers other than every fourth layer is not supported")
        return checkpoint_config.optional_window(config, rope)
