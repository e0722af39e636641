"""A linear map of the model: a packed or dense matrix, with its adapters and bias."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from tljax import ops
from tljax.llm.model.low_rank import LowRank
from tljax.llm.model.recomputation import kept
from tljax.quant import QTensor
from tljax.quant.dense import take_rows
from tljax.quant.matmul import qmatmul_each

# The updates of all adapters, by the stem of their weight.
Updates = Mapping[str, tuple[LowRank, ...]]


class Mode(NamedTuple):
    activations: str
    kernel: str


def project(
    mode: Mode,
    weights: Mapping[str, Any],
    updates: Updates,
    x: Array,
    stems: Sequence[str],
    experts: Array | None = None,
) -> list[Array]:
    """x [..., k] through each named map. With `experts` [..., used], each gives [..., used, n]."""
    matrices = {stem: weights[f"{stem}.weight"] for stem in stems}
    packed = {stem: w for stem, w in matrices.items() if isinstance(w, QTensor)}
    products = qmatmul_each(x, list(packed.values()), *mode, experts=experts) if packed else []
    results = dict(zip(packed, products, strict=True))
    for stem, w in matrices.items():
        if stem not in packed:
            results[stem] = ops.matmul(x, w.T) if experts is None else _chosen(x, w, experts)
        for update in updates.get(stem, ()):
            y = results[stem]
            results[stem] = (
                update._added_to(y, x) if experts is None else y + _chosen_update(x, update, experts)
            )
        if stem in packed:  # With its updates, which then need not be computed again either.
            results[stem] = kept(results[stem])
        if (bias := weights.get(f"{stem}.bias")) is not None:
            results[stem] = ops.add(results[stem], bias)
        if (scales := weights.get(f"{stem}.scale")) is not None and experts is not None:
            results[stem] *= ops.embedding(scales[:, None], experts)
    return [results[stem] for stem in stems]


def look_up(table: Any, ids: Array, updates: Sequence[LowRank] = ()) -> Array:
    """Rows of an embedding. An id outside it gives zeros."""
    x = take_rows(table, ids) if isinstance(table, QTensor) else ops.embedding(table, ids).astype(jnp.float32)
    for update in updates:
        x += ops.matmul(ops.embedding(update.a.T, ids) * update.scale, update.b.T)
    return x


def _one_hot(experts: Array, count: int) -> Array:
    return (experts[..., None] == jnp.arange(count).reshape((1,) * experts.ndim + (count,))).astype(
        jnp.float32
    )


def _chosen(x: Array, stack: Array, experts: Array) -> Array:
    """A dense stack multiplies by every expert, since gathering would copy a matrix for each token."""
    return _one_hot(experts, len(stack)) @ jnp.einsum("...k,enk->...en", x, stack)


def _chosen_update(x: Array, update: LowRank, experts: Array) -> Array:
    narrow = _chosen(x, update.a, experts) * update.scale
    spread = _one_hot(experts, len(update.a))[..., None] * narrow[..., None, :]
    return jnp.einsum("...er,enr->...n", spread, update.b)
