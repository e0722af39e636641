from tests.llm.architectures.sizes import TIED

SCALES = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
}
HYBRID = SCALES | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}
NARROW = HYBRID | {"mamba_n_heads": 4, "mamba_d_state": 16, "shared_intermediate_size": 96}
WIDE = HYBRID | TIED | {"mamba_n_heads": 8, "mamba_d_state": 32, "shared_intermediate_size": 256}
DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0}
ATTENDING = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}

ROWS = {
    "granite": ("granite", SCALES, SCALES | TIED),
    "granitemoe": (
        "granitemoe",
        SCALES | {"num_local_experts": 5, "num_experts_per_tok": 2},
        SCALES | TIED | {"num_local_experts": 8, "num_experts_per_tok": 4},
    ),
    "granite 4": ("granitemoehybrid", NARROW | DENSE | ATTENDING, WIDE | DENSE | ATTENDING),
    "granitehybrid": (
        "granitemoehybrid",
        NARROW | {"num_local_experts": 5, "num_experts_per_tok": 2, "shared_intermediate_size": 64},
        WIDE | DENSE | {"mamba_n_groups": 2, "mamba_d_conv": 3},
    ),
}
