"""ffi.jit: an imperative step as one XLA program, with its mutations written back."""

import functools
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar

from jax.tree_util import tree_flatten

from tljax.ffi.cell import Cell, cell_of
from tljax.ffi.handle import Handle
from tljax.ffi.program import Program, describe
from tljax.ffi.state import thread

# A step keeps this many signatures, and this many programs for each; the oldest go first.
_MAX_PROGRAMS = 64

P = ParamSpec("P")
R = TypeVar("R")


def jit(step: Callable[P, R]) -> Callable[P, R]:
    """Compile a step that takes handles into one program. Calling it has the effects of calling `step`.

    Handles, floats and arrays are inputs, also inside lists, tuples and dicts, and so are the handles that
    the step captures. A change of shape, type or grad state recompiles, as does a new value of any other
    argument, such as an int. Random ops draw anew on each call. Failures raise, and change nothing.

    >>> from tljax import ffi
    >>> @ffi.jit
    ... def step(w, lr):
    ...     (w * w).backward()
    ...     w -= lr * w.grad
    >>> w = ffi.Handle([4.0], requires_grad=True)
    >>> step(w, 0.25), step(w, 0.125), float(w)
    (None, None, 1.5)
    """
    programs: dict[Hashable, list[Program]] = {}

    @functools.wraps(step)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if thread.scope is not None:
            return step(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        sources = [cell_of(leaf) if isinstance(leaf, Handle) else leaf for leaf in leaves]
        slots: dict[Cell, int] = {}
        signature = (structure, thread.tracking, *describe(sources, slots))
        try:
            candidates = programs.get(signature, [])
        except TypeError as error:
            raise TypeError(f"ffi.jit takes handles, floats, arrays and hashable values: {error}") from None
        for program in candidates:
            if program.bind(leaves, sources, slots):
                return program.run(leaves, sources)
        program = Program(step, structure, leaves, sources, slots)
        programs[signature] = [program, *filter(Program.is_current, candidates)][:_MAX_PROGRAMS]
        if len(programs) > _MAX_PROGRAMS:
            programs.pop(next(iter(programs)), None)
        return program.run(leaves, sources)

    return call
