NARROW = {"head_dim": 16, "mamba_num_heads": 8, "mamba_head_dim": 24, "n_groups": 2, "ssm_state_size": 16}
WIDE = {"head_dim": 64, "mamba_num_heads": 8, "mamba_head_dim": 32, "n_groups": 4, "ssm_state_size": 32}


def layers(pattern):
    return {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}


def experts(count, used, width, shared):
    sizes = {"moe_intermediate_size": width, "moe_shared_expert_intermediate_size": shared}
    return {"n_routed_experts": count, "num_experts_per_tok": used, **sizes}


ROWS = {
    "nemotron_h": (
        "nemotron_h",
        NARROW | layers("M*-"),
        WIDE | layers("M-*-") | {"conv_kernel": 3, "layer_norm_epsilon": 1e-2},
    ),
    "nemotron_h_moe": (
        "nemotron_h",
        NARROW | layers("M*E") | experts(5, 2, 32, 64) | {"routed_scaling_factor": 2.5},
        WIDE | layers("*EM") | experts(6, 2, 256, 256) | {"n_group": 2, "norm_topk_prob": False},
    ),
}
