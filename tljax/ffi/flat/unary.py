"""Flat elementwise functions of one tensor."""

from tljax.ffi import table
from tljax.ffi.failure import fallible
from tljax.ffi.handle import Handle, apply


@fallible
def tl_cuda_neg(t: Handle | None) -> Handle:
    """`-t`."""
    return apply(table.NEG, (t,))


@fallible
def tl_cuda_abs(t: Handle | None) -> Handle:
    """`|t|`."""
    return apply(table.ABS, (t,))


@fallible
def tl_cuda_relu(t: Handle | None) -> Handle:
    """`max(t, 0)`."""
    return apply(table.RELU, (t,))


@fallible
def tl_cuda_sigmoid(t: Handle | None) -> Handle:
    """`1 / (1 + e^-t)`."""
    return apply(table.SIGMOID, (t,))


@fallible
def tl_cuda_tanh(t: Handle | None) -> Handle:
    """`tanh t`."""
    return apply(table.TANH, (t,))


@fallible
def tl_cuda_gelu(t: Handle | None) -> Handle:
    """GELU in its tanh form, with TL's gradient, which is off the true derivative by up to 0.065.

    It is `tljax.gelu(t, exact_grad=False)`, so that a ported TL program trains as it does in TL.
    """
    return apply(table.GELU, (t,))


@fallible
def tl_cuda_silu(t: Handle | None) -> Handle:
    """`t · sigmoid(t)`."""
    return apply(table.SILU, (t,))


@fallible
def tl_cuda_exp(t: Handle | None) -> Handle:
    """`e^t`."""
    return apply(table.EXP, (t,))


@fallible
def tl_cuda_log(t: Handle | None) -> Handle:
    """`ln t`."""
    return apply(table.LOG, (t,))


@fallible
def tl_cuda_sin(t: Handle | None) -> Handle:
    """`sin t`."""
    return apply(table.SIN, (t,))


@fallible
def tl_cuda_cos(t: Handle | None) -> Handle:
    """`cos t`."""
    return apply(table.COS, (t,))


@fallible
def tl_cuda_tan(t: Handle | None) -> Handle:
    """`tan t`."""
    return apply(table.TAN, (t,))


@fallible
def tl_cuda_sqrt(t: Handle | None) -> Handle:
    """`√t`."""
    return apply(table.SQRT, (t,))
