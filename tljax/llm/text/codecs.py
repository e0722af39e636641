"""BPE, SentencePiece and WordPiece, for text that holds no special token.

The tokenizers package cannot merge by SentencePiece's scores, and its 0.x and 1.x have different APIs.
"""

import heapq
import re
import string
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable

from tljax.llm.files.model_file import shown
from tljax.llm.files.token_table import BYTE_TO_LETTER, TokenType
from tljax.llm.text.pretokenizers import PRE_TOKENIZERS, split_words
from tljax.llm.text.vocabulary import PREFIX, Vocabulary

_CACHED_WORDS = 1 << 16
_CACHED_WORD_LENGTH = 64
_SPACE = "▁"
_LONGEST_WORD = 100  # WordPiece takes any longer one as unknown.
# WordPiece makes a word of each Han character.
_HAN = re.compile(
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002b81f"
    "\U0002b920-\U0002ceaf\U0002f800-\U0002fa1f]"
)

_LETTER_TO_BYTE = {chr(BYTE_TO_LETTER.get(byte, byte)): bytes([byte]) for byte in range(256)}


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


class ListedMerges(Codec):
    """BPE in the order of the file's merges, on the words that its pre-tokenizer cuts."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        file = vocabulary.file
        if file.setting(PREFIX + "metaspace.prepend_scheme", str, "never") != "never":
            raise ValueError(f"{file.path}: a metaspace prefix is not supported with BPE")
        self._pre = PRE_TOKENIZERS[vocabulary.pre]
        self._composes = file.setting(PREFIX + "normalizer.nfc", bool, False)
        merges = vocabulary.strings("merges")
        # Backwards, so that a repeated merge keeps its first rank.
        self._ranks = dict(zip(reversed(merges), reversed(range(len(merges))), strict=True))
        self._control = frozenset(vocabulary.control)
        self.kind = f"{'byte-level ' * self._pre.byte_level}BPE ({vocabulary.pre})"
        self.adds_bos = self._pre.adds_bos

    def _words(self, text: str) -> list[str]:
        return split_words(unicodedata.normalize("NFC", text) if self._composes else text, self._pre.patterns)

    def _encode_word(self, word: str) -> list[int]:
        ids, ranks = self._vocabulary.ids, self._ranks
        whole = self._pre.whole_words or (self._pre.whole_newlines and not word.strip("\n"))
        if whole and word in ids and word not in self._control:
            return [ids[word]]
        encoded = []
        for symbol in merge(word, lambda left, right: ranks.get(f"{left} {right}")):
            # Plain text must never arrive at a control token.
            is_token = symbol in ids and symbol not in self._control
            # SmolLM2 has no token for some control bytes; llama.cpp and transformers drop those too.
            encoded += (
                [ids[symbol]] if is_token else [ids[part] for part in self._spell(symbol) if part in ids]
            )
        return encoded

    @abstractmethod
    def _spell(self, symbol: str) -> list[str]:
        """The token of each of its bytes."""


class ByteLevel(ListedMerges):
    def to_bytes(self, token: int) -> bytes:
        return b"".join(
            _LETTER_TO_BYTE.get(letter) or utf8(letter) for letter in self._vocabulary.tokens[token]
        )

    def _encode_word(self, word: str) -> list[int]:
        return super()._encode_word(utf8(word).decode("latin-1").translate(BYTE_TO_LETTER))

    def _spell(self, symbol: str) -> list[str]:
        return list(symbol)


class CharacterLevel(ListedMerges):
    """Gemma 4's kind: SentencePiece's tokens, with a list of merges in place of scores."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._split_at_spaces = _space_splitter(vocabulary)

    def to_bytes(self, token: int) -> bytes:
        return _piece_bytes(self._vocabulary, token)

    def _words(self, text: str) -> list[str]:
        lines = super()._words(text.replace(" ", _SPACE))
        return [word for line in lines for word in self._split_at_spaces(line)]

    def _spell(self, symbol: str) -> list[str]:
        return _byte_pieces(symbol)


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
        self._split_at_spaces = _space_splitter(vocabulary)

    def to_bytes(self, token: int) -> bytes:
        return _piece_bytes(self._vocabulary, token)

    def _words(self, text: str) -> list[str]:
        return self._split_at_spaces(_SPACE * self.adds_space + text.replace(" ", _SPACE))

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
            return [self._vocabulary.ids[piece] for piece in _byte_pieces(symbol)]
        except KeyError:
            raise ValueError(
                f"{self._vocabulary.file.path} has no token, and no byte tokens, for {symbol!r}"
            ) from None


