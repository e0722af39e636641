"""Reading vocab.json and merges.txt, which leave the pre-tokenizer to the tokenizer's class."""

from pathlib import Path
from typing import Any

from tljax.llm.files.disk import read_json, read_whole
from tljax.llm.files.model_file import shown
from tljax.llm.files.token_table import TokenTable, TokenType, by_id

_CLASSES: dict[str, dict[str, Any]] = {
    "GPT2Tokenizer": {"pre": "gpt-2"},
    "Qwen2Tokenizer": {"pre": "qwen2", "normalizer.nfc": True},
}


def read_vocab_json(path: Path, options: dict[str, Any], table: TokenTable) -> dict[str, Any]:
    """Fill `table`, and return the other `tokenizer.ggml` settings."""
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
    for index, text in by_id(path, read_json(path)).items():
        table.put(index, text, TokenType.NORMAL)
    return {"model": "gpt2", "merges": merges} | _CLASSES[name]
