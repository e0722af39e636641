"""Messages, tool calls and tools, checked and in the one spelling that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Message = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]

# Some templates build a control token from the role, so it cannot be free text.
ROLES = ("system", "user", "assistant", "developer", "tool", "ipython")
# Templates differ in which of these they read, so each gets all.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def check_text(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{what} should be a string, got {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{what} is not valid Unicode at character {error.start}: save it as UTF-8"
        ) from None
    return text


def check_json(value: Any, what: str) -> Any:
    """A copy made of dicts, lists and valid text, so that no text hides from the shield in another object."""
    if isinstance(value, Mapping):
        return {check_json(key, what): check_json(item, what) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [check_json(item, what) for item in value]
    if isinstance(value, str):
        return check_text(value, what)
    if value is None or isinstance(value, int | float):
        return value
    raise TypeError(f"{what} should hold only what JSON can, got {type(value).__name__}")


def check_messages(messages: Messages) -> list[Message]:
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise TypeError(
            f"messages should be a list of {{role, content}} objects, got {type(messages).__name__}"
        )
    if not messages:
        raise ValueError("the conversation has no messages")
    return [_message(message, f"message {number}") for number, message in enumerate(messages, 1)]


def check_tools(tools: Any) -> list[dict[str, Any]]:
    """Each as `{"type": "function", "function": schema}`, whether or not it came so wrapped."""
    if not isinstance(tools, list | tuple):
        raise TypeError(f"tools should be a list of JSON schemas, got {type(tools).__name__}")
    return [_wrapped(tool, f"tool {number}") for number, tool in enumerate(tools, 1)]


def check_calls(calls: Any, what: str) -> list[dict[str, Any]]:
    """Each wrapped as a tool is, with its arguments as an object, where OpenAI writes a JSON string."""
    if not isinstance(calls, list | tuple):
        raise TypeError(f"the tool_calls of {what} should be a list, got {type(calls).__name__}")
    what = f"one of the tool_calls of {what}"
    checked = [_wrapped(call, what) for call in calls]
    for function in (call["function"] for call in checked):
        arguments = function.get("arguments") or function.pop("parameters", None) or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            raise ValueError(f"{what} has arguments that are not a JSON object")
        if other := function.keys() - {"name", "arguments", "parameters", "index"}:
            raise ValueError(f"{what} has {min(other)!r}; a call has a name and arguments")
        function["arguments"] = check_json(arguments, what)
    return checked


def is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _wrapped(item: Any, what: str) -> dict[str, Any]:
    item = check_json(item, what)
    if isinstance(item, dict) and "function" not in item:
        outer = {key: item.pop(key) for key in ("id", "type") if key in item}
        item = outer | {"function": item}
    function = item.get("function") if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"{what} should be a function with a name")
    return item if "type" in item else {"type": "function", **item}


def _message(given: Mapping[str, Any], what: str) -> Message:
    if (
        not isinstance(given, Mapping)
        or "role" not in given
        or not ("content" in given or given.get("tool_calls"))
    ):
        raise ValueError(f"{what} should have a role and a content")
    if given["role"] not in ROLES:
        raise ValueError(f"{what} has the role {given['role']!r}; the roles are {', '.join(ROLES)}")
    message = {"role": given["role"], "content": given.get("content")}
    if given.get("tool_calls"):
        message["tool_calls"] = check_calls(given["tool_calls"], what)
    if message["content"] is not None or "tool_calls" not in message:
        check_text(message["content"], f"the content of {what}")
    for key in ("name", "tool_call_id"):
        if given.get(key) is not None:
            message[key] = check_text(given[key], f"the {key} of {what}")
    if reasoning := next(filter(None, map(given.get, REASONING_KEYS)), None):
        message |= dict.fromkeys(REASONING_KEYS, check_text(reasoning, f"the reasoning of {what}"))
    if message["role"] != "assistant" and (reasoning or "tool_calls" in message):
        raise ValueError(
            f"{what} has {'reasoning' if reasoning else 'tool_calls'}, but is not the assistant's"
        )
    if (weight := given.get("weight")) not in (None, 0, 1):
        raise ValueError(f"{what} has the weight {weight!r}; a weight is 0 or 1")
    return message | {"weight": 0} if weight == 0 else message
