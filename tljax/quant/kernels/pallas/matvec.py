"""The fused kernel for a few rows of x. Importing this module imports Mosaic GPU.

A thread block takes a group of weight rows at a time and splits k among its threads. Each thread loads
packed words straight into registers, 16 bytes at a time, and uses each for every row of x. One sum over
the threads ends a group, so there is no second pass and no atomic.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from tljax.quant import layout
from tljax.quant.kernels.pallas.cards import Card, capabilities
from tljax.quant.kernels.pallas.decoders import POWERS
from tljax.quant.kernels.pallas.registers import BLOCKS, EVERY_AXIS, UNITS, Registers
from tljax.quant.kernels.pallas.steps import Step, Words
from tljax.quant.kernels.pallas.tiling import Tiling, group_count, unit_blocks, unit_count
from tljax.quant.qtensor import Spec


@dataclass(frozen=True)
class _Device(jax.sharding.AbstractDevice):
    compute_capability: str = ""


def matvec(x: Array, tiles: Array, spec: Spec, card: Card, tiling: Tiling, interpret: Any = None) -> Array:
    """x [m, k] @ w.T. `interpret` takes Pallas's InterpretGPUParams, to run on a CPU."""
    with jax.enable_x64(False), jax.sharding.use_abstract_mesh(_mesh_naming(card)):
        kernel = plgpu.kernel(
            functools.partial(_kernel, spec, Registers(len(x), tiling, interpreted=interpret is not None)),
            out_type=jax.ShapeDtypeStruct((len(x), len(tiles) * layout.TILE_ROWS), jnp.float32),
            scratch_types=[plgpu.SMEM(POWERS.shape, jnp.uint32)],
            grid=(tiling.thread_blocks,),
            grid_names=("thread_block",),
            kernel_name=f"qmatmul_{spec.format.name.lower()}",
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
            interpret=interpret,
        )
        return kernel(x, tiles)[:, : spec.n]


def _mesh_naming(card: Card) -> jax.sharding.AbstractMesh:
    """Tell Mosaic the card. It would go by the default device, and failing that emit code for sm_90 only."""
    major, minor = divmod(card.capability or min(capabilities(insist=True)), 10)
    fields: dict[str, Any] = {
        "device_kind": f"sm_{major}{minor}",
        "num_cores": None,
        "compute_capability": f"{major}.{minor}",
    }
    if "platform" in _Device.__dataclass_fields__:
        fields["platform"] = "gpu"
    return jax.sharding.AbstractMesh((), (), abstract_device=_Device(**fields))


def _kernel(
    spec: Spec, registers: Registers, x_ref: Any, tiles_ref: Any, out_ref: Any, powers_ref: Any
) -> None:
    tiling, units = registers.tiling, unit_count(spec)
    groups, steps = group_count(spec, tiling.rows), -(-units // tiling.units)
    step = Step(spec, registers, x_ref, tiles_ref, powers_ref, (UNITS, BLOCKS))
    # With one row of x, memory is the limit, so each step loads the next one's words before it computes.
    # With more, arithmetic is, and their sums need the registers.
    ahead = registers.x_rows == 1 and steps * groups > tiling.thread_blocks

    def first_unit(i: Array) -> Array:
        return lax.min(i * tiling.units, units - tiling.units)

    def words_after(group: Array, i: Array) -> Words:
        # The very last step has nothing to follow it, and reads its own group again.
        later = lax.select(group + tiling.thread_blocks < groups, group + tiling.thread_blocks, group)
        return step.load_words(lax.select(i + 1 < steps, group, later), first_unit(lax.rem(i + 1, steps)))

    def add_step(group: Array, i: Array, carry: tuple[Array, Words]) -> tuple[Array, Words]:
        before, waiting = carry
        words = waiting if ahead else step.load_words(group, first_unit(i))
        x = step.load_x(first_unit(i))
        coming = words_after(group, i) if ahead else {}
        total = step.add(before, words, x)
        if units % tiling.units:  # A short last step backs up, and drops what the one before has counted.
            counted = (i * tiling.units - first_unit(i)).astype(jnp.uint32)
            total = lax.select(registers.position(UNITS, EVERY_AXIS) >= counted, total, before)
        return total, coming

    def write_group(turn: Array, words: Words) -> Words:
        group, total = first_group + turn * tiling.thread_blocks, registers.zeros()
        if steps:
            total, words = lax.fori_loop(0, steps, functools.partial(add_step, group), (total, words))
        if spec.k > units * unit_blocks(spec) * spec.format.block_size:
            total = _add_odd_block(replace(step, axes=()), total, group, units)
        registers.store_sums(out_ref.at[:, pl.ds(group * tiling.rows, tiling.rows)], total)
        return words

    first_group = lax.axis_index("thread_block")
    words = step.load_words(first_group, 0) if ahead else {}
    for i, bits in enumerate(POWERS.view(np.uint32)):
        powers_ref[i] = bits
    turns = lax.div(groups - first_group + tiling.thread_blocks - 1, tiling.thread_blocks)
    lax.fori_loop(0, turns, write_group, words)


def _add_odd_block(step: Step, total: Array, group: Array, unit: int) -> Array:
    """Every thread takes the block that has no partner, and those of the first position keep it."""
    position = functools.partial(step.registers.position, axes=EVERY_AXIS)
    added = step.add(total, step.load_words(group, unit), step.load_x(unit))
    return lax.select(position(UNITS) + position(BLOCKS) == 0, added, total)
