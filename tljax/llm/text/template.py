"""A conversation as the text that the model was trained on."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from tljax._extras import require
from tljax.llm.text.specials import Specials
from tljax.llm.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from tljax.llm.text.sandbox import Template

Messages = Sequence[Mapping[str, str]]

# Some templates build a control token from the role, so it cannot be free text.
_ROLES = ("system", "user", "assistant", "developer", "tool", "ipython")
_PROBE = "\ud801"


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


class ChatTemplate:
    def __init__(self, source: str, vocabulary: Vocabulary, specials: Specials) -> None:
        self._source = source
        self._specials = specials
        named = {"bos": vocabulary.bos_id, "eos": vocabulary.eos_id, "unk": vocabulary.unknown_id}
        self._tokens = {
            f"{role}_token": "" if index is None else vocabulary.tokens[index]
            for role, index in named.items()
        }
        stops = "|".join(re.escape(vocabulary.tokens[index]) for index in vocabulary.stop_ids)
        self._end_of_turn = re.compile(rf"(?:\s*(?:{stops}))?" if stops else "")

    @cached_property
    def _template(self) -> "Template":
        require("jinja2")
        from tljax.llm.text.sandbox import Template

        return Template(self._source)

    def shielded(self, messages: Messages) -> list[dict[str, str]]:
        """The messages, checked, with their text unable to spell a control token."""
        if isinstance(messages, str) or not isinstance(messages, Sequence):
            raise TypeError(
                f"messages should be a list of {{role, content}} objects, got {type(messages).__name__}"
            )
        if not messages:
            raise ValueError("the conversation has no messages")
        return [self._shielded(message, f"message {number}") for number, message in enumerate(messages, 1)]

    def _shielded(self, message: Mapping[str, str], what: str) -> dict[str, str]:
        if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
            raise ValueError(f"{what} should have a role and a content")
        if message["role"] not in _ROLES:
            raise ValueError(f"{what} has the role {message['role']!r}; the roles are {', '.join(_ROLES)}")
        if message.get("tool_calls"):
            raise ValueError(f"{what} has tool_calls, which are not supported: write the call in its content")
        content = check_text(message["content"], f"the content of {what}")
        return {"role": message["role"], "content": self._specials.shield(content)}

    def render(self, messages: list[dict[str, str]], add_generation_prompt: bool) -> str:
        return self._template.render(
            messages, add_generation_prompt=add_generation_prompt, tools=None, documents=None, **self._tokens
        )

    def assistant_spans(self, messages: list[dict[str, str]], text: str) -> Iterator[tuple[int, int]]:
        """Where, in the rendered `text`, each of the assistant's turns lies, with the token that ends it.

        Templates trim and rewrite content, so a turn is found by what changes when it is replaced.
        """
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            probed = [*messages[:index], message | {"content": _PROBE}, *messages[index + 1 :]]
            before, found, after = self.render(probed, False).partition(_PROBE)
            if not found:
                raise ValueError(f"the chat template leaves out message {index + 1}, the assistant's")
            start = shared_length(text, before)
            end = len(text) - shared_length(text[start:][::-1], after[::-1])
            # What the template adds between its prompt and the content, the model has to write too.
            if index and text[:start].startswith(prompt := self.render(messages[:index], True)):
                start = len(prompt)
            closing = self._end_of_turn.match(text, end)
            yield start, closing.end() if closing else end


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the longest common prefix."""
    differing = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(first), len(second)))
