"""The library's handlers as JAX calls. Operands are float32, with any leading axes."""

from collections.abc import Sequence

import jax
from jax import Array


def like(*arrays: Array) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]


def lazy_zeros(types: Sequence[jax.ShapeDtypeStruct]) -> list[Array]:
    """Arrays of zeros that take memory only as they are written."""
    return list(jax.ffi.ffi_call("tljax_lazy_zeros", types)())


def delta_rule(q: Array, k: Array, v: Array, log_decay: Array, beta: Array, state: Array) -> Sequence[Array]:
    call = jax.ffi.ffi_call("tljax_delta_rule", like(v, state), input_output_aliases={5: 1})
    return call(q, k, v, log_decay, beta, state)


def selective_scan(
    x: Array, dt: Array, log_decay: Array, b: Array, c: Array, state: Array
) -> Sequence[Array]:
    call = jax.ffi.ffi_call("tljax_selective_scan", like(x, state), input_output_aliases={5: 1})
    return call(x, dt, log_decay, b, c, state)


def causal_conv1d(x: Array, weight: Array, history: Array) -> Sequence[Array]:
    return jax.ffi.ffi_call("tljax_causal_conv1d", like(x))(x, weight, history)


def unit_rows(x: Array, eps: Array, **settings: bool) -> Sequence[Array]:
    return jax.ffi.ffi_call("tljax_unit_rows", like(x))(x, eps, **settings)


def row_dots(a: Array, b: Array, like_result: Array) -> Sequence[Array]:
    return jax.ffi.ffi_call("tljax_row_dots", like(like_result))(a, b)


def add_low_rank(y: Array, narrow: Array, wide: Array) -> Sequence[Array]:
    return jax.ffi.ffi_call("tljax_add_low_rank", like(y), input_output_aliases={0: 0})(y, narrow, wide)
