"""ffi.functional: handle code as a pure function of arrays."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tljax.ffi import values
from tljax.ffi.cell import Scope, cell_of
from tljax.ffi.handle import Handle
from tljax.ffi.state import setting


class _Pure(Scope):
    def __init__(self, key: jax.Array | None) -> None:
        super().__init__()
        self._key = key

    def first_key(self) -> jax.Array:
        if self._key is None:
            raise ValueError("random ops under ffi.functional need a key: call it with key=jax.random.key(0)")
        return jax.random.bits(self._key, (2,), jnp.uint32)


def functional(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, which takes and returns handles, as a pure function of arrays, for `jax.grad` and `jax.vmap`.

    Arrays among the arguments reach `f` as new handles, which it may mutate. Handles in the result come back
    as arrays, and one of shape [1], such as a loss, as a scalar. If `f` draws random numbers, pass `key=`.
    `f` may read the handles that it captures, but not change them.

    >>> from tljax import ffi
    >>> loss = ffi.functional(lambda w: ffi.tl_cuda_sum(ffi.tl_cuda_mul(w, w)))
    >>> jax.grad(loss)(jnp.array([1.0, 2.0]))
    Array([2., 4.], dtype=float32)
    """

    @functools.wraps(f)
    def call(*args: Any, key: jax.Array | None = None, **kwargs: Any) -> Any:
        scope = _Pure(key)
        with setting(scope=scope, tracking=True):
            args, kwargs = jax.tree.map(_to_handle, (args, kwargs))
            result = jax.tree.map(_to_array, f(*args, **kwargs))
        if any(shadow.changed for shadow in scope.shadows.values()):
            raise ValueError(
                "a function under ffi.functional changed the value, gradient or count of a handle that it "
                "captured, so it is not pure; pass that tensor as an argument and return its new value"
            )
        return result

    return call


def _to_handle(argument: Any) -> Any:
    return Handle(argument) if isinstance(argument, jax.Array | np.ndarray | Handle) else argument


def _to_array(result: Any) -> Any:
    if not isinstance(result, Handle):
        return result
    value = cell_of(result).value
    if value.shape == (1,):
        value = jax.tree.map(lambda array: array[0], value)
    return values.to_jax(value)
