"""The text to train on, in which each answer follows the very prompt that generation would build for it.

A template's rendering of a finished conversation is often not that text: it may move the system prompt, drop
reasoning, or leave out the tags that end its own generation prompt.
"""

import bisect
import re
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from tljax.llm.text.messages import REASONING_KEYS, Conversation, Message, is_learned
from tljax.llm.text.template import MARK, THINK, shared_length, unescaped
from tljax.llm.text.vocabulary import SHIELD

_MARKS = re.compile(rf"{MARK}(\d+){MARK}")
_OPEN_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")
_ONE_TAG = re.compile(r"<\|\w+\|>")
_THINKING_CLOSED = re.compile(r"(</[\w:]*think[\w:]*>|<\|END_THINKING\|>)\s*\Z")
_LANDMARK = 24  # characters by which a place is found again, where a mark changed the text before it


class Transcript(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # the characters to learn, in order


class _Lead(NamedTuple):
    """What lies between the previous message's text and an answer."""

    prompted: str  # in the generation prompt
    written: str  # in a finished conversation
    closing: str = ""  # and what follows the answer's text there


class Answers:
    def __init__(self, chat: Conversation) -> None:
        self._chat, self._messages = chat, chat.messages
        self._tags = chat.template.think_tags
        self._learned = [index for index, message in enumerate(chat.messages) if is_learned(message)]
        inline = [
            i for i in self._learned if self._reasoning(i) and REASONING_KEYS[0] not in self._messages[i]
        ]
        if inline and self._wants_reasoning_apart(inline[0]):
            self._messages = [self._with_reasoning_apart(index) for index in range(len(self._messages))]
        reasoned = [index for index in self._learned if self._reasoning(index)]
        # Reasoning cannot follow a prompt that has closed the think block, so ask for one that has not.
        if reasoned and "enable_thinking" not in chat.variables and self._needs_thinking_on(reasoned[-1]):
            self._chat = chat.with_variables(enable_thinking=True)

    def in_one_text(self) -> Transcript:
        """The whole conversation, with earlier answers as the template leaves them."""
        last = len(self._messages) - 1
        if last in self._learned:
            text, spans = self._ending_in(last)
        else:
            text, spans, last = self._chat.render(self._messages, False), [], last + 1
        earlier = []
        for index, span, _ in self._earlier(text, last, self._learned):
            if span is None:
                raise ValueError(f"the chat template leaves out message {index + 1}, the assistant's")
            earlier.append(span)
        return Transcript(text, earlier + spans)

    def after_their_prompts(self, is_too_long: Callable[[str], bool]) -> list[Transcript]:
        """The last answer's text, after one for each answer that no later text holds intact."""
        transcripts: list[Transcript] = []
        left = list(self._learned)
        while left:
            last = left.pop()
            text, spans = self._stopped(last, self._ending_in(last))
            found = {
                index: span for index, span, intact in self._earlier(text, last, left) if span and intact
            }
            left = [index for index in left if index not in found]
            if not transcripts:
                del left[bisect.bisect(left, False, key=lambda index: is_too_long(self._prompt(index))) :]
            transcripts.append(Transcript(text, [*found.values(), *spans]))
        return transcripts[::-1]

    def _prompt(self, index: int) -> str:
        if index:
            return self._chat.render(self._messages[:index], True)
        return self._lead(0).written  # No template renders an empty conversation.

    def _ending_in(self, index: int) -> Transcript:
        prompt, message = self._prompt(index), self._messages[index]
        self._check_nothing_is_left_out(index)
        whole = self._chat.render(self._messages[: index + 1], False)
        reasoning = self._reasoning(index)
        if whole.startswith(prompt):
            answer = whole[len(prompt) :]
        else:
            answer = self._answer_after_empty_reasoning(index, prompt) or self._answer(index, message)
        if reasoning and not _holds(answer, reasoning):
            answer = self._answer_with_reasoning(index)
        if reasoning and self._closes_thinking(prompt):
            raise ValueError(
                f"message {index + 1} has reasoning, but the chat template turns thinking off: "
                "turn it on in 'chat_template_kwargs'"
            )
        if self._tags:
            opening, closing = (tag.strip() for tag in self._tags)
            if prompt.rstrip().endswith(opening):
                if answer.lstrip(SHIELD + "\n").startswith(opening):
                    answer = answer.partition(opening)[2].lstrip("\n")
                if closing not in answer:
                    answer = (self._tags.closing if prompt.endswith("\n") else closing) + answer.lstrip("\n")
        own = self._to_last_stop(self._without_trailer(index, answer))
        return Transcript(prompt + answer, [(len(prompt), len(prompt) + len(own))])

    def _closes_thinking(self, prompt: str) -> bool:
        end = prompt.rstrip()
        return bool(_THINKING_CLOSED.search(end) or (self._tags and end.endswith(self._tags.closing.strip())))

    def _without_trailer(self, index: int, answer: str) -> str:
        """A template may end every rendering with a turn of its own, which the model does not write."""
        stops = self._chat.template.stops
        if len(stops.findall(answer)) < 2 and "tool_calls" not in self._messages[index]:
            return answer
        after = self._tail(index, [{"role": "assistant", "content": _mark(index)}], False)
        stop = stops.search(after, after.find(_mark(index)))
        return answer.removesuffix(after[stop.end() :]) if stop else answer

    def _stopped(self, index: int, transcript: Transcript) -> Transcript:
        """Some templates end a turn only when the next begins. The model still has to learn to stop."""
        text, ((start, end),) = transcript
        template = self._chat.template
        if self._last_stop(text, start, end) or template.ends_in_control(text[start:end]):
            return transcript
        role = "tool" if "tool_calls" in self._messages[index] else "user"
        probes = [{"role": each, "content": _mark(at)} for at, each in enumerate(("assistant", role), index)]
        probed = self._chat.attempt(self._messages[:index] + probes, False) or ""
        between = unescaped(probed).partition(_mark(index))[2].partition(_mark(index + 1))[0]
        stop = self._last_stop(between, 0, len(between))
        text = text[:end] + (between[:stop] if stop else template.eos_token)
        return Transcript(text, [(start, len(text))])

    def _check_nothing_is_left_out(self, last: int) -> None:
        """Of the system prompt, the answer and what it replies to. Older turns are the template's to drop."""
        marked = self._marked(last + 1)
        shown = set(_MARKS.findall(unescaped(self._chat.render(marked, False))))
        is_recent = True
        for index in reversed(range(last + 1)):
            role, content = self._messages[index]["role"], self._messages[index]["content"]
            is_recent &= index == last or role != "assistant"
            if str(index) in shown or not (content and content.strip()):
                continue
            if is_recent or role in ("system", "developer"):
                if index < last and _mark(index) in unescaped(self._chat.render(marked[:last], True)):
                    continue
                raise ValueError(f"the chat template leaves out the content of message {index + 1} ({role})")

    def _answer(self, index: int, message: Message, after_tags: bool = False) -> str:
        """What the template writes for `message` as the last one, from where the model takes over."""
        tail, lead = self._tail(index, [message], False), self._lead(index)
        if after_tags:
            return tail[_start(tail, 0, _Lead(lead.written, lead.written)) :]
        shared = _shared(lead.written, 0, lead.prompted)
        # A tag that opens the answer is the model's to write, unless the prompt has it.
        opener = lead.written[shared:]
        is_own = _ONE_TAG.fullmatch(opener) and opener not in lead.prompted and tail.startswith(lead.written)
        return tail[shared if is_own else _start(tail, 0, lead) :]

    def _answer_after_empty_reasoning(self, index: int, prompt: str) -> str | None:
        """Where the prompt opens the reasoning, an answer that has none must first close it."""
        if self._reasoning(index):
            return None
        probe = self._messages[index] | dict.fromkeys(REASONING_KEYS, _mark(index))
        whole = self._chat.attempt([*self._messages[:index], probe], False) or ""
        before, mark, answer = whole.partition(_mark(index))
        return answer if mark and before.rstrip() == prompt.rstrip() and MARK not in answer else None

    def _answer_with_reasoning(self, index: int) -> str:
        """For a template that deletes reasoning, or reads no field for it."""
        message = self._messages[index]
        if self._tags is None:
            raise ValueError(
                f"the chat template has no place for the reasoning of message {index + 1}: "
                "put it in the content, or leave it out"
            )
        bare = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        opening, closing = self._tags
        if REASONING_KEYS[0] not in message and (inline := self._inline(index)):
            bare["content"], closing = inline["answer"], inline["closing"]
        thought = opening + self._chat.template.shield(self._reasoning(index)) + closing
        return thought + self._answer(index, bare, after_tags=True)

    def _reasoning(self, index: int) -> str:
        """From the message's own field, or from the tags in its content."""
        message = self._messages[index]
        if REASONING_KEYS[0] in message:
            return message[REASONING_KEYS[0]].strip()
        inline = self._inline(index)
        return inline["reasoning"] if inline else ""

    def _inline(self, index: int) -> dict[str, str] | None:
        content = self._messages[index]["content"] or ""
        for opening, closing in filter(None, (self._tags, THINK)):
            inside, tag, rest = content.partition(closing.strip())
            if tag and self._messages[index]["role"] == "assistant":
                reasoning, answer = inside.strip().removeprefix(opening.strip()).strip(), rest.lstrip()
                spaced = inside[len(inside.rstrip()) :] + tag + rest[: len(rest) - len(answer)]
                return {"reasoning": reasoning, "closing": spaced, "answer": answer}
        return None

    def _with_reasoning_apart(self, index: int) -> Message:
        message, inline = self._messages[index], self._inline(index)
        if inline is None or not inline["reasoning"] or REASONING_KEYS[0] in message:
            return message
        return message | {"content": inline["answer"]} | dict.fromkeys(REASONING_KEYS, inline["reasoning"])

    def _wants_reasoning_apart(self, index: int) -> bool:
        """Whether the template has a form of its own for reasoning, and takes think tags for the answer."""
        if self._tags not in (THINK, None):
            return True
        inline, apart = (
            self._chat.render([*self._messages[:index], message], False)
            for message in (self._messages[index], self._with_reasoning_apart(index))
        )
        reasoning, is_same = self._reasoning(index), "".join(inline.split()) == "".join(apart.split())
        return _holds(inline, reasoning) and _holds(apart, reasoning) and not is_same

    def _needs_thinking_on(self, index: int) -> bool:
        prompt = self._prompt(index)
        if self._closes_thinking(prompt):
            return True
        whole = self._chat.render(self._messages[: index + 1], False)
        return not (whole.startswith(prompt) and _holds(whole[len(prompt) :], self._reasoning(index)))

    def _earlier(
        self, text: str, last: int, indices: list[int]
    ) -> Iterator[tuple[int, tuple[int, int] | None, bool]]:
        """Where each of these answers before `last` lies in `text`, and if it is intact after its prompt.

        One rendering marks where every message ends. Only the first turn of each kind has its own prompt
        rendered, which keeps the time linear in the number of turns.
        """
        indices = [index for index in indices if index < last]
        ends = self._ends(text, last) if indices else {}
        kinds = self._kinds(last) if indices else []
        known: dict[Hashable, tuple[_Lead, bool]] = {}
        for index in indices:
            message, at = self._messages[index], ends.get(index - 1)
            if at is None:
                prompt, lead = self._prompt(index), self._lead(index)
                is_prompted = text.startswith(prompt)
                start = len(prompt) if is_prompted else _start(text, 0, lead)
            else:
                if kinds[index] not in known:
                    known[kinds[index]] = self._lead(index), text.startswith(self._prompt(index))
                lead, is_prompted = known[kinds[index]]
                is_prompted &= text.startswith(lead.prompted, at)
                start = _start(text, at, lead)
            end = self._end(text, index, start, ends, lead.closing)
            if end <= start or ((message["content"] or "").strip() and index not in ends):
                yield index, None, False
            else:
                is_whole = _holds(text[start:end], self._reasoning(index))
                # Harmony ends only the last answer with a token that stops generation.
                stops = self._last_stop(text, start, end) or not self._chat.template.is_harmony
                yield index, (start, end), is_prompted and is_whole and bool(stops)

    def _end(self, text: str, index: int, start: int, ends: dict[int, int], closing: str) -> int:
        is_bounded = index + 1 in ends and self._messages[index + 1]["role"] != "assistant"
        if is_bounded and (stop := self._last_stop(text, start, ends[index + 1])):
            return stop
        if index in ends and "tool_calls" not in self._messages[index]:
            at, closing = ends[index], closing.lstrip()
            while text[at : at + 1].isspace():
                at += 1
            shared = closing[: _shared(text, at, closing)].rstrip()
            return at + len(shared) if shared else ends[index]
        own = (
            self._to_last_stop(self._answer(index, self._messages[index], after)) for after in (False, True)
        )
        return start + max(len(answer[: _shared(text, start, answer)].rstrip()) for answer in own)

    def _to_last_stop(self, answer: str) -> str:
        return answer[: self._last_stop(answer, 0, len(answer)) or len(answer.rstrip())]

    def _last_stop(self, text: str, start: int, end: int) -> int | None:
        return max(
            (stops.end(1) for stops in self._chat.template.stops.finditer(text, start, end)), default=None
        )

    def _kinds(self, last: int) -> list[Hashable]:
        """For each message, all that templates consult when they rewrite what came before it."""
        messages = self._messages[:last]
        asked = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
        kinds: list[Hashable] = []
        previous, has_reasoned, has_reasoned_since_asked, systems = "", False, False, 0
        for index, message in enumerate(messages):
            kinds.append(
                (previous, index > asked, index > 2, has_reasoned, has_reasoned_since_asked, systems)
            )
            previous = message["role"]
            reasons = previous == "assistant" and bool(self._reasoning(index))
            has_reasoned |= reasons
            has_reasoned_since_asked = previous != "user" and (has_reasoned_since_asked or reasons)
            systems += previous in ("system", "developer")
        return kinds

    def _ends(self, text: str, count: int) -> dict[int, int]:
        """Where in `text` the content of each of the first `count` messages ends."""
        is_prompt = count < len(self._messages)
        parts = _MARKS.split(unescaped(self._chat.render(self._marked(count), is_prompt)))
        ends, at = {}, 0
        for piece, number in zip(parts[::2], parts[1::2], strict=False):
            if text.startswith(piece, at):
                at += len(piece)
            elif (found := text.find(piece[-_LANDMARK:], at)) >= 0:
                at = found + len(piece[-_LANDMARK:])
            else:
                continue
            ends[int(number)] = at
        return ends

    def _marked(self, count: int) -> list[Message]:
        return [_with_mark(message, index) for index, message in enumerate(self._messages[:count])]

    def _lead(self, index: int) -> _Lead:
        probe = {"role": "assistant", "content": _mark(index)}
        written, _, after = self._tail(index, [probe], False).partition(_mark(index))
        return _Lead(self._tail(index, [], True) if index else written, written, self._to_last_stop(after))

    def _tail(self, index: int, more: list[Message], add_generation_prompt: bool) -> str:
        """The rendering of the messages before `index` and `more`, from where the former's text ends."""
        before = self._messages[:index]
        before[-1:] = [_with_mark(message, index - 1) for message in before[-1:]]
        text, mark = self._chat.render(before + more, add_generation_prompt), _mark(index - 1)
        return text.replace(ascii(mark)[1:-1], mark).rpartition(mark)[2]


def _mark(index: int) -> str:
    return f"{MARK}{index}{MARK}"


def _with_mark(message: Message, index: int) -> Message:
    content = message["content"] or ""
    text = content.rstrip()
    if not text and message["role"] == "assistant":
        return message  # A content beside its calls would change how they are written.
    return message | {"content": text + _mark(index) + content[len(text) :]}


def _start(text: str, at: int, lead: _Lead) -> int:
    """Where the answer starts, if the previous message's text ends at `at`."""
    if text.startswith(lead.prompted, at):
        return at + len(lead.prompted)
    return at + max(_shared(text, at, lead.written), _shared(text, at, lead.prompted))


def _shared(text: str, at: int, expected: str) -> int:
    """How much of `expected` stands at `at`, without the half that two different tags have in common."""
    length = shared_length(text[at : at + len(expected)], expected)
    return len(_OPEN_TAG.sub("", expected[:length])) if length < len(expected) else length


def _holds(text: str, reasoning: str) -> bool:
    return reasoning in text.replace(SHIELD, "")
