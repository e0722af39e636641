"""GGUF's table of tokens, with one row for each row of the embedding."""

import re
from enum import IntEnum
from pathlib import Path

from tljax.llm.files.model_file import shown

MAX_TOKENS = 1 << 21
_SURROGATE = re.compile("[\ud800-\udfff]")
# Files often name only one end token, so the others are known by their text.
STOP_TEXTS = (
    "</s>",
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|calls|>",
    "<|call|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|flush|>",
    "<|ifm|im_end|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "[EOS]",
    "[EOT]",
    "[e~[",
    "_<EOT>",
)
# Gemma 4's quotation mark in tool calls, which has to show in what the model writes.
GEMMA4_QUOTE = '<|"|>'
# In a model with this in its name, all special tokens but these swallow the white space after them.
PHI3_NAME = re.compile("(phi)-?3", re.IGNORECASE)
PHI3_KEEP_SPACE = ("<unk>", "<s>", "<|endoftext|>")


class TokenType(IntEnum):
    """SentencePiece's numbering, which GGUF adopted."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def looks_like_control(text: str) -> bool:
    """Some models leave their control tokens unmarked; the brackets give them away."""
    return text.startswith(("<|", "<｜")) and text.endswith(("|>", "｜>")) and text != GEMMA4_QUOTE


class TokenTable:
    def __init__(self, folder: Path, size: int) -> None:
        if size > MAX_TOKENS:
            raise ValueError(f"{folder} has {size:,} tokens, and the limit is {MAX_TOKENS:,}")
        self._folder = folder
        self.tokens = [f"[PAD{index}]" for index in range(size)]
        self.types = [TokenType.UNUSED.value] * size
        self.scores = [-10000.0] * size

    def put(self, index: int, text: str, kind: int, score: float = 0.0) -> None:
        if _SURROGATE.search(text):
            raise ValueError(f"{self._folder}: the token {shown(text)} holds half of a surrogate pair")
        if 0 <= index < len(self.tokens):
            self.tokens[index], self.types[index], self.scores[index] = text, kind, score
        # A padding token added without resizing the embedding is common, and the model never uses it.
        elif kind != TokenType.CONTROL:
            raise ValueError(
                f"{self._folder}: the tokenizer has the id {index}, but vocab_size is {len(self.tokens)}"
            )


def by_id(path: Path, vocabulary: dict[str, int]) -> dict[int, str]:
    """A vocabulary that JSON gives by text."""
    texts: dict[int, str] = {}
    for text, index in vocabulary.items():
        if texts.setdefault(index, text) != text:
            raise ValueError(
                f"{path} gives the id {shown(index)} to both {shown(texts[index])} and {shown(text)}"
            )
    return texts
