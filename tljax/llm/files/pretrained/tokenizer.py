"""A checkpoint's tokenizer files as GGUF metadata."""

import binascii
import re
from pathlib import Path
from typing import Any

import numpy as np

from tljax.llm.files.disk import read_json, read_whole
from tljax.llm.files.pretrained import vocabularies
from tljax.llm.files.pretrained.vocabularies import TokenTable
from tljax.llm.files.token_table import (
    GEMMA4_QUOTE,
    PHI3_KEEP_SPACE,
    PHI3_NAME,
    STOP_TEXTS,
    TokenType,
    looks_like_control,
)

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "vocab.txt")
NAMED_TEMPLATES = "additional_chat_templates"
_OTHER_VOCABULARIES = ("*tiktoken*", "tokenizer.model.*", "spiece.model")
_TEKKEN_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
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
_ADDED_SCORE = -1000.0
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
    except (AttributeError, IndexError, KeyError, TypeError, binascii.Error) as error:
        # These files are deep JSON with no schema; whatever is misshapen surfaces as one of the above.
        raise ValueError(
            f"{folder} has malformed tokenizer files ({type(error).__name__}: {error})"
        ) from error


def _metadata(folder: Path, config: dict[str, Any], vocab_size: int, name: str) -> dict[str, Any]:
    described = read_json(folder / "tokenizer.json")
    options = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    table, model_type = TokenTable(folder, vocab_size), config.get("model_type", "")
    is_gemma4 = model_type.startswith("gemma4")
    prefers_pieces = not described or (described["model"].get("byte_fallback") and not is_gemma4)
    is_wordpiece = (folder / "vocab.txt").exists()
    if described:  # Early files do not name their model's type.
        is_wordpiece = (
            described["model"].get("type") == "WordPiece" or "max_input_chars_per_word" in described["model"]
        )
    if (folder / "tokenizer.model").exists() and prefers_pieces:
        settings = vocabularies.read_sentencepiece(folder / "tokenizer.model", table)
    elif is_wordpiece:
        settings = vocabularies.read_wordpiece(folder, described, options, table)
        settings["token_type_count"] = max(config.get("type_vocab_size", 1), 1)
    elif described:
        settings = vocabularies.read_tokenizer_json(folder / "tokenizer.json", described, table, is_gemma4)
    elif (folder / "tekken.json").exists():
        settings = vocabularies.read_tekken(folder / "tekken.json", table)
        options |= _TEKKEN_ROLES | {"add_bos_token": True}
    elif (folder / "vocab.json").exists():
        settings = vocabularies.read_vocab_json(folder / "vocab.json", options, table)
    elif others := [path for pattern in _OTHER_VOCABULARIES for path in folder.glob(pattern)]:
        raise ValueError(
            f"{others[0]} is not supported: save the tokenizer as tokenizer.json with transformers"
        )
    else:
        return {"tokenizer.ggml.model": "none"}
    if settings["model"] == "llama" and options.get("add_prefix_space") is not None:
        settings["add_space_prefix"] = bool(options["add_prefix_space"])
    added = _add_tokens(table, folder, described, options, settings)
    settings |= {"tokens": table.tokens, "token_type": np.array(table.types, np.int32)}
    if settings["model"] not in ("gpt2", "bert"):
        settings["scores"] = np.array(table.scores, np.float32)
    configs = [config, config.get("text_config") or {}, read_json(folder / "generation_config.json")]
    if settings["model"] != "bert":
        settings |= _special_ids(table, options, configs)
        settings |= _closing(settings, described, options)
    bos = settings["add_bos_token"] = "bos_token_id" in settings and _wants_bos(settings, described, options)
    for (pre, with_bos, token), known in _KNOWN_VOCABULARIES.items():
        if (pre, with_bos) == (settings.get("pre"), bos) and token in table.tokens:
            settings["pre"] = known
            break
    # Qwen 3.5's and 4's files may name Qwen 2's class, or hold its pattern. transformers overrules both.
    if settings.get("pre") == "qwen2" and model_type.startswith(("qwen3_5", "qwen4")):
        settings["pre"] = "qwen35"
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    return metadata | _chat_templates(folder, options) | {"general.name": _name_for(name, added, table)}


