"""How packed weights are divided over a mesh, and how a device computes with its own part of one.

`fsdp` splits a matrix's rows, and gathers them for each use. `tensor` splits its rows, its columns or a
stack's experts, and moves only activations. Everything else is copied to each device.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

from tljax.llm.model.adapter import LowRank
from tljax.llm.model.mesh import FSDP, TENSOR, all_shares, own_share, size_of
from tljax.ops._ordering import after
from tljax.quant import QTensor
from tljax.quant.dense import dequantize, take_rows
from tljax.quant.layout import TILE_ROWS
from tljax.quant.qtensor import Spec, Split

# They read the heads or hidden units that `tensor` shares out, so as in Megatron-LM they split by columns.
_READ_SHARES = ("attn_output.weight", "ffn_down.weight", "ffn_down_shexp.weight")


def planned(name: str, q: QTensor, mesh: Mesh) -> QTensor:
    """The matrix as it lies on `mesh`, with no data: its leaf has only a shape and a sharding."""
    spec, stack, tensor = q.spec, q.shape[:-2], size_of(mesh, TENSOR)
    tiles, words, lanes = spec.tiles_shape
    whole_words = spec.format.block_size * 4 // math.gcd(spec.format.block_bytes, 4)
    experts = tensor > 1 and bool(stack) and stack[0] % tensor == 0
    columns = tensor > 1 and name.endswith(_READ_SHARES) and spec.k % (tensor * whole_words) == 0
    rows: tuple[str, ...] = ()
    parts = 1
    for axis in (FSDP,) if experts or columns else (TENSOR, FSDP):
        # With fewer tiles than devices, a copy is cheaper than the padding.
        if 1 < (size := size_of(mesh, axis)) <= tiles // parts:
            rows, parts = (*rows, axis), parts * size
    split = Split((TENSOR,) * experts, rows, (TENSOR,) * columns, spare_tiles=-tiles % parts)
    shape, sharding = (*stack, tiles + split.spare_tiles, words, lanes), _spec(split, bool(stack))
    data: Any = jax.ShapeDtypeStruct(shape, jnp.uint32, sharding=NamedSharding(mesh, sharding))
    return QTensor(data, spec, split)


def placed(name: str, weight: Any, mesh: Mesh) -> Any:
    """Any weight, or its description by `jax.ShapeDtypeStruct`, on `mesh`."""
    if not isinstance(weight, QTensor):
        return copied(weight, mesh)
    plan = planned(name, weight, mesh)
    if isinstance(weight.data, jax.ShapeDtypeStruct):
        return plan
    tiles, spare = weight.data, plan.split.spare_tiles
    if spare != weight.split.spare_tiles:
        tiles = _padded(weight, spare)
    return replace(plan, data=_put(tiles, plan.data.sharding))


@functools.partial(jax.jit, static_argnums=1)
def _padded(q: QTensor, spare: int) -> Array:
    return jnp.pad(q.tiles, [(0, 0)] * (q.data.ndim - 3) + [(0, spare), (0, 0), (0, 0)])


def copied(values: Any, mesh: Mesh) -> Any:
    return jax.tree.map(lambda x: _put(x, NamedSharding(mesh, jax.P())), values)


def _put(x: Any, sharding: Any) -> Any:
    if isinstance(x, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
    if sharding.is_fully_addressable or isinstance(x, jax.core.Tracer) or not _is_local(x):
        return jax.device_put(x, sharding)
    # Every process has the same values. `device_put` would send them all round, to compare them.
    return jax.make_array_from_callback(x.shape, sharding, jax.device_get(x).__getitem__)


def _is_local(x: Any) -> bool:
    return getattr(x, "is_fully_addressable", True)


def specs_of(values: Any) -> Any:
    """A `PartitionSpec` for each leaf of a pytree that holds weights."""

    def spec(value: Any) -> Any:
        if not isinstance(value, QTensor):
            return jax.P()
        if value.split == Split() and any(jax.typeof(value.data).sharding.spec):
            raise ValueError(
                "the model's weights were split by hand, and would all be gathered again: "
                "use llm.load(source, mesh=mesh) or model.with_mesh(mesh)"
            )
        return jax.tree.map(lambda data: _spec(value.split, data.ndim > 3), value)

    return jax.tree.map(spec, values, is_leaf=lambda value: isinstance(value, QTensor))


def _spec(split: Split, stacked: bool) -> jax.P:
    return jax.P(*[split.experts or None] * stacked, split.rows or None, split.columns or None)


# The rest runs inside `locally`, where a QTensor's leaf is this device's part.


def gathered(weights: Any, x: Array) -> Any:
    """The weights in a pytree, with the rows that `fsdp` split. They are fetched only once x exists."""

    def gather(q: Any) -> Any:
        if not isinstance(q, QTensor) or FSDP not in q.split.rows:
            return q
        data = lax.all_gather(after(q.data, x), FSDP, axis=q.data.ndim - 3, tiled=True)
        return replace(q, data=data, split=q.split._replace(rows=q.split.rows[:-1]))

    return jax.tree.map(gather, weights, is_leaf=lambda value: isinstance(value, QTensor))


def dense(w: Any) -> Array:
    """All of a small matrix or stack as floats, once `fsdp`'s rows are `gathered`. It needs no mesh."""
    if not isinstance(w, QTensor):
        return w
    data = w.data
    for axis, split in ((0, w.split.experts), (-3, w.split.rows), (-2, w.split.columns)):
        data = all_shares(data, axis) if split else data
    return dequantize(replace(w, data=data))


