from tests.llm.architectures.sizes import NESTED
from tests.llm.tiny_models import VOCAB_SIZE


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

ROWS = {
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
}
for own in ROWS["gemma4 unified"][1:]:
    del own["vocab_size_per_layer_input"], own["hidden_size_per_layer_input"]
