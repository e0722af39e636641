"""Functions that replace the activations at named sites."""

import fnmatch
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import take_current_trace


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Hook:
    function: Callable[..., Array]
    site: str = field(metadata={"static": True})
    asks_for: tuple[str, ...] = field(default=(), metadata={"static": True})  # "positions", "site" or both

    @classmethod
    def of(cls, function: Callable[..., Array], site: str) -> "Hook":
        """A function that is a pytree, such as a `Partial`, brings its arrays along as leaves."""
        if not callable(function):
            raise TypeError(f"the hook for {site} should be a function, got {type(function).__name__}")
        asks_for = _asked_for(function)
        if jax.tree_util.all_leaves([function]):
            # A new wrapper is traced anew, so the function's free variables are read again.
            function = jax.tree_util.Partial(_Unique(function))
        return cls(function, site, asks_for)


@dataclass(frozen=True, eq=False)
class _Unique:
    function: Callable[..., Array]

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        return self.function(*args, **kwargs)


Hooks = Mapping[str, tuple[Hook, ...]]


def apply_hooks(hooks: Iterable[Hook], value: Array, positions: Array | None) -> Array:
    for hook in hooks:
        if positions is None and "positions" in hook.asks_for:
            raise ValueError(
                f"the hook for {hook.site} asks for positions, which model.logits does not have: "
                "call model(tokens)"
            )
        offered = {"positions": positions, "site": hook.site}
        result = hook.function(value, **{name: offered[name] for name in hook.asks_for})
        if (shape := getattr(result, "shape", None)) != value.shape:
            got = type(result).__name__ if shape is None else shape
            raise ValueError(
                f"the hook for {hook.site} should return an array of shape {value.shape}, got {got}"
            )
        value = jnp.asarray(result, value.dtype)
    return value


def matching(pattern: str, sites: Sequence[str]) -> list[str]:
    """The sites that a name matches, in which * stands for any text."""
    if not isinstance(pattern, str):
        raise TypeError(f"a site is named by a string, got {type(pattern).__name__}")
    found = [site for site in sites if fnmatch.fnmatchcase(site, pattern)]
    if not found:
        raise ValueError(f"{pattern!r} is no site of this model; the sites are {listed(sites)}")
    return found


def listed(names: Iterable[str]) -> str:
    """Names for an error message, with those that differ only by layer given once."""
    layers: dict[str, list[int]] = {}
    for name in names:
        match = re.fullmatch(r"blk\.(\d+)\.(.+)", name)
        layers.setdefault(f"blk.N.{match[2]}" if match else name, []).extend([int(match[1])] if match else [])
    groups: dict[tuple[int, ...], list[str]] = {}
    for name, indices in layers.items():
        groups.setdefault(tuple(indices), []).append(name)
    return "; ".join(", ".join(names) + _which(indices) for indices, names in groups.items())


def is_tracing() -> bool:
    """Whether any transform is under way, so that a hook may have closed over its values."""
    with take_current_trace() as current, jax.core.eval_context(), take_current_trace() as outermost:
        return current is not outermost


def jit_unless_hooked(function: Callable[..., Any], static: Sequence[str]) -> Callable[..., Any]:
    """`jax.jit` for a function of a model. Its cache must not keep a hook that holds traced values."""
    compiled = jax.jit(function, static_argnames=static)

    def call(model: Any, *args: Any, **kwargs: Any) -> Any:
        return (function if model.hooks and is_tracing() else compiled)(model, *args, **kwargs)

    return call


def _which(layers: tuple[int, ...]) -> str:
    if len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1:
        return f" for N from {layers[0]} to {layers[-1]}"
    return f" for N in {list(layers)}" if layers else ""


def _asked_for(function: Callable[..., Array]) -> tuple[str, ...]:
    try:
        parameters = dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return ()
    bound = set(function.keywords if isinstance(function, functools.partial) else ())
    # `lambda x, site=name:` is how a loop binds its variable, and in `lambda site:` it is the activation.
    if site := parameters.get("site"):
        is_own = site.default is not site.empty and site.default is not None
        bound |= {"site"} if is_own or next(iter(parameters)) == "site" else set()
    return tuple(name for name in ("positions", "site") if name in parameters and name not in bound)
