"""A checkpoint's vocabulary, from tokenizer.json, tokenizer.model, tekken.json, vocab.json or vocab.txt.

Each reader fills a `TokenTable`, and returns the other `tokenizer.ggml` settings.
"""

import base64
import re
from pathlib import Path
from typing import Any

from tljax._extras import require
from tljax.llm.files.disk import read_json, read_whole
from tljax.llm.files.model_file import shown
from tljax.llm.files.token_table import BYTE_TO_LETTER, TokenType

MAX_TOKENS = 1 << 21
_SURROGATE = re.compile("[\ud800-\udfff]")

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN35 = _QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_EACH_DIGIT = r"\p{N}"


def _by_case(suffix: str, digits: str) -> str:
    words = [
        rf"[^\r\n\p{{L}}\p{{N}}]?{word}{suffix}" for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
    ]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"])


_TEKKEN = _by_case("", _EACH_DIGIT)
_GPT4O = _by_case("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}")
# DeepSeek's files hold line breaks and Asian letters themselves, not their escapes.
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
# V2 lists some eighty ranges of cased letters. That pattern is known by its first and last ones.
_CASED_ENDS = "\\s?[A-Za-z\xb5\xc0-\xd6", "\U0001e900-\U0001e943]+"
_DEEPSEEK2 = (
    "[\r\n]",
    "".join(_CASED_ENDS),
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    _EACH_DIGIT,  # llama.cpp keeps digits together, which is the same since the vocabulary merges none
)

