"""Reading tokenizer.json, and recognising which of GGUF's named rules it describes."""

import re
from pathlib import Path
from typing import Any

from tljax.llm.files.model_file import shown
from tljax.llm.files.token_table import TokenTable, TokenType, by_id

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
}


def read_tokenizer_json(
    path: Path, described: dict[str, Any], table: TokenTable, is_gemma4: bool
) -> dict[str, Any]:
    """Fill `table`, and return the other `tokenizer.ggml` settings. Versions 1.0 and 2.0 are understood."""
    model = described["model"]
    has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model.get("type", "BPE") != "BPE" or has_affixes:
        raise ValueError(f"{path}: only byte-level BPE and SentencePiece BPE tokenizers are supported")
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    texts = by_id(path, model["vocab"])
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
                return [pattern]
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
