"""Resuming from a checkpoint of version 1.

Its digests cover a folder's metadata and a file's records as the first release read them, and both are now
read more fully. So that reading is repeated here, only to tell whether the files are the same. It is part of
the format, and must not follow the readers.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tljax.llm.data import Examples, read
from tljax.llm.data.json_file import JsonValues
from tljax.llm.data.sources import Source
from tljax.llm.data.text_file import read_text, text_chunks
from tljax.llm.files import ModelFile
from tljax.llm.files.disk import read_json
from tljax.llm.files.pretrained.sentencepiece import read_sentencepiece
from tljax.llm.files.pretrained.tokenizer_json import adds_bos, read_tokenizer_json
from tljax.llm.files.token_table import TokenTable, TokenType
from tljax.llm.lora.identity import Identity, contents_digest
from tljax.llm.text import Tokenizer

_MALFORMED = (AttributeError, IndexError, KeyError, TypeError, ValueError)
_SPEAKERS = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
_SETTINGS = (
    "block_count context_length embedding_length feed_forward_length vocab_size attention.head_count "
    "attention.head_count_kv attention.key_length attention.value_length attention.layer_norm_rms_epsilon "
    "rope.dimension_count rope.freq_base rope.scaling.type rope.scaling.factor"
)
_STOP_TEXTS = (
    "</s> <EOT> <end_of_turn> <end_of_utterance> <|end_of_text|> <|endoftext|> <|end|> <|eom_id|> <|eot_id|> "
    "<|im_end|> <｜end▁of▁sentence｜>"
)


def upgraded(
    then: Identity, now: Identity, file: ModelFile, sources: Sequence[Source]
) -> tuple[Identity, list[str]]:
    """`then` with today's digests for whatever is the same, and the names of what is now read otherwise."""
    then, reread = dict(then), []
    metadata = _folder_metadata(file) if file.path.is_dir() else None
    if metadata and contents_digest(metadata, file.tensors) == then.get("model"):
        then["model"] = now["model"]
        reread += ["model"] * (contents_digest(metadata, {}) != contents_digest(file.metadata, {}))
    for what, source in zip(("data", "held-out data"), sources, strict=False):
        reads_alike = then.get(what) == now[what]["records"]
        if reads_alike or (isinstance(source, Path) and then.get(what) in list(_data_digests(source))):
            then[what] = now[what]
            reread += [what] * (not reads_alike)
    return then, reread


def plain_examples(source: Source, tokenizer: Tokenizer, max_length: int) -> Examples | None:
    """For a file that is now refused: only what the first release took from each record, if it took any."""
    if not isinstance(source, Path):
        return None
    try:
        records = [_readable(content, tokenizer, max_length) for content in _contents(source)]
        examples = read([record for record in records if record], tokenizer, max_length)
    except _MALFORMED:
        return None
    examples.name, examples.skipped = f"{source} (roles and texts only)", records.count(None)
    return examples


def _readable(content: Any, tokenizer: Tokenizer, max_length: int) -> dict[str, Any] | None:
    if isinstance(content, str):
        return {"text": content}
    # A turn for which the template has no place used to be dropped.
    for turns in (content, [turn for turn in content if turn["role"] in ("user", "assistant")]):
        with contextlib.suppress(ValueError):
            read([{"messages": turns}], tokenizer, max_length)
            return {"messages": turns}
    return None


def _data_digests(path: Path) -> Iterator[str]:
    """As records, and as a plain text."""
    for contents in (_contents(path), map(read_text, [path])):
        digest = hashlib.sha256()
        try:
            for content in contents:
                digest.update(json.dumps(content).encode())
        except _MALFORMED:
            continue
        yield digest.hexdigest()


def _contents(path: Path) -> Iterator[Any]:
    for _, value in JsonValues(path, text_chunks(path)):
        yield _content({key: field for key, field in value.items() if field is not None})


def _content(record: dict[str, Any]) -> Any:
    if "messages" in record:
        return _turns(record["messages"])
    if "conversations" in record:
        turns = _turns(record["conversations"])
    elif {"instruction", "output"} <= record.keys():
        question = "\n\n".join(filter(None, (record["instruction"], record.get("input"))))
        turns = _turns(question, "user") + _turns(record["output"], "assistant")
    elif {"prompt", "completion"} <= record.keys():
        return _turns(record["prompt"], "user") + _turns(record["completion"], "assistant")
    else:
        return record["text"]
    has_own = any(turn["role"] == "system" for turn in turns)
    return _turns(record["system"], "system") + turns if record.get("system") and not has_own else turns


