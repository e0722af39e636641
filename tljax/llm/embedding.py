"""Texts as vectors of length 1, whose dot products say how alike they are."""

import operator
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tljax.llm.decoding import own_devices, padded
from tljax.llm.model.config import Config
from tljax.llm.model.forward import Model
from tljax.llm.model.mesh import DATA, FSDP, replicated, size_of
from tljax.llm.model.pooling import pooled, pooling_of
from tljax.llm.text import Tokenizer
from tljax.llm.text.messages import check_text
from tljax.ops._rows import rows_at_once

# Texts are padded to a power of two, and long ones to finer steps, since attention's cost grows faster.
_SHORTEST, _LONG = 32, 512


def embed(
    model: Model,
    tokenizer: Tokenizer,
    texts: str | Iterable[str],
    pooling: str | None = None,
    *,
    prefix: str | None = None,
    max_length: int | None = None,
) -> np.ndarray:
    """The embeddings [texts, width] of some texts, or [width] of one, each of length 1.

    `pooling` is "mean", "last" or "cls". It is the file's own by default, or else the mean.

    `prefix` goes before each text, in place of the model's default prompt if it has one. A text that is
    longer than the model's context is refused, unless `max_length` says at how many tokens to cut it.
    """
    if isinstance(texts, str):
        return embed(model, tokenizer, [texts], pooling, prefix=prefix, max_length=max_length)[0]
    if isinstance(texts, Mapping) or hasattr(texts, "column_names") or getattr(texts, "ndim", 1) > 1:
        kind = type(texts).__name__  # A loop over a dict or a data frame gives the names of its columns.
        raise TypeError(
            f'`texts` should be a list of strings, got {kind}: give one column, as in data["text"]'
        )
    pooling = pooling_of(model.config, pooling)
    return embed_ids(model, embedding_ids(model.config, tokenizer, texts, prefix, max_length), pooling)


def text_ids(
    tokenizer: Tokenizer, text: str, prefix: str | None = None, max_length: int | None = None
) -> list[int]:
    """The ids that an embedding model reads, with the special tokens that its file puts around a text.

    `max_length` cuts the text and keeps those. Their spellings count as those tokens, as in llama-embedding.
    """
    start, end = tokenizer.text_frame
    if max_length is not None and operator.index(max_length) <= len(start + end):
        raise ValueError(f"`max_length` should be at least {len(start + end) + 1}, got {max_length}")
    prefix = tokenizer.default_prompt if prefix is None else check_text(prefix, "`prefix`")
    ids = tokenizer.encode(prefix + check_text(text, "the text"), special=True, bos=False, eos=False)
    return [*start, *ids[: max_length and max_length - len(start + end)], *end]


def embedding_ids(
    config: Config,
    tokenizer: Tokenizer,
    texts: Iterable[str],
    prefix: str | None = None,
    max_length: int | None = None,
    places: Sequence[str] | None = None,
) -> list[list[int]]:
    """`text_ids` of each text, which must fit the model's context. `places` name the texts in errors."""
    context, rows = config.context_length, []
    for index, text in enumerate(texts):
        name = f"{places[index]}: the text" if places else f"text {index + 1:,}"
        rows.append(ids := text_ids(tokenizer, check_text(text, name), prefix, max_length))
        if not ids:
            raise ValueError(f"{name} is empty, and this model adds no token of its own: leave it out")
        if len(ids) > context:
            raise ValueError(
                f"{name} is {len(ids):,} tokens long, past the model's context of {context:,}: "
                f"split it into shorter texts, or cut it by setting `max_length` to {context}"
            )
    usual = tokenizer.usual_length
    if usual and max_length is None and (longer := sum(len(ids) > usual for ids in rows)):
        warnings.warn(
            f"{longer:,} of {len(rows):,} texts are read whole, though longer than the model's "
            f"max_seq_length: to cut them as sentence-transformers does, set `max_length` to {usual}",
            stacklevel=3,
        )
    return rows


def embed_ids(
    model: Model,
    rows: Sequence[Sequence[int]],
    pooling: str | None = None,
    advance: Callable[[int], object] | None = None,
) -> np.ndarray:
    """`pooled` for sequences of any lengths, as [rows, width]. `advance` is told each count that is done."""
    vectors = np.empty((len(rows), model.config.width), np.float32)
    devices = size_of(model.mesh, DATA) * size_of(model.mesh, FSDP)
    running: deque[tuple[list[int], Any]] = deque()

    def finish(indices: list[int], result: Any) -> None:
        vectors[indices] = np.asarray(result)[: len(indices)]
        if not np.isfinite(vectors[indices]).all():
            raise ValueError("the model gave NaN embeddings: its file or its adapter is damaged")
        if advance:
            advance(len(indices))

    for indices, (count, length) in _batches(list(map(len, rows)), model.config.context_length, devices):
        ids = padded([rows[i] for i in indices] + [[]] * (count - len(indices)), length)
        with own_devices(model.mesh):
            running.append((indices, replicated(pooled(model, ids, pooling), model.mesh)))
        if len(running) > 1:  # The device has its next batch before the host waits.
            finish(*running.popleft())
    if running:
        finish(*running.popleft())
    return vectors


def _batches(
    lengths: Sequence[int], context: int, devices: int
) -> Iterator[tuple[list[int], tuple[int, int]]]:
    """Places in `lengths`, longest first, and the shape to pad them to. Each shape is compiled."""
    order, first = sorted(range(len(lengths)), key=lambda i: -lengths[i]), 0
    counts: dict[int, int] = {}
    while first < len(order):
        longest = max(lengths[order[first]], _SHORTEST)
        step = _power_of_two(longest) // (4 if longest > _LONG else 1)
        length = min(-(-longest // step) * step, context)
        enough = _power_of_two(-(-(len(order) - first) // devices))
        count = counts.setdefault(length, devices * min(max(rows_at_once() // length, 1), enough))
        yield order[first : first + count], (count, length)
        first += count


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
