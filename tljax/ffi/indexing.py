"""NumPy's indexing, as an op: what is known of an index when compiling, and the arrays in it."""

import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from tljax.ffi import values
from tljax.ffi.op import Op

_ARRAY = "array"


def split(index: Sequence[Any], shape: tuple[int, ...]) -> tuple[tuple[Any, ...], list[Any]]:
    """The hashable form, and the integers. These are operands, so that a new position compiles nothing.

    The parts of `index` are slices, None, Ellipsis, NumPy arrays or traced values.
    """
    known = [np.zeros(part.shape, int) if values.is_traced(part) else part for part in index]
    np.broadcast_to(0, shape)[tuple(known)]  # JAX would clamp an index that is out of range.
    form: list[Any] = []
    arrays: list[Any] = []
    for part in index:
        if isinstance(part, slice):
            form.append(
                tuple(
                    end if end is None else operator.index(end) for end in (part.start, part.stop, part.step)
                )
            )
        elif part is None or part is Ellipsis:
            form.append(part)
        else:
            own: Any = np.nonzero(part) if part.dtype == bool else [part]
            arrays += [each if values.is_traced(each) else each.astype(np.int32) for each in own]
            form += [_ARRAY] * len(own)
    return tuple(form), arrays


def _index(x: Array, *others: Any) -> Array:
    *arrays, form = others
    rest = map(values.as_indices, arrays)
    index = [
        slice(*part) if isinstance(part, tuple) else next(rest) if part == _ARRAY else part for part in form
    ]
    return jnp.atleast_1d(x[tuple(index)])


INDEX = Op(_index, exact=True, data=1)
