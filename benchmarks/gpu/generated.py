"""Generated weights and models."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import tljax as tl
from tljax.llm.families import FAMILIES
from tljax.llm.model.config import Config
from tljax.llm.model.forward import Model
from tljax.quant.formats import FORMATS


def llama(width: int, ffn_width: int, layers: int, heads: int, kv_heads: int, vocab_size: int) -> Config:
    sizes = {"width": width, "ffn_width": ffn_width, "layers": layers, "heads": heads, "kv_heads": kv_heads}
    others = {"vocab_size": vocab_size, "head_dim": width // heads, "context_length": 8192}
    return Config("llama", **sizes, **others, family=FAMILIES["llama"])


CONFIG = llama(width=256, ffn_width=768, layers=2, heads=4, kv_heads=2, vocab_size=250)
_TYPES = {
    "attn_q": "Q4_K",
    "attn_k": "Q4_0",
    "attn_v": "Q8_0",
    "attn_output": "Q5_K",
    "ffn_gate": "Q5_0",
    "ffn_up": "Q5_0",
    "ffn_down": "Q6_K",
}


def weight(type: str, n: int, k: int, seed: int = 0, scale: float = 1e-3) -> tl.QTensor:
    """Random blocks whose scales are small and finite."""
    rng, format = np.random.default_rng(seed), FORMATS[type]
    if format.is_float:
        return tl.quantize(rng.standard_normal((n, k), np.float32), type)
    blocks = rng.integers(0, 256, (n * k // format.block_size, format.block_bytes), np.uint8)
    halves = rng.uniform(-scale, scale, (len(blocks), 2)).astype(np.float16).view(np.uint8)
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


def tokens(config: Config, *shape: int) -> np.ndarray:
    return np.random.default_rng(2).integers(0, config.vocab_size, shape, np.int32)


def matrix_shapes(config: Config) -> dict[str, tuple[int, int]]:
    """Those of one layer."""
    width, hidden, shared = config.width, config.ffn_width, config.kv_heads * config.head_dim
    rows = (width, shared, shared, width, hidden, hidden, width)
    return {stem: (n, hidden if stem == "ffn_down" else width) for stem, n in zip(_TYPES, rows, strict=True)}


def model(config: Config = CONFIG, type: str | None = None) -> Model:
    """Its weights have the size of trained ones. With no `type` they use every format of the fused kernel."""
    seeds = itertools.count()

    def trained_size(type: str, n: int, k: int) -> tl.QTensor:
        return tl.quantize(activations(n, k, seed=next(seeds)) / np.float32(k**0.5), type)

    layers = [
        {stem: trained_size(type or _TYPES[stem], *shape) for stem, shape in matrix_shapes(config).items()}
        for _ in range(config.layers)
    ]
    return _assembled(config, trained_size("Q8_0", config.vocab_size, config.width), layers)


def model_to_time(config: Config) -> Model:
    """One layer of random Q4_K blocks, copied on the device. That takes seconds at any size."""
    layer = {stem: weight("Q4_K", *shape, scale=5e-5) for stem, shape in matrix_shapes(config).items()}
    layers = [jax.tree.map(jnp.copy, layer) for _ in range(config.layers)]
    return _assembled(config, weight("Q4_K", config.vocab_size, config.width, scale=5e-5), layers)


def _assembled(config: Config, embedding: tl.QTensor, layers: list[dict[str, tl.QTensor]]) -> Model:
    norm = jax.device_put(np.ones(config.width, np.float32))
    named = tuple(
        {f"{stem}.weight": value for stem, value in (layer | {"attn_norm": norm, "ffn_norm": norm}).items()}
        for layer in layers
    )
    return Model(embedding, named, norm, None, config)
