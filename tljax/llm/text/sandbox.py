"""Running a chat template, which is a stranger's program, with no access to Python and bounded work."""

import json
import re
import string
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.visitor import NodeTransformer

MAX_TEMPLATE_CHARACTERS = 1 << 18
_MAX_NUMBER = 1 << 31
_STEP = 64  # what an operation costs, beside one for each character or item that it yields
_BASE_BUDGET = 1 << 24
_BUDGET_PER_CHARACTER = 1024
_METER = "<meter>"  # not a name that a template can write
# Each of these can make a huge value from a small one in a single step.
_REMOVED_FILTERS = ("batch", "center", "slice", "wordwrap")
_REMOVED_METHODS = ("center", "expandtabs", "ljust", "rjust", "to_bytes", "zfill")


class _Meter:
    def __init__(self, budget: int) -> None:
        self._left = budget

    def spend(self, amount: int) -> None:
        self._left -= amount
        if self._left < 0:
            raise SecurityError("it does too much work")


@pass_context
def _metered(context: Context, value: Any) -> Any:
    is_built = isinstance(value, str | list | tuple | range)
    context[_METER].spend(_STEP + (len(value) if is_built else 0))
    return value


@pass_context
def _metered_items(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        context[_METER].spend(_STEP)
        yield item


class _AddMeters(NodeTransformer):
    """Charges for every turn of a loop and for every value that is computed."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("metered_items", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [_through("metered", part) for part in node.nodes]
        elif isinstance(node, nodes.CallBlock):
            node.call = node.call.node  # type: ignore[assignment]  # the compiler needs the bare call here
        elif isinstance(node, nodes.Add | nodes.Concat | nodes.Call):
            return _through("metered", node)
        elif isinstance(node, nodes.Filter) and node.node is not None:
            node.node = _through("metered", node.node)  # which also keeps it from running at compile time
        return node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return attr not in _REMOVED_METHODS and super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        wrapped = super().wrap_str_format(value)
        if wrapped is not None:
            specs = (spec or "" for _, _, spec, _ in string.Formatter().parse(value.__self__))
            if any(re.search(r"\d{4}|\{", spec) for spec in specs):
                raise SecurityError("it pads text to an unsafe width")
        return wrapped

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        numbers = [operand for operand in (left, right) if isinstance(operand, int | float)]
        if operator == "**" or any(abs(number) > _MAX_NUMBER for number in numbers):
            raise SecurityError("it computes with huge numbers")
        if operator == "%" and isinstance(left, str):
            return _percent(left, right)
        if operator == "*" and len(numbers) == 1:
            repeated = left if isinstance(left, Sized) else right
            context[_METER].spend(max(int(numbers[0]), 0) * len(repeated))
        return super().call_binop(context, operator, left, right)


def _percent(form: str, values: Any) -> str:
    if re.search(r"%(\(.*\))?[^a-z%]*(\d{4}|\*)", form):
        raise SecurityError("it pads text to a huge width")
    return form % values


def _format(form: Any, *values: Any, **named: Any) -> str:
    return _percent(str(form), named or values)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """As in transformers: unlike Jinja's own filter, it leaves HTML alone, and Unicode unless asked."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class Template:
    def __init__(self, source: str) -> None:
        if len(source) > MAX_TEMPLATE_CHARACTERS:
            raise ValueError(f"the chat template is over the limit of {MAX_TEMPLATE_CHARACTERS:,} characters")
        environment = _Environment(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=["jinja2.ext.loopcontrols"]
        )
        for name in _REMOVED_FILTERS:
            del environment.filters[name]
        del environment.globals["lipsum"]
        environment.filters.update(
            format=_format, tojson=_to_json, metered=_metered, metered_items=_metered_items
        )
        environment.globals.update(
            raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form)
        )
        # transformers' own tag for the assistant's text; here it has only to render its body.
        source = re.sub(r"({%[-+]?\s*)generation(\s*[-+]?%})", r"\1if true\2", source)
        source = re.sub(r"({%[-+]?\s*)endgeneration(\s*[-+]?%})", r"\1endif\2", source)
        try:
            tree = _AddMeters().visit(environment.parse(source))
            self._template = environment.from_string(tree.set_environment(environment))
        except Exception as error:
            raise _failed("cannot be read", error) from error

    def render(self, variables: Mapping[str, Any]) -> str:
        meter = _Meter(_BASE_BUDGET + _BUDGET_PER_CHARACTER * _size(variables))
        try:
            return self._template.render({**variables, _METER: meter})
        except Exception as error:  # a template can provoke any of them
            raise _failed("failed", error) from error


def _size(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return _STEP + sum(map(_size, value.values()))
    return sum(map(_size, value)) if isinstance(value, list) else 1


def _failed(how: str, error: Exception) -> ValueError:
    reason = "".join(filter(str.isprintable, " ".join(str(error).split())))[:300]
    return ValueError(f"the chat template {how}: {reason or type(error).__name__}")
