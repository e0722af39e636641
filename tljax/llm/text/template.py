"""A model's chat template, run so that nothing given to it can spell a control token."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from tljax._extras import require
from tljax.llm.text.harmony import CHANNEL
from tljax.llm.text.vocabulary import SHIELD, Specials, Vocabulary

if TYPE_CHECKING:
    from tljax.llm.text.sandbox import Template

# Follows a message's text, to show where the template puts it. Like SHIELD, it is in no valid text.
MARK = "\ud801"

# A file may give one of these names in place of a template, as llama.cpp allows.
_NAMED = {
    "chatml": "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
}
_NAME = re.compile(r"[a-z][a-z0-9_.-]{2,30}")
# How `repr` and `tojson(ensure_ascii=True)` write SHIELD and MARK.
_ESCAPED = re.compile(r"\\u(d80[01])(?!\\ud[c-f])")


class ThinkTags(NamedTuple):
    """What a family of models writes around its reasoning, with the white space that it was trained on."""

    opening: str
    closing: str


THINK = ThinkTags("<think>\n", "\n</think>\n\n")
_THINK_TAGS = (
    ThinkTags("<|channel>thought\n", "\n<channel|>"),
    ThinkTags("[THINK]", "[/THINK]"),
    ThinkTags("<seed:think>", "</seed:think>"),
    THINK,
)


class ChatTemplate:
    def __init__(self, source: str, vocabulary: Vocabulary, specials: Specials) -> None:
        self._source = _NAMED.get(source.strip(), source)
        self._specials = specials
        self._control = frozenset(vocabulary.ids[text] for text in vocabulary.control)
        named = {"bos": vocabulary.bos_id, "eos": vocabulary.eos_id, "unk": vocabulary.unknown_id}
        self._tokens = {
            f"{role}_token": "" if index is None else vocabulary.tokens[index]
            for role, index in named.items()
        }
        self.eos_token = self._tokens["eos_token"]
        stops = "|".join(re.escape(vocabulary.tokens[index]) for index in vocabulary.stop_ids) or "(?!)"
        # Of several stop tokens in a row, generation ends at the first, which is group 1.
        self.stops = re.compile(rf"(?<!{SHIELD})({stops})(?:\s*(?:{stops}))*")
        self.is_harmony = f"{CHANNEL}final" in source
        known = (tags for tags in _THINK_TAGS if tags.closing.strip() in source)
        self.think_tags = next(known, THINK if THINK.closing.strip() in vocabulary.ids else None)

    @cached_property
    def _template(self) -> "Template":
        if _NAME.fullmatch(name := self._source.strip()):
            raise ValueError(
                f"the chat template is only the name {name!r}; the known names are {', '.join(_NAMED)}"
            )
        require("jinja2")
        from tljax.llm.text.sandbox import Template

        return Template(self._source)

    def render(self, given: Mapping[str, Any]) -> str:
        """The text, with a SHIELD before any control token that `given` spells.

        A shield upsets a template that strips or compares text, so it is kept only where it stops a token.
        """
        fixed = {"tools": None, "documents": None, **self._tokens}
        plain = self._template.render(fixed | dict(given))
        if (shielded := self.shield(given)) == given:
            return plain
        safe = unescaped(self._template.render(fixed | shielded))
        return plain if self._control_tokens(plain) == self._control_tokens(safe) else safe

    def shield(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._specials.shield(value).replace("\\ud80", f"\\{SHIELD}ud80")
        if isinstance(value, dict):
            return {self.shield(key): self.shield(item) for key, item in value.items()}
        return [self.shield(item) for item in value] if isinstance(value, list) else value

    def ends_in_control(self, text: str) -> bool:
        return any(part in self._control for part in self._specials.split(text, True)[-1:])

    def _control_tokens(self, text: str) -> list[str | int]:
        return [part for part in self._specials.split(text, True) if part in self._control]


def unescaped(text: str) -> str:
    return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), text)


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the longest common prefix."""
    differing = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(first), len(second)))
