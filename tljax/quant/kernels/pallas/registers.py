"""Arrays spread over a thread block's registers: all that depends on Mosaic GPU's layouts."""

import inspect
import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from tljax.quant.kernels.pallas.tiling import ROWS_PER_THREAD, THREADS, Tiling

_WARP = 32
# The axes of the kernel's arrays: the rows of x, then a Tiling's first four fields.
X_ROWS, UNITS, BLOCKS, LANES, ROWS = EVERY_AXIS = tuple(range(5))
X_AXES, WEIGHT_AXES = EVERY_AXIS[:-1], EVERY_AXIS[1:]
Axes = tuple[int, ...]


@dataclass(frozen=True)
class Registers:
    """Loads and broadcasts of arrays that have some of the five axes.

    A thread holds every row of x, four weight rows, and one position on each other axis.

    Pallas's interpreter knows neither reshaped references nor, in jax 0.10.2, layouts. There a window is
    read whole, with its bounds checked, and is then reshaped and indexed as an array.
    """

    x_rows: int
    tiling: Tiling
    interpreted: bool

    def shape(self, axes: Axes) -> tuple[int, ...]:
        return tuple((self.x_rows, *self.tiling)[axis] for axis in axes)

    def window(self, memory: Any, *index: Any) -> Any:
        """A part of a reference or of another window, not yet loaded."""
        return memory[index] if self.interpreted else memory.at[index]

    def reshape(self, window: Any, *shape: int) -> Any:
        return self._squeeze(window).reshape(shape)

    def load_weights(self, window: Any, axes: Axes) -> Array:
        """A window with the given axes, repeated along the weight's other axes."""
        axes = self._long(axes)
        return self.broadcast(self._load(window, self._layout(axes)), axes, WEIGHT_AXES)

    def load_x(self, window: Any, axes: Axes) -> list[Array]:
        """A window with the given axes and a last one of four values, as four arrays with x's axes."""
        axes = self._long(axes)
        four, outer = self._load(window, self._layout((*axes, ROWS), for_x=True)), self.shape(axes)
        # Mosaic cannot index an array, but it slices one, and a sum of one term is free.
        parts = (lax.slice(four, (0,) * len(outer) + (i,), (*outer, i + 1)).sum(-1) for i in range(4))
        return [self.broadcast(part, axes, X_AXES) for part in parts]

    def barrier(self) -> None:
        if not self.interpreted:
            plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()

    def store_sums(self, ref: Any, array: Array) -> None:
        """Write the sums over the threads to a reference [x rows, weight rows]."""
        sums = array.sum(LANES).sum(BLOCKS).sum(UNITS)
        if self.x_rows == 1:
            ref, sums = ref.at[0], sums.sum(X_ROWS)
        # From jax 0.12 a plain assignment refuses to write less than a cache line.
        if self.interpreted or not hasattr(plgpu, "store"):
            ref[...] = sums
        else:
            plgpu.store(ref, sums, optimized=False)

    def broadcast(self, array: Array, axes: Axes, to: Axes = EVERY_AXIS) -> Array:
        if axes == to:
            return array
        return self._place(lax.broadcast_in_dim(array, self.shape(to), [to.index(a) for a in axes]), to)

    def position(self, axis: int, axes: Axes = WEIGHT_AXES) -> Array:
        return self._place(lax.broadcasted_iota(jnp.uint32, self.shape(axes), axes.index(axis)), axes)

    def zeros(self) -> Array:
        return self._place(jnp.zeros(self.shape(EVERY_AXIS), jnp.float32), EVERY_AXIS)

    def _long(self, axes: Axes) -> Axes:
        return tuple(axis for axis, size in zip(axes, self.shape(axes), strict=True) if size > 1)

    def _squeeze(self, window: Any) -> Any:
        # jax 0.10.2 cannot reshape or load some references that have an axis of length 1.
        return self.window(window, *(0 if size == 1 else slice(None) for size in window.shape))

    def _layout(self, axes: Axes, for_x: bool = False) -> Any:
        whole = _tiled_layout(self.tiling, for_x)
        absent = tuple(axis for axis in EVERY_AXIS if axis not in axes)
        return whole.reduce(absent) if absent else whole

    def _place(self, array: Array, axes: Axes) -> Array:
        return array if self.interpreted else plgpu.layout_cast(array, self._layout(axes))

    def _load(self, window: Any, layout: Any) -> Array:
        window = self._squeeze(window)
        if self.interpreted:
            return window
        index = [()] if "idx" in inspect.signature(plgpu.load).parameters else []
        return plgpu.load(window, *index, layout=layout, optimized=False)


def _tiled_layout(tiling: Tiling, for_x: bool) -> Any:
    """Threads run over rows first, then lanes, blocks and units, which is the order in memory.

    For x the last axis is four values in separate registers, the same in the threads of all rows.
    """
    threads = (1, tiling.units, tiling.blocks, tiling.lanes, tiling.rows // ROWS_PER_THREAD)
    in_warp = [min(count, max(_WARP // math.prod(threads[i + 1 :]), 1)) for i, count in enumerate(threads)]
    last, vector = (1, 1) if for_x else (tiling.rows, ROWS_PER_THREAD)
    tiles = plgpu.Tiling(((*threads[:-1], last), (*in_warp[:-1], last), (vector,)))
    # Tiled, the array has an axis for each of: warps (-11 to -7), a warp's threads (-6 to -2), the vector.
    warp_axes = [*_copies(THREADS // max(math.prod(threads), _WARP)), -10, -9, -8]
    row_threads = plgpu.Replicated(threads[-1]) if for_x else -2
    thread_axes = [*_copies(_WARP // math.prod(in_warp)), -5, -4, -3, row_threads]
    layout = mgpu.TiledLayout(tiles, tuple(warp_axes), tuple(thread_axes), -1, _check_canonical=False)
    layout = layout.canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def _copies(count: int) -> list[Any]:
    return [plgpu.Replicated(count)] if count > 1 else []
