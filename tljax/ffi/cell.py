"""The state behind a handle, and the scopes that give traced code a private copy of it."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable
from operator import attrgetter
from typing import Any, Protocol

import numpy as np
from jax.core import eval_context

from tljax.ffi import tape
from tljax.ffi.failure import HandleError, NullHandle
from tljax.ffi.state import count, thread
from tljax.ffi.tape import Boundary, Leaf, Origin
from tljax.ffi.values import F32, is_traced, without_gradient
from tljax.quant import QTensor

Signature = tuple[tuple[int, ...], np.dtype]

_refs_lock = threading.Lock()


class Cell:
    """A value, where it came from on the tape, and a reference count. `scope` is the trace that owns it."""

    __slots__ = ("origin", "refs", "repacked", "scope", "signature", "value")

    def __init__(self, value: Any, origin: Origin, scope: "Scope | None") -> None:
        self.value, self.origin, self.scope = value, origin, scope
        self.refs = 1
        # Both are derived from the value when first needed.
        self.signature: Signature | None = None
        self.repacked: QTensor | None = None

    @property
    def grad(self) -> Any:
        return self.origin.grad if isinstance(self.origin, Leaf) else None

    def assign(self, value: Any, origin: Origin = None) -> None:
        self.value, self.origin = value, origin
        self.signature = self.repacked = None

    def enable_grad(self) -> None:
        if self.value.dtype != F32:
            raise TypeError(f"only f32 tensors have gradients, got {self.value.dtype}; see tl_cuda_to_f32")
        if self.origin is None:
            self.origin = Leaf()

    def zero_grad(self) -> None:
        if isinstance(self.origin, Leaf):
            self.origin.grad = None

    def detached(self) -> tuple[Any, Origin]:
        return without_gradient(self.value), self.origin and Leaf()

    def backward(self) -> None:
        if self.origin is None:
            _warn_untracked()
        else:
            tape.backward(self.origin, self.value)

    def acquire(self) -> None:
        with _refs_lock:
            self.refs += 1
        if self.scope is None:
            count("acquire")

    def release(self) -> None:
        with _refs_lock:
            if not self.refs:
                raise HandleError("double free: this handle has already been freed")
            self.refs -= 1
        if self.scope is None:
            count("release")
            if not self.refs:
                self.assign(None)

    def packed(self, type: str, shape: tuple[int, int]) -> QTensor:
        """The value, which is ggml's bytes, as a weight. It is repacked once, and again after a mutation."""
        weight = self.repacked
        if weight is None or (weight.type, weight.shape) != (type, shape):
            weight = self.scope.packed(self, type, shape) if self.scope else None
            if weight is None:
                # Bytes that are known are repacked now, even if the caller is being traced.
                with contextlib.nullcontext() if is_traced(self.value) else eval_context():
                    weight = QTensor.from_bytes(self.value, type, shape)
            self.repacked = weight
        return weight


class Holder(Protocol):
    """What a scope knows of a handle."""

    _cell: Cell


class Shadow:
    """The stand-in for a cell from outside a scope, and the state in which it started."""

    def __init__(self, outer: Cell, scope: "Scope") -> None:
        self.outer = outer
        self.value = scope.read(outer, attrgetter("value"))
        self.grad = None if outer.grad is None else scope.read(outer, attrgetter("grad"))
        self.origin = Leaf(self.grad) if isinstance(outer.origin, Leaf) else outer.origin and Boundary()
        self.cell = Cell(self.value, self.origin, scope)
        self.cell.refs = outer.refs

    @property
    def changed(self) -> bool:
        cell = self.cell
        same = cell.value is self.value and cell.origin is self.origin and cell.grad is self.grad
        return not same or cell.refs != self.outer.refs


class Scope:
    """One trace of handle code. Handles from outside it are shadowed on first use, so it cannot harm them."""

    def __init__(self) -> None:
        self.parent = thread.scope
        self.shadows: dict[Cell, Shadow] = {}
        self.draws = 0

    def read(self, outer: Cell, reader: Callable[[Cell], Any]) -> Any:
        """Bring `reader(outer)` into the scope."""
        return reader(outer)

    def pin(self, number: Any) -> Any:
        """The Python value of a traced number, if the scope knows it and can specialize to it."""
        return number if self.parent is None else self.parent.pin(number)

    def first_key(self) -> Any:
        raise NotImplementedError

    def next_key(self) -> Any:
        key = self.first_key() + np.array([0, self.draws], np.uint32)
        self.draws += 1
        return key

    def shadow(self, handle: Holder) -> Cell:
        outer = _within(handle, self.parent)
        if not outer.refs:
            return outer
        if outer not in self.shadows:
            self.shadows[outer] = Shadow(outer, self)
        return self.shadows[outer].cell

    def packed(self, cell: Cell, type: str, shape: tuple[int, int]) -> QTensor | None:
        """The repacked weight from outside the scope, if that is where the cell's bytes come from."""
        for shadow in self.shadows.values():
            if shadow.value is cell.value:
                return self.read(shadow.outer, lambda outer: outer.packed(type, shape))
        return None


def cell_of(handle: Any, misuse: str = "use after free") -> Cell:
    """The state of a live handle, as this thread's current scope sees it."""
    try:
        cell = handle._cell
    except AttributeError:
        if handle is None:
            raise NullHandle from None
        raise TypeError(f"expected a handle, got {type(handle).__name__}; see ffi.make_tensor") from None
    if cell.scope is not thread.scope:
        cell = _within(handle, thread.scope)
    if not cell.refs:
        raise HandleError(f"{misuse}: this handle has already been freed")
    return cell


def _within(handle: Holder, scope: Scope | None) -> Cell:
    if handle._cell.scope is scope:
        return handle._cell
    if scope is None:
        raise HandleError(
            "this handle was made inside ffi.jit or ffi.functional and has no value outside; "
            "return it, or copy it into an existing handle with tl_cuda_replace_data"
        )
    return scope.shadow(handle)


@functools.cache
def _warn_untracked() -> None:
    warnings.warn(
        "backward did nothing, because the tensor depends on no leaf. The flat in-place functions erase "
        "requires_grad, so call tl_cuda_enable_grad again after an update. This is said only once.",
        RuntimeWarning,
        stacklevel=3,
    )