def shared_rows(table: QTensor, ids: Array) -> Array:
    """`take_rows` with no weight gathered: each device gives the rows that it has, and zeros for others."""
    axes, held = table.split.rows, _own_rows(table)
    if not axes:
        return take_rows(table, ids)
    ids = jnp.where(ids < table.whole.n, ids, -1)
    ids = lax.all_gather(ids, FSDP) if FSDP in axes else ids
    rows = take_rows(held, jnp.where(ids < 0, -1, ids - lax.axis_index(axes) * held.spec.n))
    rows = lax.psum_scatter(rows, FSDP) if FSDP in axes else rows
    return lax.psum(rows, TENSOR) if TENSOR in axes else rows


def _own_rows(q: QTensor) -> QTensor:
    return QTensor(q.data, replace(q.whole, n=q.data.shape[-3] * TILE_ROWS))


@dataclass(frozen=True)
class Share:
    """A product with a matrix of which this device has what `tensor` gave it. This one has all of it."""

    weight: Any
    n: int
    k: int

    @staticmethod
    def of(w: Any) -> "Share":
        if not isinstance(w, QTensor):
            return Share(w, *w.shape[-2:])
        whole: Spec = w.whole
        if w.split.rows:
            return _Rows(_own_rows(w), whole.n, whole.k)
        if w.split.columns:
            own = replace(whole, k=whole.k // lax.axis_size(TENSOR))
            return _Columns(QTensor(w.tiles, own), whole.n, whole.k)
        return (_Experts if w.split.experts else Share)(QTensor(w.tiles, whole), whole.n, whole.k)

    def inputs(self, x: Array) -> Array:
        """From x, or from this device's share of its features."""
        return x if x.shape[-1] == self.k else all_shares(x, -1)

    def choices(self, experts: Any) -> Any:
        return experts

    def update(self, update: LowRank) -> LowRank:
        return update

    def result(self, y: Array, shared_out: bool) -> Array:
        """The whole product, or this device's share of its features."""
        return own_share(y, -1) if shared_out else y


class _Rows(Share):
    def update(self, update: LowRank) -> LowRank:
        spare = self.weight.spec.n * lax.axis_size(TENSOR) - self.n
        b = jnp.pad(update.b, [(0, 0)] * (update.b.ndim - 2) + [(0, spare), (0, 0)])
        return replace(update, b=own_share(b, -2))

    def result(self, y: Array, shared_out: bool) -> Array:
        if shared_out and y.shape[-1] * lax.axis_size(TENSOR) == self.n:
            return y
        return super().result(all_shares(y, -1)[..., : self.n], shared_out)


class _Columns(Share):
    def inputs(self, x: Array) -> Array:
        return own_share(x, -1) if x.shape[-1] == self.k else x

    def update(self, update: LowRank) -> LowRank:
        return replace(update, a=own_share(update.a, -1))

    def result(self, y: Array, shared_out: bool) -> Array:
        return super().result(lax.psum(y, TENSOR), shared_out)


class _Experts(Share):
    def choices(self, experts: Any) -> Any:
        """Another device's expert falls outside the stack, and so gives zeros."""
        return experts - lax.axis_index(TENSOR) * self.weight.shape[0]

    def update(self, update: LowRank) -> LowRank:
        return jax.tree.map(lambda factor: own_share(factor, 0), update)

    def result(self, y: Array, shared_out: bool) -> Array:
        return super().result(lax.psum(y, TENSOR), shared_out)
