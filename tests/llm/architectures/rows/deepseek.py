from tests.llm.architectures.sizes import YARN, rope


def latent(heads, query_rank, rank, unturned, turned, value_dim):
    sizes = {"qk_nope_head_dim": unturned, "qk_rope_head_dim": turned, "v_head_dim": value_dim}
    return sizes | {"num_key_value_heads": heads, "q_lora_rank": query_rank, "kv_lora_rank": rank}


def experts(count, used, width, shared):
    sizes = {"n_routed_experts": count, "num_experts_per_tok": used, "moe_intermediate_size": width}
    return sizes | {"n_shared_experts": shared, "first_k_dense_replace": 1}


def yarn(mscale):
    return rope("yarn", **YARN, mscale=mscale, mscale_all_dim=mscale)


# llama.cpp's converter needs the scoring function, which published checkpoints name.
V3 = {"scoring_func": "sigmoid", "n_group": 3, "topk_group": 2}

ROWS = {
    "deepseek2": (
        "deepseek_v3",
        V3 | latent(4, 32, 64, 32, 8, 16) | experts(9, 3, 32, 1) | yarn(1.0),
        V3 | latent(8, 256, 256, 32, 16, 64) | experts(6, 2, 256, 1) | {"norm_topk_prob": False},
    ),
    "deepseek2 lite": (
        "deepseek_v2",
        latent(4, None, 32, 32, 16, 48) | experts(5, 2, 32, 2) | yarn(0.707),
        latent(8, None, 256, 64, 32, 32) | experts(4, 2, 256, 2) | {"routed_scaling_factor": 2.0},
    ),
}
