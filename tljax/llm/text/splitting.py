"""The rules by which byte-level BPE cuts text into words before merging."""

import re
import unicodedata
from typing import NamedTuple


class Rule(NamedTuple):
    patterns: tuple[str, ...]  # applied in turn, each within the pieces that the last one left
    whole_words: bool = False  # a word that is in the vocabulary skips merging
    adds_bos: bool = False  # where the file does not say


_GPT2 = r"'(?:[stmd]|re|ve|ll)| ?[A-Za-z]+| ?\d+| ?[^\sA-Za-z\d]+|\s+(?!\S)"
_LLAMA3 = (
    r"'(?i:[stmd]|re|ve|ll)|[^\r\nA-Za-z\d]?[A-Za-z]+|\d{1,3}| ?[^\sA-Za-z\d]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2 = _LLAMA3.replace("{1,3}", "")

# By the value of tokenizer.ggml.pre.
RULES = {
    "gpt-2": Rule((_GPT2,)),
    "smollm": Rule((r"\d", _GPT2)),
    "qwen2": Rule((_QWEN2,)),
    "deepseek-r1-qwen": Rule((_QWEN2,)),
    "smaug-bpe": Rule((_LLAMA3,)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), Rule((_LLAMA3,), whole_words=True, adds_bos=True)),
}


class _StandIns(dict[int, str]):
    """Maps a character to an ASCII one of its class, since `re` has no Unicode categories."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        if character.isascii():
            stand_in = character
        elif character.isspace():
            stand_in = "\t"
        else:
            stand_in = {"L": "a", "N": "0"}.get(unicodedata.category(character)[0], "#")
        self[code] = stand_in
        return stand_in


_STAND_INS = _StandIns()


def split_words(text: str, rule: Rule) -> list[str]:
    """The matches of the rule's patterns and the text between them, in order."""
    pieces = [text.translate(_STAND_INS)]
    for pattern in rule.patterns:
        split = re.compile(f"({pattern})", re.ASCII).split
        pieces = [part for piece in pieces for part in split(piece) if part]
    words, start = [], 0
    for piece in pieces:
        words.append(text[start : start + len(piece)])
        start += len(piece)
    return words
