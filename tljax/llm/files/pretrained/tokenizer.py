"""A checkpoint's tokenizer files as GGUF metadata."""

from pathlib import Path
from typing import Any

import numpy as np

from tljax.llm.files.disk import read_json, read_whole
from tljax.llm.files.pretrained.sentencepiece import read_sentencepiece
from tljax.llm.files.pretrained.tokenizer_json import adds_bos, read_tokenizer_json
from tljax.llm.files.token_table import STOP_TEXTS, TokenTable, TokenType, looks_like_control

_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def tokenizer_metadata(folder: Path, config: dict[str, Any], vocab_size: int) -> dict[str, Any]:
    try:
        return _metadata(folder, config, vocab_size)
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        # These files are deep JSON with no schema; whatever is misshapen surfaces as one of the above.
        raise ValueError(
            f"{folder} has malformed tokenizer files ({type(error).__name__}: {error})"
        ) from error


def _metadata(folder: Path, config: dict[str, Any], vocab_size: int) -> dict[str, Any]:
    described = read_json(folder / "tokenizer.json")
    options = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    table = TokenTable(folder, vocab_size)
    if (folder / "tokenizer.model").exists() and (not described or described["model"].get("byte_fallback")):
        settings = read_sentencepiece(folder / "tokenizer.model", table)
    elif described:
        settings = read_tokenizer_json(folder / "tokenizer.json", described, table)
    elif (folder / "vocab.json").exists():
        raise ValueError(
            f"{folder} has vocab.json but no tokenizer.json: save its tokenizer with transformers"
        )
    else:
        return {"tokenizer.ggml.model": "none"}
    _add_tokens(table, folder, described, options)
    settings |= {"tokens": table.tokens, "token_type": np.array(table.types, np.int32)}
    if settings["model"] == "llama":
        settings["scores"] = np.array(table.scores, np.float32)
        if options.get("add_prefix_space") is not None:
            settings["add_space_prefix"] = bool(options["add_prefix_space"])
    settings |= _special_ids(table, options, [config, read_json(folder / "generation_config.json")])
    by_default = adds_bos(described) if described else True
    settings["add_bos_token"] = "bos_token_id" in settings and bool(options.get("add_bos_token", by_default))
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    if template := _chat_template(folder, options):
        metadata["tokenizer.chat_template"] = template
    return metadata


def _add_tokens(table: TokenTable, folder: Path, described: dict[str, Any], options: dict[str, Any]) -> None:
    added = {index: {"content": text} for text, index in read_json(folder / "added_tokens.json").items()}
    added |= {token["id"]: token for token in described.get("added_tokens") or ()}
    added |= {int(index): token for index, token in options.get("added_tokens_decoder", {}).items()}
    for index, token in added.items():
        text = token["content"]
        if token.get("special") or looks_like_control(text):
            table.put(index, text, TokenType.CONTROL, -1000.0)
        else:
            table.put(index, text.replace("▁", " "), TokenType.USER_DEFINED, -1000.0)


def _special_ids(table: TokenTable, options: dict[str, Any], configs: list[dict[str, Any]]) -> dict[str, int]:
    ids = {}
    for role, gguf_role in _ROLES.items():
        named = options.get(f"{role}_token")
        text = named["content"] if isinstance(named, dict) else named
        candidates: list[Any] = [table.tokens.index(text)] if text in table.tokens else []
        for config in configs:
            listed = config.get(f"{role}_token_id")
            candidates += listed if isinstance(listed, list) else [listed]
        valid = dict.fromkeys(i for i in candidates if isinstance(i, int) and 0 <= i < len(table.tokens))
        if not valid:
            continue
        ids[f"{gguf_role}_token_id"], *others = valid
        if role == "eos":
            # GGUF has two more keys for tokens that end generation and are not known by their text.
            stops = [
                i for i in others if table.types[i] == TokenType.CONTROL and table.tokens[i] not in STOP_TEXTS
            ]
            ids |= dict(zip(("eot_token_id", "eom_token_id"), stops, strict=False))
    return ids


def _chat_template(folder: Path, options: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_whole(folder / "chat_template.jinja").decode("utf-8-sig", "replace").replace("\r\n", "\n")
    template = options.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        return next((choice["template"] for choice in template if choice["name"] == "default"), None)
    return template
