"""A step on the devices. Each holds the whole model and takes some of a batch's rows."""

import ctypes
import functools
import hashlib
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding

from tljax._extras import require
from tljax.llm.lora.batches import Batch
from tljax.llm.lora.checkpoint import State
from tljax.llm.lora.objective import dpo_loss, loss
from tljax.llm.model.adapter import Adapter
from tljax.llm.model.forward import Model, targets_of

_AXIS = "data"
_WHOLE, _BY_ROWS = jax.P(), jax.P(_AXIS)
_MOST_GRADIENT_NORM = 1.0
# Without a choice by the user, layers are recomputed once their matmul outputs would take more than this.
_MOST_KEPT_BYTES = 1 << 30


class Trainer:
    """Works on the adapter as one vector, which makes one all-reduce and a small optimizer to compile.

    `beta` is DPO's, and None unless the batches hold pairs.
    """

    def __init__(
        self,
        model: Model,
        adapter: Adapter,
        devices: Sequence[Any],
        remat: bool | None,
        beta: float | None = None,
    ) -> None:
        self.mesh = Mesh(np.array(devices), (_AXIS,))
        self.model = self.replicate(model)
        parameters = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(adapter)])
        self.initial = State(parameters, np.zeros_like(parameters), np.zeros_like(parameters))
        self.unravel = ravel_pytree(adapter)[1]
        self._settings = self.mesh, self.unravel, remat, beta
        self._programs: dict[tuple[bool, tuple[int, ...]], Any] = {}

    def gradient(self, state: State, batches: Iterable[Batch]) -> tuple[float, float, Array]:
        """The mean loss over all the batches' terms, and its gradient's norm and value."""
        (mean, gradient), norm = _with_norm(*self._accumulate(state, batches, differentiate=True))
        return float(mean), float(norm), gradient

    def evaluate(self, state: State, batches: Iterable[Batch]) -> float:
        total, count = self._accumulate(state, batches, differentiate=False)
        return float(total) / count

    def replicate(self, values: Any) -> Any:
        """Every process has the same values, so unlike `jax.device_put` this sends nothing between them."""

        def place(x: Any) -> Array:
            copies = [jax.device_put(x, device) for device in self.mesh.local_devices]
            return jax.make_array_from_single_device_arrays(x.shape, NamedSharding(self.mesh, _WHOLE), copies)

        return jax.tree.map(place, values)

    def _accumulate(self, state: State, batches: Iterable[Batch], differentiate: bool) -> tuple[Any, int]:
        totals, count, by_rows = None, 0, NamedSharding(self.mesh, _BY_ROWS)
        for batch in batches:
            rows = jax.tree.map(
                lambda x: jax.make_array_from_callback(x.shape, by_rows, x.__getitem__), batch
            )
            arguments = state.parameters, self.model, rows
            if (kind := (differentiate, batch.tokens.shape)) not in self._programs:
                self._programs[kind] = summed_loss.lower(self._settings, differentiate, *arguments).compile()
                _release_freed_memory()
            sums = self._programs[kind](*arguments)
            # Waiting keeps a single batch in memory, and collectives in the same order in every process.
            totals = jax.block_until_ready(sums if totals is None else jax.tree.map(jnp.add, totals, sums))
            count += int(batch.terms)
        return totals, count


@functools.partial(jax.jit, static_argnums=(0, 1))
def summed_loss(settings: Any, differentiate: bool, parameters: Array, model: Model, batch: Batch) -> Any:
    """The sum of the loss's terms on all devices, and if asked its gradient."""
    mesh, unravel, remat, beta = settings
    if remat is None:
        remat = _needs_remat(model, batch.tokens.size // mesh.size)

    @jax.shard_map(mesh=mesh, in_specs=(_WHOLE, _WHOLE, _BY_ROWS), out_specs=_WHOLE)
    def on_device(parameters: Array, model: Model, batch: Batch) -> Any:
        def total(parameters: Array) -> Array:
            if beta is None:
                return loss(unravel(parameters), model, *batch, remat=remat) * batch.terms
            chosen, rejected = ((batch.tokens[:, side], batch.mask[:, side]) for side in range(2))
            return dpo_loss(unravel(parameters), model, *chosen, *rejected, beta, remat=remat) * batch.terms

        # As each device's own copy, the adapter is summed once at the end, and not matrix by matrix.
        own = lax.pcast(parameters, _AXIS, to="varying")
        return lax.psum((jax.value_and_grad(total) if differentiate else total)(own), _AXIS)

    return on_device(parameters, model, batch)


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


def in_any_process(flag: bool) -> bool:
    return flag if jax.process_count() == 1 else bool(multihost_utils.process_allgather(np.array(flag)).any())


def same_in_all_processes(value: Any) -> bool:
    digest = np.frombuffer(hashlib.sha256(json.dumps(value).encode()).digest(), np.uint8)
    return jax.process_count() == 1 or bool((multihost_utils.process_allgather(digest) == digest).all())


@jax.jit
def _with_norm(totals: tuple[Array, Array], count: int) -> tuple[tuple[Array, Array], Array]:
    return (totals[0] / count, totals[1] / count), jnp.linalg.norm(totals[1] / count)


def _needs_remat(model: Model, tokens: int) -> bool:
    used = model.config.experts.used if model.config.experts else 1
    shapes = [shape for name, shape in targets_of(model).items() if name.startswith("blk.")]
    outputs = sum(shape[-2] * (used if len(shape) == 3 else 1) for shape in shapes)
    return 4 * outputs * tokens > _MOST_KEPT_BYTES


def _release_freed_memory() -> None:
    """glibc holds on to what the compiler has freed: half a gigabyte after a model of 24 layers."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
