"""Each architecture as transformers' settings, at two sets of sizes."""

from tests.llm.tiny_models import VOCAB_SIZE

COMMON = {
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
SIZES = {
    "narrow": {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
    # Rows of 256 take the K formats.
    "wide": {
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
    },
}


def rope(kind="default", base=1e4, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": base, **settings}}


def delta_net(key_heads, value_heads, dim):
    heads = {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads}
    image = rope(partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True)
    layers = {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
    return heads | image | layers | {"linear_key_head_dim": dim, "linear_value_head_dim": dim, "head_dim": 32}


def experts(count, used, width):
    return {"num_experts": count, "num_experts_per_tok": used, "moe_intermediate_size": width}


def long_rope(original, pairs, **settings):
    factors = {
        "short_factor": [1 + i / 8 for i in range(pairs)],
        "long_factor": [1.0 + i for i in range(pairs)],
    }
    return {"original_max_position_embeddings": original} | rope("longrope", **factors, **settings)


def gemma4(window, **settings):
    layers = {
        "layer_types": ["sliding_attention", "full_attention"] * (1 + ("num_kv_shared_layers" in settings))
    }
    sizes = {
        "head_dim": 32,
        "global_head_dim": 64,
        "sliding_window": window,
        "num_hidden_layers": len(layers["layer_types"]),
    }
    return (
        layers
        | sizes
        | {"vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size_per_layer_input": 0}
        | settings
    )


SCALES = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
}
YARN = {"factor": 8.0, "original_max_position_embeddings": 64}
MISTRAL3 = YARN | {
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
    "beta_fast": 8.0,
    "beta_slow": 1.0,
}
GEMMA2 = {"head_dim": 32, "query_pre_attn_scalar": 32}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "top_k_experts": 2,
}
TIED, NESTED = {"tie_word_embeddings": True}, "beside a vision tower"

# The model type, and the settings of the narrow model and of the wide one. NESTED names the outer type.
ROWS = {
    "llama": ("llama", {"attention_bias": True}, TIED | rope("yarn", **YARN)),
    "llama with experts": (
        "mixtral",
        {"num_local_experts": 4, "num_experts_per_tok": 2},
        {"num_local_experts": 8, "num_experts_per_tok": 2},
    ),
    "qwen2": ("qwen2", TIED, {}),
    "qwen3": ("qwen3", {"head_dim": 32} | rope("yarn", **YARN), {"head_dim": 16}),
    "qwen3vl": (
        "qwen3_vl_text",
        {"head_dim": 16, NESTED: "qwen3_vl"} | rope(mrope_section=[4, 2, 2], mrope_interleaved=True),
        {"head_dim": 32, NESTED: "qwen3_vl"} | rope(mrope_section=[6, 5, 5], mrope_interleaved=True),
    ),
    "qwen3moe": (
        "qwen3_moe",
        experts(6, 2, 32) | {"head_dim": 16, "norm_topk_prob": True},
        experts(8, 3, 256) | {"head_dim": 32, "norm_topk_prob": True},
    ),
    "qwen35": ("qwen3_5_text", delta_net(2, 6, 16), delta_net(4, 4, 64) | {NESTED: "qwen3_5"}),
    "qwen35moe": (
        "qwen3_5_moe_text",
        delta_net(2, 4, 16) | experts(5, 2, 32) | {"shared_expert_intermediate_size": 64},
        delta_net(4, 8, 32)
        | experts(4, 3, 256)
        | {"shared_expert_intermediate_size": 256, NESTED: "qwen3_5_moe"},
    ),
    # The first has caps that are low enough to matter.
    "gemma2": (
        "gemma2",
        GEMMA2 | {"sliding_window": 20, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
        GEMMA2 | {"sliding_window": 48, "num_hidden_layers": 3},
    ),
    "gemma3": (
        "gemma3_text",
        {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 20, "num_hidden_layers": 6},
        {
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "sliding_window": 48,
            "num_hidden_layers": 7,
            "rope_parameters": GEMMA3_ROPE,
            NESTED: "gemma3",
        },
    ),
    "gemma4": (
        "gemma4_text",
        gemma4(
            20,
            hidden_size_per_layer_input=32,
            num_kv_shared_layers=2,
            use_double_wide_mlp=True,
            final_logit_softcapping=3.0,
        ),
        gemma4(48, hidden_size_per_layer_input=64, final_logit_softcapping=30.0) | {NESTED: "gemma4"},
    ),
    "gemma4 with experts": (
        "gemma4_text",
        gemma4(20, num_experts=5, moe_intermediate_size=32, **GEMMA4_EXPERTS),
        gemma4(48, num_experts=8, moe_intermediate_size=256, **GEMMA4_EXPERTS),
    ),
    "gemma4 unified": (
        "gemma4_unified_text",
        gemma4(20, attention_k_eq_v=True, num_global_key_value_heads=1),
        gemma4(48, final_logit_softcapping=30.0) | {NESTED: "gemma4_unified"},
    ),
    "granite": ("granite", SCALES, SCALES | TIED),
    "granitemoe": (
        "granitemoe",
        SCALES | {"num_local_experts": 5, "num_experts_per_tok": 2},
        SCALES | TIED | {"num_local_experts": 8, "num_experts_per_tok": 4},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}, {"num_hidden_layers": 5}),
    "phi3": ("phi3", long_rope(64, 6, partial_rotary_factor=0.75), long_rope(256, 16)),
    "mistral3": (
        "ministral3",
        {"head_dim": 16} | rope("yarn", **MISTRAL3),
        {"head_dim": 32, NESTED: "mistral3"} | rope("yarn", **MISTRAL3),
    ),
}
for own in ROWS["gemma4 unified"][1:]:
    del own["vocab_size_per_layer_input"], own["hidden_size_per_layer_input"]
VARIANTS = {
    f"{name}, {size}": (model_type, COMMON | SIZES[size] | own)
    for name, (model_type, *settings) in ROWS.items()
    for size, own in zip(SIZES, settings, strict=True)
}
