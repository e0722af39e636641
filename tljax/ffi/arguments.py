"""The flat functions' C-like arguments, checked and converted."""

import operator
from numbers import Real
from typing import Any

import jax
import numpy as np

from tljax.ffi import values
from tljax.ffi.cell import cell_of
from tljax.ffi.handle import Constant, Handle, operand_for
from tljax.ffi.state import thread

Scalar = float | jax.Array | Handle


def optional(handle: Handle | None) -> Handle | Constant:
    return Constant(None) if handle is None else handle


def integers(*numbers: int) -> tuple[int, ...]:
    return tuple(map(operator.index, numbers))


def scalar_for(handle: Handle | None, number: Any) -> Handle | Constant:
    """A number as an operand, so that a new value does not recompile. `handle` is what it will meet."""
    if type(number) is float:
        return Constant(values.scalar(number))
    operand = operand_for(handle, number)
    if operand is None or (operand.value if isinstance(operand, Constant) else cell_of(operand).value).shape:
        raise TypeError(f"expected one number, got {type(number).__name__}")
    return operand


def fixed(number: Any, name: str) -> float:
    """A number that its op needs while compiling."""
    if thread.scope is not None:
        number = thread.scope.pin(number)
    if isinstance(number, jax.core.Tracer | Handle):
        raise TypeError(
            f"{name} is fixed when compiling, so it must be a Python number and not a computed one"
        )
    if not isinstance(number, Real | np.ndarray | jax.Array):
        raise TypeError(f"{name} must be a number, got {type(number).__name__}")
    return float(number)


def prefix(data: Any, count: int, dtype: np.dtype, name: str) -> Any:
    """The first `count` elements behind a pointer. Untyped bytes are read as `dtype`."""
    if data is None:
        raise ValueError(f"{name} is None")
    if isinstance(data, bytes | bytearray) or (isinstance(data, memoryview) and data.format == "B"):
        data = np.frombuffer(data, dtype, count=memoryview(data).nbytes // dtype.itemsize)
    array = values.numbers(data)
    if not 0 <= count <= array.size:
        raise ValueError(f"{name} holds {array.size} elements, but {count} were asked for")
    if isinstance(array, jax.Array) and array.dtype.itemsize == 8 and not values.is_traced(array):
        array = np.asarray(array)
    return array if array.size == count else array.reshape(-1)[:count]


def sizes(pointer: Any, count: int, name: str = "shape") -> tuple[int, ...]:
    """The first `count` integers behind a pointer."""
    if isinstance(pointer, list | tuple) and len(pointer) == count:
        return integers(*pointer)
    return integers(*prefix(pointer, operator.index(count), values.I64, name).reshape(-1).tolist())
