"""qmatmul: the fused product with a packed weight."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from tljax.ops._arrays import as_indices
from tljax.ops._op import saturated
from tljax.ops._rule import match_varying
from tljax.ops.precision import Precision, precision_of
from tljax.quant import kernels
from tljax.quant.primitive import pull_back, qmatmul_p
from tljax.quant.qtensor import QTensor, Spec


def qmatmul(
    x: ArrayLike,
    q: QTensor,
    activations: str = "f32",
    kernel: str | None = None,
    *,
    experts: ArrayLike | None = None,
) -> Array:
    """`x[..., k] @ w.T` for a packed weight w [n, k], of which no dense copy is kept.

    The gradient is `g @ w`; the weight has none. The result has x's dtype, and sums are taken in float32.

    `activations="bf16"` and `"f16"` multiply in that type, in both passes, which is fastest on a GPU or
    a TPU. For float16 each row is scaled first, so x and the gradient may have any size that float32 holds.

    `activations="int8"` rounds x block by block, as ggml does, which is faster on a CPU and within about
    1% of the exact product. Gradients pass straight through the rounding. `"integer"` is the same
    product, and on x86 its gradient is computed in 16-bit integers too, within about 0.1%.

    `kernel="xla"` forces the portable kernel. The default is $TLJAX_KERNEL, or the device's fastest.

    With `experts` [..., used], q is a stack [count, n, k] and the result is [..., used, n]: each row of x
    times each of its chosen matrices. No other matrix is read. An index outside the stack gives zeros.

    >>> q = tl.quantize(np.eye(32), "F16")
    >>> tl.qmatmul(jnp.arange(32.0), q)[:4]
    Array([0., 1., 2., 3.], dtype=float32)
    """
    return qmatmul_each(x, (q,), activations, kernel, experts=experts)[0]


def qmatmul_each(
    x: ArrayLike,
    weights: Sequence[QTensor],
    activations: str = "f32",
    kernel: str | None = None,
    *,
    experts: ArrayLike | None = None,
) -> list[Array]:
    """`qmatmul` of one x with several weights, sharing one kernel call."""
    precision = precision_of(activations)
    for q in weights:
        if not isinstance(q, QTensor):
            raise TypeError(f"qmatmul takes a QTensor as its weight, got {type(q).__name__}; see tl.quantize")
    return _checked(x, tuple(weights), saturated(experts), precision, kernels.resolve(kernel))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _checked(
    x: Array, weights: tuple[QTensor, ...], chosen: Array | None, precision: Precision, kernel: str
) -> list[Array]:
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"qmatmul takes an array of floats as x, got {x.dtype}")
    for q in weights:
        if chosen is None and len(q.shape) != 2:
            raise ValueError(
                f"qmatmul takes one matrix, got a stack of shape {q.shape}; "
                "use vmap or scan, or give experts="
            )
        if chosen is not None and (len(q.shape) != 3 or q.shape[0] != weights[0].shape[0]):
            raise ValueError(f"qmatmul: experts= chooses from a stack [count, n, k], got the shape {q.shape}")
        if x.shape[-1:] != q.shape[-1:]:
            raise ValueError(
                f"qmatmul: x of shape {x.shape} does not fit a weight of shape (n, k) = {q.shape}; "
                f"its last axis must be k = {q.shape[-1]}"
            )
    wide = x if x.dtype == jnp.float64 else x.astype(jnp.float32)
    if (sharding := jax.typeof(wide).sharding).spec[-1] is not None:  # The kernels need whole rows.
        wide = jax.sharding.reshard(wide, sharding.update(spec=jax.P(*sharding.spec[:-1], None)))
    choices = () if chosen is None else (_checked_choices(chosen, x),)
    operands = match_varying(wide, *choices, *(q.tiles for q in weights))
    results = _product(tuple(q.spec for q in weights), precision, kernel, *operands)
    return [result.astype(x.dtype) for result in results]


def _checked_choices(chosen: Array, x: Array) -> Array:
    chosen = as_indices(chosen, "qmatmul: experts")
    if chosen.ndim != x.ndim or chosen.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"qmatmul: experts must be [..., used] for x [..., k], got {chosen.shape} and {x.shape}"
        )
    return chosen


def _apply(
    specs: tuple[Spec, ...], precision: Precision, kernel: str, x: Array, *others: Array
) -> list[Array]:
    """`others` are the weights' leaves, after any choice of experts."""
    return qmatmul_p.bind(x, *others, specs=specs, transposed=False, precision=precision, kernel=kernel)


def _forward(
    specs: tuple[Spec, ...], precision: Precision, kernel: str, x: Array, *others: Array
) -> tuple[Any, Any]:
    return _apply(specs, precision, kernel, x, *others), others


def _backward(
    specs: tuple[Spec, ...], precision: Precision, kernel: str, others: Any, cotangents: Any
) -> Any:
    return pull_back(cotangents, others, specs, precision, kernel), *[None] * len(others)


_product = jax.custom_vjp(_apply, nondiff_argnums=(0, 1, 2))
_product.defvjp(_forward, _backward)