def _add_tokens(
    table: TokenTable,
    folder: Path,
    described: dict[str, Any],
    options: dict[str, Any],
    settings: dict[str, Any],
) -> list[dict[str, Any]]:
    """Put the added tokens in `table`, with the types that llama.cpp's converter gives, and return them."""
    added = {index: {"content": text} for text, index in read_json(folder / "added_tokens.json").items()}
    added |= {token["id"]: token for token in described.get("added_tokens") or ()}
    configured = {int(index): token for index, token in options.get("added_tokens_decoder", {}).items()}
    is_gemma4 = settings["model"] == "gemma4"
    for index, token in (added | configured).items():
        text = token["content"]
        is_piece = 0 <= index < len(table.tokens) and table.tokens[index] == text
        if is_gemma4 and text in _GEMMA4_VISIBLE:
            table.put(index, text, TokenType.USER_DEFINED, _ADDED_SCORE)
        elif token.get("special") or (not is_gemma4 and _is_unmarked_control(text)):
            table.put(index, text, TokenType.CONTROL, _ADDED_SCORE)
        elif is_piece and (is_gemma4 or (settings.get("add_space_prefix") and index not in configured)):
            # tokenizer.json repeats SentencePiece's user-defined pieces. Cutting at them would add spaces.
            continue
        else:
            table.put(index, text.replace("▁", " "), TokenType.USER_DEFINED, _ADDED_SCORE)
    return list((added | configured).values())


def _is_unmarked_control(text: str) -> bool:
    return (
        looks_like_control(text) or text in _UNMARKED or (text.startswith("<unused") and text.endswith(">"))
    )


def _name_for(name: str, added: list[dict[str, Any]], table: TokenTable) -> str:
    """GGUF has no key for tokens that swallow the white space after them: llama.cpp goes by Phi-3's name."""
    if any(token.get("rstrip") for token in added) and {"</s>", *PHI3_KEEP_SPACE} <= set(table.tokens):
        return name if PHI3_NAME.search(name) else f"{name} (Phi-3)"
    return PHI3_NAME.sub(r"\1 3", name)


def _wants_bos(settings: dict[str, Any], described: dict[str, Any], options: dict[str, Any]) -> bool:
    if settings["model"] in ("gemma4", "bert"):
        return True
    if described.get("post_processor") is not None:
        return vocabularies.adds_bos(described)
    return bool(options.get("add_bos_token", settings["model"] == "llama" and not described))


def _closing(settings: dict[str, Any], described: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """GGUF can only add EOS after a text. Qwen3-Embedding adds another token, which then takes that role."""
    eos = settings.get("eos_token_id")
    closing = eos if options.get("add_eos_token") else None
    if described.get("post_processor") is not None:
        closing = vocabularies.closing_id(described)
    if closing is None:
        return {}
    earlier = {} if eos in (None, closing) else {"eot_token_id": eos}
    return earlier | {"eos_token_id": closing, "add_eos_token": True}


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


def _chat_templates(folder: Path, options: dict[str, Any]) -> dict[str, Any]:
    """The default template and the named ones, such as "tool_use". A file outranks a setting."""
    given = read_json(folder / "chat_template.json").get("chat_template") or options.get("chat_template")
    templates = given if isinstance(given, dict) else {"default": given}
    if isinstance(given, list):
        templates = {choice["name"]: choice["template"] for choice in given}
    files = {path.stem: path for path in sorted((folder / NAMED_TEMPLATES).glob("*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        files["default"], templates = folder / "chat_template.jinja", {}
    for name, path in files.items():
        templates[name] = read_whole(path).decode("utf-8-sig", "replace").replace("\r\n", "\n")
    named = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in templates.items() if text}
    if not all(isinstance(text, str) for text in named.values()):
        raise ValueError(f"{folder}: a chat template should be a string")
    keys: dict[str, Any] = {"tokenizer.chat_template": named.pop("default")} if "default" in named else {}
    keys |= {f"tokenizer.chat_template.{name}": text for name, text in named.items()}
    return keys | {"tokenizer.chat_templates": list(named)} if named else keys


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
