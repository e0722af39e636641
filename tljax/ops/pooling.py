"""Two-dimensional pooling, done along the width and then along the height."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from tljax.ops._arrays import Pair, along, as_array, as_float, cast_like, check_pair, is_float, widen
from tljax.ops._op import op
from tljax.ops._rule import Gradients, apply_rule
from tljax.ops._sharding import sharded, spec_of
from tljax.ops.shapes import unslice


@dataclass(frozen=True)
class _Sweep:
    """A window that slides along one axis."""

    axis: int
    size: int
    window: int
    stride: int
    padding: int

    @property
    def steps(self) -> int:
        return (self.size + 2 * self.padding - self.window) // self.stride + 1

    def gather(self, x: Array, fill: float) -> list[Array]:
        """For each offset in the window, the element that every step sees there."""
        edges = [(self.padding, self.padding, 0) if i == self.axis else (0, 0, 0) for i in range(x.ndim)]
        x = lax.pad(x, np.array(fill, x.dtype), edges)
        span = (self.steps - 1) * self.stride + 1
        return [lax.slice_in_dim(x, i, i + span, self.stride, self.axis) for i in range(self.window)]

    def scatter(self, parts: list[Array]) -> Array:
        """The transpose of `gather`."""
        spread = [
            unslice(p, self.axis, i - self.padding, self.stride, self.size) for i, p in enumerate(parts)
        ]
        return _total(spread)


def _total(parts: list[Array]) -> Array:
    return sum(parts[1:], parts[0])


def _sweeps(shape: tuple[int, ...], kernel_size: Pair, stride: Pair | None, padding: Pair) -> list[_Sweep]:
    if len(shape) != 4 or 0 in shape[2:]:
        raise ValueError(f"expected [N, C, H, W] with H and W above 0, got shape {shape}")
    windows, pads = check_pair(kernel_size, "kernel_size", 1), check_pair(padding, "padding", 0)
    strides = windows if stride is None else check_pair(stride, "stride", 1)
    sweeps = [_Sweep(2 + i, shape[2 + i], windows[i], strides[i], pads[i]) for i in (1, 0)]
    if any(2 * sweep.padding > sweep.window for sweep in sweeps):
        raise ValueError(f"padding may be at most half of kernel_size {kernel_size}, got {padding}")
    if any(sweep.steps < 1 for sweep in sweeps):
        raise ValueError(f"kernel_size {kernel_size} exceeds shape {shape} padded by {padding}")
    return sweeps


def _first_maximum(x: Array, sweep: _Sweep) -> tuple[Array, Array]:
    """The maximum of each window, and its offset in the window."""
    lowest = -np.inf if is_float(x) else False if x.dtype == bool else jnp.iinfo(x.dtype).min
    best, *others = sweep.gather(x, lowest)
    # Starting at the first real element keeps the padding from winning a tie at -inf.
    first = np.maximum(sweep.padding - sweep.stride * np.arange(sweep.steps), 0)
    winner = along(jnp.asarray(first, np.min_scalar_type(sweep.window)), sweep.axis, x.ndim)
    for offset, candidate in enumerate(others, 1):
        wins = (candidate > best) | jnp.isnan(candidate)
        best, winner = jnp.where(wins, candidate, best), jnp.where(wins, offset, winner)
    return best, winner


@op("kernel_size", "stride", "padding")
@sharded(lambda x: spec_of(x))
def max_pool2d(x: ArrayLike, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> Array:
    """The maximum of each window of `[N, C, H, W]`. Its gradient goes to the first maximum, row by row.

    The stride defaults to the kernel size, and the output size rounds down. Padding never wins, and
    NaN always does. Each setting is an integer or a (height, width) pair.
    """
    x = as_array(x)
    sweeps = _sweeps(x.shape, kernel_size, stride, padding)

    def forward(x: Array) -> tuple[Array, list[Array]]:
        winners = []
        for sweep in sweeps:
            x, winner = _first_maximum(x, sweep)
            winners.append(winner)
        return x, winners

    def backward(winners: list[Array], g: Array) -> Gradients:
        g = widen(g)
        for sweep, winner in zip(sweeps[::-1], winners[::-1], strict=True):
            g = sweep.scatter([jnp.where(winner == offset, g, 0) for offset in range(sweep.window)])
        return [g]

    return apply_rule(forward, backward, x)


@op("kernel_size", "stride", "padding")
@sharded(lambda x: spec_of(x))
def avg_pool2d(x: ArrayLike, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> Array:
    """The mean of each window of `[N, C, H, W]`. Each of its elements gets the gradient `g / (h · w)`.

    The stride defaults to the kernel size, and the output size rounds down. Padding counts as zeros
    in the mean. Each setting is an integer or a (height, width) pair.
    """
    x = as_float(x)
    sweeps = _sweeps(x.shape, kernel_size, stride, padding)
    area = sweeps[0].window * sweeps[1].window

    def forward(x: Array) -> tuple[Array, None]:
        total = widen(x)
        for sweep in sweeps:
            total = _total(sweep.gather(total, 0))
        return cast_like(total / area, x), None

    def backward(_: None, g: Array) -> Gradients:
        g = widen(g) / area
        for sweep in sweeps[::-1]:
            g = sweep.scatter([g] * sweep.window)
        return [g]

    return apply_rule(forward, backward, x)
