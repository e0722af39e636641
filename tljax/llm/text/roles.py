"""Files often leave a token's role unsaid, so llama.cpp knows some tokens by their text."""

from collections.abc import Callable, Container

from tljax.llm.files.token_table import STOP_TEXTS

# Fill-in-the-middle tokens, by the keys that would name them. Where one does, the texts mean nothing.
_INFILL_MARKERS = {
    "fim_pre prefix": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> "
    "<|prefix|>",
    "fim_suf suffix": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> "
    "<|suffix|>",
    "fim_mid middle": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> "
    "<|middle|>",
}
_INFILL_STOPS = {
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
STOP_ROLES = ("eos", "eot", "eom", *_INFILL_STOPS)


def stop_texts(is_named: Callable[[str], bool]) -> list[str]:
    """The texts that end generation. `is_named` tells whether the file has a key for a role."""
    return [*STOP_TEXTS, *_unnamed(_INFILL_STOPS, is_named)]


def infill_texts(is_named: Callable[[str], bool]) -> list[str]:
    """The texts that are control tokens, but do not end generation."""
    return _unnamed(_INFILL_MARKERS, is_named)


def end_is_inside_turns(tokens: Container[str]) -> bool:
    """In gpt-oss and Solar, `<|end|>` closes a message, of which a turn has several."""
    calls = "<|call|>" in tokens or "<|calls|>" in tokens
    return calls and ("<|return|>" in tokens or "<|flush|>" in tokens)


def closing_s_is_html(tokens: Container[str]) -> bool:
    """In Gemma 4 and Beam, `</s>` is ordinary text."""
    return "<|tool_response>" in tokens or '<rfl:parameter name="' in tokens


def _unnamed(table: dict[str, str], is_named: Callable[[str], bool]) -> list[str]:
    unnamed = [texts for roles, texts in table.items() if not any(map(is_named, roles.split()))]
    return " ".join(unnamed).split()
