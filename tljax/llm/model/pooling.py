"""One vector for a whole text, from the features of its tokens."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from tljax.llm.model.config import Config
from tljax.llm.model.context import Context
from tljax.llm.model.forward import Model, by_rows, forward, without_layers
from tljax.llm.model.mesh import split_like
from tljax.llm.model.padding import checked_ids
from tljax.llm.model.partition import on_own_mesh

POOLINGS = ("mean", "last", "cls")
# Linear maps that some embedding models apply in turn to the pooled vector.
PROJECTIONS = ("dense_2", "dense_3")


def pooled(model: Model, tokens: ArrayLike, pooling: str | None = None, remat: bool = False) -> Array:
    """The embedding [..., width] of `tokens` [..., seq], of length 1. Padding alone gives zeros.

    `pooling` takes the "mean" of the tokens' features, the "last" token's or the first one's ("cls"). It is
    the file's own by default, or else the mean. `remat` saves memory in a gradient.
    """
    ids = checked_ids(tokens)
    weights = _weights(ids, pooling_of(model.config, pooling))
    features = forward(model, ids, remat=remat)[0]
    outer, batch_axes = without_layers(on_own_mesh(model, features)), ids.ndim - 1
    return split_like(by_rows(_pool, outer, batch_axes, features, weights), features, batch_axes)


def pooling_of(config: Config, pooling: str | None = None) -> str:
    if pooling is not None and pooling not in POOLINGS:
        raise ValueError(f"`pooling` should be one of {', '.join(POOLINGS)}, got {pooling!r}")
    return pooling or config.pooling or "mean"


def _weights(ids: Any, pooling: str) -> Any:
    """Each token's share [..., seq]. For ids on the host it is in NumPy, with nothing to compile."""
    chosen = ids >= 0
    count = chosen.sum(-1, keepdims=True)
    if pooling == "mean":
        return chosen.astype("float32") / count.clip(1).astype("float32")
    return (chosen & (chosen.cumsum(-1) == (1 if pooling == "cls" else count))).astype("float32")


@jax.jit
def _pool(model: Model, features: Array, weights: Array) -> Array:
    x = jnp.einsum("...s,...sw->...w", weights, features, precision="highest")
    ctx = Context(model.others, model.updates, model.activations, model.config.norm_eps, mesh=model.mesh)
    for stem in filter(ctx.has, PROJECTIONS):
        (x,) = ctx.linear(x, stem)
    squares = jnp.square(x).sum(-1, keepdims=True)
    return x * jax.lax.rsqrt(jnp.where(squares == 0, 1, squares))
