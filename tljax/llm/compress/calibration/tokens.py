"""The tokens to calibrate on: a user's data, or text that the model writes itself."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tljax.llm import data
from tljax.llm.data.fields import Columns
from tljax.llm.data.sources import Source
from tljax.llm.decoding import Decoder, padded
from tljax.llm.files import ModelFile
from tljax.llm.files.loading import read_model
from tljax.llm.model.config import Config
from tljax.llm.text import Tokenizer
from tljax.ops.precision import fastest_activations

WINDOW = 256
_BATCH_TOKENS = 512
_HELD_OUT = 8  # one token is held out for so many that are fitted
_MOST_HELD_OUT = 2048
_CACHE_BYTES = 1 << 30
_MOST_SEQUENCES = 48
_GROUP = 256
_OPENINGS_AT_ONCE, _MOST_OPENINGS, _TOKENS_AN_OPENING = 128, 512, 16
# Generated openings. Left to itself, a model keeps to a few subjects, so these spread it over many.
STARTS = (
    "The",
    "In 1874, the",
    "Police said on Tuesday that",
    "She had not spoken to her brother since",
    "def ",
    "Abstract. We show that",
    "So I finally got around to",
    "The river rises in the",
    "Shares fell sharply after",
    "Theorem 3. Let",
    "To install the package,",
    "He was born in",
    "Die Geschichte der Stadt",
    "Patients with",
    "The court held that",
    '"We were lucky," the coach',
    "#include <",
    "Preheat the oven",
    "Philosophers have long",
    "El gobierno anunció",
    "The album was",
    "Q: Why does",
    "The minister told",
    "这个问题的",
    "It was nearly midnight when",
    "Most species of",
    "This function returns",
    "Dear",
    "At the height of the war,",
    "Il était une fois",
    "Table 2 lists",
    "I bought this",
    "The novel opens with",
    "Вчера в",
    "A",
    "When the voltage",
    "Scientists at the University of",
)
REQUESTS = (
    "Explain how vaccines work.",
    "Write a Python function that merges two sorted lists, and test it.",
    "Tell me a story about a lighthouse keeper.",
    "A train covers 210 km in 2.5 hours. How far does it go in 40 minutes? Show your steps.",
    "What caused the fall of the Roman Empire?",
    "Draft an email asking my landlord to fix the heating.",
    "Plan three days in Istanbul.",
    "Write a report on an election in a country of your choice.",
    "¿Cómo se prepara una buena paella?",
    "Compare TCP and UDP.",
    "I can't sleep lately. Any advice?",
    "Who were the most influential painters of the last century?",
    "Give me a JSON object that describes a library and its books.",
    "What is inflation, and how do central banks respond to it?",
    "Write a poem about winter.",
    "请介绍一下太阳系。",
    "Prove that the square root of 2 is irrational.",
    "What are the rules of cricket?",
    "Write an SQL query for each customer's largest order, and explain it.",
    "Is it ever right to lie? Argue both sides.",
    "Describe the geography and climate of South America.",
    "Review a film that you know well.",
    "What should a rental contract cover?",
    "Comment fonctionne un moteur électrique ?",
    "Write a dialogue between a doctor and a patient.",
    "How do I undo my last git commit?",
    "Summarize the life of a famous scientist.",
    "How do volcanoes form?",
    "Suggest names and a marketing plan for a small bakery.",
    "What are the main religions of Asia?",
    "Build a web page with a form, in HTML and JavaScript.",
)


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
    examples = data.read(source, tokenizer, None, columns, encoding=encoding, enough=count + _held_out(count))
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


def openings(fitted: np.ndarray, tokenizer: Tokenizer, config: Config) -> list[np.ndarray]:
    """Batches of texts that have one token, for a model whose texts may start with any.

    The first token has to become the attention sink, and a few dozen texts show too few of them. Half are
    from `fitted`, and half from the whole vocabulary.
    """
    batches = min(fitted.size // _TOKENS_AN_OPENING, _MOST_OPENINGS) // _OPENINGS_AT_ONCE
    if tokenizer.encode("") or not batches:
        return []
    random, half = np.random.default_rng(0), batches * _OPENINGS_AT_ONCE // 2
    pools = np.unique(fitted[fitted >= 0]), np.arange(config.vocab_size)
    ids = np.concatenate([np.resize(random.permutation(pool), half) for pool in pools])
    return list(ids.astype(fitted.dtype).reshape(batches, -1, 1))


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
    return padded(rows + [[]] * (-len(rows) % size), length).reshape(-1, size, length)


def drawn(p: Array, chances: Array) -> Array:
    """A token from each row of p [rows, vocab], many times faster than with noise for every token.

    The uniform `chances` [rows, 2] choose a group of tokens, and then one in it.
    """
    groups = jnp.pad(p, ((0, 0), (0, -p.shape[1] % _GROUP))).reshape(len(p), -1, _GROUP)
    group = _pick(groups.sum(-1), chances[:, :1])
    return group * _GROUP + _pick(groups[jnp.arange(len(p)), group], chances[:, 1:])


def _pick(weights: Array, chance: Array) -> Array:
    totals = jnp.cumsum(weights, -1)
    return (totals < chance * totals[:, -1:]).sum(-1)
