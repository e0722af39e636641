"""The SIMD kernel for CPUs: calls into the compiled library."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from tljax.native.library import MISSING, available, describe
from tljax.ops.half import rounded
from tljax.ops.precision import Precision
from tljax.quant.qtensor import Spec

__all__ = ["MISSING", "available", "backward", "describe", "experts_backward", "experts_forward", "forward"]


def forward(x: Array, weights: Sequence[Array], specs: Sequence[Spec], precision: Precision) -> list[Array]:
    """x [m, k] @ w.T for each weight, as one call."""
    results = [jax.ShapeDtypeStruct((len(x), spec.n), x.dtype) for spec in specs]
    x, types = rounded(x, precision.half), np.array([spec.format.ggml_id for spec in specs], np.int32)
    return list(jax.ffi.ffi_call("tljax_qmatmul", results)(x, *weights, types=types, int8=precision.int8))


def backward(g: Array, tiles: Array, spec: Spec, precision: Precision) -> Array:
    """g [m, n] @ w."""
    result = jax.ShapeDtypeStruct((len(g), spec.k), g.dtype)
    call = jax.ffi.ffi_call("tljax_qmatmul_backward", result)
    return call(
        rounded(g, precision.half),
        tiles,
        type=np.int32(spec.format.ggml_id),
        rounded=precision.int16_gradient,
    )


def experts_forward(
    x: Array, chosen: Array, stacks: Sequence[Array], specs: Sequence[Spec], precision: Precision
) -> list[Array]:
    """x [m, k] and chosen [m, used] give [m · used, n] for each stack."""
    results = [jax.ShapeDtypeStruct((chosen.size, spec.n), x.dtype) for spec in specs]
    x, types = rounded(x, precision.half), np.array([spec.format.ggml_id for spec in specs], np.int32)
    return list(
        jax.ffi.ffi_call("tljax_experts", results)(x, chosen, *stacks, types=types, int8=precision.int8)
    )


def experts_backward(g: Array, chosen: Array, stack: Array, spec: Spec, precision: Precision) -> Array:
    """g [choices, n] and chosen [choices] give [choices, k]."""
    call = jax.ffi.ffi_call("tljax_experts_backward", jax.ShapeDtypeStruct((len(g), spec.k), g.dtype))
    return call(
        rounded(g, precision.half),
        chosen,
        stack,
        type=np.int32(spec.format.ggml_id),
        rounded=precision.int16_gradient,
    )
