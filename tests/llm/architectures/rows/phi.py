from tests.llm.architectures.sizes import rope


def long_rope(original, pairs, **settings):
    factors = {
        "short_factor": [1 + i / 8 for i in range(pairs)],
        "long_factor": [1.0 + i for i in range(pairs)],
    }
    return {"original_max_position_embeddings": original} | rope("longrope", **factors, **settings)


ROWS = {
    "phi3": ("phi3", long_rope(64, 6, partial_rotary_factor=0.75), long_rope(256, 16)),
}
