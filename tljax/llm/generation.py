"""Text from a model: at once, as a stream, or as a chat."""

import math
import operator
import secrets
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, NamedTuple, overload

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from tljax.llm.decoding import DAMAGED, Decoder, own_devices, rows_for
from tljax.llm.model.adapter import Adapter
from tljax.llm.model.config import Config
from tljax.llm.model.forward import Model
from tljax.llm.model.sampling import Sampler, choose
from tljax.llm.text import Tokenizer
from tljax.llm.text.messages import Tools
from tljax.llm.text.stream import Generated, StopStrings
from tljax.llm.text.template import shared_length

FRESH_SEED = -1
# A text to continue has no turn that ends, so it stops after this many tokens unless told otherwise.
CONTINUATION_TOKENS = 256

Reason = Literal["end", "stop", "max_tokens", "context"]
# Text, a list of messages, or token ids, which may also come as an array.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]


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


class Completion(NamedTuple):
    """An answer or a piece of one, and why it ended, which is None for all pieces but the last.

    A reason is "end" (the model ended its turn), "stop" (a stop string), "max_tokens" or "context" (full).
    """

    text: str
    finish_reason: Reason | None


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn and where an answer ends. The defaults are llama.cpp's."""

    max_tokens: int | None = None
    temp: float = 0.8
    top_p: float = 0.95
    top_k: int = 40
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    seed: int = 0
    stop: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, least in (("max_tokens", 0), ("top_k", 0), ("repeat_last_n", -1), ("seed", FRESH_SEED)):
            if (value := getattr(self, name)) is not None and not least <= operator.index(value) < 2**32:
                raise ValueError(f"{name} must be from {least} to {2**32 - 1}, got {value}")
        if not 0 < self.repeat_penalty < math.inf:
            raise ValueError(f"repeat_penalty must be a positive number, got {self.repeat_penalty}")
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        if not all(isinstance(text, str) and text for text in stop):
            raise ValueError(f"stop should be a string or a list of them, none empty, got {self.stop!r:.60}")
        object.__setattr__(self, "stop", stop)
        self.sampler()

    def sampler(self) -> Sampler:
        return Sampler.of(float(self.temp), self.top_k, float(self.top_p), float(self.min_p))

    @classmethod
    def chosen(cls, tokenizer: Tokenizer, arguments: Mapping[str, Any]) -> "Sampling":
        """From those `arguments` that are its fields. For None, the model's file may have a setting."""
        given = {name: arguments[name] for name in vars(cls()) if arguments[name] is not None}
        sampling = cls(**given)
        try:
            settings: dict[str, Any] = tokenizer.sampling_settings() | given
            return replace(sampling, **settings)
        except ValueError as error:
            raise ValueError(f"the model's file has a bad general.sampling setting: {error}") from None


@overload
def generate(model: Model, tokenizer: Tokenizer, prompt: Any, *, details: bool, **options: Any) -> Any: ...
@overload
def generate(model: Model, tokenizer: Tokenizer, prompt: Prompt, **options: Any) -> str: ...  # type: ignore[overload-overlap]
@overload
def generate(model: Model, tokenizer: Tokenizer, prompt: Sequence[Prompt], **options: Any) -> list[str]: ...
def generate(  # type: ignore[misc]
    model: Model,
    tokenizer: Tokenizer,
    prompt: Prompt | Sequence[Prompt],
    *,
    raw: bool = False,
    system: str | None = None,
    tools: Tools | None = None,
    variables: Mapping[str, Any] | None = None,
    adapter: Adapter | None = None,
    max_tokens: int | None = None,
    temp: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    min_p: float | None = None,
    repeat_penalty: float | None = None,
    repeat_last_n: int | None = None,
    seed: int = 0,
    stop: str | Sequence[str] = (),
    details: bool = False,
) -> Any:
    """The answer to a prompt, or to each of a list of prompts, which are decoded together.

    A prompt is a user's message, a list of `{"role", "content"}` messages, or token ids. With `raw`, or if
    the file has no chat template, a string is text to continue. As in llama.cpp, `repeat_penalty`, `top_k`
    (0 is no limit), `top_p` and `min_p` apply before `temp` (0 is greedy), and the file's own settings stand
    in for those left out. `seed=-1` takes a fresh seed. With `details`, an answer is a `Completion`.

    Without `max_tokens`, an answer in a chat runs to the end of its turn, and a continued text stops after
    256 tokens. Control tokens, such as the marker of a tool call, stay in it, except the one that ends it.
    """
    sampling = Sampling.chosen(tokenizer, locals())
    (prompts, is_batch), framing = listed(prompt), Framing(raw, system, tools, variables)
    answers, pieces = _answer(model.with_adapter(adapter), tokenizer, prompts, framing, sampling)
    for _ in pieces:
        pass
    results = [Completion(own.text, own.reason) if details else own.text for own in answers]
    return results if is_batch else results[0]