def _turns(given: Any, role: str = "") -> list[dict[str, str]]:
    if isinstance(given, str):
        return [{"role": role, "content": given}]
    turns = []
    for message in given:
        role, content = (
            message[key] for key in (("role", "content") if "role" in message else ("from", "value"))
        )
        text = content if isinstance(content, str) else "".join(part["text"] for part in content)
        turns.append({"role": _SPEAKERS.get(role.lower(), role.lower()), "content": text})
    return turns


def _folder_metadata(file: ModelFile) -> dict[str, Any] | None:
    """None for a folder that the first release could not have read."""
    config, architecture = read_json(file.path / "config.json"), file.metadata["general.architecture"]
    keys = (f"{architecture}.{key}" for key in _SETTINGS.split())
    metadata = {key: file.metadata[key] for key in keys if key in file.metadata}
    try:
        if config["model_type"] == "mistral" or config.get("use_sliding_window"):
            length = config["max_position_embeddings"]
            metadata[f"{architecture}.context_length"] = min(length, config.get("sliding_window") or length)
        return metadata | _tokenizer_metadata(file.path, config)
    except _MALFORMED:
        return None


def _tokenizer_metadata(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    described = read_json(folder / "tokenizer.json")
    options = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    table = TokenTable(folder, config["vocab_size"])
    if (folder / "tokenizer.model").exists() and (not described or described["model"].get("byte_fallback")):
        settings = read_sentencepiece(folder / "tokenizer.model", table, user_defined=TokenType.USER_DEFINED)
    else:
        settings = read_tokenizer_json(folder / "tokenizer.json", described, table, is_gemma4=False)

    added = {index: {"content": text} for text, index in read_json(folder / "added_tokens.json").items()}
    added |= {token["id"]: token for token in described.get("added_tokens") or ()}
    added |= {int(index): token for index, token in options.get("added_tokens_decoder", {}).items()}
    for index, token in added.items():
        text = token["content"]
        if token.get("special") or (text.startswith(("<|", "<｜")) and text.endswith(("|>", "｜>"))):
            table.put(index, text, TokenType.CONTROL, -1000.0)
        else:
            table.put(index, text.replace("▁", " "), TokenType.USER_DEFINED, -1000.0)

    settings |= {"tokens": table.tokens, "token_type": table.types}
    if settings["model"] == "llama":
        settings["scores"] = np.array(table.scores, np.float32)
        if options.get("add_prefix_space") is not None:
            settings["add_space_prefix"] = bool(options["add_prefix_space"])
    settings |= _special_ids(table, options, [config, read_json(folder / "generation_config.json")])
    wants_bos = options.get("add_bos_token", not described or adds_bos(described))
    settings["add_bos_token"] = "bos_token_id" in settings and bool(wants_bos)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    template = _chat_template(folder, options)
    return metadata | {"tokenizer.chat_template": template} if template else metadata


def _special_ids(table: TokenTable, options: dict[str, Any], configs: list[dict[str, Any]]) -> dict[str, int]:
    ids: dict[str, int] = {}
    for role, key in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
        named = options.get(f"{role}_token")
        text = named["content"] if isinstance(named, dict) else named
        found: list[Any] = [table.tokens.index(text)] if text in table.tokens else []
        for listed in (config.get(f"{role}_token_id") for config in configs):
            found += listed if isinstance(listed, list) else [listed]
        valid = list(dict.fromkeys(i for i in found if isinstance(i, int) and 0 <= i < len(table.tokens)))
        keys = [key, "eot", "eom"] if role == "eos" else [key]
        controls = (i for i in valid[1:] if table.types[i] == TokenType.CONTROL)
        stops = [i for i in controls if table.tokens[i] not in _STOP_TEXTS.split()]
        ids |= {f"{key}_token_id": i for key, i in zip(keys, valid[:1] + stops, strict=False)}
    return ids


def _chat_template(folder: Path, options: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_bytes().decode("utf-8-sig", "replace").replace("\r\n", "\n")
    template = options.get("chat_template") or read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        return next((choice["template"] for choice in template if choice["name"] == "default"), None)
    return template
