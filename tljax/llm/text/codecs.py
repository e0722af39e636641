"""The two kinds of tokenizer, for text that holds no special token.

The tokenizers package cannot merge by SentencePiece's scores, and its 0.x and 1.x have different APIs.
"""

import re
import unicodedata
from abc import ABC, abstractmethod

from tljax.llm.files.token_table import TokenType
from tljax.llm.text.merging import merge
from tljax.llm.text.splitting import RULES, split_words
from tljax.llm.text.vocabulary import PREFIX, Vocabulary

_CACHED_WORDS = 1 << 16
_CACHED_WORD_LENGTH = 64
_SPACE = "▁"

# Byte-level vocabularies spell a visible Latin-1 byte as itself, and the others as U+0100 onwards.
_HIDDEN_BYTES = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
_BYTE_TO_LETTER = {byte: 0x100 + index for index, byte in enumerate(_HIDDEN_BYTES)}
_LETTER_TO_BYTE = {chr(_BYTE_TO_LETTER.get(byte, byte)): bytes([byte]) for byte in range(256)}


def utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


class Codec(ABC):
    kind: str
    adds_bos = False
    adds_space = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._cache: dict[str, list[int]] = {}

    def encode(self, text: str) -> list[int]:
        ids = []
        for word in self._words(text):
            known = self._cache.get(word)
            if known is None:
                known = self._encode_word(word)
                if len(word) <= _CACHED_WORD_LENGTH and len(self._cache) < _CACHED_WORDS:
                    self._cache[word] = known
            ids += known
        return ids

    @abstractmethod
    def to_bytes(self, token: int) -> bytes:
        """What an ordinary token stands for, which may be part of a character."""

    @abstractmethod
    def _words(self, text: str) -> list[str]:
        """Pieces that no token spans."""

    @abstractmethod
    def _encode_word(self, word: str) -> list[int]: ...


class ByteLevel(Codec):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        file = vocabulary.file
        name = file.setting(PREFIX + "pre", str, "default")
        if name == "default":
            raise ValueError(
                f"{file.path} does not name its pre-tokenizer: convert it again with a newer llama.cpp"
            )
        if name not in RULES:
            raise vocabulary.unsupported("pre-tokenizer", name, ", ".join(RULES))
        if file.setting(PREFIX + "metaspace.prepend_scheme", str, "never") != "never":
            raise ValueError(f"{file.path}: a metaspace prefix is not supported with byte-level BPE")
        self._rule = RULES[name]
        self._composes = file.setting(PREFIX + "normalizer.nfc", bool, False)
        merges = vocabulary.strings("merges")
        # Backwards, so that a repeated merge keeps its first rank.
        self._ranks = dict(zip(reversed(merges), reversed(range(len(merges))), strict=True))
        self.kind = f"byte-level BPE ({name})"
        self.adds_bos = self._rule.adds_bos

    def to_bytes(self, token: int) -> bytes:
        return b"".join(
            _LETTER_TO_BYTE.get(letter) or utf8(letter) for letter in self._vocabulary.tokens[token]
        )

    def _words(self, text: str) -> list[str]:
        return split_words(unicodedata.normalize("NFC", text) if self._composes else text, self._rule)

    def _encode_word(self, word: str) -> list[int]:
        ids, ranks = self._vocabulary.ids, self._ranks
        letters = word.encode().decode("latin-1").translate(_BYTE_TO_LETTER)
        if self._rule.whole_words and letters in ids:
            return [ids[letters]]
        symbols = merge(letters, lambda left, right: ranks.get(f"{left} {right}"))
        # SmolLM2 has no token for some control bytes; llama.cpp and transformers drop those too.
        return [
            ids[part] for symbol in symbols for part in ([symbol] if symbol in ids else symbol) if part in ids
        ]


class SentencePiece(Codec):
    kind = "SentencePiece"
    adds_bos = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self.adds_space = vocabulary.file.setting(PREFIX + "add_space_prefix", bool, True)
        scores = vocabulary.per_token("scores", 0.0).tolist()
        # Merging must never arrive at a control token, or plain text could spell one.
        self._ranks = {text: -score for text, score in zip(vocabulary.tokens, scores, strict=True)}
        for text in vocabulary.control:
            self._ranks.pop(text, None)
        self._spans_words = any(_SPACE in text.lstrip(_SPACE) for text in self._ranks)

    def to_bytes(self, token: int) -> bytes:
        text = self._vocabulary.tokens[token]
        if self._vocabulary.types[token] == TokenType.BYTE and re.fullmatch("<0x[0-9A-Fa-f]{2}>", text):
            return bytes.fromhex(text[3:5])
        return utf8(text.replace(_SPACE, " "))

    def _words(self, text: str) -> list[str]:
        text = _SPACE * self.adds_space + text.replace(" ", _SPACE)
        return [text] if self._spans_words else re.findall(f"{_SPACE}+[^{_SPACE}]*|[^{_SPACE}]+", text)

    def _encode_word(self, word: str) -> list[int]:
        ids, ranks = self._vocabulary.ids, self._ranks
        symbols = merge(word, lambda left, right: ranks.get(left + right))
        return [
            index
            for symbol in symbols
            for index in ([ids[symbol]] if symbol in ranks else self._spell(symbol))
        ]

    def _spell(self, symbol: str) -> list[int]:
        try:
            return [self._vocabulary.ids[f"<0x{byte:02X}>"] for byte in symbol.encode()]
        except KeyError:
            raise ValueError(
                f"{self._vocabulary.file.path} has no token, and no byte tokens, for {symbol!r}"
            ) from None


def codec_for(vocabulary: Vocabulary) -> Codec | None:
    """None for a file without a tokenizer, whose model can still be called on ids."""
    if vocabulary.model in ("none", "no_vocab"):
        return None
    if vocabulary.model not in ("gpt2", "llama"):
        raise vocabulary.unsupported(
            "tokenizer", vocabulary.model, "gpt2 (byte-level BPE) and llama (SentencePiece)"
        )
    if not vocabulary.tokens:
        raise ValueError(f"{vocabulary.file.path} names a tokenizer but lacks its tokens")
    return ByteLevel(vocabulary) if vocabulary.model == "gpt2" else SentencePiece(vocabulary)
