"""Text from tokens that arrive one at a time."""

import codecs
from collections.abc import Callable, Iterable, Sequence


class Generated(str):
    """An answer with control tokens in it, which a chat template passes on as those tokens.

    `controls` are the places where they start. Text that only spells one stays text, as in any message.
    """

    controls: frozenset[int]

    def __new__(cls, text: str, controls: Iterable[int] = ()) -> "Generated":
        own = super().__new__(cls, text)
        own.controls = frozenset(controls)
        return own


class TextStream:
    """Holds back the bytes of a character until it is whole. Bytes that can never be one become U+FFFD."""

    def __init__(self, to_bytes: Callable[[int], bytes], drops_space: bool) -> None:
        self._to_bytes = to_bytes
        self._drops_space = drops_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        """The text that this token completes, which may be empty."""
        data = self._to_bytes(token)
        if data and self._drops_space:
            data, self._drops_space = data.removeprefix(b" "), False
        return self._decoder.decode(data)

    def flush(self) -> str:
        """What is still held back, at the end."""
        return self._decoder.decode(b"", final=True)


class StopStrings:
    """Lets text through up to the first of some strings, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held, self.found = stops, "", False

    def push(self, piece: str, is_last: bool = False) -> str:
        text = self._held + piece
        # The one that is complete first wins, so that the result does not depend on where pieces end.
        if spans := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.found = True
            return text[: min(spans)[1]]
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        end = len(text) if is_last else next(starts, len(text))
        self._held = text[end:]
        return text[:end]
