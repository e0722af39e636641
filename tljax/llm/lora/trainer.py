"""A step on the devices. The model knows its mesh, and each batch is split to match."""

import ctypes
import functools
import math
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from tljax._extras import require
from tljax.llm.lora.batches import Batch, Shape
from tljax.llm.lora.checkpoint import State
from tljax.llm.lora.losses import dpo_loss, loss
from tljax.llm.model.adapter import Adapter, LowRank
from tljax.llm.model.forward import Model
from tljax.llm.model.mesh import DATA, FSDP, batch_spec, replicated, size_of

_MOST_GRADIENT_NORM = 1.0


class _Layout(NamedTuple):
    """Where an adapter's factors lie in one vector."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def unravel(self, vector: Any) -> dict[str, LowRank]:
        split = np.split if isinstance(vector, np.ndarray) else jnp.split
        parts = split(vector, np.cumsum([math.prod(shape) for shape in self.shapes[:-1]]))
        return dict(self.structure.unflatten(map(lambda x, shape: x.reshape(shape), parts, self.shapes)))


class Trainer:
    """Works on the adapter as one vector, which makes a small optimizer to compile.

    Compiling needs only shapes, so `adapter` may be abstract, and so may `model` until the first step.
    `beta` is DPO's, and None unless the batches hold pairs.
    """

    def __init__(
        self, model: Model, adapter: Adapter, remat: bool = False, beta: float | None = None
    ) -> None:
        self.model, self._beta, mesh = model, beta, model.mesh
        leaves, structure = jax.tree.flatten(adapter)
        self.layout = _Layout(structure, tuple(leaf.shape for leaf in leaves))
        self.remat_above = 0 if remat else math.inf  # tokens of a batch on one device
        self.shards = size_of(mesh, DATA) * size_of(mesh, FSDP)  # parts that a batch is split into
        self._whole = mesh and NamedSharding(mesh, jax.P())
        self._by_rows = mesh and NamedSharding(mesh, batch_spec(mesh, (self.shards,)))
        self._programs: dict[tuple[Shape, bool, bool], Any] = {}

    def gradient(
        self, state: State, batches: Iterable[Batch], scale: float = 1.0
    ) -> tuple[float, float, Array]:
        """The mean loss over all the batches' terms, and its gradient's norm and value.

        The backward pass carries `scale` times the gradient.
        """
        (mean, gradient), norm = _with_norm(*self._accumulate(state, batches, True, scale), scale)
        return float(mean), float(norm), gradient

    def evaluate(self, state: State, batches: Iterable[Batch]) -> float:
        total, count = self._accumulate(state, batches, False, 1.0)
        return float(total) / count

    def replicate(self, values: Any) -> Any:
        return placed(values, self._whole)

    def tokens_on_device(self, shape: Shape) -> int:
        return math.prod(shape) // self.shards

    def remats(self, shape: Shape) -> bool:
        return self.tokens_on_device(shape) > self.remat_above

    def program(self, shape: Shape, differentiate: bool, remat: bool) -> Any:
        """Compiled once for batches of a shape."""
        remat &= differentiate
        if (kind := (shape, differentiate, remat)) not in self._programs:
            parameters = jax.ShapeDtypeStruct((self.layout.size,), np.float32, sharding=self._whole)
            rows: Any = (jax.ShapeDtypeStruct(shape, own, sharding=self._by_rows) for own in (np.int32, bool))
            self._programs[kind] = self._lowered(parameters, Batch(*rows), differentiate, remat).compile()
            _release_freed_memory()
        return self._programs[kind]

    def _lowered(self, parameters: Any, batch: Batch, differentiate: bool, remat: bool) -> Any:
        scale = jax.ShapeDtypeStruct((), np.float32, sharding=self._whole)
        settings = self.layout, self._beta, differentiate, remat
        return summed_loss.lower(settings, parameters, self.model, batch, scale)

    def _accumulate(
        self, state: State, batches: Iterable[Batch], differentiate: bool, scale: float
    ) -> tuple[Any, int]:
        totals, count, factor = None, 0, self.replicate(np.array(scale, np.float32))
        for batch in batches:
            program = self.program(shape := batch.tokens.shape, differentiate, self.remats(shape))
            sums = program(state.parameters, self.model, placed(batch, self._by_rows), factor)
            # Waiting keeps a single batch in memory, and collectives in the same order in every process.
            totals = jax.block_until_ready(sums if totals is None else jax.tree.map(jnp.add, totals, sums))
            count += int(batch.terms)
            del sums
        return totals, count


@functools.partial(jax.jit, static_argnums=0)
def summed_loss(settings: Any, parameters: Array, model: Model, batch: Batch, scale: Array) -> Any:
    """The sum of the loss's terms, and if asked its gradient times `scale`."""
    layout, beta, differentiate, remat = settings

    def total(parameters: Array) -> Array:
        adapter = layout.unravel(parameters)
        if beta is None:
            return loss(adapter, model, *batch, remat=remat) * batch.terms
        chosen, rejected = ((batch.tokens[:, side], batch.mask[:, side]) for side in range(2))
        return dpo_loss(adapter, model, *chosen, *rejected, beta, remat=remat) * batch.terms

    if not differentiate:
        return replicated(total(parameters), model.mesh)
    value, pull_back = jax.vjp(total, parameters)
    return replicated((value, *pull_back(scale.astype(value.dtype))), model.mesh)


def first_state(adapter: Adapter) -> State:
    parameters = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(adapter)])
    return State(parameters, np.zeros(parameters.shape, np.float32), np.zeros(parameters.shape, np.float32))


@functools.partial(jax.jit, donate_argnames="gradient")
def updated(state: State, gradient: Array, done: int, rate: float) -> State:
    """One step of Adam, after `done` others, on the clipped gradient."""
    optax = require("optax")
    optimizer, tree = (
        optax.chain(optax.clip_by_global_norm(_MOST_GRADIENT_NORM), optax.adam(rate)),
        optax.tree_utils,
    )
    moments = tree.tree_set(optimizer.init(gradient), count=jnp.int32(done), mu=state.mean, nu=state.variance)
    updates, moments = optimizer.update(gradient, moments)
    return State(state.parameters + updates, tree.tree_get(moments, "mu"), tree.tree_get(moments, "nu"))


def to_host(replicated: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x.addressable_data(0)), replicated)


def placed(values: Any, sharding: NamedSharding | None) -> Any:
    """Every process has the same values, so unlike `jax.device_put` this sends nothing between them."""
    if sharding is None:
        return jax.device_put(values)
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), values)


@jax.jit
def _with_norm(totals: tuple[Array, Array], count: int, scale: float) -> tuple[tuple[Array, Array], Array]:
    gradient = totals[1] / (count * scale)
    return (totals[0] / count, gradient), jnp.linalg.norm(gradient)


def _release_freed_memory() -> None:
    """glibc holds on to what the compiler has freed: half a gigabyte after a model of 24 layers."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
