"""A pure op adapted to the values of handles, compiled forward and backward."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tljax.ffi import values
from tljax.ffi.values import F32, U8, Value


class Op:
    """Calls `function(*operands, *settings)`, where the settings are hashable and fixed when compiling.

    The operands become f32, except that an `exact` op keeps integers as they are if all are integers.
    With `data=n` that goes for the first n only: the rest, such as indices and keys, arrive as stored.
    An op that is not `tracked` stays off the tape.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        exact: bool = False,
        data: int | None = None,
        tracked: bool = True,
    ) -> None:
        self._function, self._exact, self._data, self.tracked = function, exact, data, tracked
        self.forward: Callable[..., Any] = jax.jit(self._evaluate, static_argnums=0)
        self.pull_back: Callable[..., Any] = jax.jit(self._pull_back, static_argnums=(0, 1))

    def _evaluate(self, settings: tuple[Any, ...], *operands: Any) -> Value:
        data = operands[: self._data]
        rest = (*operands[len(data) :], *settings)
        if not self._exact or any(each.dtype == F32 for each in data):
            floats = [None if each is None else values.as_f32(each) for each in data]
            return _stored(self._function(*floats, *rest))
        with jax.enable_x64(True):
            return _stored(self._function(*map(values.to_jax, data), *rest))

    def _pull_back(
        self, settings: tuple[Any, ...], wanted: tuple[int, ...], cotangent: Array, *operands: Any
    ) -> Sequence[Array]:
        """The op's own VJP, from the operands alone. XLA drops the forward work that is not read."""

        def of_wanted(*chosen: Array) -> Value:
            replaced = dict(zip(wanted, chosen, strict=True))
            return self._evaluate(settings, *(replaced.get(i, each) for i, each in enumerate(operands)))

        return jax.vjp(of_wanted, *(operands[i] for i in wanted))[1](cotangent)


class Transfer(Op):
    """A copy to the device in the settings. No compiled program spans two devices, so it is never in one."""

    def __init__(self) -> None:
        self.tracked = True
        self.forward = lambda settings, value: jax.device_put(value, *settings)
        self.pull_back = lambda settings, wanted, cotangent, value: [
            jax.device_put(cotangent, value.sharding)
        ]


def _stored(result: Array) -> Value:
    values.check_size(result.shape)
    if result.dtype == U8:
        return result
    return values.widen(result) if jnp.issubdtype(result.dtype, jnp.integer) else values.as_f32(result)
