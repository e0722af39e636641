"""The tokens to calibrate on: a user's data, or text that the model writes itself."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from tljax.llm import data
from tljax.llm.compress.calibration.drawing import drawn
from tljax.llm.compress.calibration.openings import REQUESTS, STARTS
from tljax.llm.data.fields import Columns
from tljax.llm.data.sources import Source
from tljax.llm.decoding import Decoder
from tljax.llm.files import ModelFile
from tljax.llm.files.loading import read_model
from tljax.llm.model.config import Config
from tljax.llm.text import Tokenizer
from tljax.quant.matmul import fastest_activations

WINDOW = 256
_BATCH_TOKENS = 512
_HELD_OUT = 8  # one token is held out for so many that are fitted
_MOST_HELD_OUT = 2048
_CACHE_BYTES = 1 << 30
_MOST_SEQUENCES = 48


class Tokens(NamedTuple):
    """Both are ids [batches, rows, length], padded on the right with -1."""

    fitted: np.ndarray
    held_out: np.ndarray


def from_data(
    source: Source,
    columns: Columns | None,
    tokenizer: Tokenizer,
    config: Config,
    count: int,
    encoding: str | None = None,
) -> Tokens:
    """Up to `count` tokens, drawn from all over the data. A long record is cut into windows, as a text is."""
    examples = data.read(source, tokenizer, None, columns, encoding=encoding)
    length, first = min(2 * WINDOW, config.context_length), np.array(tokenizer.encode(""), np.int32)
    sides = (side.tokens for item in examples for side in (item if examples.are_pairs else [item]))
    texts = [
        np.concatenate([first, ids[at : at + length - len(first)]])
        for ids in sides
        for at in range(len(first), len(ids), length - len(first))
    ]
    if len(texts) < 2:
        if len(texts[0]) < 4:
            raise ValueError(f"{examples.name} is too short to calibrate on: it has {len(texts[0])} tokens")
        return _split(np.array_split(texts[0], 2), count)
    order = np.random.default_rng(0).permutation(len(texts))
    return _split(_up_to((texts[i] for i in order), count + _held_out(count)), count)


def sampled(
    file: ModelFile, tokenizer: Tokenizer, config: Config, count: int, advance: Callable[[float], object]
) -> Tokens:
    """Plain texts and conversations, in turn. `advance` is told each share of the work."""
    length = min(WINDOW, config.context_length)
    windows = -(-count // length) + -(-_held_out(count) // length)
    prompts = [_shortened(ids, length // 2) for ids in itertools.islice(_prompts(tokenizer), windows)]
    model = read_model(file, config, fastest_activations())
    cache_bytes = sum(
        x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(lambda: model.init_cache(length)))
    )
    rounds = -(-windows // min(max(_CACHE_BYTES // cache_bytes, 1), _MOST_SEQUENCES))
    rows, random = -(-windows // rounds), np.random.default_rng(0)
    texts: list[list[int]] = []
    for first in range(0, windows, rows):
        own = [list(prompts[(first + row) % windows]) for row in range(rows)]
        decoder = Decoder(model, rows)
        decoder.prefill([ids[:-1] for ids in own])
        steps = length - min(map(len, own))
        for _ in range(steps):
            logits = decoder.step([ids[-1] if len(ids) < length else -1 for ids in own])
            tokens = _draw(logits, random.random((rows, 2), np.float32)).tolist()
            for ids, token in zip(own, tokens, strict=True):
                ids += [token] * (len(ids) < length)
            advance(1 / (steps * rounds))
        texts += own
    return _split([np.array(ids) for ids in texts[:windows]], count)


@jax.jit
def _draw(logits: Array, chances: Array) -> Array:
    return drawn(jax.nn.softmax(logits), chances)


def _prompts(tokenizer: Tokenizer) -> Iterator[list[int]]:
    for start, request in zip(itertools.cycle(STARTS), itertools.cycle(REQUESTS)):
        yield tokenizer.encode(start)
        with contextlib.suppress(ValueError):  # There is no template, or it cannot be run.
            yield tokenizer.encode_chat([{"role": "user", "content": request}])


def _shortened(ids: list[int], most: int) -> list[int]:
    """A template's own system prompt can be long. It lies in the middle."""
    return ids if len(ids) <= most else ids[: most // 2] + ids[most // 2 - most :]


def _held_out(count: int) -> int:
    return min(count // _HELD_OUT, _MOST_HELD_OUT) or 1


def _up_to(texts: Iterator[np.ndarray], count: int) -> list[np.ndarray]:
    """The first texts that make `count` tokens, and at least two."""
    taken: list[np.ndarray] = []
    total = 0
    for text in texts:
        if total >= count and len(taken) > 1:
            break
        taken.append(text)
        total += len(text)
    return taken


def _split(texts: Sequence[np.ndarray], count: int) -> Tokens:
    """The last texts are held out."""
    ends = np.cumsum([len(text) for text in texts])
    share = count / (count + _held_out(count))
    fitted = min(int(np.searchsorted(ends, min(count, share * ends[-1]))) + 1, len(texts) - 1)
    length = max(map(len, texts))
    return Tokens(_batched(texts[:fitted], length), _batched(texts[fitted:], length))


def _batched(texts: Sequence[np.ndarray], length: int) -> np.ndarray:
    """A text follows another in a row where there is room, so that little is padding."""
    rows, waiting = [], deque(sorted(texts, key=len))
    while waiting:
        rows.append(row := waiting.pop().tolist())
        while waiting and len(row) + len(waiting[0]) <= length:
            row += waiting.popleft().tolist()
    size = max(_BATCH_TOKENS // length, 1)
    ids = np.full((len(rows) + -len(rows) % size, length), -1, np.int32)
    for place, row in zip(ids, rows, strict=False):
        place[: len(row)] = row
    return ids.reshape(-1, size, length)
