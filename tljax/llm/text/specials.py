"""Finding special tokens in text, and keeping a message's text from spelling one."""

import re

from tljax.llm.text.vocabulary import Vocabulary

# Put before a character, it stops a control token from starting there. No valid text has a lone surrogate.
SHIELD = "\ud800"
_WHITE_SPACE = re.compile(r"\s*", re.ASCII)


class Specials:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._ids = vocabulary.ids
        self._control = frozenset(vocabulary.control)
        # Looking up slices by length loads much faster than a pattern of a thousand alternatives compiles.
        self._texts = frozenset(vocabulary.control + vocabulary.user_defined)
        self._lengths = sorted({len(text) for text in self._texts}, reverse=True)
        self._starts = re.compile("|".join({re.escape(text[0]) for text in self._texts}) or "(?!)")
        self._control_starts = {text[0] for text in self._control}
        self._stripping = vocabulary.stripping_texts()

    def split(self, text: str, control: bool) -> list[str | int]:
        """Runs of plain text, and the ids of the special tokens between them, longest match first.

        User-defined tokens always match, as in llama.cpp; control tokens only when asked.
        """
        parts: list[str | int] = []
        done = 0
        for match in self._starts.finditer(text):
            at = match.start()
            if at >= done and (found := self._at(text, at, control and text[at - 1 : at] != SHIELD)):
                parts += [text[done:at].replace(SHIELD, ""), self._ids[found]]
                done = at + len(found)
                if found in self._stripping and (space := _WHITE_SPACE.match(text, done)):
                    done = space.end()
        parts.append(text[done:].replace(SHIELD, ""))
        return [part for part in parts if part != ""]

    def shield(self, text: str) -> str:
        """Mark every place where a control token could start, whatever a template cuts out or adds after it.

        User-defined tokens such as <think> are left bare, because templates look for them.
        """

        def marked(match: re.Match[str]) -> str:
            found = self._at(text, match.start(), control=True)
            bare = match[0] not in self._control_starts or (found is not None and found not in self._control)
            return match[0] if bare else SHIELD + match[0]

        return self._starts.sub(marked, text)

    def _at(self, text: str, at: int, control: bool) -> str | None:
        for length in self._lengths:
            candidate = text[at : at + length]
            if candidate in self._texts and (control or candidate not in self._control):
                return candidate
        return None
