from tests.llm.architectures.sizes import YARN, rope

SHARED = {"num_experts_per_tok": 2, "sliding_window": 24}

ROWS = {
    "gpt-oss": (
        "gpt_oss",
        SHARED | {"num_local_experts": 5, "head_dim": 32} | rope("yarn", 150000.0, **YARN, truncate=False),
        # Square experts, as the published ones are, whose shapes would not show a missing transpose.
        SHARED | {"num_local_experts": 4, "head_dim": 64} | rope("yarn", **YARN),
    ),
}
