"""The language model: a pytree of packed weights that is also a function from tokens to logits."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from tljax import ops
from tljax.llm.model.config import Config
from tljax.llm.model.layer import Rotation, Settings, Weights, layer
from tljax.llm.model.low_rank import Adapter, LowRank, Targets, check_adapter, targets_among
from tljax.quant import QTensor, kernels, qmatmul
from tljax.quant.dense import take_rows
from tljax.quant.matmul import check_activations


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A llama, qwen2 or qwen3 model, as `load` gives it. Pass it to jitted functions as an argument.

    `model(tokens)` is `model.logits(model.hidden_states(model.embed(tokens))[-1])`. Each of these takes an
    optional LoRA adapter.
    """

    embedding: QTensor
    layers: tuple[Weights, ...]
    norm: Array
    head: QTensor | None  # None where the embedding serves as the head
    rope_factors: tuple[float, ...] | None = field(metadata={"static": True})
    config: Config = field(metadata={"static": True})
    activations: str = field(default="f32", metadata={"static": True})

    def __call__(self, tokens: ArrayLike, adapter: Adapter | None = None) -> Array:
        """The logits [..., seq, vocab] of the token that follows each of `tokens` [..., seq]."""
        return self.logits(self.hidden_states(self.embed(tokens, adapter), adapter)[-1], adapter)

    def embed(self, tokens: ArrayLike, adapter: Adapter | None = None) -> Array:
        """The embeddings [..., seq, width]. An id outside the vocabulary gives zeros."""
        tokens = jnp.asarray(tokens)
        if tokens.ndim == 0 or (tokens.size and not jnp.issubdtype(tokens.dtype, jnp.integer)):
            raise TypeError(f"tokens must be integer ids [..., seq], got {tokens.dtype}{list(tokens.shape)}")
        x = take_rows(self.embedding, tokens)
        if update := (adapter or {}).get("token_embd"):
            x += ops.matmul(ops.embedding(update.a.T, tokens) * update.scale, update.b.T)
        return x

    def hidden_states(
        self, embeddings: ArrayLike, adapter: Adapter | None = None, *, remat: bool = False
    ) -> list[Array]:
        """The residual stream [..., seq, width] before the first layer and after each one.

        With `remat`, a gradient keeps only these arrays and computes each layer again.
        """
        config, states = self.config, [jnp.asarray(embeddings)]
        if states[0].ndim < 2 or states[0].shape[-1] != config.width:
            raise ValueError(f"embeddings must be [..., seq, {config.width}], got shape {states[0].shape}")
        if (seq := states[0].shape[-2]) > config.context_length:
            raise ValueError(f"{seq:,} tokens do not fit the model's context of {config.context_length:,}")
        rotation = jax.device_put(rotation_at(self, np.arange(seq)))
        for weights, updates in zip(self.layers, updates_by_layer(self, adapter), strict=True):
            states.append(layer(settings_of(self), weights, updates, states[-1], rotation, remat=remat))
        return states

    def logits(self, hidden: ArrayLike, adapter: Adapter | None = None) -> Array:
        """A hidden state [..., width] of any layer, through the final norm and the head."""
        x = ops.rms_norm(hidden, self.norm, self.config.norm_eps)
        logits = qmatmul(x, self.embedding if self.head is None else self.head, self.activations)
        update = (adapter or {}).get("output")
        return logits + update(x) if update else logits

    def with_activations(self, activations: str) -> "Model":
        """The same weights, multiplied by "f32" or "int8" activations."""
        check_activations(activations)
        return replace(self, activations=activations)

    def __repr__(self) -> str:
        parts = jax.tree.leaves(self, is_leaf=lambda node: isinstance(node, QTensor))
        sizes: Counter[str] = Counter()
        for q in parts:
            if isinstance(q, QTensor):
                sizes[q.type] += getattr(q.data, "nbytes", 0)
        mix = ", ".join(f"{name} {size / 1e6:,.1f} MB" for name, size in sizes.most_common())
        config = self.config
        shape = f"{config.layers} layers of width {config.width}, {config.vocab_size:,} tokens"
        return f"Model({config.architecture}, {shape}; {mix}; {self.activations} activations)"


def settings_of(model: Model) -> Settings:
    return Settings(model.config, model.activations, kernels.resolve(None))


def rotation_at(model: Model, positions: Any) -> Rotation:
    """Rope's tables. NumPy positions give constants, whose sines XLA cannot repeat in every layer."""
    config, xp = model.config, positions.__array_namespace__()
    frequencies = config.rope_base ** (-np.arange(0, config.head_dim, 2) / config.head_dim)
    frequencies *= config.rope_scale / np.array(model.rope_factors or 1.0)
    angles = xp.multiply(
        *xp.broadcast_arrays(positions.astype("float32")[..., None], np.float32(frequencies))
    )
    return xp.cos(angles), xp.sin(angles)


def targets_of(model: Model) -> Targets:
    named = {f"blk.{i}.{name}": q for i, weights in enumerate(model.layers) for name, q in weights.items()}
    named |= {"token_embd.weight": model.embedding, "output.weight": model.head}
    return targets_among({name: q for name, q in named.items() if isinstance(q, QTensor)})


def updates_by_layer(model: Model, adapter: Adapter | None) -> list[dict[str, LowRank]]:
    """Each layer's updates by their stems, after checking the whole adapter against the model."""
    layers: list[dict[str, LowRank]] = [{} for _ in model.layers]
    if adapter:
        check_adapter(adapter, targets_of(model))
    for name, update in (adapter or {}).items():
        if name.startswith("blk."):
            _, index, stem = name.split(".")
            layers[int(index)][stem] = update
    return layers