class WordPiece(Codec):
    """BERT's kind: the longest tokens that spell each word. In a GGUF, those that start one begin with ▁.

    Text is normalized as in transformers. llama.cpp keeps only the first letter of a Korean syllable.
    """

    kind = "WordPiece"
    adds_bos = adds_space = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        file = vocabulary.file
        if vocabulary.unknown_id is None or vocabulary.closing_id is None:
            raise ValueError(f"{file.path} lacks WordPiece's unknown token or its separator")
        self._unknown = vocabulary.unknown_id
        lowers = file.setting(PREFIX + "normalizer.lowercase", bool, True)
        self._letters = _Letters(lowers, file.setting(PREFIX + "normalizer.strip_accents", bool, lowers))
        self._control = frozenset(vocabulary.control)
        # Tokens that were added to the vocabulary are found in the normalized text, even within a word.
        added = {text.removeprefix(_SPACE): vocabulary.ids[text] for text in vocabulary.user_defined}
        self._added = {
            own: id for text, id in added.items() if (own := text.translate(self._letters).strip())
        }
        longest_first = map(re.escape, sorted(self._added, key=len, reverse=True))
        self._split_at_added = re.compile(f"({'|'.join(longest_first)})").split

    def to_bytes(self, token: int) -> bytes:
        return _piece_bytes(self._vocabulary, token)

    def _words(self, text: str) -> list[str]:
        text = text.translate(self._letters)
        parts = self._split_at_added(text) if self._added else [text]
        return [word for part in parts for word in ([part] if part in self._added else part.split())]

    def _encode_word(self, word: str) -> list[int]:
        if word in self._added:
            return [self._added[word]]
        ids, encoded, lead = self._vocabulary.ids, [], _SPACE
        while 0 < len(word) <= _LONGEST_WORD:
            # A ▁ within a word must not be read as the start of another.
            ends = range(1 if not lead and word[0] == _SPACE else len(word), 0, -1)
            pieces = (lead + word[:end] for end in ends)
            if not (piece := next((p for p in pieces if p in ids and p not in self._control), "")):
                break
            encoded.append(ids[piece])
            word, lead = word[len(piece) - len(lead) :], ""
        return [self._unknown] if word else encoded


class _Letters(dict[int, str]):
    """What WordPiece makes of each character, with spaces around one that is a word by itself."""

    def __init__(self, lowers: bool, strips_accents: bool) -> None:
        self._lowers, self._strips_accents = lowers, strips_accents

    def __missing__(self, code: int) -> str:
        text = chr(code)
        if text not in "\t\n\r" and (unicodedata.category(text) in ("Cc", "Cf", "Co") or code == 0xFFFD):
            text = ""
        text = _HAN.sub(r" \g<0> ", text)
        if self._strips_accents:
            text = "".join(c for c in unicodedata.normalize("NFD", text) if unicodedata.category(c) != "Mn")
        self[code] = text = "".join(
            f" {c} " if c in string.punctuation or unicodedata.category(c)[0] == "P" else c
            for c in (text.lower() if self._lowers else text)
        )
        return text


def _byte_pieces(symbol: str) -> list[str]:
    return [f"<0x{byte:02X}>" for byte in utf8(symbol)]


def _piece_bytes(vocabulary: Vocabulary, token: int) -> bytes:
    text = vocabulary.tokens[token]
    if vocabulary.types[token] == TokenType.BYTE and re.fullmatch("<0x[0-9A-Fa-f]{2}>", text):
        return bytes.fromhex(text[3:5])
    return utf8(text.replace(_SPACE, " "))


def _space_splitter(vocabulary: Vocabulary) -> Callable[[str], list[str]]:
    """Cuts before each space that no token can span. The ids stay the same, and words can be cached."""
    before_space = set(re.findall(f"{_SPACE}(?<=([^ ]){_SPACE})", " ".join(vocabulary.tokens)))
    return re.compile(f"(?<=[^ {re.escape(''.join(before_space))}])(?={_SPACE})").split


def codec_for(vocabulary: Vocabulary) -> Codec | None:
    """None for a file without a tokenizer, whose model can still be called on ids."""
    path, model, pre = vocabulary.file.path, vocabulary.model, vocabulary.pre
    if model in ("none", "no_vocab"):
        return None
    if model not in ("gpt2", "gemma4", "llama", "bert"):
        raise ValueError(
            f"{path}: the tokenizer {shown(model)} is not supported; "
            "the supported ones are gpt2 (byte-level BPE), gemma4, llama (SentencePiece) and bert (WordPiece)"
        )
    if not vocabulary.tokens:
        raise ValueError(f"{path} names a tokenizer but lacks its tokens")
    if model == "llama":
        return SentencePiece(vocabulary)
    if model == "bert":
        return WordPiece(vocabulary)
    if pre == "default":
        raise ValueError(f"{path} does not name its pre-tokenizer: convert it again with a newer llama.cpp")
    if pre not in PRE_TOKENIZERS:
        raise ValueError(f"{path}: the pre-tokenizer {shown(pre)} is not supported")
    return ByteLevel(vocabulary) if PRE_TOKENIZERS[pre].byte_level else CharacterLevel(vocabulary)


def merge(text: str, rank: Callable[[str, str], float | None]) -> list[str]:
    """From single characters, join the neighbours of lowest rank, leftmost first, while any have a rank.

    A heap keeps this O(n log n), which matters for a long run without spaces.
    """
    symbols = list(text)
    end = len(symbols)
    # A symbol stays at the index of its first character, so the next one is at index + its length.
    previous = list(range(-1, end))
    candidates: list[tuple[float, int, str, str]] = []

    def offer(left: int, right: int) -> None:
        if left >= 0 and right < end and (order := rank(symbols[left], symbols[right])) is not None:
            heapq.heappush(candidates, (order, left, symbols[left], symbols[right]))

    for index in range(end - 1):
        offer(index, index + 1)
    while candidates:
        _, left, first, second = heapq.heappop(candidates)
        right = left + len(first)
        if symbols[left] == first and symbols[right] == second:
            symbols[left], symbols[right] = first + second, ""
            following = right + len(second)
            previous[following] = left
            offer(previous[left], left)
            offer(left, following)
    return [symbol for symbol in symbols if symbol]