# By the patterns applied in turn, and whether a whole word in the vocabulary skips merging.
_RULE_NAMES: dict[tuple[tuple[str | None, ...], bool], str] = {
    ((_GPT2,), False): "gpt-2",
    ((_EACH_DIGIT, _GPT2), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "smaug-bpe",
    ((_QWEN2,), False): "qwen2",
    ((_QWEN35,), False): "qwen35",
    ((_TEKKEN,), True): "tekken",
    ((_GPT4O,), False): "gpt-4o",
    ((_GPT4O,), True): "gpt-4o",
    (_DEEPSEEK2, False): "deepseek-llm",
    (_DEEPSEEK3, False): "deepseek-v3",
}
# vocab.json leaves the pre-tokenizer to the tokenizer's class.
_CLASSES: dict[str, dict[str, Any]] = {
    "GPT2Tokenizer": {"pre": "gpt-2"},
    "Qwen2Tokenizer": {"pre": "qwen2", "normalizer.nfc": True},
}
_TEKKEN_PATTERNS = {_TEKKEN: "tekken", _by_case("", r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"): "tekken-num3"}
# The one form of WordPiece that is implemented, by the keys of tokenizer.json and tokenizer_config.json.
_WORDPIECE = {
    "tokenizer_class": "BertTokenizer",
    "normalizer": "BertNormalizer",
    "pre_tokenizer": "BertPreTokenizer",
    "continuing_subword_prefix": "##",
    "max_input_chars_per_word": 100,
    "clean_text": True,
    "handle_chinese_chars": True,
    "tokenize_chinese_chars": True,
}
_WORDPIECE_ROLES = {
    "cls": ("bos",),
    "sep": ("eos", "seperator"),
    "unk": ("unknown",),
    "pad": ("padding",),
    "mask": ("mask",),
}
# The early tekken.json files do not list their control tokens.
_EARLY_TEKKEN_CONTROL = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] "
    "[TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] "
    "[/SYSTEM_PROMPT] [TOOL_CONTENT]"
)


class TokenTable:
    """GGUF's table of tokens, with one row for each row of the embedding."""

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


def _by_id(path: Path, vocabulary: dict[str, int]) -> dict[int, str]:
    """A vocabulary that JSON gives by text."""
    texts: dict[int, str] = {}
    for text, index in vocabulary.items():
        if texts.setdefault(index, text) != text:
            raise ValueError(
                f"{path} gives the id {shown(index)} to both {shown(texts[index])} and {shown(text)}"
            )
    return texts


def read_sentencepiece(path: Path, table: TokenTable) -> dict[str, Any]:
    malformed = require("google.protobuf.message").DecodeError
    try:
        model = require("sentencepiece.sentencepiece_model_pb2").ModelProto.FromString(read_whole(path))
    except malformed:
        raise ValueError(f"{path} is truncated or is not a SentencePiece model") from None
    if model.trainer_spec.model_type != model.trainer_spec.BPE:
        raise ValueError(f"{path} is not a SentencePiece model of the BPE kind; unigram is not supported")
    if model.normalizer_spec.precompiled_charsmap or model.normalizer_spec.remove_extra_whitespaces:
        raise ValueError(f"{path} normalizes its text or removes spaces from it, which is not supported")
    for index, piece in enumerate(model.pieces):
        # GGUF's user-defined tokens are another thing: they keep their ▁, and a space is put after each.
        kind = TokenType.NORMAL if piece.type == TokenType.USER_DEFINED else piece.type
        table.put(index, piece.piece, kind, piece.score)
    return {"model": "llama", "pre": "default", "add_space_prefix": model.normalizer_spec.add_dummy_prefix}


def read_tekken(path: Path, table: TokenTable) -> dict[str, Any]:
    """Mistral's file ranks byte strings. A token's merges are all the ways to cut it into two others."""
    described = read_json(path)
    config = described["config"]
    if config["pattern"] not in _TEKKEN_PATTERNS:
        raise ValueError(f"{path}: the pattern {shown(config['pattern'])} is not supported")
    first, size = config["default_num_special_tokens"], config["default_vocab_size"]
    if not 0 <= first <= size <= len(table.tokens):
        raise ValueError(f"{path} has {size:,} tokens, but vocab_size is {len(table.tokens)}")
    control = {token["rank"]: token["token_str"] for token in described.get("special_tokens") or ()}
    control = control or dict(enumerate(_EARLY_TEKKEN_CONTROL.split()))
    for index in range(first):
        table.put(index, control.get(index, f"<SPECIAL_{index}>"), TokenType.CONTROL)
    ranks = {
        base64.b64decode(token["token_bytes"]).decode("latin-1").translate(BYTE_TO_LETTER): rank
        for rank, token in enumerate(described["vocab"][: size - first])
    }
    merges = []
    for text, rank in ranks.items():
        table.put(first + rank, text, TokenType.NORMAL)
        pairs = ((text[:at], text[at:]) for at in range(1, len(text)))
        known = sorted((ranks[a], ranks[b], f"{a} {b}") for a, b in pairs if a in ranks and b in ranks)
        merges += [merge for _, _, merge in known]
    return {"model": "gpt2", "pre": _TEKKEN_PATTERNS[config["pattern"]], "merges": merges}


def read_vocab_json(path: Path, options: dict[str, Any], table: TokenTable) -> dict[str, Any]:
    name = (options.get("tokenizer_class") or "").removesuffix("Fast")
    if name not in _CLASSES:
        raise ValueError(
            f"{path.parent} has vocab.json but no tokenizer.json, and its tokenizer_class {shown(name)} "
            f"is none of {', '.join(_CLASSES)}: save its tokenizer with transformers"
        )
    if options.get("add_prefix_space"):
        raise ValueError(f"{path.parent}: add_prefix_space is not supported with byte-level BPE")
    lines = read_whole(path.with_name("merges.txt")).decode("utf-8-sig", "replace").splitlines()
    merges = [line for line in lines if line and not line.startswith("#version")]
    for merge in merges:
        if merge.count(" ") != 1:
            raise ValueError(
                f"{path.with_name('merges.txt')}: the line {shown(merge)} is not a pair of tokens"
            )
    for index, text in _by_id(path, read_json(path)).items():
        table.put(index, text, TokenType.NORMAL)
    return {"model": "gpt2", "merges": merges} | _CLASSES[name]


def read_tokenizer_json(
    path: Path, described: dict[str, Any], table: TokenTable, is_gemma4: bool
) -> dict[str, Any]:
    """Versions 1.0 and 2.0 are understood."""
    model = described["model"]
    has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model.get("type", "BPE") != "BPE" or has_affixes:
        raise ValueError(
            f"{path}: only byte-level BPE, SentencePiece BPE and WordPiece tokenizers are supported"
        )
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    texts = _by_id(path, model["vocab"])
    normalizers = _steps(described.get("normalizer"), "normalizers")
    splitters = _steps(described.get("pre_tokenizer"), "pretokenizers")
    splitters += _steps(described.get("piece_normalizer"), "piece_normalizers")
    if model.get("byte_fallback"):
        prepends = _prepends(path, normalizers + splitters)
        if not is_gemma4:
            _fill_pieces(table, texts, _scores(merges), -float(len(merges)))
            return {"model": "llama", "pre": "default", "add_space_prefix": prepends}
        if prepends:
            raise ValueError(f"{path} puts a space before the text, which is not supported for Gemma 4")
        _fill_pieces(table, texts, {}, -1000.0)
        return {"model": "gemma4", "add_space_prefix": False, "merges": merges}
    settings: dict[str, Any] = {"model": "gpt2", "pre": _rule_name(path, model, splitters), "merges": merges}
    for step in normalizers:
        if step["type"] != "NFC":
            raise ValueError(f"{path}: the normalizer {shown(step['type'])} is not supported")
        settings["normalizer.nfc"] = True
    for index, text in texts.items():
        table.put(index, text, TokenType.NORMAL)
    return settings


def read_wordpiece(
    folder: Path, described: dict[str, Any], options: dict[str, Any], table: TokenTable
) -> dict[str, Any]:
    """From tokenizer.json, or else from vocab.txt. As in transformers, the `options` outrank the former."""
    path = folder / ("tokenizer.json" if described else "vocab.txt")
    if described:
        model, normalizer = described["model"], described.get("normalizer") or {}
        found = model | {
            "normalizer": normalizer.get("type"),
            "pre_tokenizer": (described.get("pre_tokenizer") or {}).get("type"),
        }
        texts = _by_id(path, model["vocab"])
    else:
        lines = read_whole(path).decode("utf-8-sig", "replace").replace("\r\n", "\n").removesuffix("\n")
        texts, normalizer, found = dict(enumerate(lines.split("\n"))), {}, {}
        found["tokenizer_class"] = (options.get("tokenizer_class") or "BertTokenizer").removesuffix("Fast")
    for key, value in (normalizer | options | found).items():
        is_stated = key != "tokenizer_class" or not described
        if is_stated and _WORDPIECE.get(key, value) != value:
            raise ValueError(f"{path}: WordPiece with {key} = {shown(value)} is not supported")
    for index, text in texts.items():
        table.put(index, text[2:] if text.startswith("##") and text != "##" else "▁" + text, TokenType.NORMAL)
    ids = {text: index for index, text in texts.items()}
    settings: dict[str, Any] = {"model": "bert"}
    for role, keys in _WORDPIECE_ROLES.items():
        named = options.get(f"{role}_token") or found.get(f"{role}_token") or f"[{role.upper()}]"
        if (text := named["content"] if isinstance(named, dict) else named) in ids:
            table.put(ids[text], text, TokenType.CONTROL)
            settings |= {f"{key}_token_id": ids[text] for key in keys}
        elif role not in ("pad", "mask"):
            raise ValueError(f"{path} lacks the token {shown(text)}")
    lowers = bool(options.get("do_lower_case", normalizer.get("lowercase", True)))
    strips = options.get("strip_accents", normalizer.get("strip_accents"))
    return settings | {
        "normalizer.lowercase": lowers,
        "normalizer.strip_accents": lowers if strips is None else bool(strips),
    }


def closing_id(described: dict[str, Any]) -> int | None:
    """The token that the post-processor puts after a text, if any."""
    for step in _steps(described.get("post_processor"), "processors"):
        match step.get("single"):
            case [_, *_, {"SpecialToken": {"id": name}}]:
                return step["special_tokens"][name]["ids"][-1]
            case [_, *_, {"ids": [*_, last]}]:
                return last
    return None


def adds_bos(described: dict[str, Any]) -> bool:
    steps = _steps(described.get("post_processor"), "processors")
    return any(step["single"][0].keys() & {"SpecialToken", "ids"} for step in steps if "single" in step)


def _rule_name(path: Path, model: dict[str, Any], splitters: list[dict[str, Any]]) -> str:
    byte_level = model.get("byte_level") or any(step["type"] == "ByteLevel" for step in splitters)
    patterns = tuple(pattern for step in splitters for pattern in _patterns(step))
    name = _RULE_NAMES.get((patterns, bool(model.get("ignore_merges"))))
    if name is None or not byte_level:
        supported = ", ".join(dict.fromkeys(_RULE_NAMES.values()))
        raise ValueError(f"{path}: its pre-tokenizer is none of the supported {supported}")
    return name


def _steps(component: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    return [step for part in component[key] for step in _steps(part, key)]


def _patterns(step: dict[str, Any]) -> list[str | None]:
    """The patterns by which a pre-tokenizer step splits; None stands for anything else that it does."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return [_GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [_EACH_DIGIT]
        case {"type": "Split", "pattern": {"Regex": str(pattern) | {"pattern": pattern}}}:
            behavior = step.get("behavior", "Isolated")
            # Phi-4 keeps only the matches, which is the same for a pattern that matches every character.
            keeps_matches = behavior == "Removed" and step.get("invert") and pattern != _EACH_DIGIT
            if behavior == "Isolated" or keeps_matches:
                is_cased = pattern.startswith(_CASED_ENDS[0]) and pattern.endswith(_CASED_ENDS[1])
                return ["".join(_CASED_ENDS) if is_cased else pattern]
    return [None]


def _prepends(path: Path, steps: list[dict[str, Any]]) -> bool:
    """Whether a SentencePiece-style pipeline puts a space before the text."""
    prepends = replaced = False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                prepends = True
            case {"type": "Metaspace", "replacement": "▁"}:
                scheme = step.get("prepend_scheme", step.get("prepend"))
                prepends |= scheme != "never" and step.get("add_prefix_space", True)
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                replaced = True
            case {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"} if replaced:
                pass  # Gemma's, which finds no space left to split at
            case _:
                raise ValueError(
                    f"{path}: the step {shown(step['type'])} is not supported with byte fallback"
                )
    return prepends


def _scores(merges: list[str]) -> dict[str, float]:
    """SentencePiece merges the pair with the best score, so an earlier merge gets a higher one."""
    scores: dict[str, float] = {}
    for rank, merge in enumerate(merges):
        scores.setdefault(merge.replace(" ", "", 1), -float(rank))
    return scores


def _fill_pieces(table: TokenTable, texts: dict[int, str], scores: dict[str, float], default: float) -> None:
    for index, text in texts.items():
        is_byte = text.startswith("<0x") and re.fullmatch(r"<0x[0-9A-F]{2}>", text)
        table.put(index, text, TokenType.BYTE if is_byte else TokenType.NORMAL, scores.get(text, default))
