"""Text from tokens that arrive one at a time."""

import codecs
from collections.abc import Callable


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
