"""From records to token ids, with the tokens to learn marked."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tljax._extras import require
from tljax.llm.data.records import Messages, read_records
from tljax.llm.text import Tokenizer
from tljax.llm.text.template import shared_length


class Example(NamedTuple):
    tokens: np.ndarray
    mask: np.ndarray  # true for the tokens that count in the loss


@dataclass
class Dataset:
    """A file's examples. `digest` covers what its records say, not how the file spells them."""

    path: Path
    digest: str
    examples: list[Example] = field(default_factory=list)
    truncated: int = 0
    skipped: int = 0

    def summary(self, max_length: int) -> str:
        tokens, learned = (sum(map(count, self.examples)) for count in (_length, _learned))
        parts = [f"{self.path}: {len(self.examples):,} examples, {tokens:,} tokens, {learned:,} in the loss"]
        if self.truncated:
            parts.append(f"{self.truncated:,} truncated to {max_length:,} tokens (see --max-length)")
        if self.skipped:
            parts.append(f"{self.skipped:,} left out, having no token to learn")
        return "; ".join(parts)


def read_dataset(path: Path, tokenizer: Tokenizer, max_length: int) -> Dataset:
    """Records longer than `max_length` tokens are truncated; a plain text is cut into windows."""
    records, digest = read_records(path), hashlib.sha256()
    dataset = Dataset(path, "")
    with require("tqdm").tqdm(records, "tokenizing", unit="record", leave=False, delay=2) as shown:
        for content, line in shown:
            digest.update(json.dumps(content).encode())
            try:
                whole = _encode(tokenizer, content)
            except (ValueError, TypeError) as error:
                raise ValueError(f"{path}:{line or 1}: {error}") from None
            if line is None:
                dataset.examples += _windows(tokenizer, whole.tokens, max_length)
                continue
            example = Example(whole.tokens[:max_length].copy(), whole.mask[:max_length].copy())
            dataset.truncated += len(whole.tokens) > max_length
            if content and _learned(example):
                dataset.examples.append(example)
            else:
                dataset.skipped += 1
    if not dataset.examples:
        raise ValueError(dataset.summary(max_length))
    dataset.digest = digest.hexdigest()
    return dataset


def _length(example: Example) -> int:
    return len(example.tokens)


def _learned(example: Example) -> int:
    return int(example.mask[1:].sum())


def _encode(tokenizer: Tokenizer, content: Messages | str) -> Example:
    if isinstance(content, str):
        ids, mask = _continuation(tokenizer, "", content)
    elif tokenizer.has_chat_template:
        ids, mask = tokenizer.encode_chat_with_mask(content)
    elif [message["role"] for message in content] == ["user", "assistant"]:
        ids, mask = _continuation(tokenizer, content[0]["content"], content[1]["content"])
    else:
        raise ValueError(
            "this model has no chat template, so it takes only text, or one prompt and its answer"
        )
    return Example(np.array(ids, np.int32), np.array(mask, bool))


def _continuation(tokenizer: Tokenizer, prompt: str, text: str) -> tuple[list[int], list[bool]]:
    ids = tokenizer.encode(prompt + text) + ([] if tokenizer.eos_id is None else [tokenizer.eos_id])
    given = shared_length(tokenizer.encode(prompt), ids)
    return ids, [index >= given for index in range(len(ids))]


def _windows(tokenizer: Tokenizer, ids: np.ndarray, length: int) -> Iterator[Example]:
    """Each window starts with BOS or with the last token of the one before, so each token counts once."""
    for start in range(0, len(ids) - 1, length - 1):
        window = ids[start : start + length].copy()
        if tokenizer.adds_bos:
            window[0] = ids[0]
        yield Example(window, np.ones(len(window), bool))
