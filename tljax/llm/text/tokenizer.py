"""The tokenizer that a model file describes."""

import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, overload

import numpy as np

from tljax.llm.files import ModelFile
from tljax.llm.files.token_table import DEFAULT_PROMPT, PROMPTS, USUAL_LENGTH, TokenType
from tljax.llm.text.answers import Answers, Transcript
from tljax.llm.text.codecs import Codec, codec_for, utf8
from tljax.llm.text.messages import Conversation, Messages, Tools, check_text
from tljax.llm.text.stream import TextStream
from tljax.llm.text.template import ChatTemplate, shared_length
from tljax.llm.text.vocabulary import PREFIX, SHIELD, Specials, Vocabulary, sampling_settings, suppressed_ids


class Tokenizer:
    """Text to token ids and back, with llama.cpp's ids.

    Attributes:
        bos_id, eos_id: the file's own, or None.
        stop_ids: every token that ends a turn or a text.
        adds_bos: whether the file asks for BOS before a text.
        has_chat_template: whether `encode_chat` can be used.
        chat_template: its source, or "".
        suppressed_ids: tokens that generation never draws.
        kind: the algorithm, in words.
        text_frame: the ids that go before and after a text that is embedded.
        prompts: by name, the prefixes that an embedding model's folder offers for its texts.
        default_prompt: the one that it applies by itself, or "".
        usual_length: the tokens at which sentence-transformers cuts a text, or None.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        file = vocabulary.file
        self._vocabulary = vocabulary
        self._codec = codec = codec_for(vocabulary)
        self._specials = Specials(vocabulary)
        sources = (file.setting(f"tokenizer.chat_template{name}", str, "") for name in ("", ".tool_use"))
        self._chat, self._chat_with_tools = (
            ChatTemplate(source, vocabulary, self._specials) if source else None for source in sources
        )
        self.bos_id, self.eos_id, self.stop_ids = vocabulary.bos_id, vocabulary.eos_id, vocabulary.stop_ids
        self.adds_bos = codec is not None and file.setting(PREFIX + "add_bos_token", bool, codec.adds_bos)
        self.suppressed_ids = suppressed_ids(file, len(vocabulary.tokens))
        self.has_chat_template = self._chat is not None
        self.chat_template = file.setting("tokenizer.chat_template", str, "")
        self.kind = codec.kind if codec else "none"
        if self.adds_bos and self.bos_id is None:
            raise ValueError(f"{file.path} asks for a BOS token but does not name one")
        self.text_frame = _listed(self.bos_id if self.adds_bos else None), _listed(vocabulary.closing_id)
        names = (key for key in file.metadata if key.startswith(PROMPTS))
        self.prompts = {key.removeprefix(PROMPTS): file.setting(key, str) for key in names}
        self.default_prompt = file.setting(DEFAULT_PROMPT, str, "")
        self.usual_length = file.setting(USUAL_LENGTH, int, 0) or None

    @classmethod
    def from_file(cls, file: ModelFile) -> "Tokenizer":
        return cls(Vocabulary(file))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the metadata alone: the file's tensors and the compiled template cannot be."""
        file = self._vocabulary.file
        return type(self).from_file, (ModelFile(file.path, file.metadata, {}),)

    def sampling_settings(self) -> dict[str, float]:
        """Those that the file recommends, by their names in `generate`, which takes them as its defaults."""
        return sampling_settings(self._vocabulary.file)

    @overload
    def encode(  # type: ignore[overload-overlap]
        self, text: str, special: bool = False, bos: bool | None = None, eos: bool | None = None
    ) -> list[int]: ...

    @overload
    def encode(
        self, text: Sequence[str], special: bool = False, bos: bool | None = None, eos: bool | None = None
    ) -> np.ndarray: ...

    def encode(
        self, text: Any, special: bool = False, bos: bool | None = None, eos: bool | None = None
    ) -> Any:
        """The ids of `text`. A list of texts gives one array [texts, longest], padded at the end with -1.

        With `special`, the spelling of a control token becomes that token. BOS comes first where the file
        says so, or where `bos` does, and never twice. EOS, or BERT's [SEP], comes last where an embedding
        model's file says so, or where `eos` does.
        """
        if not isinstance(text, list | tuple) and getattr(text, "ndim", 0) != 1:
            return self._framed(check_text(text, "the text"), special, bos, eos)
        rows = [
            self._framed(check_text(own, f"text {i:,}"), special, bos, eos) for i, own in enumerate(text, 1)
        ]
        ids = np.full((len(rows), max(map(len, rows), default=0)), -1, np.int32)
        for place, row in zip(ids, rows, strict=True):
            place[: len(row)] = row
        return ids

    def _framed(self, text: str, special: bool, bos: bool | None, eos: bool | None) -> list[int]:
        ids = self._encode(text, special, self.adds_bos if bos is None else bos)
        if not eos:
            return ids + self.text_frame[1] if eos is None and self._vocabulary.embeds else ids
        if not (end := self.text_frame[1] or _listed(self.eos_id)):
            raise ValueError(f"{self._vocabulary.file.path} has no EOS token")
        return ids + end

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """The text of `ids`. Control tokens are left out unless `special` is true."""
        stream = self.stream(special)
        return "".join(map(stream.push, ids.tolist() if hasattr(ids, "tolist") else ids)) + stream.flush()

    def stream(self, special: bool = False, continues: bool = False) -> TextStream:
        """`decode`, a token at a time.

        SentencePiece puts a space before a text, which decoding drops. Pass `continues` for tokens that
        carry on an earlier text, whose first space is real.
        """
        drops_space = self._require_codec().adds_space and not continues
        return TextStream(partial(self._to_bytes, special=special), drops_space)

    def encode_chat(
        self,
        messages: Messages,
        add_generation_prompt: bool = True,
        *,
        tools: Tools | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The ids of a list of `{"role", "content"}` in the file's chat template. Content stays text.

        A message may also have `tool_calls`, `tool_call_id`, `name` and `reasoning_content`. `tools` are JSON
        schemas of functions, and `variables` go to the template, as in `{"enable_thinking": False}`.
        """
        chat = self._conversation(messages, tools, variables)
        return self._encode(chat.render(chat.messages, add_generation_prompt), True, self.adds_bos)

    def render_chat(
        self,
        messages: Messages,
        add_generation_prompt: bool = True,
        *,
        tools: Tools | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """`encode_chat` as text, in which a control token and a message that spells one look alike."""
        chat = self._conversation(messages, tools, variables)
        return chat.render(chat.messages, add_generation_prompt).replace(SHIELD, "")

    def encode_chat_with_mask(
        self, messages: Messages, *, tools: Tools | None = None, variables: Mapping[str, Any] | None = None
    ) -> tuple[list[int], list[bool]]:
        """The ids of a finished conversation, and which are the assistant's, each end of turn included.

        A last answer follows the prompt that `encode_chat` gives. A turn of `"weight": 0` is not marked.
        """
        chat = self._conversation(messages, tools, variables)
        return self._with_mask(Answers(chat).in_one_text())

    def encode_answers(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        variables: Mapping[str, Any] | None = None,
        max_length: int | None = None,
    ) -> list[tuple[list[int], list[bool]]]:
        """As `encode_chat_with_mask`, in as many sequences as it takes for every answer to follow its prompt.

        That is one, unless the template rewrites earlier turns. An earlier answer gets no sequence of its own
        if its prompt alone fills `max_length`.
        """
        chat = self._conversation(messages, tools, variables)

        def is_too_long(prompt: str) -> bool:
            return max_length is not None and len(self._encode(prompt, True, self.adds_bos)) >= max_length

        return [self._with_mask(text) for text in Answers(chat).after_their_prompts(is_too_long)]

    def _with_mask(self, transcript: Transcript) -> tuple[list[int], list[bool]]:
        text, spans = transcript
        ids = self._encode(text, True, self.adds_bos)
        mask = [False] * len(ids)
        at = index = 0  # where a special token lies in the text and in the ids: encoding can start over there
        for start, end in spans:
            before, through = (
                self._encode(text[at:to], True, self.adds_bos and not at) for to in (start, end)
            )
            first, last = (
                index + shared_length(part, ids[index : index + len(part)]) for part in (before, through)
            )
            if first < index + len(before) and (start, end) == spans[-1]:
                # One token spans the prompt's end, but generation cannot take back the prompt's last token.
                answer = self._encode_continuation(text[start:end])
                ids[index : index + len(through)] = before + answer
                first, last = index + len(before), index + len(before) + len(answer)
                mask[index:] = mask[index:first] + [False] * len(ids)
            mask[first:last] = [True] * (last - first)
            at, index = self._last_control(text, ids, (at, end), (index, last))
        return ids, mask[: len(ids)]

    def _last_control(
        self, text: str, ids: list[int], characters: tuple[int, int], tokens: tuple[int, int]
    ) -> tuple[int, int]:
        """The last control token in these matching ranges of the text and the ids, or else their starts."""
        for index in reversed(range(*tokens)):
            if self._vocabulary.types[ids[index]] == TokenType.CONTROL:
                at = text.rfind(self._vocabulary.tokens[ids[index]], *characters)
                if at > 0 and text[at - 1] != SHIELD:
                    return at, index
                break
        return characters[0], tokens[0]

    def _encode_continuation(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts first, which goes to a line break that is cut off."""
        lead = "\n" * self._require_codec().adds_space
        return self._encode(lead + text, True, False)[len(self._encode(lead, True, False)) :]

    def _encode(self, text: str, special: bool, bos: bool) -> list[int]:
        codec = self._require_codec()
        ids = []
        for part in self._specials.split(text, special):
            ids += codec.encode(part) if isinstance(part, str) else [part]
        if not bos:
            return ids
        if self.bos_id is None:
            raise ValueError(f"{self._vocabulary.file.path} has no BOS token")
        return ids if ids[:1] == [self.bos_id] else [self.bos_id, *ids]

    def _to_bytes(self, token: int, special: bool) -> bytes:
        token, tokens = operator.index(token), self._vocabulary.tokens
        if token < 0:  # padding
            return b""
        if token >= len(tokens):
            raise ValueError(f"token id {token} is outside the vocabulary of {len(tokens)}")
        kind = self._vocabulary.types[token]
        if kind in (TokenType.NORMAL, TokenType.BYTE):
            return self._require_codec().to_bytes(token)
        is_shown = kind == TokenType.USER_DEFINED or (special and kind != TokenType.UNUSED)
        return utf8(tokens[token]) if is_shown else b""

    def _require_codec(self) -> Codec:
        if self._codec is None:
            raise ValueError(
                f"{self._vocabulary.file.path} has no tokenizer, so its model takes only token ids"
            )
        return self._codec

    def _conversation(
        self, messages: Messages, tools: Tools | None, variables: Mapping[str, Any] | None
    ) -> Conversation:
        template = (self._chat_with_tools if tools else None) or self._chat
        if template is None:
            raise ValueError(
                f"{self._vocabulary.file.path} has no chat template: give it plain text, as --raw does"
            )
        return Conversation.checked(template, messages, tools, variables)


def _listed(token: int | None) -> list[int]:
    return [] if token is None else [token]


# No token spans these places: before the space between two words, or after a line break between two lines.
_LAST_BREAK = re.compile(r"(?s:.*)(?:(?<=\w)(?= \w)|(?<=\S\n)(?=\w))")
_CONTEXT = 2


def ids_in_parts(tokenizer: Tokenizer, chunks: Iterable[str]) -> Iterator[list[int]]:
    """The ids of the joined `chunks`, a part at a time, so that a long text is never all in memory."""
    text, known = "", 0  # The text starts with the end of the part before, of which this many ids are known.
    for chunk in chunks:
        if found := _LAST_BREAK.match(chunk):
            text += found[0]
            yield tokenizer.encode(text, eos=False)[known:]
            text, chunk = text[-_CONTEXT:], chunk[found.end() :]
            known = len(tokenizer.encode(text, eos=False))
        text += chunk
    yield tokenizer.encode(text, eos=False)[known:]
