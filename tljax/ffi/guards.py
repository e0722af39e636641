"""Notices when a name, attribute or item through which a step reached a handle comes to hold another."""

import functools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from tljax.ffi.cell import Scope
from tljax.ffi.handle import Handle

_OPAQUE = (types.ModuleType, jax.Array, str, bytes, int, float)
# Skipped at once, so that a step may hold long lists of them.
_PLAIN = {int, float, str, bytes, bool, type(None)}
_LIBRARIES = {"jax", "jaxlib", "numpy", "tljax", *sys.stdlib_module_names}
_FIELDS = {
    property: ("fget",),
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
}

Lookup = Callable[[], Any]


class Guards:
    """The references that lead from `roots` to the `captured` handles, as they are now.

    `escaped` tells whether one leads to a handle that belongs to `scope`, which is then useless.
    """

    def __init__(self, roots: Iterable[Any], captured: Iterable[Handle], scope: Scope) -> None:
        self.escaped = False
        wanted = set(map(id, captured))
        self._expected: list[tuple[Lookup, Any]] = []
        pending = deque(roots)
        referrers: dict[int, list[tuple[Any, Lookup, Any]]] = {id(root): [] for root in pending}
        while pending:
            owner = pending.popleft()
            for lookup in _references(owner):
                target = _follow(lookup)
                if isinstance(target, Handle):
                    self.escaped |= target._cell.scope is scope
                elif target is None or isinstance(target, (*_OPAQUE, Guards)):
                    continue
                elif id(target) not in referrers:
                    pending.append(target)
                referrers.setdefault(id(target), []).append((owner, lookup, target))
        while wanted:
            for owner, lookup, target in referrers.pop(wanted.pop(), ()):
                self._expected.append((lookup, target))
                wanted.add(id(owner))

    def hold(self) -> bool:
        return all(_follow(lookup) is target for lookup, target in self._expected)


def _follow(lookup: Lookup) -> Any:
    try:
        return lookup()
    except (LookupError, AttributeError, ValueError):
        return None


def _references(owner: Any) -> Iterator[Lookup]:
    """Plain lookups only, so that the search runs none of the user's properties."""
    if isinstance(owner, dict):
        yield from (
            functools.partial(dict.get, owner, key)
            for key, item in list(dict.items(owner))
            if type(item) not in _PLAIN
        )
    elif isinstance(owner, list | tuple | deque):
        yield from (
            functools.partial(owner.__getitem__, i)
            for i, item in enumerate(owner)
            if type(item) not in _PLAIN
        )
    elif isinstance(owner, types.FunctionType):
        yield from _function_references(owner)
    elif type(owner) in _FIELDS:
        yield from (functools.partial(getattr, owner, name) for name in _FIELDS[type(owner)])
    elif isinstance(owner, type):
        if _is_users(owner):
            yield from (functools.partial(vars(owner).get, name) for name in list(vars(owner)))
            yield functools.partial(getattr, owner, "__bases__")
    elif not isinstance(owner, (*_OPAQUE, Handle)):
        yield functools.partial(type, owner)
        yield functools.partial(object.__getattribute__, owner, "__dict__")
        for kind in type(owner).__mro__:
            slots = [each for each in vars(kind).values() if isinstance(each, types.MemberDescriptorType)]
            yield from (functools.partial(slot.__get__, owner) for slot in slots if "__slots__" in vars(kind))


def _function_references(function: types.FunctionType) -> Iterator[Lookup]:
    yield from (functools.partial(getattr, cell, "cell_contents") for cell in function.__closure__ or ())
    yield from (functools.partial(getattr, function, name) for name in ("__defaults__", "__kwdefaults__"))
    if _is_users(function):
        names = _names(function.__code__)
        modules = [
            each for each in map(function.__globals__.get, names) if isinstance(each, types.ModuleType)
        ]
        for namespace in (function.__globals__, *map(vars, modules)):
            yield from (functools.partial(namespace.get, name) for name in names & namespace.keys())


def _is_users(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).partition(".")[0] not in _LIBRARIES


def _names(code: types.CodeType) -> set[str]:
    nested = (_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*nested)
