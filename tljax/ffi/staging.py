"""Traces a step once into a jaxpr whose inputs are discovered along the way.

Which handles a step captures is known only after it has run. So each input starts as an equation of a
placeholder primitive, and those become the jaxpr's parameters at the end.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from tljax.ffi.cell import Cell, Holder, Scope
from tljax.ffi.handle import Handle, around

# A call puts its first random key after all other sources.
_KEY_SLOT = -1

_placeholder_p = core.Primitive("handle_input")
_placeholder_p.def_abstract_eval(lambda *, aval: aval)


class Staging(Scope):
    """`feeds` lists the program's inputs, each as a slot in `handles` and a function that reads it there.

    `handles` starts as the leaves of the step's arguments, and grows by the handles that it captures. One
    that is both has two slots, since a later call may pass another in its place. `pinned` holds the float
    arguments that an op needed as constants.
    """

    def __init__(self, leaves: Sequence[Any]) -> None:
        super().__init__()
        self.handles = list(leaves)
        self.feeds: list[tuple[int, Callable[[Any], Any]]] = []
        self.pinned: dict[int, float] = {}
        self._slots = {leaf._cell: slot for slot, leaf in enumerate(leaves) if isinstance(leaf, Handle)}
        self._captured: set[Holder] = set()
        self._stand_ins: dict[Handle, Handle] = {}
        self._floats: list[tuple[Any, int]] = []
        self._key: Any = None
        self._trace: Any = None

    def slot(self, outer: Cell) -> int:
        return self._slots[outer]

    def argument(self, handle: Handle) -> Handle:
        """What the step receives for a handle, so that a use of the handle itself is known as a capture."""
        return self._stand_ins.setdefault(handle, around(super().shadow(handle)))

    def shadow(self, handle: Holder) -> Cell:
        if handle not in self._captured:
            self._captured.add(handle)
            self._slots.setdefault(handle._cell, len(self.handles))
            self.handles.append(handle)
        return super().shadow(handle)

    def read(self, outer: Cell, reader: Callable[[Cell], Any]) -> Any:
        return self.feed(self.slot(outer), reader, outer)

    def feed(self, slot: int, reader: Callable[[Any], Any], source: Any) -> Any:
        with jax.core.eval_context():
            example = reader(source)
        self.feeds.append((slot, reader))
        # The step may be inside a transform of its own, but inputs belong to the outermost trace.
        with core.set_current_trace(self._trace):
            return jax.tree.map(lambda leaf: _placeholder_p.bind(aval=jax.typeof(leaf)), example)

    def feed_float(self, slot: int) -> Any:
        tracer = self.feed(slot, float, self.handles[slot])
        self._floats.append((tracer, slot))
        return tracer

    def pin(self, number: Any) -> Any:
        for tracer, slot in self._floats:
            if tracer is number:
                return self.pinned.setdefault(slot, self.handles[slot])
        return number

    def first_key(self) -> Any:
        if self._key is None:
            self._key = self.feed(_KEY_SLOT, np.asarray, np.zeros(2, np.uint32))
        return self._key

    def compile(self, body: Callable[[], Any], name: str) -> Callable[..., Any]:
        """A jitted function from the feeds' values to what `body` returns."""

        def traced() -> Any:
            self._trace = core.find_top_trace(())
            return body()

        traced.__name__ = name
        closed, shapes = jax.make_jaxpr(traced, return_shape=True)()
        equations = closed.jaxpr.eqns
        jaxpr = closed.jaxpr.replace(
            invars=[each.outvars[0] for each in equations if each.primitive is _placeholder_p],
            eqns=[each for each in equations if each.primitive is not _placeholder_p],
        )
        structure = jax.tree.structure(shapes)

        def program(*inputs: Any) -> Any:
            return jax.tree.unflatten(
                structure, jax.core.eval_jaxpr(jaxpr, closed.consts, *jax.tree.leaves(inputs))
            )

        program.__name__ = name
        return jax.jit(program)
