"""Text from a model: at once, as a stream, or as a chat."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tljax.llm.decoding import Decoder
from tljax.llm.model.config import Config
from tljax.llm.model.low_rank import Adapter
from tljax.llm.model.sampling import Sampler
from tljax.llm.model.transformer import Model
from tljax.llm.text import Tokenizer
from tljax.llm.text.template import shared_length

# Text, a list of messages, or token ids, which may also come as an array.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

DAMAGED = "the model gave NaN logits: its file or its adapter is damaged"


@dataclass(frozen=True)
class Sampling:
    """The settings of `generate`, `stream` and `Chat`."""

    max_tokens: int = 256
    temp: float = 0.8
    top_p: float = 0.95
    top_k: int = 40
    min_p: float = 0.05
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("max_tokens", "top_k", "seed"):
            if not 0 <= operator.index(getattr(self, name)) < 2**32:
                raise ValueError(f"{name} must be from 0 to {2**32 - 1}, got {getattr(self, name)}")
        self.sampler()

    def sampler(self) -> Sampler:
        return Sampler.of(float(self.temp), self.top_k, float(self.top_p), float(self.min_p))


class _Keywords(TypedDict, total=False):
    raw: bool
    adapter: Adapter | None
    max_tokens: int
    temp: float
    top_p: float
    top_k: int
    min_p: float
    seed: int


@overload
def generate(model: Model, tokenizer: Tokenizer, prompt: Prompt, **keywords: Unpack[_Keywords]) -> str: ...  # type: ignore[overload-overlap]
@overload
def generate(
    model: Model, tokenizer: Tokenizer, prompt: Sequence[Prompt], **keywords: Unpack[_Keywords]
) -> list[str]: ...
def generate(  # type: ignore[misc]
    model: Model,
    tokenizer: Tokenizer,
    prompt: Prompt | Sequence[Prompt],
    *,
    raw: bool = False,
    adapter: Adapter | None = None,
    max_tokens: int = Sampling.max_tokens,
    temp: float = Sampling.temp,
    top_p: float = Sampling.top_p,
    top_k: int = Sampling.top_k,
    min_p: float = Sampling.min_p,
    seed: int = Sampling.seed,
) -> str | list[str]:
    """The answer to a prompt, or to each of a list of prompts, which are decoded together.

    A prompt is a user's message, a list of `{"role", "content"}` messages, or token ids. With `raw`, or if
    the file has no chat template, a string is text to continue. As in llama.cpp, `top_k` (0 is no limit),
    `top_p` and `min_p` apply before `temp` (0 is greedy). An answer also ends where the context is full.
    """
    sampling, (prompts, is_batch) = Sampling(max_tokens, temp, top_p, top_k, min_p, seed), _listed(prompt)
    answers = [""] * len(prompts)
    for index, piece in _answer(model.with_adapter(adapter), tokenizer, prompts, raw, sampling):
        answers[index] += piece
    return answers if is_batch else answers[0]


def stream(
    model: Model,
    tokenizer: Tokenizer,
    prompt: Prompt,
    *,
    raw: bool = False,
    adapter: Adapter | None = None,
    max_tokens: int = Sampling.max_tokens,
    temp: float = Sampling.temp,
    top_p: float = Sampling.top_p,
    top_k: int = Sampling.top_k,
    min_p: float = Sampling.min_p,
    seed: int = Sampling.seed,
) -> Iterator[str]:
    """`generate` for one prompt, in pieces as they come. No piece ends inside a character."""
    sampling = Sampling(max_tokens, temp, top_p, top_k, min_p, seed)
    return (piece for _, piece in _answer(model.with_adapter(adapter), tokenizer, [prompt], raw, sampling))


class Chat:
    """A conversation that keeps its cache between turns. The settings are `generate`'s.

    `messages` is the list of `{"role", "content"}` so far, which you may give at the start, and edit.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        *,
        system: str | None = None,
        messages: Sequence[Mapping[str, Any]] = (),
        adapter: Adapter | None = None,
        max_tokens: int = Sampling.max_tokens,
        temp: float = Sampling.temp,
        top_p: float = Sampling.top_p,
        top_k: int = Sampling.top_k,
        min_p: float = Sampling.min_p,
        seed: int = Sampling.seed,
    ) -> None:
        self.messages = [{"role": "system", "content": system}] if system is not None else []
        self.messages += map(dict, messages)
        self._tokenizer, self._sampling = tokenizer, Sampling(max_tokens, temp, top_p, top_k, min_p, seed)
        self._decoder = Decoder(model.with_adapter(adapter))
        self._reply: dict[str, str] = {}

    def stream(self, message: str) -> Iterator[str]:
        """The reply to `message`, in pieces. A message that does not fit is refused and changes nothing."""
        asked, decoder = [*self.messages, {"role": "user", "content": message}], self._decoder
        ids = encode_prompt(decoder.model.config, self._tokenizer, asked)
        reply = {"role": "assistant", "content": ""}
        self.messages, self._reply = [*asked, reply], reply
        decoder.rewind(shared_length(decoder.tokens[0], ids[:-1]))
        if decoder.overwritten_layers():
            # The next turn's prompt repeats this much, even if the template then rewrites the reply.
            lasting = shared_length(ids[:-1], self._tokenizer.encode_chat(asked, add_generation_prompt=False))
            decoder.prefill([ids[len(decoder.tokens[0]) : lasting]])
            decoder.mark()
        for _, piece in _continue(decoder, self._tokenizer, [ids], self._sampling, [False]):
            reply["content"] += piece
            yield piece
            if self._reply is not reply:  # A later turn has taken over the cache.
                return

    def say(self, message: str) -> str:
        """The whole reply to `message`."""
        return "".join(self.stream(message))


