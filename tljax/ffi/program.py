"""One trace of a step under ffi.jit: when it applies, and how a call of it is replayed on real handles."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tljax.ffi import values
from tljax.ffi.cell import Cell, cell_of
from tljax.ffi.effects import Effect
from tljax.ffi.guards import Guards
from tljax.ffi.handle import Handle, wrap
from tljax.ffi.staging import Staging
from tljax.ffi.state import setting, thread
from tljax.ffi.tape import Leaf

_ARRAYS = (jax.Array, np.ndarray, np.floating)

# Makes one leaf of the step's result from the call's handles and the program's remaining outputs.
Result = Callable[[list[Any], Any], Any]


def describe(sources: list[Any], slots: dict[Cell, int]) -> list[Any]:
    """What a program depends on in each source. `slots` numbers the cells, to tell which are the same one."""
    described: list[Any] = []
    for source in sources:
        if type(source) is Cell:
            if source.signature is None:
                source.signature = (source.value.shape, source.value.dtype)
            origin = source.origin
            has_grad = type(origin) is Leaf and origin.grad is not None
            slot = slots.setdefault(source, len(slots))
            described.append((slot, source.signature, type(origin), has_grad))
        elif isinstance(source, float):
            described.append(float)
        elif isinstance(source, _ARRAYS):
            described.append((source.shape, source.dtype))
        else:
            described.append((type(source), source))
    return described


class Program:
    """A compiled step.

    In a call, `handles` lists the leaves of the arguments and then the captured handles. `sources` is the
    same list with a cell in place of each handle.
    """

    def __init__(
        self, step: Callable[..., Any], structure: Any, handles: list[Any], sources: list[Any], slots: Any
    ) -> None:
        """Trace `step`, and extend `handles` and `sources` by what it captures."""
        scope, count = Staging(handles), len(handles)
        self._effects: list[tuple[int, Effect]] = []
        self._results: list[Result] = []
        self._result_structure: Any = None

        def body() -> list[Any]:
            with setting(scope=scope):
                return self._outputs(scope, _call_with_stand_ins(step, structure, scope))

        self._compiled = scope.compile(body, getattr(step, "__name__", "step"))
        self._feeds, self._pinned, self._draws = scope.feeds, scope.pinned, scope.draws
        captured = scope.handles[count:]
        self._guards = Guards([step, *handles], captured, scope)
        self._captured = [weakref.ref(handle) for handle in captured]
        handles += captured
        sources += map(cell_of, captured)
        self._captured_signature = describe(sources[count:], dict(slots))
        if self._guards.escaped:
            warnings.warn(
                "a step under ffi.jit stored a handle that has no value outside, so each call traces anew; "
                "return the handle, or copy it into an existing one with tl_cuda_replace_data",
                RuntimeWarning,
                stacklevel=3,
            )

    def is_current(self) -> bool:
        """Whether the step would still reach the handles that it captured."""
        return not self._guards.escaped and self._guards.hold() and all(each() for each in self._captured)

    def bind(self, handles: list[Any], sources: list[Any], slots: dict[Cell, int]) -> bool:
        """Whether the program fits a call with its signature. If so, extend the lists by what it captures."""
        if self._pinned and any(sources[slot] != number for slot, number in self._pinned.items()):
            return False
        if not self._captured:
            return not self._guards.escaped
        captured = [each() for each in self._captured]
        if not self.is_current():
            return False
        cells = list(map(cell_of, captured))
        if describe(cells, dict(slots)) != self._captured_signature:
            return False
        handles += captured
        sources += cells
        return True

    def run(self, handles: list[Any], sources: list[Any]) -> Any:
        if self._draws:
            sources.append(thread.stream.take(self._draws))
        outputs = iter(self._compiled(*[read(sources[slot]) for slot, read in self._feeds]))
        for slot, effect in self._effects:
            effect.replay(sources[slot], outputs)
        return self._result_structure.unflatten([result(handles, outputs) for result in self._results])

    def _outputs(self, scope: Staging, returned: Any) -> list[Any]:
        """Note what the step did and returned, and list the arrays that a replay of this needs."""
        outputs: list[Any] = []
        leaves, self._result_structure = jax.tree.flatten(returned)
        cells = [cell_of(leaf) if isinstance(leaf, Handle) else None for leaf in leaves]
        slots = {}
        for shadow in scope.shadows.values():
            slots[shadow.cell] = slot = scope.slot(shadow.outer)
            if shadow.changed:
                self._effects.append((slot, Effect.of(shadow.cell, shadow, outputs)))
        next_slot = len(scope.handles)
        for leaf, cell in zip(leaves, cells, strict=True):
            if cell is None:
                self._results.append(_plain_result(leaf, outputs))
            elif cell in slots:
                self._results.append(_known_handle(slots[cell]))
            else:
                slots[cell], next_slot = next_slot, next_slot + 1
                self._results.append(_new_handle(Effect.of(cell, None, outputs)))
        return outputs


def _call_with_stand_ins(step: Callable[..., Any], structure: Any, scope: Staging) -> Any:
    stand_ins = [_stand_in(leaf, slot, scope) for slot, leaf in enumerate(scope.handles)]
    args, kwargs = structure.unflatten(stand_ins)
    returned = step(*args, **kwargs)
    after, structure_after = jax.tree.flatten((args, kwargs))
    if structure_after != structure or any(new is not old for new, old in zip(after, stand_ins, strict=True)):
        raise ValueError(
            "a step under ffi.jit changed a list or dict among its arguments, which it sees as a copy; "
            "return the new handles, or copy them into the old ones with tl_cuda_replace_data"
        )
    return returned


def _stand_in(leaf: Any, slot: int, scope: Staging) -> Any:
    if isinstance(leaf, Handle):
        return scope.argument(leaf)
    if isinstance(leaf, float):
        return scope.feed_float(slot)
    return scope.feed(slot, _array_argument, leaf) if isinstance(leaf, _ARRAYS) else leaf


def _array_argument(array: Any) -> Any:
    if array.dtype == values.I64 and jax.dtypes.canonicalize_dtype(values.I64) != values.I64:
        narrowed = np.asarray(array).astype(np.int32)
        if not np.array_equal(narrowed, array):
            raise ValueError("an array argument of ffi.jit has integers past 32 bits; pass it as a Handle")
        return narrowed
    # JAX may adopt NumPy's memory, which the caller could then change under a handle.
    return array.copy() if isinstance(array, np.ndarray) else array


def _known_handle(slot: int) -> Result:
    return lambda handles, outputs: handles[slot]


def _new_handle(effect: Effect) -> Result:
    def make(handles: list[Any], outputs: Any) -> Handle:
        handles.append(handle := wrap(None))  # type: ignore[arg-type]
        effect.replay(handle._cell, outputs)
        return handle

    return make


def _plain_result(leaf: Any, outputs: list[Any]) -> Result:
    if not isinstance(leaf, jax.core.Tracer):
        return lambda handles, outputs: leaf
    outputs.append(values.widen(leaf) if leaf.dtype == values.I64 else leaf)
    if leaf.shape:
        return lambda handles, outputs: values.to_jax(next(outputs))
    return lambda handles, outputs: values.to_numpy(next(outputs)).item()
