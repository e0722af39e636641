"""The decorator that makes a function an op."""

import functools
import inspect
from collections.abc import Callable
from numbers import Real
from typing import Any, TypeVar, cast

import jax
import numpy as np

from tljax.ops._arrays import check_number
from tljax.ops._sharding import RESHARD

Function = TypeVar("Function", bound=Callable[..., Any])
# Takes an argument's value and its name as errors should give it, and returns the value to use.
Converter = Callable[[Any, str], Any]
# JAX does not export these classes.
_SHARDING_ERRORS = ("ShardingTypeError", "DuplicateSpecError")


def op(*static: str, **converters: Converter) -> Callable[[Function], Function]:
    """Compile a function with `jax.jit`, and put its name on the errors that tracing it raises.

    `static` names the arguments that are fixed at compile time. `converters` see the arguments of their
    names first, while Python numbers and NumPy arrays still have their values.
    """
    converters |= dict.fromkeys(static, _hashable)

    def decorate(function: Function) -> Function:
        name = function.__name__.lstrip("_")
        compiled = jax.jit(_traced(function, name), static_argnames=static)
        if not converters:
            return cast(Function, compiled)
        conversions = [
            (position, parameter, converters[parameter], f"{name}: {parameter}")
            for position, parameter in enumerate(inspect.signature(function).parameters)
            if parameter in converters
        ]

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            values = list(args)
            for position, parameter, convert, label in conversions:
                if position < len(values):
                    values[position] = convert(values[position], label)
                elif parameter in kwargs:
                    kwargs[parameter] = convert(kwargs[parameter], label)
            return compiled(*values, **kwargs)

        return cast(Function, call)

    return decorate


def within(least: float, most: float = np.inf) -> Converter:
    """For a number that may be traced: checks its range when it is not."""
    return lambda value, label: check_number(value, label, least, most) if isinstance(value, Real) else value


def saturated(indices: Any, _label: str = "") -> Any:
    """Keep wide indices from wrapping into range when JAX narrows them to 32 bits."""
    least, most = -(2**31), 2**31 - 1
    if type(indices) is int:
        return max(least, min(indices, most))
    if isinstance(indices, np.ndarray | np.integer) and indices.dtype in (np.int64, np.uint64):
        return np.clip(indices, least if indices.dtype == np.int64 else 0, most)
    return indices


def _hashable(value: Any, label: str) -> Any:
    if value is None or type(value) in (int, bool, float, tuple):
        return value
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{label} must be known when compiling, got a traced value; make it static in jax.jit"
        )
    if isinstance(value, np.ndarray | jax.Array):
        value = value.tolist()
    return tuple(value) if isinstance(value, list) else value


def _traced(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def trace(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if type(error) in (TypeError, ValueError):
                error.args = (f"{name}: {error}",)
            elif type(error).__name__ in _SHARDING_ERRORS:
                raise ValueError(f"{name}: the operands' shardings do not fit together; {RESHARD}") from error
            raise

    return trace
