"""Flat functions that change a handle for every holder. One that fails changes nothing."""

import operator
from collections.abc import Sequence

import jax
import numpy as np

from tljax.ffi import table
from tljax.ffi.arguments import Scalar, scalar_for
from tljax.ffi.cell import cell_of
from tljax.ffi.failure import fallible
from tljax.ffi.handle import Constant, Handle, compute
from tljax.ffi.op import Op


@fallible
def tl_cuda_add_assign(a: Handle | None, b: Handle | None) -> None:
    """Set `a` to `a + b`, erasing its grad state."""
    _assign(table.ADD, a, b)


@fallible
def tl_cuda_sub_assign(a: Handle | None, b: Handle | None) -> None:
    """Set `a` to `a - b`, erasing its grad state."""
    _assign(table.SUB, a, b)


@fallible
def tl_cuda_mul_assign(a: Handle | None, b: Handle | None) -> None:
    """Set `a` to `a · b`, erasing its grad state."""
    _assign(table.MUL, a, b)


@fallible
def tl_cuda_div_assign(a: Handle | None, b: Handle | None) -> None:
    """Set `a` to `a / b`, erasing its grad state."""
    _assign(table.DIV, a, b)


@fallible
def tl_cuda_mod_assign(a: Handle | None, b: Handle | None) -> None:
    """Set `a` to `fmod(a, b)`, erasing its grad state."""
    _assign(table.REM, a, b)


@fallible
def tl_cuda_add_assign_scalar_f32(t: Handle | None, s: Scalar) -> None:
    """Set `t` to `t + s`, erasing its grad state."""
    _assign(table.ADD, t, scalar_for(t, s))


@fallible
def tl_cuda_sub_assign_scalar_f32(t: Handle | None, s: Scalar) -> None:
    """Set `t` to `t - s`, erasing its grad state."""
    _assign(table.SUB, t, scalar_for(t, s))


@fallible
def tl_cuda_mul_assign_scalar_f32(t: Handle | None, s: Scalar) -> None:
    """Set `t` to `t · s`, erasing its grad state."""
    _assign(table.MUL, t, scalar_for(t, s))


@fallible
def tl_cuda_div_assign_scalar_f32(t: Handle | None, s: Scalar) -> None:
    """Set `t` to `t / s`, erasing its grad state."""
    _assign(table.DIV, t, scalar_for(t, s))


@fallible
def tl_cuda_mod_assign_scalar_f32(t: Handle | None, s: Scalar) -> None:
    """Set `t` to `fmod(t, s)`, erasing its grad state."""
    _assign(table.REM, t, scalar_for(t, s))


@fallible
def tl_cuda_replace_data(a: Handle | None, b: Handle | None) -> None:
    """Give `a` the values, shape and type of `b`, erasing its grad state."""
    cell_of(a).assign(cell_of(b).value)


@fallible
def tl_cuda_apply_rope(
    q: Handle | None, k: Handle | None, cos: Handle | None, sin: Handle | None, pos: int | jax.Array
) -> None:
    """Rotate `q` and `k` in place, token j by row `pos + j` of the tables, erasing their grad state.

    Under `ffi.jit`, a `pos` passed as an array does not recompile. Off the tables it then gives NaN.
    """
    traced = isinstance(pos, jax.core.Tracer)
    position = pos if traced else _checked_position((q, k), cos, operator.index(pos))
    turned = [compute(table.ROPE, (each, cos, sin, Constant(position))) for each in (q, k)]
    for each, value in zip((q, k), turned, strict=True):
        cell_of(each).assign(value)


def _assign(op: Op, target: Handle | None, operand: Handle | Constant | None) -> None:
    cell_of(target).assign(compute(op, (target, operand)))


def _checked_position(inputs: Sequence[Handle | None], cos: Handle | None, pos: int) -> np.int32:
    """The position as an operand, so that a decoding loop compiles once. The op cannot check that."""
    table_shape = cell_of(cos).value.shape
    for shape in (cell_of(each).value.shape for each in inputs):
        if len(shape) > 1 and len(table_shape) > 1 and not 0 <= pos <= table_shape[-2] - shape[-3:][0]:
            raise ValueError(f"shape {shape} from position {pos} does not fit in tables {table_shape}")
    return np.int32(pos)
