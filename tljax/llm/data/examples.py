"""Token ids with the tokens to learn marked, and a collection of them."""

import operator
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tljax.llm.text import Tokenizer


class Example(NamedTuple):
    """Token ids, and a mask of those to learn."""

    tokens: np.ndarray
    mask: np.ndarray  # true for the tokens that count in the loss

    @property
    def prompt(self) -> np.ndarray:
        """The tokens before the last answer: what generation is given for it."""
        return self.tokens[: self._last_answer().start]

    @property
    def answer(self) -> np.ndarray:
        """The last run of learned tokens, with the token that ends it unless that was truncated."""
        return self.tokens[self._last_answer()]

    def answer_text(self, tokenizer: Tokenizer) -> str:
        """`answer` as generation would return it: with its control tokens, but none that ends a turn."""
        ids = [token for token in self.answer.tolist() if token not in tokenizer.stop_ids]
        return tokenizer.decode(ids, special=True)

    def _last_answer(self) -> slice:
        edges = np.flatnonzero(np.diff(self.mask, prepend=False, append=False))
        return slice(*edges[-2:].tolist()) if len(edges) else slice(len(self.mask), None)


class Pair(NamedTuple):
    """A preferred answer and another, after the same prompt."""

    chosen: Example
    rejected: Example


class Candidates(NamedTuple):
    """A question's choices as answers to one prompt, each with the token that ends it."""

    prompt: np.ndarray
    answers: list[np.ndarray]
    texts: list[str]
    right: int


class Examples(Sequence[Any]):
    """A sequence of `Example`, or of `Pair` if `are_pairs`, kept in five bytes a token.

    Attributes:
        digest: covers what the records say, not how the file spells them.
        truncated, skipped: how many were cut to `max_length`, and how many had nothing left to learn.
        max_length: the length that records were cut to, or None if they were kept whole.
        records: how many were read. A plain text is one.
        split: how many conversations became several examples.
        unused: the keys, and the parts of the file, that were not used.
        choices: if `read` was asked for them, the `Candidates` of each multiple-choice example, by index.
    """

    def __init__(self, name: str, max_length: int | None) -> None:
        self.name, self.max_length = name, max_length
        self.digest, self.are_pairs = "", False
        self.records = self.truncated = self.skipped = self.split = 0
        self.unused: list[str] = []
        self.choices: dict[int, Candidates] = {}
        self._tokens, self._mask, self._ends = array("i"), bytearray(), array("q", [0])
        self._has_last_answer = bytearray()

    def add(self, *sides: tuple[Sequence[int], Sequence[bool]], is_last: bool = True) -> None:
        """One example or the two of a pair, as ids and mask. `is_last` is false if its record has more."""
        cut = self.max_length
        self.truncated += cut is not None and any(len(ids) > cut for ids, _ in sides)
        are_equal = len(sides) == 2 and sides[0][0][:cut] == sides[1][0][:cut]
        if are_equal or not all(any(mask[1:cut]) for _, mask in sides):
            self.skipped += 1
            return
        self._has_last_answer.append(is_last and not (cut and any(any(mask[cut:]) for _, mask in sides)))
        for ids, mask in sides:
            self._tokens.extend(ids[: self.max_length])
            self._mask.extend(mask[: self.max_length])
            self._ends.append(len(self._tokens))

    @property
    def token_count(self) -> int:
        return len(self._tokens)

    def has_last_answer(self, index: int) -> bool:
        """Whether the example's `answer` is its record's last one, and is whole."""
        return bool(self._has_last_answer[index])

    def __len__(self) -> int:
        return (len(self._ends) - 1) // (1 + self.are_pairs)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        at = range(len(self))[operator.index(index)]
        return Pair(self._example(2 * at), self._example(2 * at + 1)) if self.are_pairs else self._example(at)

    def __repr__(self) -> str:
        return f"<{self.summary()}>"

    def summary(self) -> str:
        """The counts, and the keys that were not used, in one line."""
        learned = self._mask.count(1) - sum(self._mask[start] for start in self._ends[:-1])
        kind = "pairs" if self.are_pairs else "examples"
        parts = [f"{self.name}: {len(self):,} {kind}, {len(self._tokens):,} tokens, {learned:,} in the loss"]
        if self.truncated:
            parts.append(f"{self.truncated:,} truncated to {self.max_length:,} tokens (see `max_length`)")
        if self.skipped:
            parts.append(
                f"{self.skipped:,} left out, having no token to learn" + " or equal sides" * self.are_pairs
            )
        if self.split:
            parts.append(f"{self.split:,} conversations split, as the chat template rewrites earlier turns")
        if self.unused:
            parts.append(f"not used: {', '.join(self.unused)}")
        return "; ".join(parts)

    def _example(self, at: int) -> Example:
        part = slice(self._ends[at], self._ends[at + 1])
        return Example(np.array(self._tokens[part], np.int32), np.array(self._mask[part], bool))
