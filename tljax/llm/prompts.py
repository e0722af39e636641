"""From a prompt in any of its forms to token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from jax import Array

from tljax.llm.model.config import Config
from tljax.llm.text import Tokenizer

# Text, a list of messages, or token ids, which may also come as an array.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
Tools = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Framing:
    """How a prompt is put to the model."""

    raw: bool = False
    system: str | None = None
    tools: Tools | None = None
    variables: Mapping[str, Any] | None = None

    def continues(self, tokenizer: Tokenizer, prompt: Any) -> bool:
        """Whether the answer carries on the prompt's own text, rather than being a turn of a chat."""
        if isinstance(prompt, str):
            return self.raw or not tokenizer.has_chat_template
        return not _holds(prompt, Mapping)

    def encode(self, config: Config, tokenizer: Tokenizer, prompt: Any) -> list[int]:
        """The ids of a prompt, if they leave room for an answer."""
        if not self.continues(tokenizer, prompt):
            ids = tokenizer.encode_chat(self._messages(prompt), tools=self.tools, variables=self.variables)
        elif self.system is not None or self.tools or self.variables:
            raise ValueError(
                "`system`, tools and template variables need a chat template, "
                "but this prompt is ids or text to continue"
            )
        elif isinstance(prompt, str):
            ids = tokenizer.encode(prompt, special=self.raw)
        elif _holds(prompt := _plain(prompt), Integral):
            ids = _checked_ids(config, prompt)
        else:
            raise TypeError(
                f"a prompt is a string, a list of messages or a list of token ids, got {prompt!r:.60}"
            )
        if not ids:
            raise ValueError("the prompt is empty, and this model has no BOS token to start from")
        if len(ids) >= config.context_length:
            what = "conversation" if _holds(prompt, Mapping) else "prompt"
            raise ValueError(
                f"the {what} is {len(ids):,} tokens long, which leaves no room in the model's context "
                f"of {config.context_length:,}"
            )
        return ids

    def _messages(self, prompt: Any) -> list[Any]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if self.system is None:
            return messages
        if messages[0].get("role") == "system":
            raise ValueError("the messages start with a system prompt, so leave out `system`")
        return [{"role": "system", "content": self.system}, *messages]


def listed(prompt: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether they came as a batch."""
    prompt = _plain(prompt)
    if isinstance(prompt, str | bytes | Mapping) or not hasattr(prompt, "__iter__"):
        return [prompt], False
    items = list(prompt)
    return ([items], False) if _holds(items, Mapping) or _holds(items, Integral) else (items, True)


def _plain(prompt: Any) -> Any:
    return prompt.tolist() if isinstance(prompt, np.ndarray | Array) else prompt


def _holds(items: Any, kind: type) -> bool:
    return isinstance(items, list | tuple) and bool(items) and all(isinstance(item, kind) for item in items)


def _checked_ids(config: Config, ids: Sequence[int]) -> list[int]:
    """Without their padding."""
    real = [int(token) for token in ids if token >= 0]
    if max(real, default=0) >= config.vocab_size:
        raise ValueError(f"the token id {max(real):,} is outside the vocabulary of {config.vocab_size:,}")
    return real
