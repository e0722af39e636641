"""Activations together with their gradients."""

import contextlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from tljax.llm.model.forward import Model, record
from tljax.llm.model.hooks import is_tracing


def site_gradients(
    model: Model, metric: Callable[[Array], Array], tokens: ArrayLike, *sites: str
) -> tuple[dict[str, Array], dict[str, Array]]:
    """The activations at `sites`, and the gradient of `metric(logits)` at each, from one backward pass.

    `tokens` are ids or embeddings. The gradient is that of the activation after any hooks, by every path
    from there to the metric. It is zero at padding.
    """
    if not callable(metric):
        raise TypeError(f"`metric` should be a function of the logits, got {type(metric).__name__}")
    if not sites:
        raise ValueError('name at least one site, such as "blk.*.out"')

    def measured(added: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        logits, seen = record(model, tokens, sites, added)
        if jnp.shape(value := metric(logits)) != ():
            raise ValueError(f"`metric` should give one number, got the shape {jnp.shape(value)}")
        return value, seen

    # On Explicit axes, JAX can start a gradient only with the mesh set.
    is_unset = isinstance(model.mesh, Mesh) and jax.sharding.get_abstract_mesh().empty and not is_tracing()
    with jax.set_mesh(model.mesh) if is_unset else contextlib.nullcontext():
        shapes = jax.eval_shape(lambda: record(model, tokens, sites)[1])
        gradients, seen = jax.grad(measured, has_aux=True)(jax.tree.map(jnp.zeros_like, shapes))
    order = [site for site in model.config.sites if site in seen]
    return {site: seen[site] for site in order}, {site: gradients[site] for site in order}