def encode_prompt(config: Config, tokenizer: Tokenizer, prompt: Any, raw: bool = False) -> list[int]:
    """The ids of a prompt, if they leave room for an answer."""
    if isinstance(prompt, str):
        as_text = raw or not tokenizer.has_chat_template
        ids = (
            tokenizer.encode(prompt, special=raw)
            if as_text
            else tokenizer.encode_chat([{"role": "user", "content": prompt}])
        )
    elif _holds(prompt, Mapping):
        ids = tokenizer.encode_chat(prompt)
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


def _plain(prompt: Any) -> Any:
    return prompt.tolist() if isinstance(prompt, np.ndarray | Array) else prompt


def _holds(items: Any, kind: type) -> bool:
    return isinstance(items, list | tuple) and bool(items) and all(isinstance(item, kind) for item in items)


def _listed(prompt: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether they came as a batch."""
    prompt = _plain(prompt)
    if isinstance(prompt, str | bytes | Mapping) or not hasattr(prompt, "__iter__"):
        return [prompt], False
    items = list(prompt)
    return ([items], False) if _holds(items, Mapping) or _holds(items, Integral) else (items, True)


def _checked_ids(config: Config, ids: Sequence[int]) -> list[int]:
    """Without their padding."""
    real = [int(token) for token in ids if token >= 0]
    if max(real, default=0) >= config.vocab_size:
        raise ValueError(f"the token id {max(real):,} is outside the vocabulary of {config.vocab_size:,}")
    return real


def _answer(
    model: Model, tokenizer: Tokenizer, prompts: list[Any], raw: bool, sampling: Sampling
) -> Iterator[tuple[int, str]]:
    ids = [encode_prompt(model.config, tokenizer, prompt, raw) for prompt in prompts]
    as_text = raw or not tokenizer.has_chat_template
    continues = [as_text if isinstance(prompt, str) else not _holds(prompt, Mapping) for prompt in prompts]
    return _continue(Decoder(model, len(ids)), tokenizer, ids, sampling, continues) if ids else iter(())


def _continue(
    decoder: Decoder,
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    sampling: Sampling,
    continues: list[bool],
) -> Iterator[tuple[int, str]]:
    """Pieces of text, each with the index of its prompt. The decoder holds a prefix of each prompt."""
    tokens, sampler = [prompt[-1] for prompt in prompts], jax.device_put(sampling.sampler())
    like_logits = np.zeros((len(prompts), decoder.model.config.vocab_size), np.float32)
    with ThreadPoolExecutor(1) as beside:  # The sampler compiles while the layers do.
        beside.submit(
            _draw, sampler, jax.device_put(like_logits, decoder.device), np.zeros(1 + len(tokens), np.uint32)
        )
        decoder.prefill(
            [prompt[len(held) : -1] for prompt, held in zip(prompts, decoder.tokens, strict=True)]
        )
    streams = {row: tokenizer.stream(continues=flag) for row, flag in enumerate(continues)}
    for count in range(1, sampling.max_tokens + 1):
        logits = decoder.step([token if row in streams else -1 for row, token in enumerate(tokens)])
        tokens = _draw(
            sampler, logits, np.array([sampling.seed, *map(len, decoder.tokens)], np.uint32)
        ).tolist()
        for row in list(streams):
            if tokens[row] < 0:
                raise ValueError(DAMAGED)
            stopped = tokens[row] in tokenizer.stop_ids
            piece = "" if stopped else streams[row].push(tokens[row])
            full = len(decoder.tokens[row]) + 1 >= decoder.model.config.context_length
            if stopped or full or count == sampling.max_tokens:
                piece += streams.pop(row).flush()
            if piece:
                yield row, piece
        if not streams:
            return


@jax.jit
def _draw(sampler: Sampler, logits: Array, counters: Array) -> Array:
    """A token for each row, or -1 for NaN. It depends on the seed, the row and its position alone."""

    def draw(row: Array, index: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(counters[0]), index), position)
        return jnp.where(jnp.isnan(row).any(), -1, sampler.draw(row, key))

    return jax.vmap(draw)(logits, jnp.arange(len(logits), dtype=np.uint32), counters[1:])