def stream(
    model: Model,
    tokenizer: Tokenizer,
    prompt: Prompt,
    *,
    raw: bool = False,
    system: str | None = None,
    tools: Tools | None = None,
    variables: Mapping[str, Any] | None = None,
    adapter: Adapter | None = None,
    max_tokens: int | None = None,
    temp: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    min_p: float | None = None,
    repeat_penalty: float | None = None,
    repeat_last_n: int | None = None,
    seed: int = 0,
    stop: str | Sequence[str] = (),
    details: bool = False,
) -> Iterator[Any]:
    """`generate` for one prompt, in pieces as they come. None splits a character or shows a stop string."""
    sampling = Sampling.chosen(tokenizer, locals())
    framing = Framing(raw, system, tools, variables)
    _, pieces = _answer(model.with_adapter(adapter), tokenizer, [prompt], framing, sampling)
    return (piece if details else piece.text for piece in pieces if details or piece.text)


class Chat:
    """A conversation that keeps its cache between turns. The settings are `generate`'s.

    `messages` is the list of `{"role", "content"}` so far, which you may give at the start, and edit.
    `finish_reason` is that of the last reply, as in `Completion`.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        *,
        messages: Sequence[Mapping[str, Any]] = (),
        system: str | None = None,
        tools: Tools | None = None,
        variables: Mapping[str, Any] | None = None,
        adapter: Adapter | None = None,
        max_tokens: int | None = None,
        temp: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        repeat_penalty: float | None = None,
        repeat_last_n: int | None = None,
        seed: int = 0,
        stop: str | Sequence[str] = (),
    ) -> None:
        self.messages = [{"role": "system", "content": system}] if system is not None else []
        self.messages += map(dict, messages)
        self.finish_reason: Reason | None = None
        self._tokenizer, self._sampling = tokenizer, Sampling.chosen(tokenizer, locals())
        self._framing = Framing(tools=tools, variables=variables)
        self._decoder = Decoder(model.with_adapter(adapter))
        self._reply: dict[str, str] = {}

    def stream(self, message: str, *, role: str = "user") -> Iterator[str]:
        """The reply to `message`, in pieces. A message that does not fit is refused and changes nothing.

        The result of a tool that the last reply called has the `role` "tool".
        """
        asked = [*self.messages, {"role": role, "content": message}]
        decoder, framing, tokenizer = self._decoder, self._framing, self._tokenizer
        ids = framing.encode(decoder.model.config, tokenizer, asked)
        reply = {"role": "assistant", "content": ""}
        self.messages, self._reply, self.finish_reason = [*asked, reply], reply, None
        decoder.rewind(shared_length(decoder.tokens[0], ids[:-1]))
        if decoder.overwritten_layers():
            # The next turn's prompt repeats this much, even if the template then rewrites the reply.
            turns = tokenizer.encode_chat(asked, False, tools=framing.tools, variables=framing.variables)
            decoder.prefill([ids[len(decoder.tokens[0]) : shared_length(ids[:-1], turns)]])
            decoder.mark()
        answer = _Answer(tokenizer, self._sampling, ids, decoder.model.config.context_length, False)
        for piece in _decode(decoder, tokenizer, [answer], [0], self._sampling):
            reply["content"], self.finish_reason = answer.text, answer.reason
            if piece.text:
                yield piece.text
            if self._reply is not reply:  # A later turn has taken over the cache.
                return

    def say(self, message: str, *, role: str = "user") -> str:
        """The whole reply to `message`."""
        for _ in self.stream(message, role=role):
            pass
        return self._reply["content"]


class _Answer:
    """The text of one answer as its tokens come, and why it ended."""

    def __init__(
        self, tokenizer: Tokenizer, sampling: Sampling, prompt: list[int], context: int, continues: bool
    ) -> None:
        self.prompt, self._tokenizer, self._room = prompt, tokenizer, context - len(prompt)
        usual = CONTINUATION_TOKENS if continues else None
        self._limit = usual if sampling.max_tokens is None else sampling.max_tokens
        self.reason: Reason | None = "max_tokens" if self._limit == 0 else None
        self._stream = tokenizer.stream(special=True, continues=continues)
        self._stops, self._shown, self._count, self._characters = StopStrings(sampling.stop), "", 0, 0
        self._controls: list[int] = []

    @property
    def text(self) -> str:
        return Generated(self._shown, self._controls) if self._controls else self._shown

    def push(self, token: int) -> Completion:
        """The text that this token lets through."""
        self._count, piece = self._count + 1, ""
        if token in self._tokenizer.stop_ids:
            self.reason = "end"
        else:
            self._characters += len(piece := self._stream.push(token))
            if (marker := self._tokenizer.decode([token], special=True)) != self._tokenizer.decode([token]):
                self._controls.append(self._characters - len(marker))
            if self._count in (self._limit, self._room):
                self.reason = "max_tokens" if self._count == self._limit else "context"
        piece = (
            self._stops.push(piece + self._stream.flush(), True) if self.reason else self._stops.push(piece)
        )
        self.reason = "stop" if self._stops.found else self.reason
        self._shown += piece
        return Completion(piece, self.reason)


def _answer(
    model: Model, tokenizer: Tokenizer, prompts: list[Any], framing: Framing, sampling: Sampling
) -> tuple[list[_Answer], Iterator[Completion]]:
    """The answers, which are written as the pieces are taken."""
    config = model.config
    answers = [
        _Answer(
            tokenizer,
            sampling,
            framing.encode(config, tokenizer, prompt),
            config.context_length,
            framing.continues(tokenizer, prompt),
        )
        for prompt in prompts
    ]
    if not answers:
        return [], iter(())
    # Equal prompts are read once, unless a hook might tell them apart.
    keys: list[Any] = [i if model.hooks else tuple(answer.prompt) for i, answer in enumerate(answers)]
    places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
    rows = [places[key] for key in keys]
    return answers, _decode(Decoder(model, rows_for(model, len(places))), tokenizer, answers, rows, sampling)


def _decode(
    decoder: Decoder, tokenizer: Tokenizer, answers: list[_Answer], rows: list[int], sampling: Sampling
) -> Iterator[Completion]:
    """The pieces of all answers. The prompt of answer i continues what the decoder holds in `rows[i]`."""
    if sampling.max_tokens == 0:
        yield Completion("", "max_tokens")
        return
    model, last_n = decoder.model, sampling.repeat_last_n
    shape = rows_for(model, len(answers)), model.config.vocab_size
    spare = shape[0] - len(answers)
    suppressed = np.isin(np.arange(shape[1]), list(tokenizer.suppressed_ids))
    penalty = float(sampling.repeat_penalty) if sampling.repeat_penalty != 1 and last_n else None
    sampler = replace(
        sampling.sampler(), suppressed=suppressed if suppressed.any() else None, penalty=penalty
    )
    seed = np.uint32(sampling.seed) if sampling.seed != FRESH_SEED else _fresh_seed(model.mesh)
    sampler, seed = decoder.put(jax.tree.map(np.asarray, (sampler, seed)))

    def draw(logits: Array, lengths: Array) -> list[int]:
        recent = None
        if penalty:
            recent = np.zeros(shape, bool)
            for row, ids in zip(recent, decoder.tokens, strict=False):
                row[ids[-last_n:] if last_n > 0 else ids] = True
        with own_devices(model.mesh):
            return _choose(sampler, seed, logits, lengths, recent).tolist()[: len(answers)]

    samples = decoder.put((np.zeros(shape, np.float32), np.zeros(shape[0], np.int32)))
    with ThreadPoolExecutor(1) as beside:  # The sampler compiles while the layers do.
        if model.mesh is None or not model.mesh.is_multi_process:  # Processes must launch in one order.
            beside.submit(draw, *samples)
        prompts = {row: answer.prompt for row, answer in zip(rows, answers, strict=True)}
        decoder.prefill([prompts.get(row, [])[len(held) : -1] for row, held in enumerate(decoder.tokens)])
        if len(prompts) < len(answers):
            decoder.repeat(rows + [0] * spare)
    tokens = [answer.prompt[-1] for answer in answers]
    while not all(answer.reason for answer in answers):
        column = [-1 if own.reason else token for own, token in zip(answers, tokens, strict=True)]
        logits = decoder.step(column + [-1] * spare)
        tokens = draw(logits, decoder.cache.lengths)
        for answer, token in zip(answers, tokens, strict=True):
            if not answer.reason and token < 0:
                raise ValueError(DAMAGED)
            if not answer.reason and any(piece := answer.push(token)):
                yield piece


def _fresh_seed(mesh: Any) -> Any:
    """The processes of a mesh must draw the same tokens."""
    seed = np.uint32(secrets.randbits(32))
    return multihost_utils.broadcast_one_to_all(seed) if mesh is not None and mesh.is_multi_process else seed


@jax.jit
def _choose(sampler: Sampler, seed: Array, logits: Array, lengths: Array, recent: Array | None) -> Array:
    return choose(sampler, jax.random.key(seed), logits, lengths, recent)
