"""Text from a model: at once, as a stream, or as a chat."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

import jax
import numpy as np

from tljax.llm.choosing import Chooser, Sampling
from tljax.llm.decoding import Decoder
from tljax.llm.model.low_rank import Adapter
from tljax.llm.model.transformer import Model
from tljax.llm.prompts import Framing, Prompt, Tools, listed
from tljax.llm.text import Tokenizer
from tljax.llm.text.stream import StopStrings
from tljax.llm.text.template import shared_length

DAMAGED = "the model gave NaN logits: its file or its adapter is damaged"

Reason = Literal["end", "stop", "max_tokens", "context"]


class Completion(NamedTuple):
    """An answer or a piece of one, and why it ended, which is None for all pieces but the last.

    A reason is "end" (the model ended its turn), "stop" (a stop string), "max_tokens" or "context" (full).
    """

    text: str
    finish_reason: Reason | None


class _Keywords(TypedDict, total=False):
    raw: bool
    system: str | None
    tools: Tools | None
    variables: Mapping[str, Any] | None
    adapter: Adapter | None
    max_tokens: int
    temp: float
    top_p: float
    top_k: int
    min_p: float
    repeat_penalty: float
    repeat_last_n: int
    seed: int
    stop: str | Sequence[str]


@overload
def generate(model: Model, tokenizer: Tokenizer, prompt: Prompt, **keywords: Unpack[_Keywords]) -> str: ...  # type: ignore[overload-overlap]
@overload
def generate(
    model: Model, tokenizer: Tokenizer, prompt: Sequence[Prompt], **keywords: Unpack[_Keywords]
) -> list[str]: ...
@overload
def generate(
    model: Model, tokenizer: Tokenizer, prompt: Any, *, details: bool, **keywords: Unpack[_Keywords]
) -> Any: ...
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
    max_tokens: int = Sampling.max_tokens,
    temp: float = Sampling.temp,
    top_p: float = Sampling.top_p,
    top_k: int = Sampling.top_k,
    min_p: float = Sampling.min_p,
    repeat_penalty: float = Sampling.repeat_penalty,
    repeat_last_n: int = Sampling.repeat_last_n,
    seed: int = Sampling.seed,
    stop: str | Sequence[str] = (),
    details: bool = False,
) -> Any:
    """The answer to a prompt, or to each of a list of prompts, which are decoded together.

    A prompt is a user's message, a list of `{"role", "content"}` messages, or token ids. With `raw`, or if
    the file has no chat template, a string is text to continue. As in llama.cpp, `repeat_penalty`, `top_k`
    (0 is no limit), `top_p` and `min_p` apply before `temp` (0 is greedy), and the file's own settings stand
    in for those left out. `seed=-1` takes a fresh seed. With `details`, an answer is a `Completion`.
    """
    sampling = Sampling(max_tokens, temp, top_p, top_k, min_p, repeat_penalty, repeat_last_n, seed, stop)
    (prompts, is_batch), framing = listed(prompt), Framing(raw, system, tools, variables)
    answers = [Completion("", None)] * len(prompts)
    for row, piece in _answer(model.with_adapter(adapter), tokenizer, prompts, framing, sampling):
        answers[row] = Completion(answers[row].text + piece.text, piece.finish_reason)
    results = answers if details else [answer.text for answer in answers]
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
    max_tokens: int = Sampling.max_tokens,
    temp: float = Sampling.temp,
    top_p: float = Sampling.top_p,
    top_k: int = Sampling.top_k,
    min_p: float = Sampling.min_p,
    repeat_penalty: float = Sampling.repeat_penalty,
    repeat_last_n: int = Sampling.repeat_last_n,
    seed: int = Sampling.seed,
    stop: str | Sequence[str] = (),
    details: bool = False,
) -> Iterator[Any]:
    """`generate` for one prompt, in pieces as they come. None splits a character or shows a stop string."""
    sampling = Sampling(max_tokens, temp, top_p, top_k, min_p, repeat_penalty, repeat_last_n, seed, stop)
    framing = Framing(raw, system, tools, variables)
    pieces = _answer(model.with_adapter(adapter), tokenizer, [prompt], framing, sampling)
    return (piece if details else piece.text for _, piece in pieces if details or piece.text)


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
        max_tokens: int = Sampling.max_tokens,
        temp: float = Sampling.temp,
        top_p: float = Sampling.top_p,
        top_k: int = Sampling.top_k,
        min_p: float = Sampling.min_p,
        repeat_penalty: float = Sampling.repeat_penalty,
        repeat_last_n: int = Sampling.repeat_last_n,
        seed: int = Sampling.seed,
        stop: str | Sequence[str] = (),
    ) -> None:
        self.messages = [{"role": "system", "content": system}] if system is not None else []
        self.messages += map(dict, messages)
        self.finish_reason: Reason | None = None
        sampling = Sampling(max_tokens, temp, top_p, top_k, min_p, repeat_penalty, repeat_last_n, seed, stop)
        self._tokenizer, self._sampling = tokenizer, sampling.for_model(tokenizer)
        self._framing = Framing(tools=tools, variables=variables)
        self._decoder = Decoder(model.with_adapter(adapter))
        self._reply: dict[str, str] = {}

    def stream(self, message: str) -> Iterator[str]:
        """The reply to `message`, in pieces. A message that does not fit is refused and changes nothing."""
        asked = [*self.messages, {"role": "user", "content": message}]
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
        for _, piece in _continue(decoder, tokenizer, [ids], self._sampling, [False]):
            reply["content"], self.finish_reason = reply["content"] + piece.text, piece.finish_reason
            if piece.text:
                yield piece.text
            if self._reply is not reply:  # A later turn has taken over the cache.
                return

    def say(self, message: str) -> str:
        """The whole reply to `message`."""
        return "".join(self.stream(message))


def _answer(
    model: Model, tokenizer: Tokenizer, prompts: list[Any], framing: Framing, sampling: Sampling
) -> Iterator[tuple[int, Completion]]:
    ids = [framing.encode(model.config, tokenizer, prompt) for prompt in prompts]
    continues = [framing.continues(tokenizer, prompt) for prompt in prompts]
    sampling = sampling.for_model(tokenizer)
    return _continue(Decoder(model, len(ids)), tokenizer, ids, sampling, continues) if ids else iter(())


def _continue(
    decoder: Decoder,
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    sampling: Sampling,
    continues: list[bool],
) -> Iterator[tuple[int, Completion]]:
    """Pieces of text, each with the index of its prompt. The decoder holds a prefix of each prompt."""
    config, tokens = decoder.model.config, [prompt[-1] for prompt in prompts]
    if not sampling.max_tokens:
        yield from ((row, Completion("", "max_tokens")) for row in range(len(prompts)))
        return
    choose = Chooser(sampling, tokenizer, config.vocab_size)
    like_logits = jax.device_put(np.zeros((len(prompts), config.vocab_size), np.float32), decoder.device)
    with ThreadPoolExecutor(1) as beside:  # The sampler compiles while the layers do.
        beside.submit(choose, like_logits, prompts)
        decoder.prefill(
            [prompt[len(held) : -1] for prompt, held in zip(prompts, decoder.tokens, strict=True)]
        )
    running = {
        row: (tokenizer.stream(continues=flag), StopStrings(sampling.stop))
        for row, flag in enumerate(continues)
    }
    for count in range(1, sampling.max_tokens + 1):
        logits = decoder.step([token if row in running else -1 for row, token in enumerate(tokens)])
        tokens = choose(logits, decoder.tokens)
        for row, (text, stops) in list(running.items()):
            if tokens[row] < 0:
                raise ValueError(DAMAGED)
            reason: Reason | None = None
            if tokens[row] in tokenizer.stop_ids:
                reason = "end"
            elif count == sampling.max_tokens:
                reason = "max_tokens"
            elif len(decoder.tokens[row]) + 1 >= config.context_length:
                reason = "context"
            piece = "" if reason == "end" else text.push(tokens[row])
            piece = stops.push(piece + text.flush(), is_last=True) if reason else stops.push(piece)
            if reason := "stop" if stops.found else reason:
                del running[row]
            if piece or reason:
                yield row, Completion(piece, reason)
        if not running:
            return
