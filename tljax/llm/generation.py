"""Text from a model: at once, as a stream, or as a chat."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, overload

from tljax.llm.decoding import Decoder
from tljax.llm.model.config import Config
from tljax.llm.model.low_rank import Adapter
from tljax.llm.model.transformer import Model
from tljax.llm.sampling import Sampling
from tljax.llm.text import Tokenizer
from tljax.llm.text.template import shared_length


@overload
def generate(model: Model, tokenizer: Tokenizer, prompt: str, **options: Any) -> str: ...
@overload
def generate(model: Model, tokenizer: Tokenizer, prompt: list[str], **options: Any) -> list[str]: ...
def generate(model: Model, tokenizer: Tokenizer, prompt: str | list[str], **options: Any) -> str | list[str]:
    """The answer to a prompt, or to each of a list of prompts, which are decoded together.

    A prompt is a user's message in the file's chat template. With `raw=True`, or if the file has no template,
    it is text to continue. The other options are `adapter`, `max_tokens=256`, `temp=0.8` (0 is greedy),
    `top_p=0.95`, `top_k=40` (0 is no limit) and `seed=0`. An answer also ends where the context is full.
    """
    prompts = [prompt] if isinstance(prompt, str) else list(prompt)
    answers = [""] * len(prompts)
    for index, piece in _answer(model, tokenizer, prompts, **options):
        answers[index] += piece
    return answers[0] if isinstance(prompt, str) else answers


def stream(model: Model, tokenizer: Tokenizer, prompt: str, **options: Any) -> Iterator[str]:
    """`generate` for one prompt, in pieces as they come. No piece ends inside a character."""
    return (piece for _, piece in _answer(model, tokenizer, [prompt], **options))


class Chat:
    """A conversation that keeps its cache between turns. It takes `generate`'s options, but for `raw`.

    `messages` is the list of `{"role", "content"}` so far, which you may edit.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        *,
        system: str | None = None,
        adapter: Adapter | None = None,
        **options: Any,
    ) -> None:
        self.messages = [] if system is None else [{"role": "system", "content": system}]
        self._tokenizer, self._sampling = tokenizer, Sampling(**options)
        self._decoder = Decoder(model, adapter=adapter)
        self._reply: dict[str, str] = {}

    def stream(self, message: str) -> Iterator[str]:
        """The reply to `message`, in pieces. A message that does not fit is refused and changes nothing."""
        asked = [*self.messages, {"role": "user", "content": message}]
        ids = encode_prompt(self._decoder.model.config, self._tokenizer, asked)
        reply = {"role": "assistant", "content": ""}
        self.messages, self._reply = [*asked, reply], reply
        for _, piece in _continue(self._decoder, self._tokenizer, [ids], self._sampling, raw=False):
            reply["content"] += piece
            yield piece
            if self._reply is not reply:  # A later turn has taken over the cache.
                return

    def say(self, message: str) -> str:
        """The whole reply to `message`."""
        return "".join(self.stream(message))


def encode_prompt(
    config: Config, tokenizer: Tokenizer, prompt: str | Sequence[Mapping[str, str]], raw: bool = False
) -> list[int]:
    """The ids of a prompt or a conversation, if they leave room for an answer."""
    if not isinstance(prompt, str):
        ids = tokenizer.encode_chat(prompt)
    elif raw or not tokenizer.has_chat_template:
        ids = tokenizer.encode(prompt, special=raw)
    else:
        ids = tokenizer.encode_chat([{"role": "user", "content": prompt}])
    if not ids:
        raise ValueError("the prompt is empty, and this model has no BOS token to start from")
    if len(ids) >= config.context_length:
        what = "prompt" if isinstance(prompt, str) else "conversation"
        raise ValueError(
            f"the {what} is {len(ids):,} tokens long, which leaves no room in the model's context "
            f"of {config.context_length:,}"
        )
    return ids


def _answer(
    model: Model,
    tokenizer: Tokenizer,
    prompts: list[str],
    raw: bool = False,
    adapter: Adapter | None = None,
    **options: Any,
) -> Iterator[tuple[int, str]]:
    sampling = Sampling(**options)
    for prompt in prompts:
        if not isinstance(prompt, str):
            raise TypeError(f"a prompt is a string, got {type(prompt).__name__}; for a conversation use Chat")
    ids = [encode_prompt(model.config, tokenizer, prompt, raw) for prompt in prompts]
    if not ids:
        return iter(())
    decoder = Decoder(model, len(ids), adapter)
    return _continue(decoder, tokenizer, ids, sampling, raw or not tokenizer.has_chat_template)


def _continue(
    decoder: Decoder, tokenizer: Tokenizer, prompts: list[list[int]], sampling: Sampling, raw: bool
) -> Iterator[tuple[int, str]]:
    """Pieces of text, each with the index of the prompt that it continues."""
    for slot, prompt in enumerate(prompts):
        decoder.rewind(slot, shared_length(decoder.tokens[slot], prompt[:-1]))
        for _ in decoder.read(slot, prompt[len(decoder.tokens[slot]) : -1]):
            pass
    streams = {slot: tokenizer.stream(continues=raw) for slot in range(len(prompts))}
    tokens = [prompt[-1] for prompt in prompts]
    for count in range(1, sampling.max_tokens + 1):
        tokens = sampling.choose(decoder.step(tokens), [len(held) for held in decoder.tokens])
        for slot, token in enumerate(tokens):
            if slot not in streams:
                decoder.rewind(slot, 0)  # A finished sequence idles at position 0.
                continue
            stopped = token in tokenizer.stop_ids
            piece = "" if stopped else streams[slot].push(token)
            full = len(decoder.tokens[slot]) + 1 >= decoder.model.config.context_length
            if stopped or full or count == sampling.max_tokens:
                piece += streams.pop(slot).flush()
            if piece:
                yield slot, piece
        if not streams:
            return
