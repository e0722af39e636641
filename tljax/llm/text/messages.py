"""A conversation's messages, tool calls and tools, checked and spelled as its chat template expects."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tljax.llm.text.harmony import parse_harmony
from tljax.llm.text.template import ChatTemplate

Message = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]

# Some templates build a control token from the role, so it cannot be free text.
ROLES = ("system", "user", "assistant", "developer", "tool", "ipython")
# Templates differ in which of these they read, so each gets all.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ARGUMENTS = ("messages", "tools", "add_generation_prompt")


@dataclass(frozen=True)
class Conversation:
    """Messages with their tools and variables, which the template is known to take whole."""

    template: ChatTemplate
    messages: list[Message]
    variables: dict[str, Any]  # the tools among them

    @classmethod
    def checked(
        cls,
        template: ChatTemplate,
        messages: Messages,
        tools: Tools | None,
        variables: Mapping[str, Any] | None,
    ) -> "Conversation":
        if not isinstance(variables, Mapping | None):
            raise TypeError(f"variables should be a mapping, got {type(variables).__name__}")
        given = check_json(variables or {}, "variables")
        if taken := [name for name in _ARGUMENTS if name in given]:
            raise ValueError(f"{taken[0]!r} is an argument of its own, and cannot be among the variables")
        checked = check_messages(messages)
        if template.is_harmony:
            checked = [
                _for_harmony(message, f"message {number}") for number, message in enumerate(checked, 1)
            ]
        chat = cls(template, checked, given | ({"tools": check_tools(tools)} if tools else {}))
        if any("tool_calls" in message for message in chat.messages):
            chat = chat._with_calls_that_render()
        for name in ("tools", "documents"):
            if chat.variables.get(name) and chat._ignores(name):
                raise ValueError(f"the chat template has no place for {name!r}")
        return chat

    def render(self, messages: list[Message], add_generation_prompt: bool) -> str:
        arguments = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            return self.template.render(self.variables | arguments)
        except ValueError as error:
            # A few templates insist on reasoning in every answer, though it may be empty.
            empty = dict.fromkeys(REASONING_KEYS, "")
            filled = [empty | m if m["role"] == "assistant" else m for m in messages]
            try:
                return self.template.render(self.variables | arguments | {"messages": filled})
            except ValueError:
                raise error from None

    def attempt(self, messages: list[Message], add_generation_prompt: bool = True) -> str | None:
        try:
            return self.render(messages, add_generation_prompt)
        except ValueError:
            return None

    def with_variables(self, **variables: Any) -> "Conversation":
        return replace(self, variables=self.variables | variables)

    def _ignores(self, name: str) -> bool:
        # Some templates list the tools only while the user has spoken last.
        users = [index for index, message in enumerate(self.messages) if message["role"] == "user"]
        asked = self.messages[: users[-1] + 1] if users else self.messages
        return self.with_variables(**{name: None}).attempt(asked) == self.render(asked, True)

    def _with_calls_that_render(self) -> "Conversation":
        """Templates disagree on a call's empty content, its id, and whether its arguments are a string."""
        for linked in (self.messages, _with_ids(self.messages)):
            for spelled in (linked, _with_functions(linked, _with_string_arguments)):
                filled = _with_empty_content(spelled, "")
                most = self.attempt(filled)
                for messages in (spelled, filled, _with_empty_content(spelled, None)):
                    text = self.attempt(messages)
                    if text is None or (most is not None and text.count("None") > most.count("None")):
                        continue
                    if text != self.attempt(_with_functions(messages, _renamed)):
                        return replace(self, messages=messages)
        self.render(_with_empty_content(self.messages, ""), True)  # Its own complaint says more.
        raise ValueError("the chat template has no place for 'tool_calls'")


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


def _for_harmony(message: Message, what: str) -> Message:
    """An answer that is given back as the model wrote it, with each channel in its field."""
    if message["role"] == "assistant" and not message.keys() & {"tool_calls", *REASONING_KEYS}:
        message = _message(message | parse_harmony(message["content"])._asdict(), what)
    if (count := len(message.get("tool_calls", ()))) > 1:
        raise ValueError(
            f"the chat template has no place for 'tool_calls' after the first, and {what} has {count}: "
            "give each its own message, followed by its result"
        )
    return message


def _with_empty_content(messages: list[Message], empty: str | None) -> list[Message]:
    return [m | {"content": m["content"] or empty} if "tool_calls" in m else m for m in messages]


def _with_functions(messages: list[Message], change: Callable[[Message], Message]) -> list[Message]:
    def changed(calls: list[Message]) -> list[Message]:
        return [call | {"function": change(call["function"])} for call in calls]

    return [m | {"tool_calls": changed(m["tool_calls"])} if "tool_calls" in m else m for m in messages]


def _renamed(function: Message) -> Message:
    return function | {"name": function["name"] + "_"}


def _with_string_arguments(function: Message) -> Message:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def _with_ids(messages: list[Message]) -> list[Message]:
    """Results answer calls in order. The ids have nine letters and digits, as Mistral's templates demand."""
    linked: list[Message] = []
    waiting: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            waiting = [{"id": f"c{index:05}{n:03}"} | call for n, call in enumerate(message["tool_calls"])]
            message = message | {"tool_calls": list(waiting)}
        elif message["role"] == "tool" and waiting:
            call = next((call for call in waiting if call["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
        linked.append(message)
    return linked
