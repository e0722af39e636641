"""Prints the public names and flags of the tljax that it imports, as JSON, to be kept for a release."""

import argparse
import functools
import importlib
import inspect
import json

MODULES = (
    "tljax",
    "tljax.ffi",
    "tljax.graph",
    "tljax.llm",
    "tljax.llm.data",
    "tljax.llm.files",
    "tljax.llm.lora",
)


def parameters(thing):
    """Each as "name", or "name=default", with a * before a keyword-only one."""
    try:
        found = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return None
    marks = {"KEYWORD_ONLY": "*", "VAR_POSITIONAL": "...", "VAR_KEYWORD": "**"}
    return [
        marks.get(p.kind.name, "") + p.name + ("" if p.default is p.empty else f"={p.default!r}")
        for p in found
    ]


def members(kind):
    own = {name for base in kind.__mro__ if base.__module__.startswith("tljax") for name in vars(base)}
    names = own | set(getattr(kind, "__dataclass_fields__", ()))
    special = {name for name in names if name.startswith("__") and inspect.isfunction(getattr(kind, name))}
    return sorted(
        {name for name in names if not name.startswith("_")} | special - {"__init__", "__post_init__"}
    )


@functools.cache
def names():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            thing = getattr(module, name)
            found[f"{module.__name__}.{name}"] = parameters(thing)
            for member in members(thing) if inspect.isclass(thing) else ():
                found[f"{module.__name__}.{name}.{member}"] = parameters(getattr(thing, member, None))
    return found


def flags():
    from tljax.cli.program import _parser

    (commands,) = (action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction))
    parsers = {"tljax": _parser()} | {f"tljax {name}": parser for name, parser in commands.choices.items()}
    return {
        name: [flag for action in parser._actions for flag in action.option_strings or [action.dest]]
        for name, parser in parsers.items()
    }


if __name__ == "__main__":
    print(
        "{\n"
        + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in (names() | flags()).items())
        + "\n}"
    )
