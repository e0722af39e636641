"""The search for scales, shared by every block format.

Weights are held as [position in group, group], and sums over a group are written out term by term, so that
XLA makes each one a single loop that vectorises across groups.
"""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tljax.quant.quantizer.schemes import Scheme

_TILE = 2048
_F16_STEP = 2.0**-24


class _Line(NamedTuple):
    """Maps levels to weights, for each group."""

    scale: Array
    offset: Array


def _total(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def _ratio(a: Array | float, b: Array) -> Array:
    return jnp.where(jnp.abs(b) > 1e-30, a / b, 0.0)


def _round_to_f16(v: Array) -> Array:
    # XLA may drop a cast to float16 and back, and reduce_precision alone has no subnormals.
    subnormal = jnp.round(v / _F16_STEP) * _F16_STEP
    return jnp.where(jnp.abs(v) < 2.0**-14, subnormal, lax.reduce_precision(v, 5, 10))


def _nearest(t: Array, levels: range | tuple[int, ...], values: Iterable[int]) -> Array:
    if isinstance(levels, range):
        return jnp.round(jnp.clip(t, levels[0], levels[-1])) + (next(iter(values)) - levels[0])
    first, *rest = values
    result = jnp.full_like(t, first)
    for (below, above), value in zip(itertools.pairwise(levels), rest, strict=True):
        result = jnp.where(t > (below + above) / 2, value, result)
    return result


def _position(x: Array, line: _Line) -> Array:
    return (x - line.offset) * _ratio(1.0, line.scale)


def _best(x: Array, lines: _Line, scheme: Scheme) -> Array:
    inverse = _ratio(1.0, lines.scale)
    t = (x[:, None] - lines.offset[None]) * inverse[None]
    miss = x[:, None] - lines.offset[None] - _nearest(t, scheme.levels, scheme.levels) * lines.scale[None]
    return jnp.argmin(jnp.sum(miss * miss, 0), 0)


def _pick(options: Array, index: Array) -> Array:
    return jnp.take_along_axis(options, index[None], 0)[0]


def _refit(x: Array, line: _Line, scheme: Scheme) -> _Line:
    q = _nearest(_position(x, _Line(line.scale[None], line.offset[None])), scheme.levels, scheme.levels)
    if not scheme.has_offset:
        return _Line(_ratio((q * x).sum(0), (q * q).sum(0)), line.offset)
    centred = q - q.mean(0, keepdims=True)
    scale = _ratio((centred * x).sum(0), (centred * centred).sum(0))
    offset = x.mean(0) - scale * q.mean(0)
    if scheme.multipliers:
        return _Line(jnp.where(offset > 0, line.scale, scale), jnp.where(offset > 0, line.offset, offset))
    return _Line(scale, offset)


def _candidates(x: Array, scheme: Scheme) -> _Line:
    low, high = x.min(0, keepdims=True), x.max(0, keepdims=True)
    over = np.linspace(*scheme.reach, scheme.tries, dtype=np.float32)
    if scheme.has_offset:
        low = jnp.minimum(low, 0) if scheme.multipliers else low
        below, above = (v.reshape(-1, 1) for v in np.meshgrid(over, over))
        scale = (high - low) / (scheme.levels[-1] + below + above)
        offset = low + below * scale
        return _Line(scale, jnp.minimum(offset, 0) if scheme.multipliers else offset)
    ends = scheme.levels[0] - over
    if not isinstance(scheme.levels, range):
        ends = np.concatenate([ends, scheme.levels[-1] + over])
    scale = jnp.where(high > -low, high, low) / ends[:, None]
    return _Line(scale, jnp.zeros_like(scale))


def _unit(values: Array, multipliers: range, groups: int) -> Array:
    values = values.reshape(-1, groups)
    low, high = values.min(1), values.max(1)
    unit = jnp.where(high > -low, high, low) / (multipliers[0] or multipliers[-1])
    return _round_to_f16(jnp.sign(unit) * jnp.maximum(jnp.abs(unit), _F16_STEP))


def _search_tile(weights: Array, scheme: Scheme, groups: int) -> tuple[Array, ...]:
    x = weights.reshape(-1, scheme.group_size).T
    lines = _candidates(x, scheme)
    best = _best(x, lines, scheme)
    line = _refit(x, _Line(_pick(lines.scale, best), _pick(lines.offset, best)), scheme)
    if scheme.multipliers:
        m = scheme.multipliers
        d, dmin = _unit(line.scale, m, groups), _unit(-line.offset, m, groups)
        d_each, dmin_each = jnp.repeat(d, groups)[None], jnp.repeat(dmin, groups)[None]
        steps = np.array(list(itertools.product((0, -1, 1), (0, -1, 1) if scheme.has_offset else (0,))))
        scales = jnp.clip(jnp.round(_ratio(line.scale[None], d_each)) + steps[:, :1], m[0], m[-1])
        mins = jnp.clip(jnp.round(_ratio(-line.offset[None], dmin_each)) + steps[:, 1:], m[0], m[-1])
        best = _best(x, _Line(scales * d_each, -mins * dmin_each), scheme)
        scales, mins = _pick(scales, best), _pick(mins, best)
        line = _Line(scales[None] * d_each, -mins[None] * dmin_each)
    else:
        d, dmin = _round_to_f16(line.scale), _round_to_f16(-line.offset)
        scales = mins = jnp.ones_like(d)
        line = _Line(d[None], -dmin[None])
    codes = _nearest(_position(x, line), scheme.levels, range(len(scheme.levels))).astype(jnp.uint8)
    halves = d.astype(jnp.float16), dmin.astype(jnp.float16)
    return codes.T, *halves, scales.astype(jnp.int8), mins.astype(jnp.int8)


@functools.partial(jax.jit, static_argnums=1)
def search(blocks: Array, scheme: Scheme) -> list[Array]:
    """The fields of `packing.Blocks` for float32 weights with one row a block."""
    groups = blocks.shape[1] // scheme.group_size
    fields = jax.vmap(lambda tile: _search_tile(tile, scheme, groups))(blocks.reshape(-1, _TILE))
    return [field.reshape(len(blocks), -1) for field in fields]
