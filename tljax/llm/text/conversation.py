"""A conversation with its tools and variables, which its template is known to take whole."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tljax.llm.text.messages import (
    REASONING_KEYS,
    Message,
    Messages,
    Tools,
    check_json,
    check_messages,
    check_tools,
)
from tljax.llm.text.template import ChatTemplate

_ARGUMENTS = ("messages", "tools", "add_generation_prompt")


@dataclass(frozen=True)
class Conversation:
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
        chat = cls(
            template, check_messages(messages), given | ({"tools": check_tools(tools)} if tools else {})
        )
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
