"""A checkpoint's tokenizer files as GGUF metadata."""

from pathlib import Path
from typing import Any

import numpy as np

from tljax.llm.files.disk import read_json, read_whole
from tljax.llm.files.pretrained.added_tokens import add_tokens
from tljax.llm.files.pretrained.sentencepiece import read_sentencepiece
from tljax.llm.files.pretrained.tokenizer_json import adds_bos, read_tokenizer_json
from tljax.llm.files.pretrained.vocab_json import read_vocab_json
from tljax.llm.files.token_table import PHI3_KEEP_SPACE, PHI3_NAME, STOP_TEXTS, TokenTable, TokenType

_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "mask": "mask"}
# llama.cpp's converter names a pre-tokenizer after the vocabulary, whatever the files describe.
# By what they describe, whether they add BOS, and a token that gives the vocabulary away.
_KNOWN_VOCABULARIES = {
    ("smollm", False, "<commit_before>"): "refact",  # Granite
    ("gpt-2", False, "<commit_before>"): "refact",  # transformers drops the rule for digits when it saves
    ("gpt-2", False, "<repo_name>"): "smollm",
    ("smaug-bpe", False, "<|endofprompt|>"): "dbrx",  # Phi-4
    ("llama-bpe", False, "<|begin_of_text|>"): "smaug-bpe",  # SmolLM3
    ("llama-bpe", True, "<SPECIAL_999>"): "pixtral",  # some of Mistral's were published with Llama's pattern
}
# Of two names for one key, the later wins.
_SAMPLING_KEYS: dict[str, tuple[str, type]] = {
    "top_k": ("top_k", np.int32),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "temperature": ("temp", float),
    "repetition_penalty": ("penalty_repeat", float),
    "penalty_repeat": ("penalty_repeat", float),
    "penalty_last_n": ("penalty_last_n", np.int32),
    "xtc_probability": ("xtc_probability", float),
    "xtc_threshold": ("xtc_threshold", float),
    "mirostat": ("mirostat", np.int32),
    "mirostat_tau": ("mirostat_tau", float),
    "mirostat_eta": ("mirostat_eta", float),
    "sequence": ("sequence", str),
}


def tokenizer_metadata(
    folder: Path, config: dict[str, Any], vocab_size: int, name: str = ""
) -> dict[str, Any]:
    """The tokenizer's keys, and the model's `name` in a form that does not change its ids."""
    try:
        return _metadata(folder, config, vocab_size, name)
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        # These files are deep JSON with no schema; whatever is misshapen surfaces as one of the above.
        raise ValueError(
            f"{folder} has malformed tokenizer files ({type(error).__name__}: {error})"
        ) from error


def _metadata(folder: Path, config: dict[str, Any], vocab_size: int, name: str) -> dict[str, Any]:
    described = read_json(folder / "tokenizer.json")
    options = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    table = TokenTable(folder, vocab_size)
    is_gemma4 = config.get("model_type", "").startswith("gemma4")
    prefers_pieces = not described or (described["model"].get("byte_fallback") and not is_gemma4)
    if (folder / "tokenizer.model").exists() and prefers_pieces:
        settings = read_sentencepiece(folder / "tokenizer.model", table)
    elif described:
        settings = read_tokenizer_json(folder / "tokenizer.json", described, table, is_gemma4)
    elif (folder / "vocab.json").exists():
        settings = read_vocab_json(folder / "vocab.json", options, table)
    else:
        return {"tokenizer.ggml.model": "none"}
    if settings["model"] == "llama" and options.get("add_prefix_space") is not None:
        settings["add_space_prefix"] = bool(options["add_prefix_space"])
    add_tokens(table, folder, described, options, settings)
    settings |= {"tokens": table.tokens, "token_type": np.array(table.types, np.int32)}
    if settings["model"] != "gpt2":
        settings["scores"] = np.array(table.scores, np.float32)
    configs = [config, config.get("text_config") or {}, read_json(folder / "generation_config.json")]
    settings |= _special_ids(table, options, configs)
    settings["add_bos_token"] = "bos_token_id" in settings and _wants_bos(
        settings["model"], described, options
    )
    for (pre, bos, token), known in _KNOWN_VOCABULARIES.items():
        if (pre, bos) == (settings.get("pre"), settings["add_bos_token"]) and token in table.tokens:
            settings["pre"] = known
            break
    # Qwen 3.5's files may name Qwen 2's class, or hold its pattern. transformers overrules both.
    if settings.get("pre") == "qwen2" and config.get("model_type", "").startswith("qwen3_5"):
        settings["pre"] = "qwen35"
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    if template := _chat_template(folder, options):
        metadata["tokenizer.chat_template"] = template
    added = [*(described.get("added_tokens") or ()), *options.get("added_tokens_decoder", {}).values()]
    return metadata | {"general.name": _name_for(name, added, table)}


def _name_for(name: str, added: list[dict[str, Any]], table: TokenTable) -> str:
    """GGUF has no key for tokens that swallow the white space after them: llama.cpp goes by Phi-3's name."""
    if any(token.get("rstrip") for token in added) and {"</s>", *PHI3_KEEP_SPACE} <= set(table.tokens):
        return name if PHI3_NAME.search(name) else f"{name} (Phi-3)"
    return PHI3_NAME.sub(r"\1 3", name)


def _wants_bos(model: str, described: dict[str, Any], options: dict[str, Any]) -> bool:
    if model == "gemma4":
        return True
    if described.get("post_processor") is not None:
        return adds_bos(described)
    return bool(options.get("add_bos_token", model == "llama" and not described))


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
    template = read_json(folder / "chat_template.json").get("chat_template") or options.get("chat_template")
    if isinstance(template, list):
        return next((choice["template"] for choice in template if choice["name"] == "default"), None)
    return template


def generation_metadata(folder: Path) -> dict[str, Any]:
    """generation_config.json, with the keys and types of llama.cpp's converter."""
    path = folder / "generation_config.json"
    given, metadata = read_json(path), {}
    for name, value in ((name, given.get(name)) for name in (*_SAMPLING_KEYS, "suppress_tokens")):
        try:
            if value is not None and name in _SAMPLING_KEYS:
                metadata[f"general.sampling.{_SAMPLING_KEYS[name][0]}"] = _SAMPLING_KEYS[name][1](value)
            elif value:
                metadata["tokenizer.ggml.suppress_tokens"] = np.array(value, np.int32).reshape(len(value))
        except (TypeError, ValueError, OverflowError):
            raise ValueError(f"{path}: {name} cannot be {value!r:.60}") from None
    return metadata
