"""A layer, the embedding or the head as one `shard_map`, inside which ops see plain local arrays."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax import Array

from tljax.llm.model.block import Block
from tljax.llm.model.cache import state_spec
from tljax.llm.model.context import Context
from tljax.llm.model.mesh import batch_spec, locally
from tljax.llm.model.shards import specs_of
from tljax.ops._sharding import explicit_mesh

# Takes a block, its context, x, the state and `remat`. Gives x, the state and the recorded sites.
Layer = Callable[..., tuple[Array, Any, dict[str, Array]]]


def on_own_mesh(model: Any, *inputs: Any) -> Any:
    """With the mesh to run on: none inside the caller's `shard_map`, and if it has none the inputs' own."""
    current = jax.sharding.get_abstract_mesh()
    if current.manual_axes:
        return model if model.mesh is None else replace(model, mesh=None)
    if model.mesh is not None and not current.empty and _axes(current) != _axes(model.mesh):
        raise ValueError(
            f"the model is on the mesh {_axes(model.mesh)}, but jax.set_mesh has set {_axes(current)}: "
            "set model.mesh, or move the model with model.with_mesh"
        )
    if model.mesh is None and (mesh := explicit_mesh(inputs, model.embedding)) is not None:
        return replace(model, mesh=mesh)
    return model


def _axes(mesh: Any) -> str:
    kinds = zip(mesh.shape.items(), mesh.axis_types, strict=True)
    return ", ".join(f"{name}={size} ({kind.name})" for (name, size), kind in kinds)


def layer_on_mesh(
    layer: Layer, block: Block, ctx: Context, x: Array, state: Any, remat: bool, donate: bool
) -> Any:
    """Hooks run outside the `shard_map`, where they see all rows and may close over any array.

    So the layer runs up to each hooked site to get its value, and then takes the hook's result as an input.
    """
    inner = replace(ctx, hooks={})
    for site in filter(ctx.hooks.__contains__, block.sites):
        added = {own: value for own, value in ctx.added.items() if own != site}  # That comes after the hook.
        before = replace(inner, recorded=frozenset([site]), added=added)
        value = _recorded(layer, block, remat, before, x, state)[site]
        inner = replace(inner, hooked=inner.hooked | {site: ctx.through_hooks(site, value)})
    return (_in_place if donate else _copying)(layer, block, remat, inner, x, state)


def _on_devices(layer: Layer, block: Block, remat: bool, ctx: Context, x: Array, state: Any) -> Any:
    """The layer's checkpoint is inside, so the backward pass gathers the weights again and none is kept."""
    rows = batch_spec(ctx.mesh, x.shape[:-2])
    by_state = state_spec(block.mixer, ctx.mesh, x.shape[:-2], cached=ctx.capacity is not None)
    by_rotation = rows if ctx.rotation and ctx.rotation[0].ndim == x.ndim else jax.P()
    by_source = None if ctx.shared is None else by_state
    others: Any = {"updates": jax.P(), "shared": by_source, "rotation": by_rotation}
    specs = replace(jax.tree.map(lambda _: rows, ctx), weights=specs_of(ctx.weights), **others)
    run = functools.partial(layer, block, remat=remat)
    return locally(run, ctx.mesh, (specs, rows, by_state), (rows, by_state, rows), ctx, x, state)


_copying = jax.jit(_on_devices, static_argnums=(0, 1, 2))
_in_place = jax.jit(_on_devices, static_argnums=(0, 1, 2), donate_argnames="state")
_recorded = jax.jit(lambda *arguments: _on_devices(*arguments)[2], static_argnums=(0, 1, 2))


@functools.partial(jax.jit, static_argnums=(0, 1))
def rows_on_mesh(function: Callable[..., Any], batch_axes: int, model: Any, *arrays: Array) -> Any:
    """`function(model, *arrays)`, whose arrays and results all start with the same batch axes."""
    rows = batch_spec(model.mesh, arrays[0].shape[:batch_axes])
    return locally(function, model.mesh, (specs_of(model), *[rows] * len(arrays)), rows, model, *arrays)
