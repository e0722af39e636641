"""Handle, and the application of ops to handles."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from tljax.ffi import indexing, table, values
from tljax.ffi.cell import Cell, cell_of
from tljax.ffi.failure import HandleError
from tljax.ffi.op import Op
from tljax.ffi.state import count, thread
from tljax.ffi.tape import Leaf, Node, Origin
from tljax.ffi.values import F32, I64, U8, Value

_TYPE_NAMES = {F32: "f32", I64: "i64", U8: "u8"}
# These work on a traced handle too.
_READ_NO_VALUES = (np.shape, np.result_type, np.iscomplexobj, np.isrealobj)


class Constant:
    """An operand that is no handle."""

    __slots__ = ("value",)
    origin = None

    def __init__(self, value: Any) -> None:
        self.value = value


def _binary(op: Op, reflected: bool = False) -> Callable[["Handle", Any], "Handle"]:
    def operator(self: "Handle", other: Any) -> "Handle":
        if (operand := operand_for(self, other)) is None:
            return NotImplemented
        return apply(op, (operand, self) if reflected else (self, operand))

    return operator


def _in_place(op: Op) -> Callable[["Handle", Any], "Handle"]:
    def operator(self: "Handle", other: Any) -> "Handle":
        if (operand := operand_for(self, other)) is None:
            return NotImplemented
        cell = cell_of(self)
        origin: Origin
        if isinstance(cell.origin, Leaf):
            value, origin = compute(op, (self, operand)), cell.origin
        else:
            value, origin = _record(op, (self, operand), ())
        if value.shape != cell.value.shape:
            raise ValueError(f"an in-place operator cannot change shape {cell.value.shape} to {value.shape}")
        cell.assign(value, origin)
        cell.zero_grad()
        return self

    return operator


class Handle:
    """A mutable tensor of f32, i64 or u8, made from a nested sequence, an array or another handle.

    Operators go on the tape like the flat functions, but raise where those return None. An in-place
    operator on a leaf clears its gradient and leaves it a leaf. `==` compares identity. NumPy's
    functions read a handle's values and return NumPy's results, which are not on the tape.

    >>> from tljax import ffi
    >>> w = ffi.Handle([1.0, 2.0], requires_grad=True)
    >>> (w * w).backward()
    >>> w -= 0.25 * w.grad
    >>> w
    Handle([0.5, 1. ], shape=(2,), f32, leaf)
    """

    __slots__ = ("__weakref__", "_cell")
    _cell: Cell
    # Makes NumPy leave `array * handle` to the handle, which keeps it on the tape.
    __array_priority__ = 1000

    def __init__(self, data: Any, requires_grad: bool = False) -> None:
        if data is None or isinstance(data, Handle):
            value = cell_of(data).value
            value = values.as_f32(value) if requires_grad else value
        else:
            value = values.from_data(data, F32 if requires_grad else None)
        self._cell = wrap(value, Leaf() if requires_grad else None)._cell

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return cell_of(self).value.shape

    @property
    def dtype(self) -> np.dtype:
        """float32, int64 or uint8."""
        return cell_of(self).value.dtype

    @property
    def requires_grad(self) -> bool:
        """Whether it is a leaf, or was computed from one on the tape."""
        return cell_of(self).origin is not None

    @property
    def grad(self) -> "Handle | None":
        """A new handle with a leaf's gradient, or None where there is none."""
        grad = cell_of(self).grad
        return None if grad is None else wrap(grad)

    def backward(self) -> None:
        """As `tl_cuda_backward`, but a failure raises."""
        cell_of(self).backward()

    def detach(self) -> "Handle":
        """As `tl_cuda_detach`: a new leaf, if this handle requires a gradient."""
        return wrap(*cell_of(self).detached())

    def zero_grad(self) -> None:
        """Clear a leaf's gradient."""
        cell_of(self).zero_grad()

    def numpy(self) -> np.ndarray:
        """A copy of the values."""
        return np.array(self)

    def jax(self) -> Array:
        """The values as a JAX array, with no copy unless they are i64."""
        return values.to_jax(cell_of(self).value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(values.to_numpy(cell_of(self).value), dtype, copy=copy)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Give NumPy's functions the values. Otherwise `np.sum` would call the handle's own `sum`."""
        if function not in _READ_NO_VALUES:
            args, kwargs = jax.tree.map(_for_numpy, (args, kwargs))
        return function.__wrapped__(*args, **kwargs)

    def item(self) -> float | int:
        """The one element, as a Python number."""
        if math.prod(self.shape) != 1:
            raise ValueError(f"only a handle of one element is a number, got shape {self.shape}")
        return np.asarray(self).item()

    def sum(self, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> "Handle":
        """Along axes, or of all the elements, which has shape (1,)."""
        return apply(table.SUM, (self,), _hashable(axis), keepdims)

    def mean(self, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> "Handle":
        """As `sum`, over the number of elements."""
        return apply(table.MEAN, (self,), _hashable(axis), keepdims)

    @property
    def T(self) -> "Handle":
        """With the axes reversed."""
        return apply(table.REVERSE_AXES, (self,))

    def __getitem__(self, index: Any) -> "Handle":
        """A copy, by NumPy's rules. One element has shape (1,)."""
        parts = [_index_part(part) for part in (index if isinstance(index, tuple) else (index,))]
        form, arrays = indexing.split(parts, self.shape)
        return apply(indexing.INDEX, (self, *map(Constant, arrays)), form)

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        try:
            cell = cell_of(self)
        except HandleError:
            return "Handle(freed)" if self._cell.scope is None else "Handle(traced)"
        value = cell.value
        text = "traced"
        if not values.is_traced(value):
            text = np.array2string(values.to_numpy(value), separator=", ", prefix="Handle(")
        if isinstance(cell.origin, Leaf):
            state = "leaf" if cell.grad is None else "leaf with grad"
        else:
            state = "no grad" if cell.origin is None else "requires grad"
        return f"Handle({text}, shape={value.shape}, {_TYPE_NAMES[value.dtype]}, {state})"

    def __neg__(self) -> "Handle":
        return apply(table.NEG, (self,))

    def __abs__(self) -> "Handle":
        return apply(table.ABS, (self,))

    __add__, __radd__, __iadd__ = _binary(table.ADD), _binary(table.ADD, True), _in_place(table.ADD)
    __sub__, __rsub__, __isub__ = _binary(table.SUB), _binary(table.SUB, True), _in_place(table.SUB)
    __mul__, __rmul__, __imul__ = _binary(table.MUL), _binary(table.MUL, True), _in_place(table.MUL)
    __mod__, __rmod__, __imod__ = _binary(table.REM), _binary(table.REM, True), _in_place(table.REM)
    __pow__, __rpow__, __ipow__ = _binary(table.POW), _binary(table.POW, True), _in_place(table.POW)
    __truediv__, __rtruediv__ = _binary(table.DIV), _binary(table.DIV, True)
    __matmul__, __rmatmul__ = _binary(table.MATMUL), _binary(table.MATMUL, True)
    __itruediv__, __imatmul__ = _in_place(table.DIV), _in_place(table.MATMUL)


Operands = Sequence[Handle | Constant | None]


def _for_numpy(argument: Any) -> Any:
    if not isinstance(argument, Handle):
        return argument
    array = np.asarray(argument)
    array.flags.writeable = False  # A write, as by `np.copyto`, would not reach the handle.
    return array


def _hashable(axis: Any) -> Any:
    return tuple(axis) if isinstance(axis, list) else axis


def _index_part(part: Any) -> Any:
    if part is None or part is Ellipsis or isinstance(part, slice):
        return part
    value = cell_of(part).value if isinstance(part, Handle) else part
    return value if values.is_traced(value) else np.asarray(part)


def operand_for(handle: Handle | None, other: Any) -> Handle | Constant | None:
    """`other` as an operand beside `handle`, or None if it is no number, array or handle."""
    if isinstance(other, Handle):
        return other
    if isinstance(other, float) or (
        isinstance(other, int) and (handle is None or cell_of(handle).value.dtype == F32)
    ):
        return Constant(values.scalar(float(other)))
    if isinstance(other, int | np.generic | np.ndarray | Array | list | tuple):
        return Constant(values.from_data(other))
    return None


def around(cell: Cell) -> Handle:
    handle = Handle.__new__(Handle)
    handle._cell = cell
    return handle


def wrap(value: Value, origin: Origin = None) -> Handle:
    """A new handle with one reference. Those made while tracing hold no memory, and are not counted."""
    scope = thread.scope
    if scope is None:
        count("make")
    return around(Cell(value, origin, scope))


def apply(op: Op, operands: Operands, *settings: Any) -> Handle:
    """The op's result as a new handle, on the tape if an operand is."""
    return wrap(*_record(op, operands, settings))


def compute(op: Op, operands: Operands, *settings: Any) -> Value:
    """The op's result, off the tape."""
    return op.forward(
        settings, *[(each if type(each) is Constant else cell_of(each)).value for each in operands]
    )


def _record(op: Op, operands: Operands, settings: tuple[Any, ...]) -> tuple[Value, Origin]:
    arrays, parents = [], []
    for operand in operands:
        source = operand if type(operand) is Constant else cell_of(operand)
        arrays.append(source.value)
        parents.append(source.origin)
    value = op.forward(settings, *arrays)
    if not thread.tracking:
        return values.without_gradient(value), None
    return value, Node(op, settings, arrays, parents) if op.tracked and any(parents) else None
