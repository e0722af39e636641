from tests.llm.architectures.sizes import NESTED, TIED, YARN, experts, rope


def delta_net(key_heads, value_heads, dim):
    heads = {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads}
    image = rope(partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True)
    layers = {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2}
    return heads | image | layers | {"linear_key_head_dim": dim, "linear_value_head_dim": dim, "head_dim": 32}


def vl_moe(dim, sections):
    image = rope(mrope_section=sections, mrope_interleaved=True)
    return image | {"head_dim": dim, "num_hidden_layers": 1, NESTED: "qwen3_vl_moe"}


def qwen4(streams, rank, budget, block_size, ngram_size):
    """With fewer heads, the indexer would often score blocks 0, and each program break the tie in its way."""
    sizes = {"n_heads": 16, "kv_heads": 1, "head_dim": 16, "budget": budget, "compress_ratio": block_size}
    ngrams = {"ngram_size": ngram_size, "heads_per_ngram": 2}
    table = {"ple_layer_ids": [1], "ngram_vocab_size_base": 200, "split_ngram_parts": 4}
    own = {"hc_count": streams, "hc_lowrank": rank, "output_gate_type": "sigmoid"}
    return {f"indexer_{name}": size for name, size in sizes.items()} | ngrams | table | own


NEXT = rope(partial_rotary_factor=0.25)
ROWS = {
    "qwen2": ("qwen2", TIED, {}),
    "qwen2moe": (
        "qwen2_moe",
        experts(6, 2, 32) | {"shared_expert_intermediate_size": 64, "num_hidden_layers": 1},
        experts(5, 3, 256) | {"shared_expert_intermediate_size": 512, "num_hidden_layers": 1},
    ),
    "qwen2vl": (
        "qwen2_vl_text",
        {NESTED: "qwen2_vl", "num_hidden_layers": 1} | rope(mrope_section=[2, 3, 3]),
        {NESTED: "qwen2_vl", "num_hidden_layers": 1} | rope(mrope_section=[4, 6, 6]),
    ),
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
    "qwen3vlmoe": (
        "qwen3_vl_moe_text",
        experts(6, 2, 96) | vl_moe(16, [4, 2, 2]),
        experts(4, 3, 512) | vl_moe(32, [6, 5, 5]),
    ),
    "qwen3next": (
        "qwen3_next",
        delta_net(2, 6, 16) | experts(5, 2, 32) | NEXT | {"shared_expert_intermediate_size": 64},
        delta_net(4, 8, 32) | experts(4, 3, 256) | NEXT | {"shared_expert_intermediate_size": 256},
    ),
    "qwen35": ("qwen3_5_text", delta_net(2, 6, 16), delta_net(4, 4, 64) | {NESTED: "qwen3_5"}),
    "qwen35moe": (
        "qwen3_5_moe_text",
        delta_net(2, 4, 16) | experts(5, 2, 32) | {"shared_expert_intermediate_size": 64},
        delta_net(4, 8, 32)
        | experts(4, 3, 256)
        | {"shared_expert_intermediate_size": 256, NESTED: "qwen3_5_moe"},
    ),
    "qwen4exp": (
        "qwen4_exp_text",
        delta_net(2, 4, 16)
        | experts(4, 2, 32)
        | qwen4(2, 32, 12, 4, 3)
        | {"shared_expert_intermediate_size": 32},
        delta_net(4, 8, 32)
        | experts(4, 3, 256)
        | qwen4(3, 64, 48, 3, 5)
        | {"shared_expert_intermediate_size": 256, "ple_conv_kernel_size": 2, NESTED: "qwen4_exp"}
        # After another layer, the streams that meet the n-grams differ.
        | {"layer_types": ["full_attention", "linear_attention"], "ple_layer_ids": [2]},
    ),
}
