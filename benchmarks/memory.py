"""Prints the manual's table of memory by model size. The models are only compiled, so none is downloaded."""

import math
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from tljax import QTensor, llm
from tljax.llm.compress.mixes import MIXES, tensor_types
from tljax.llm.families import FAMILIES
from tljax.llm.files import ModelFile, Tensor
from tljax.llm.model.config import model_slots
from tljax.llm.model.forward import fields_from

# The vocabulary, width, feed-forward width, layers, heads, key heads and head size; and if the head is tied.
SHAPES = {
    "SmolLM2 135M": ((49152, 576, 1536, 30, 9, 3, 64), True),
    "SmolLM2 1.7B": ((49152, 2048, 8192, 24, 32, 32, 64), True),
    "Llama 3.2 3B": ((128256, 3072, 8192, 28, 24, 8, 128), True),
    "Llama 3.1 8B": ((128256, 4096, 14336, 32, 32, 8, 128), False),
    "Mistral Small 24B": ((131072, 5120, 32768, 40, 32, 8, 128), False),
    "Llama 3.3 70B": ((128256, 8192, 28672, 80, 64, 8, 128), False),
}
CONTEXT = 8192
STEPS = (((1, 512), False), ((1, 512), True), ((1, 4096), True))


def abstract_model(sizes: tuple[int, ...], tied: bool) -> llm.Model:
    config = llm.Config("llama", *sizes, CONTEXT, family=FAMILIES["llama"])
    slots = model_slots(config, ())
    names = [name for name, slot in slots.items() if slot.required] + ["output.weight"] * (not tied)
    tensors = {name: Tensor(name, "F16", slots[name].shape, bytes) for name in names}
    file = ModelFile(Path(), {"llama.block_count": config.layers}, tensors)
    weights = {
        name: QTensor.abstract(type, slots[name].shape)
        if slots[name].is_matrix
        else jax.ShapeDtypeStruct(slots[name].shape, np.float32)
        for name, type in tensor_types(MIXES["Q4_K_M"], file, config).items()
    }
    return llm.Model(**fields_from(weights, config.layers), config=config, activations="integer")


def size(tree: object) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def step_size(model: llm.Model, shape: tuple[int, int], remat: bool) -> int:
    """XLA's scratch memory, with the adapter, its gradient and Adam's two moments."""
    adapter = jax.eval_shape(llm.lora.init, model, jax.random.key(0))
    gradient = jax.jit(jax.grad(llm.lora.loss), static_argnames="remat")
    compiled = gradient.lower(adapter, model, np.zeros(shape, np.int32), remat=remat).compile()
    return compiled.memory_analysis().temp_size_in_bytes + 4 * size(adapter)


if __name__ == "__main__":
    for name, shape in SHAPES.items():
        model = abstract_model(*shape)
        cache = jax.eval_shape(lambda model: model.init_cache(CONTEXT), replace(model, activations="int8"))
        figures = [size(model), size(cache), *(step_size(model, *step) for step in STEPS)]
        print(f"| {name} | " + " | ".join(f"{figure / 1e9:.2f}" for figure in figures) + " |", flush=True)
