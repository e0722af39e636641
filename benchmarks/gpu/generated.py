"""Generated weights and a small generated model."""

import jax
import numpy as np

import tljax as tl
from tljax.llm.families import FAMILIES
from tljax.llm.model.config import Config
from tljax.llm.model.forward import Model
from tljax.quant.formats import FORMATS

CONFIG = Config(
    "llama",
    vocab_size=250,
    width=256,
    ffn_width=768,
    layers=2,
    heads=4,
    kv_heads=2,
    head_dim=64,
    context_length=128,
    family=FAMILIES["llama"],
)
_MATRICES = {
    "attn_q": ("Q4_K", 256, 256),
    "attn_k": ("Q4_0", 128, 256),
    "attn_v": ("Q8_0", 128, 256),
    "attn_output": ("Q5_K", 256, 256),
    "ffn_gate": ("Q5_0", 768, 256),
    "ffn_up": ("Q5_0", 768, 256),
    "ffn_down": ("Q6_K", 256, 768),
}


def weight(type: str, n: int, k: int, seed: int = 0) -> tl.QTensor:
    """Random blocks whose scales are small and finite."""
    rng, format = np.random.default_rng(seed), FORMATS[type]
    if format.is_float:
        return tl.quantize(rng.standard_normal((n, k), np.float32), type)
    blocks = rng.integers(0, 256, (n * k // format.block_size, format.block_bytes), np.uint8)
    halves = rng.uniform(-1e-3, 1e-3, (len(blocks), 2)).astype(np.float16).view(np.uint8)
    if type == "MXFP4":
        blocks[:, 0] = rng.integers(116, 120, len(blocks))
    elif type == "IQ1_M":
        blocks[:, 55] &= 0x9F  # The top of the scale's exponent.
    elif format.lone_scale is None:
        at = 80 if type == "Q2_K" else 0
        blocks[:, at : at + 4] = halves
    else:
        blocks[:, format.lone_scale : format.lone_scale + 2] = halves[:, :2]
    return tl.QTensor.from_bytes(blocks, type, (n, k))


def activations(*shape: int, seed: int = 1) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def model() -> Model:
    """Two layers that use every format of the fused kernel."""
    seeds = iter(range(100))

    def trained_size(type: str, n: int, k: int) -> tl.QTensor:
        return tl.quantize(activations(n, k, seed=next(seeds)) / np.float32(k**0.5), type)

    norm = jax.device_put(np.ones(CONFIG.width, np.float32))
    layers = tuple(
        {f"{stem}.weight": trained_size(*matrix) for stem, matrix in _MATRICES.items()}
        | {"attn_norm.weight": norm, "ffn_norm.weight": norm}
        for _ in range(CONFIG.layers)
    )
    return Model(trained_size("Q8_0", CONFIG.vocab_size, CONFIG.width), layers, norm, None, CONFIG)
