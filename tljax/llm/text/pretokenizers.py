"""Cutting text into words, by the pre-tokenizer that `tokenizer.ggml.pre` names.

A pattern, written for the `regex` package, splits where llama.cpp does, which is not always where the model's
tokenizer.json does. None may have a capturing group.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from tljax._extras import require


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is in the vocabulary skips merging
    adds_bos: bool = False  # where the file does not say
    byte_level: bool = True  # otherwise tokens are spelled as SentencePiece spells them
    whole_newlines: bool = False  # as `whole_words`, for runs of newlines alone
    needs_bos: bool = False  # whatever the file says, since early Gemma 4 files say no
    stop_texts: tuple[str, ...] = ()  # beside those of every vocabulary


def _any(*alternatives: str) -> str:
    return "|".join(alternatives)


_DIGIT, _DIGITS, _THREE_DIGITS = r"\p{N}", r"\p{N}+", r"\p{N}{1,3}"
_THOUSANDS = r"(?=(?:\p{N}{3})*(?!\p{N}))"  # before groups of three that end the number
_AFTER_THOUSANDS = r"(?<=\p{N})" + _THOUSANDS

_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = _LEAD + r"\p{L}+"
_MARKED_WORD = _LEAD + r"[\p{L}\p{M}]+"
# llama.cpp knows the case of ASCII letters alone, so any other letter counts as both.
_UPPER, _LOWER = r"[[\p{L}\p{M}]--[a-z]]", r"[[\p{L}\p{M}]--[A-Z]]"
_CASED_WORD = f"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_AND_CONTRACTION = f"(?:{_CONTRACTION})?"

_BARE_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SYMBOLS = _BARE_SYMBOLS + r"[\r\n]*"
_PATH_SYMBOLS = _BARE_SYMBOLS + r"[\r\n/]*"
_BARE_PUNCTUATION = r" ?[\p{P}\p{S}]+"
_PUNCTUATION = _BARE_PUNCTUATION + r"[\r\n]*"
_ASCII_PUNCTUATION = r"[!-/:-@\[-`{-~]"

_NEWLINE, _LINES = r"[\r\n]", r"[^\n]+|\n+"
_BLANK_LINES = r"\s*[\r\n]+"
_BARE_SPACES = r"\s+(?!\S)|\s+"
_SPACES = _any(_BLANK_LINES, _BARE_SPACES)

_HAN_AND_KANA = r"[\u4e00-\u9fa5\u3040-\u30ff]+"

_GPT2 = _any("'(?:[stmd]|re|ve|ll)", r" ?\p{L}+", r" ?\p{N}+", _BARE_SYMBOLS, _BARE_SPACES)
_LLAMA3 = _any(_CONTRACTION, _WORD, _THREE_DIGITS, _SYMBOLS, _SPACES)
_QWEN2 = _any(_CONTRACTION, _WORD, _DIGIT, _SYMBOLS, _SPACES)
_QWEN35 = _any(_CONTRACTION, _MARKED_WORD, _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES)
_GPT4O = _any(_CASED_WORD + _AND_CONTRACTION, _THREE_DIGITS, _PATH_SYMBOLS, _SPACES)
_TEKKEN = _any(_CASED_WORD, _DIGIT, _PATH_SYMBOLS, _SPACES)
_TEKKEN_NUM3 = _any(_CASED_WORD, _THREE_DIGITS + _THOUSANDS, _PATH_SYMBOLS, _SPACES)
_BLOOM = r" ?[^\s()|.,!?…。，、\u0964\u06d4\u060c]+"

_DEEPSEEK_ASIAN = r"[[\u0800-\u9fa5\uac00-\ud7ff]--\s]+"
_DEEPSEEK_LETTERS = (
    r"\s?[[\p{Lu}\p{Ll}\p{Lt}\u0295]&&[A-\u0556\u10a0-\u10c5\u13a0-\u13fd\u1c90-\u2cf3\ua640-\ua78e"
    r"\uab70-\U000104fb\U00010c80-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943]]+"
)
_DEEPSEEK_SYMBOLS = r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f、。]+"
_DEEPSEEK3_WORD = _any(_ASCII_PUNCTUATION + "[A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+")
_DEEPSEEK3 = _any(_DEEPSEEK3_WORD, _PUNCTUATION, _SPACES)

_AFMOE_ASIAN = (
    r"[\u0e40-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u2f00-\u2fdf\u3040-\u30ff\u3400-\u4dbf"
    r"\u4e00-\ufaff\uff65-\uff9f]+"
)
_CHAMELEON = ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", _DIGIT)
_EXAONE_PHRASE = _LEAD + r"\p{L}\p{M}*(?: ?\p{L}\p{M}*)*"
_FLINT = _any(_MARKED_WORD + _AND_CONTRACTION, _PUNCTUATION, _SPACES)
_JAIS2_SPACES = _any(_BLANK_LINES, *(rf"\s{{{1 << power}}}(?!\S)" for power in range(9, 0, -1)), r"\s")
_K2_HORIZON_WORD = _LEAD + r"[\p{L}\p{M}\u200c\u200d]+"
_KIMI_HAN = (
    r"[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ebef"
    r"\U0002f800-\U0002fa1f]"
)
_KIMI_WORD = rf"{_LEAD}[\p{{L}}--{_KIMI_HAN}]+{_AND_CONTRACTION}"
_TINY_AYA = _any(_MARKED_WORD + _AND_CONTRACTION, _THREE_DIGITS, _PATH_SYMBOLS, _SPACES)
_YOUTU = _any(_MARKED_WORD + _AND_CONTRACTION, _DIGIT, _PATH_SYMBOLS, _SPACES)
_YOUTU_ASIAN = _any(
    r"[\uac00-\ud7a3\u3131-\u318e]+",
    r"[！…“”‘’—：；，\u3001-\u303f\ufe30-\ufe4f]+",
    r"[\u3105-\u312f]+",
    _HAN_AND_KANA,
)

# The names that share a row are separated by spaces.
_ROWS = {
    "gpt-2 a.x-4.0 exaone4 gigachat granite-docling jais jina-de jina-es jina-v1-en mellum modern-bert mpt "
    "olmo phi-2 roberta-bpe trillion": PreTokenizer((_GPT2,)),
    "smollm codeshell command-r exaone mellum2 minerva-7b refact starcoder": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe falcon-h1 falcon3 jina-v5-nano lfm2 llama-v3 llama3 midm-2.0": PreTokenizer(
        (_LLAMA3,), whole_words=True, adds_bos=True
    ),
    "smaug-bpe chatglm-bpe dbrx": PreTokenizer((_LLAMA3,)),
    "glm4 glm5": PreTokenizer((_LLAMA3,), whole_words=True),
    "qwen2 bailingmoe bailingmoe2 deepseek-r1-qwen domyn-edge f2llmv2 grok-2 hunyuan kormo llada-moe megrez "
    "solar-open stablelm2": PreTokenizer((_QWEN2,)),
    "qwen35": PreTokenizer((_QWEN35,)),
    "gpt-4o kanana2 llama4 minimax-m2 talkie": PreTokenizer((_GPT4O,)),
    "granite-embed-multi-97m inkling2": PreTokenizer((_GPT4O,), whole_words=True),
    "tekken pixtral": PreTokenizer((_TEKKEN,), whole_words=True, adds_bos=True),
    "tekken-num3": PreTokenizer((_TEKKEN_NUM3,), whole_words=True, adds_bos=True),
    "gemma4 granite-embed-multi-311m": PreTokenizer(
        (_LINES,), byte_level=False, whole_newlines=True, needs_bos=True
    ),
    "domyn-small sarvam-moe": PreTokenizer((_LINES,), byte_level=False),
    "deepseek-llm": PreTokenizer(
        (_NEWLINE, _DEEPSEEK_LETTERS, _DEEPSEEK_SYMBOLS, r"\s+\Z", _DEEPSEEK_ASIAN, _DIGITS)
    ),
    "deepseek-coder": PreTokenizer((_NEWLINE, r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, _DIGIT)),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK3)),
    "afmoe": PreTokenizer((_AFTER_THOUSANDS, _AFMOE_ASIAN, _DEEPSEEK3)),
    "bloom gpt3-finnish poro-chat": PreTokenizer((_BLOOM,)),
    "chameleon": PreTokenizer((*_CHAMELEON, _any(r"\p{P}", _ASCII_PUNCTUATION), _GPT2), adds_bos=True),
    "cohere2moe tiny_aya": PreTokenizer((_AFTER_THOUSANDS, _TINY_AYA)),
    "exaone-moe": PreTokenizer(
        (_any(_CONTRACTION, _EXAONE_PHRASE, _DIGIT, _BARE_SYMBOLS + r"[\r\n/]?", _SPACES),)
    ),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "flint": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, _FLINT), stop_texts=("<|user|>", "<|observation|>")),
    "jais-2": PreTokenizer((_any(_CONTRACTION, _WORD, _THREE_DIGITS, _SYMBOLS, _JAIS2_SPACES),)),
    "k2-horizon": PreTokenizer(
        (_any(_CONTRACTION, "'ſ", _K2_HORIZON_WORD, _THREE_DIGITS, _SYMBOLS, _SPACES),)
    ),
    "kimi-k2": PreTokenizer((_any(_KIMI_HAN + "+", _KIMI_WORD, _THREE_DIGITS, _SYMBOLS, _SPACES),)),
    "laguna": PreTokenizer((_LINES, _QWEN2)),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _LLAMA3), whole_words=True),
    "seed-coder": PreTokenizer((_any(_CONTRACTION, _WORD, _DIGIT, _BARE_SYMBOLS, _SPACES),)),
    "spark2_5": PreTokenizer(
        (
            _THREE_DIGITS,
            _HAN_AND_KANA,
            _any(_DEEPSEEK3_WORD, _BARE_PUNCTUATION, _NEWLINE, _BARE_SPACES),
            _DIGIT,
        )
    ),
    "superbpe": PreTokenizer((_DIGITS, "(?=(?:[0-9]{3})+(?![0-9]))")),
    "ufakzeka": PreTokenizer((_any(_WORD, _DIGIT, _SYMBOLS, _SPACES),)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    "youtu": PreTokenizer((_YOUTU_ASIAN, _YOUTU), whole_words=True),
    "zonos3": PreTokenizer((_any(_THREE_DIGITS, r" ?[^\s\p{L}\p{N}]{2,}[\r\n/]*", r" +(?!\S)"),)),
}
PRE_TOKENIZERS = {name: row for names, row in _ROWS.items() for name in names.split()}


def split_words(text: str, patterns: tuple[str, ...]) -> list[str]:
    """The matches and the text between them. Each pattern cuts the pieces that the last one left."""
    pieces = [text]
    for pattern in patterns:
        split = _splitter(pattern)
        pieces = [part for piece in pieces for part in split(piece) if part]
    return pieces


@cache
def _splitter(pattern: str) -> Callable[[str], list[str]]:
    # Version 1 of the syntax can subtract and intersect character classes.
    return require("regex").compile(f"(?V1)({pattern})").split
