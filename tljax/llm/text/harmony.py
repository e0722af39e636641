"""Harmony, the format in which gpt-oss answers: a turn is several messages, each in a channel.

Its chat template writes the channels itself, from a message's fields, and refuses a content that has them.
"""

import json
import re
from typing import Any, NamedTuple

CHANNEL = "<|channel|>"
# An answer follows the prompt's "<|start|>assistant", so it starts within its first header.
_START = re.compile(r"(<\|start\|>assistant)?( to=[^\s<]+)?\s*<\|channel\|>")
_BETWEEN = re.compile(r"<\|(?:end|start|call|return)\|>")
_CHANNEL = re.compile(r"<\|channel\|>(\w+)")
_RECIPIENT = re.compile(r" to=([^\s<]+)")
_FUNCTIONS = "functions."


class Turn(NamedTuple):
    """The parts of an answer. Any may be empty, above all in one that was cut short."""

    content: str
    reasoning: str
    tool_calls: list[dict[str, Any]]


def parse_harmony(answer: str) -> Turn:
    """An answer of gpt-oss as its content, reasoning and tool calls. Any other text is all content.

    The final channel is the content, and all other text is reasoning. That includes a call that the template
    could not write again: one to a built-in tool, or one whose arguments are no JSON object.
    """
    if not _START.match(answer):
        return Turn(answer, "", [])
    finals: list[str] = []
    thoughts: list[str] = []
    calls = []
    for message in _BETWEEN.split(answer):
        header, _, text = message.partition("<|message|>")
        # A model that loses its place may start another header within a text.
        text = re.sub(r"<\|channel\|>\w*|<\|message\|>", "", text)
        channel, recipient = _CHANNEL.search(header), _RECIPIENT.search(header)
        if recipient and (call := _call(recipient[1], text)):
            calls.append(call)
        elif text:
            (finals if channel and channel[1] == "final" else thoughts).append(text)
    if calls:  # The template takes one text before a call.
        finals, thoughts = [], thoughts + finals
    return Turn("\n".join(finals), "\n".join(thoughts), calls)


def _call(recipient: str, text: str) -> dict[str, Any] | None:
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not recipient.startswith(_FUNCTIONS) or not isinstance(arguments, dict):
        return None
    return {
        "type": "function",
        "function": {"name": recipient.removeprefix(_FUNCTIONS), "arguments": arguments},
    }
