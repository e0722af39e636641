"""Matrix products."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from tljax.ops._arrays import as_array, with_rank
from tljax.ops._op import op
from tljax.ops._rule import Gradients, apply_rule
from tljax.ops._sharding import Spec, merged, sharded, spec_of


def _check_shapes(left: tuple[int, ...], right: tuple[int, ...]) -> None:
    if not left or not right or left[-1] != right[-2:][0]:
        raise ValueError(f"expected [..., m, k] and [..., k, n] with one k, got {left} and {right}")
    batches = zip(reversed(left[:-2]), reversed(right[:-2]), strict=False)
    if any(ours != theirs and 1 not in (ours, theirs) for ours, theirs in batches):
        raise ValueError(f"the leading axes of {left} and {right} do not broadcast")


def _product_summed_to(left: Array, right: Array, shape: tuple[int, ...]) -> Array:
    """`left @ right`, with the batch axes that `shape` broadcasts along summed inside the product."""
    *batch, rows, inner, columns = range(left.ndim + 1)
    kept = [axis for axis in batch if shape[axis] != 1]
    product = jnp.einsum(left, [*batch, rows, inner], right, [*batch, inner, columns], [*kept, rows, columns])
    return product.reshape(shape)


def _result_spec(a: Array, b: Array) -> Spec:
    left, right = spec_of(a), spec_of(b)
    columns = right[-1:] if b.ndim > 1 else ()
    return *merged(left[:-2], right[:-2]), *left[-2:-1], *columns


@op()
@sharded(_result_spec)
def matmul(a: ArrayLike, b: ArrayLike) -> Array:
    """`a @ b`, with gradients `g @ bᵀ` and `aᵀ @ g`, each summed over the axes that it was broadcast along.

    As in `jnp.matmul`, leading axes broadcast and a vector counts as a row on the left or a column on
    the right. An inner size of 0 gives zeros.
    """
    a, b = as_array(a), as_array(b)
    _check_shapes(a.shape, b.shape)
    a_shape, b_shape = a.shape, b.shape

    def forward(a: Array, b: Array) -> tuple[Array, tuple[Array, Array]]:
        if a.ndim > 1 and b.ndim > 1:
            return with_rank(a, b.ndim) @ with_rank(b, a.ndim), (a, b)
        return jnp.tensordot(a, b, (a.ndim - 1, max(b.ndim - 2, 0))), (a, b)

    def backward(saved: tuple[Array, Array], g: Array) -> Gradients:
        a, b = saved
        if b.ndim == 1:
            b, g = b[:, None], g[..., None]
        if a.ndim == 1:
            a, g = a[None], g[..., None, :]
        a, b = with_rank(a, g.ndim), with_rank(b, g.ndim)
        a_gradient = _product_summed_to(g, b.mT, a.shape)
        b_gradient = _product_summed_to(a.mT, g, b.shape)
        return a_gradient.reshape(a_shape), b_gradient.reshape(b_shape)

    return apply_rule(forward, backward, a, b)
