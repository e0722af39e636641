"""The settings that the rows of every family share."""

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


def experts(count, used, width):
    return {"num_experts": count, "num_experts_per_tok": used, "moe_intermediate_size": width}


YARN = {"factor": 8.0, "original_max_position_embeddings": 64}
TIED, NESTED = {"tie_word_embeddings": True}, "beside a vision tower"
