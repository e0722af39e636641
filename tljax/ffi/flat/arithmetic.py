"""Flat functions of two operands: arithmetic and comparisons."""

from tljax.ffi import table
from tljax.ffi.arguments import Scalar, scalar_for
from tljax.ffi.failure import fallible
from tljax.ffi.handle import Handle, apply


@fallible
def tl_cuda_add(a: Handle | None, b: Handle | None) -> Handle:
    """`a + b`, broadcast."""
    return apply(table.ADD, (a, b))


@fallible
def tl_cuda_sub(a: Handle | None, b: Handle | None) -> Handle:
    """`a - b`, broadcast."""
    return apply(table.SUB, (a, b))


@fallible
def tl_cuda_mul(a: Handle | None, b: Handle | None) -> Handle:
    """`a · b`, broadcast."""
    return apply(table.MUL, (a, b))


@fallible
def tl_cuda_div(a: Handle | None, b: Handle | None) -> Handle:
    """`a / b`, broadcast."""
    return apply(table.DIV, (a, b))


@fallible
def tl_cuda_pow(a: Handle | None, b: Handle | None) -> Handle:
    """`a^b`, broadcast."""
    return apply(table.POW, (a, b))


@fallible
def tl_cuda_rem(a: Handle | None, b: Handle | None) -> Handle:
    """C's fmod, broadcast: the result has the sign of `a`."""
    return apply(table.REM, (a, b))


@fallible
def tl_cuda_matmul(a: Handle | None, b: Handle | None) -> Handle:
    """`a @ b`, with leading axes broadcast."""
    return apply(table.MATMUL, (a, b))


@fallible
def tl_cuda_add_scalar(t: Handle | None, s: Scalar) -> Handle:
    """`t + s`."""
    return apply(table.ADD, (t, scalar_for(t, s)))


@fallible
def tl_cuda_sub_scalar(t: Handle | None, s: Scalar) -> Handle:
    """`t - s`."""
    return apply(table.SUB, (t, scalar_for(t, s)))


@fallible
def tl_cuda_mul_scalar(t: Handle | None, s: Scalar) -> Handle:
    """`t · s`."""
    return apply(table.MUL, (t, scalar_for(t, s)))


@fallible
def tl_cuda_div_scalar(t: Handle | None, s: Scalar) -> Handle:
    """`t / s`."""
    return apply(table.DIV, (t, scalar_for(t, s)))


@fallible
def tl_cuda_pow_scalar(t: Handle | None, s: Scalar) -> Handle:
    """`t^s`."""
    return apply(table.POW, (t, scalar_for(t, s)))


@fallible
def tl_cuda_scale(t: Handle | None, s: Scalar) -> Handle:
    """The same as `tl_cuda_mul_scalar`."""
    return apply(table.MUL, (t, scalar_for(t, s)))


@fallible
def tl_cuda_clamp(t: Handle | None, min: Scalar, max: Scalar) -> Handle:
    """`t` held within `[min, max]`."""
    return apply(table.CLAMP, (t, scalar_for(t, min), scalar_for(t, max)))


@fallible
def tl_cuda_eq(a: Handle | None, b: Handle | None) -> Handle:
    """f32 1 where a and b differ by less than 1e-6, and 0 elsewhere."""
    return apply(table.EQ, (a, b))


@fallible
def tl_cuda_neq(a: Handle | None, b: Handle | None) -> Handle:
    """f32 1 where `tl_cuda_eq` gives 0, and 0 elsewhere."""
    return apply(table.NEQ, (a, b))


@fallible
def tl_cuda_lt(a: Handle | None, b: Handle | None) -> Handle:
    """f32 1 where a < b, and 0 elsewhere."""
    return apply(table.LT, (a, b))


@fallible
def tl_cuda_le(a: Handle | None, b: Handle | None) -> Handle:
    """f32 1 where a <= b, and 0 elsewhere."""
    return apply(table.LE, (a, b))


@fallible
def tl_cuda_gt(a: Handle | None, b: Handle | None) -> Handle:
    """f32 1 where a > b, and 0 elsewhere."""
    return apply(table.GT, (a, b))


@fallible
def tl_cuda_ge(a: Handle | None, b: Handle | None) -> Handle:
    """f32 1 where a >= b, and 0 elsewhere."""
    return apply(table.GE, (a, b))
