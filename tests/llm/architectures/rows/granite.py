from tests.llm.architectures.sizes import TIED

SCALES = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
}

ROWS = {
    "granite": ("granite", SCALES, SCALES | TIED),
    "granitemoe": (
        "granitemoe",
        SCALES | {"num_local_experts": 5, "num_experts_per_tok": 2},
        SCALES | TIED | {"num_local_experts": 8, "num_experts_per_tok": 4},
    ),
}
