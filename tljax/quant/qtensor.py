"""QTensor: a packed weight matrix that is a pytree."""

import functools
import math
import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tljax.quant import layout, memory
from tljax.quant.formats import Format, lookup

# Repacking goes by pieces of about this size, so that its temporaries stay in cache.
_PIECE_BYTES = 1 << 18


@dataclass(frozen=True)
class Spec:
    """What is known of a packed matrix while tracing."""

    format: Format
    n: int
    k: int

    @property
    def tiles_shape(self) -> tuple[int, int, int]:
        return layout.tile_count(self.n), layout.row_words(self.format, self.k), layout.TILE_ROWS

    def decode_rows(self, words: jax.Array) -> jax.Array:
        """Rows of words [n, words] as float32 [n, k]."""
        return self.format.decode(layout.to_blocks(words, self.format, self.k)).reshape(len(words), self.k)


class Split(NamedTuple):
    """The axes of a mesh over which a model has divided a weight's experts, rows and columns."""

    experts: tuple[str, ...] = ()
    rows: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    spare_tiles: int = 0  # of zeros, after the matrix's own, so that the rows divide


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class QTensor:
    """A matrix [n, k] in one of ggml's block formats. Make one with `quantize` or `from_bytes`.

    QTensors of one type and shape stack leaf by leaf for `scan` and `vmap`. Under `shard_map`, sharding
    the leaf's first axis shards n.

    >>> tl.quantize(np.ones((32, 256)), "Q4_K")
    QTensor(Q4_K[32, 256], 4.61 kB, 4.50 bits a weight)
    """

    data: jax.Array
    whole: Spec = field(metadata={"static": True})
    split: Split = field(default=Split(), metadata={"static": True})

    def __post_init__(self) -> None:
        # Importing flax is slow, so that is left to the programs that use it.
        if "flax.serialization" in sys.modules:
            _register_with_flax()

    @classmethod
    def from_bytes(cls, raw: Any, type: str, shape: Sequence[int]) -> "QTensor":
        """Repack ggml's bytes for a matrix (n, k) or a stack (count, n, k), from a buffer or uint8 array."""
        spec, stack = make_spec(type, shape), tuple(shape[:-2])
        rows = _byte_rows(raw, spec, stack)
        if isinstance(rows, jax.core.Tracer):
            to_tiles = functools.partial(layout.to_tiles, format=spec.format)
            return cls((jax.vmap(to_tiles) if stack else to_tiles)(rows), spec)
        (tiles,) = memory.reserve([(*stack, *spec.tiles_shape)])
        repack_into(tiles, np.asarray(rows), spec)
        committed = isinstance(raw, jax.Array) and raw.committed and len(raw.devices()) == 1
        with jax.ensure_compile_time_eval():
            return cls(jax.device_put(tiles, raw.device if committed else None), spec)

    @classmethod
    def abstract(cls, type: str, shape: Sequence[int]) -> "QTensor":
        """A QTensor with no data, for `jax.eval_shape` and ahead-of-time lowering."""
        spec = make_spec(type, shape)
        data: Any = jax.ShapeDtypeStruct((*shape[:-2], *spec.tiles_shape), np.uint32)
        return cls(data, spec)

    def to_bytes(self) -> np.ndarray:
        """ggml's bytes, exactly, as uint8 [..., n, row_bytes]."""
        spec, stack = self.spec, self.shape[:-2]
        tiles = np.asarray(self.data).reshape(math.prod(self.data.shape[:-2]), *self.data.shape[-2:])
        blocks = layout.to_blocks(layout.to_rows(tiles), spec.format, spec.k)
        rows = blocks.reshape(*stack, self.data.shape[-3] * layout.TILE_ROWS, spec.format.row_bytes(spec.k))
        return np.require(rows[..., : spec.n, :], requirements=["C", "W"])

    def to(self, device: Any) -> "QTensor":
        """The same weight on a device or sharding."""
        return jax.device_put(self, device)

    @property
    def type(self) -> str:
        """The name of the format, such as "Q4_K"."""
        return self.whole.format.name

    @property
    def shape(self) -> tuple[int, ...]:
        """The dense shape: (n, k), after any axes of a stack."""
        return (*self.data.shape[:-3], self.spec.n, self.spec.k)

    @property
    def nbytes(self) -> int:
        """The size in memory, padding included."""
        return 4 * math.prod(self.data.shape)

    @property
    def tiles(self) -> jax.Array:
        """The leaf without any spare tiles. Outside a model, a weight that it has split is gathered."""
        if self.split == Split():
            return self.data
        tiles, mesh = self.data, jax.typeof(self.data).sharding.mesh
        if mesh.explicit_axes:
            tiles = jax.sharding.reshard(tiles, jax.NamedSharding(mesh, jax.P()))
        return tiles[..., : self.whole.tiles_shape[0], :, :]

    @property
    def spec(self) -> Spec:
        """The kernels' description of this matrix, or of this shard of it, checked against the leaf."""
        whole, shape = self.whole, self.data.shape
        if self.data.dtype != np.uint32 or len(shape) < 3 or shape[-2:] != whole.tiles_shape[1:]:
            raise ValueError(
                f"the leaf of a {self.type} QTensor of shape {(whole.n, whole.k)} must be "
                f"uint32{list(whole.tiles_shape)}, got {self.data.dtype}{list(shape)}; "
                "leave QTensors out when mapping over parameters"
            )
        if shape[-3] == whole.tiles_shape[0] + self.split.spare_tiles:
            return whole
        if whole.n % layout.TILE_ROWS:
            raise ValueError(f"a QTensor splits along n only if n is a multiple of 16, got n = {whole.n}")
        return replace(whole, n=shape[-3] * layout.TILE_ROWS)

    def _take_rows(self, indices: jax.Array) -> jax.Array:
        """How `embedding` reads a packed table, since the ops do not import this package."""
        spec, flat = self.spec, indices.reshape(-1).astype(jnp.int32)
        words = self.tiles.at[flat // layout.TILE_ROWS, :, flat % layout.TILE_ROWS].get(mode="clip")
        rows = jnp.where(((flat >= 0) & (flat < spec.n))[:, None], spec.decode_rows(words), 0)
        return rows.reshape(*indices.shape, spec.k)

    def __repr__(self) -> str:
        try:
            shape, size = self.shape, self.nbytes
        except (AttributeError, ValueError):  # Tree maps put anything in the leaf.
            return f"QTensor({self.type}, data={self.data!r})"
        amount = f"{size / 1e6:.2f} MB" if size >= 1e6 else f"{size / 1e3:.2f} kB"
        bits = 8 * self.whole.format.block_bytes / self.whole.format.block_size
        return f"QTensor({self.type}{list(shape)}, {amount}, {bits:.2f} bits a weight)"


def make_spec(type: str, shape: Sequence[int]) -> Spec:
    format = lookup(type)
    if len(shape) not in (2, 3) or min(shape) < 0:
        raise ValueError(f"a QTensor's shape is (n, k) or (count, n, k), got {tuple(shape)}")
    *_, n, k = map(operator.index, shape)
    format.row_bytes(k)
    return Spec(format, n, k)


def repack_into(tiles: np.ndarray, raw: np.ndarray, spec: Spec) -> None:
    """Fill `tiles` from ggml's bytes."""
    rows = _byte_rows(raw, spec, tiles.shape[:-3])
    if tiles.ndim > 3:
        for room, matrix in zip(tiles, rows, strict=True):
            repack_into(room, matrix, spec)
        return
    step = max(1, _PIECE_BYTES // max(1, layout.TILE_ROWS * rows.shape[1]))
    for start in range(0, len(tiles), step):
        piece = rows[start * layout.TILE_ROWS : (start + step) * layout.TILE_ROWS]
        tiles[start : start + step] = layout.to_tiles(piece, spec.format)


def _byte_rows(raw: Any, spec: Spec, stack: tuple[int, ...]) -> Any:
    if isinstance(raw, bytes | bytearray | memoryview):
        raw = np.frombuffer(raw, np.uint8)
    if getattr(raw, "dtype", None) != np.uint8:
        got = getattr(raw, "dtype", type(raw).__name__)
        raise TypeError(f"QTensor.from_bytes takes bytes or a uint8 array, got {got}")
    shape = (*stack, spec.n, spec.format.row_bytes(spec.k))
    if raw.size != math.prod(shape):
        raise ValueError(
            f"a {spec.format.name} matrix of shape {(*stack, spec.n, spec.k)} takes {math.prod(shape)} "
            f"bytes, got {raw.size}"
        )
    return raw.reshape(shape)


@functools.cache
def _register_with_flax() -> None:
    from flax import serialization

    serialization.register_serialization_state(QTensor, _to_flax, _from_flax, override=True)


def _to_flax(q: QTensor) -> dict[str, Any]:
    """ggml's own bytes, which outlast any change to the layout in memory."""
    return {"type": q.type, "shape": np.array(q.shape), "bytes": q.to_bytes()}


def _from_flax(target: QTensor, state: dict[str, Any]) -> QTensor:
    type, shape = state["type"], tuple(np.asarray(state["shape"]).tolist())
    if (type, shape) != (target.type, target.shape):
        raise ValueError(
            f"the stored QTensor is {type}{list(shape)}, but the target is {target.type}{list(target.shape)}"
        )
    raw = np.asarray(state["bytes"])
    data = [QTensor.from_bytes(raw[index], type, shape[-3:]).data for index in np.ndindex(shape[:-3])]
    return QTensor(
        jnp.stack(data).reshape(*shape[:-3], *data[0].shape) if shape[:-3] else data[0], target.spec
    )
