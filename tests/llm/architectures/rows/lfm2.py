from tests.llm.architectures.sizes import experts, rope

LAYERS = {"layer_types": ["conv", "full_attention"]}
UNTIED = {"tie_word_embeddings": False}

ROWS = {
    "lfm2": (
        "lfm2",
        LAYERS | {"block_multiple_of": 32, "block_ffn_dim_multiplier": 1.2},
        {"layer_types": ["full_attention", "conv"], "conv_L_cache": 4, "norm_eps": 1e-2} | UNTIED | rope(),
    ),
    "lfm2moe": (
        "lfm2_moe",
        LAYERS | experts(5, 2, 32) | {"num_dense_layers": 1},
        LAYERS | experts(8, 3, 256) | {"num_dense_layers": 0},
    ),
}
