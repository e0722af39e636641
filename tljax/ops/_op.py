"""The decorator that makes a function an op."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from tljax.ops._sharding import explicit_mesh, replicate

Function = TypeVar("Function", bound=Callable[..., Any])


def op(*static: str, indices: str | None = None) -> Callable[[Function], Function]:
    """Compile a function with `jax.jit`, and put its name on the errors that tracing it raises.

    `static` names the arguments that are fixed at compile time, and `indices` one that holds indices.
    """

    def decorate(function: Function) -> Function:
        compiled = jax.jit(_traced(function), static_argnames=static)
        converters = dict.fromkeys(static, _hashable) | ({indices: _saturated} if indices else {})
        if not converters:
            return cast(Function, compiled)
        by_position = [converters.get(name) for name in inspect.signature(function).parameters]

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            values = list(args)
            for position, (value, convert) in enumerate(zip(args, by_position, strict=False)):
                if convert:
                    values[position] = convert(value)
            for name in kwargs.keys() & converters.keys():
                kwargs[name] = converters[name](kwargs[name])
            return compiled(*values, **kwargs)

        return cast(Function, call)

    return decorate


def _traced(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def trace(*args: Any, **kwargs: Any) -> Any:
        try:
            return _call_on_any_mesh(function, args, kwargs)
        except (TypeError, ValueError) as error:
            if type(error) in (TypeError, ValueError):
                error.args = (f"{function.__name__.lstrip('_')}: {error}",)
            raise

    return trace


def _call_on_any_mesh(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except Exception:
        # JAX refuses to guess some shardings, such as that of an odd slice of a split axis, and has
        # no public exception for that. Any other error comes up again with the operands gathered.
        mesh = explicit_mesh(args, kwargs)
        if mesh is None:
            raise
    return function(*replicate(args, mesh), **replicate(kwargs, mesh))


def _hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return tuple(value) if isinstance(value, list) else value


def _saturated(indices: Any) -> Any:
    """Keep 64-bit NumPy indices from wrapping into range when JAX narrows them to 32 bits."""
    if isinstance(indices, np.ndarray | np.integer) and indices.dtype in (np.int64, np.uint64):
        limits = np.iinfo(np.int32)
        return np.clip(indices, limits.min if indices.dtype == np.int64 else 0, limits.max)
    return indices
