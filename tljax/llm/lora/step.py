"""The compiled programs of a run: the gradient, the held-out loss and the optimizer's update."""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh

from tljax._extras import require
from tljax.llm.lora import parallel
from tljax.llm.lora.batches import Batch
from tljax.llm.lora.checkpoint import State
from tljax.llm.lora.objective import dpo_loss, loss
from tljax.llm.lora.parallel import AXIS, BY_ROWS, WHOLE
from tljax.llm.model.config import Config
from tljax.llm.model.low_rank import Adapter
from tljax.llm.model.transformer import Model

_MOST_GRADIENT_NORM = 1.0
# Without a choice by the user, layers are rematerialised once their products would take more than this.
_MOST_KEPT_BYTES = 1 << 30


class Layout(NamedTuple):
    mesh: Mesh
    unravel: Callable[[Array], Adapter]
    remat: bool | None
    beta: float | None  # None unless the batches hold pairs


class Trainer:
    """Works on the adapter as one vector, which makes one all-reduce and a small optimizer to compile."""

    def __init__(
        self,
        model: Model,
        adapter: Adapter,
        devices: Sequence[Any],
        remat: bool | None,
        beta: float | None = None,
    ) -> None:
        self.mesh = parallel.mesh_of(devices)
        self.model = parallel.replicate(model, self.mesh)
        parameters = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(adapter)])
        self.initial = State(parameters, np.zeros_like(parameters), np.zeros_like(parameters))
        self.layout = Layout(self.mesh, ravel_pytree(adapter)[1], remat, beta)
        self._programs: dict[tuple[bool, tuple[int, ...]], Any] = {}

    def gradient(self, state: State, batches: Iterable[Batch]) -> tuple[float, float, Array]:
        """The mean loss over all the batches' terms, and its gradient's norm and value."""
        (mean, gradient), norm = _with_norm(*self._accumulate(state, batches, differentiate=True))
        return float(mean), float(norm), gradient

    def evaluate(self, state: State, batches: Iterable[Batch]) -> float:
        total, count = self._accumulate(state, batches, differentiate=False)
        return float(total) / count

    def _accumulate(self, state: State, batches: Iterable[Batch], differentiate: bool) -> tuple[Any, int]:
        totals, count = None, 0
        for batch in batches:
            arguments = state.parameters, self.model, parallel.split_rows(batch, self.mesh)
            if (kind := (differentiate, batch.tokens.shape)) not in self._programs:
                self._programs[kind] = summed_loss.lower(self.layout, differentiate, *arguments).compile()
                _release_freed_memory()
            sums = self._programs[kind](*arguments)
            # Waiting keeps a single batch in memory, and collectives in the same order in every process.
            totals = jax.block_until_ready(sums if totals is None else jax.tree.map(jnp.add, totals, sums))
            count += int(batch.terms)
        return totals, count


@functools.partial(jax.jit, static_argnums=(0, 1))
def summed_loss(layout: Layout, differentiate: bool, parameters: Array, model: Model, batch: Batch) -> Any:
    """The sum of the loss's terms on all devices, and if asked its gradient."""

    @jax.shard_map(mesh=layout.mesh, in_specs=(WHOLE, WHOLE, BY_ROWS), out_specs=WHOLE)
    def on_device(parameters: Array, model: Model, batch: Batch) -> Any:
        remat = needs_remat(model.config, batch.tokens.size) if layout.remat is None else layout.remat

        def total(parameters: Array) -> Array:
            adapter = layout.unravel(parameters)
            if layout.beta is None:
                return loss(adapter, model, *batch, remat=remat) * batch.terms
            chosen, rejected = ((batch.tokens[:, side], batch.mask[:, side]) for side in range(2))
            return dpo_loss(adapter, model, *chosen, *rejected, layout.beta, remat=remat) * batch.terms

        # As each device's own copy, the adapter is summed once at the end, and not matrix by matrix.
        own = lax.pcast(parameters, AXIS, to="varying")
        return lax.psum((jax.value_and_grad(total) if differentiate else total)(own), AXIS)

    return on_device(parameters, model, batch)


def _release_freed_memory() -> None:
    """glibc holds on to what the compiler has freed: half a gigabyte after a model of 24 layers."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def needs_remat(config: Config, tokens: int) -> bool:
    """Whether the matmul outputs of so many tokens are too large to keep."""
    used = config.experts.used if config.experts else 1
    slots = [slot for block in config.blocks for slot in block.slots(()).values() if slot.is_matrix]
    per_token = sum(slot.shape[-2] * (used if len(slot.shape) == 3 else 1) for slot in slots)
    return 4 * per_token * tokens > _MOST_KEPT_BYTES


@jax.jit
def _with_norm(totals: tuple[Array, Array], count: int) -> tuple[tuple[Array, Array], Array]:
    return (totals[0] / count, totals[1] / count), jnp.linalg.norm(totals[1] / count)


@functools.partial(jax.jit, donate_argnames="gradient")
def updated(state: State, gradient: Array, done: int, rate: float) -> State:
    """One step of Adam, after `done` others, on the clipped gradient."""
    optax = require("optax")
    clipped, _ = optax.clip_by_global_norm(_MOST_GRADIENT_NORM).update(gradient, optax.EmptyState())
    moments = optax.ScaleByAdamState(jnp.int32(done), state.mean, state.variance)
    direction, moments = optax.scale_by_adam().update(clipped, moments)
    return State(state.parameters - rate * direction, moments.mu, moments.nu)
