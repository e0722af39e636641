from tests.llm.architectures.sizes import NESTED, TIED, YARN, rope

MISTRAL3 = YARN | {
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
    "beta_fast": 8.0,
    "beta_slow": 1.0,
}

ROWS = {
    "llama": ("llama", {"attention_bias": True}, TIED | rope("yarn", **YARN)),
    "llama with experts": (
        "mixtral",
        {"num_local_experts": 4, "num_experts_per_tok": 2},
        {"num_local_experts": 8, "num_experts_per_tok": 2},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}, {"num_hidden_layers": 5}),
    "mistral3": (
        "ministral3",
        {"head_dim": 16} | rope("yarn", **MISTRAL3),
        {"head_dim": 32, NESTED: "mistral3"} | rope("yarn", **MISTRAL3),
    ),
}
