"""A checkpoint's added tokens, with the types that llama.cpp's converter gives them."""

from pathlib import Path
from typing import Any

from tljax.llm.files.disk import read_json
from tljax.llm.files.token_table import GEMMA4_QUOTE, TokenTable, TokenType, looks_like_control

_SCORE = -1000.0
# Gemma does not mark these as special, nor <unused0> and onwards.
_UNMARKED = ("<pad>", "<mask>", "<2mass>", "[@BOS@]")
# Gemma 4's marks for thoughts and tool calls, which have to show in what it writes.
_GEMMA4_VISIBLE = (
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    GEMMA4_QUOTE,
)


def add_tokens(
    table: TokenTable,
    folder: Path,
    described: dict[str, Any],
    options: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Put them in `table`, over the vocabulary that `settings` describe."""
    added = {index: {"content": text} for text, index in read_json(folder / "added_tokens.json").items()}
    added |= {token["id"]: token for token in described.get("added_tokens") or ()}
    configured = {int(index): token for index, token in options.get("added_tokens_decoder", {}).items()}
    is_gemma4 = settings["model"] == "gemma4"
    for index, token in (added | configured).items():
        text = token["content"]
        is_piece = 0 <= index < len(table.tokens) and table.tokens[index] == text
        if is_gemma4 and text in _GEMMA4_VISIBLE:
            table.put(index, text, TokenType.USER_DEFINED, _SCORE)
        elif token.get("special") or (not is_gemma4 and _is_unmarked_control(text)):
            table.put(index, text, TokenType.CONTROL, _SCORE)
        elif is_piece and (is_gemma4 or (settings.get("add_space_prefix") and index not in configured)):
            # tokenizer.json repeats SentencePiece's user-defined pieces. Cutting at them would add spaces.
            continue
        else:
            table.put(index, text.replace("▁", " "), TokenType.USER_DEFINED, _SCORE)


def _is_unmarked_control(text: str) -> bool:
    return (
        looks_like_control(text) or text in _UNMARKED or (text.startswith("<unused") and text.endswith(">"))
    )
