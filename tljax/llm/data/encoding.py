"""From what a record says to token ids and masks."""

import itertools
from collections.abc import Iterable, Iterator

from tljax.llm.data.forms import Dialogue, Segments
from tljax.llm.text import Tokenizer
from tljax.llm.text.messages import is_learned
from tljax.llm.text.template import shared_length
from tljax.llm.text.tokenizer import ids_in_parts

Encoded = tuple[list[int], list[bool]]


def encode_dialogue(tokenizer: Tokenizer, dialogue: Dialogue, max_length: int | None) -> list[Encoded]:
    messages, tools, variables = dialogue
    if tokenizer.has_chat_template:
        return tokenizer.encode_answers(messages, tools=tools, variables=variables, max_length=max_length)
    extras: list[str] = [
        key for message in messages for key in message if key in ("tool_calls", "reasoning_content")
    ]
    extras += ["tools"] * bool(tools) + list(variables or ())
    if extras or [message["role"] for message in messages] != ["user", "assistant"]:
        raise ValueError(
            "this model has no chat template, so it takes only text, or one prompt and its answer"
            + (f" without {extras[0]!r}" if extras else "")
        )
    prompt, answer = (message["content"] for message in messages)
    ids = tokenizer.encode(prompt + answer) + _eos(tokenizer)
    given = shared_length(tokenizer.encode(prompt), ids)
    return [(ids, [index >= given for index in range(len(ids))])] if is_learned(messages[1]) else []


def encode_text(tokenizer: Tokenizer, text: str) -> Encoded:
    """A text that has been through a chat template keeps its control tokens, and its own end."""
    ids = tokenizer.encode(text, special=True)
    trimmed = ids if text == text.rstrip() else tokenizer.encode(text.rstrip(), special=True)
    if not text or not (trimmed and trimmed[-1] in tokenizer.stop_ids):
        ids += _eos(tokenizer)
    return ids, [bool(text) and index >= tokenizer.adds_bos for index in range(len(ids))]


def encode_segments(tokenizer: Tokenizer, segments: Segments) -> Encoded:
    """As in axolotl, each is encoded alone and no end token is added."""
    ids: list[int] = []
    mask: list[bool] = []
    for text, learned in segments.parts:
        part = tokenizer.encode(text, special=True, bos=tokenizer.adds_bos and not ids)
        ids += part
        mask += [learned] * len(part)
    return ids, mask


def encode_windows(tokenizer: Tokenizer, chunks: Iterable[str], length: int) -> Iterator[Encoded]:
    """Each window starts with BOS or with the last token of the one before, so each token counts once."""
    first = tokenizer.encode("")

    def window(ids: list[int]) -> Encoded:
        return first + ids[len(first) :], [True] * len(ids)

    ids: list[int] = []
    for part in itertools.chain(ids_in_parts(tokenizer, chunks), [_eos(tokenizer)]):
        ids += part
        starts = range(0, len(ids) - length + 1, length - 1)
        yield from (window(ids[start : start + length]) for start in starts)
        del ids[: len(starts) * (length - 1)]
    if len(ids) > 1:
        yield window(ids)


def _eos(tokenizer: Tokenizer) -> list[int]:
    return [] if tokenizer.eos_id is None else [tokenizer.eos_id]
