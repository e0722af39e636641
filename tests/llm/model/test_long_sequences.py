from dataclasses import replace

import jax
import numpy as np
import pytest

from tljax.llm import lora


@pytest.mark.optimised
@pytest.mark.parametrize("activations", ["integer", "f16"])
def test_a_training_step_s_memory_is_linear_in_the_length(model, activations):
    model = replace(model, config=replace(model.config, context_length=8192)).with_activations(activations)
    adapter = lora.init(model, jax.random.key(0), rank=4)
    step = jax.jit(jax.grad(lambda *arguments: lora.loss(*arguments, remat=True)))
    short, long = (
        step.lower(adapter, model, np.zeros((1, seq), np.int32))
        .compile()
        .memory_analysis()
        .temp_size_in_bytes
        for seq in (4096, 8192)
    )
    assert long < 2.1 * short
