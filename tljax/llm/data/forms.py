"""The forms of a training record. Each field that carries meaning is honoured, or refused by name."""

import json
import re
import shlex
import string
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tljax.llm.data.fields import (
    MEDIA,
    NAMES,
    STRINGS,
    Columns,
    Fields,
    Wanted,
    as_structure,
    as_text,
    is_blank,
    normal,
    read_turn,
    turn,
)
from tljax.llm.text.messages import Message, check_json, check_tools, is_learned
from tljax.llm.text.template import shared_length

# The fields that follow the question in its turn, in this order. The choices come last.
_MATERIAL = ("input", "context", "passage", "schema")
_CHOICE_COLUMN = re.compile(r"(?:(?:option|choice)_?([a-j]|\d)|([a-j]))")
# How an answer may name a choice, from its label, its text and its label in lower case.
_CHOICE_STYLES = ("{1}", "{0}", "{2}", "{0}.", "{0})", "({0})", "{0}. {1}", "{0}) {1}", "({0}) {1}")
_NAMING = "prompt=NAME,completion=NAME"
_BOOKKEEPING = re.compile(
    r"(.*_)?(id|ids|idx|index|uid|uuid|guid|hash|url|timestamp)|qid|#|no\.?|nr\.?|row|_?index_level_\d+_?"
    r"|(data_)?source|origin|dataset|subset|split|lang|language|licen[sc]e|author"
    r"|date|(created|updated|modified)(_at|_on|_by)?|version|meta|metadata|file_?name|(token|word)_count"
)
# These describe a question that has its answer. Beside a bare text, they may be the label to learn.
_DESCRIPTIONS = re.compile(
    r"(.*_)?(subject|topic|domain|type|level|difficulty|score|rating|model)|(score|rating)_.*|(sub_?)?category|tags?"
)
_LABEL_ID = re.compile(r"(.*_)?(label|class|category|intent|topic|target|answer|correct)_(ids?|idx|index)")
_WHOLE_NUMBER = re.compile(r"\s*(-?\d+)(\.0)?\s*")


class Choices(NamedTuple):
    """The answers that a question allows, each written as the right one is."""

    texts: list[str]
    right: int


class Dialogue(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] | None = None
    choices: Choices | None = None  # for the last message


class Segments(NamedTuple):
    """Text that goes through no template, in parts that are learned or not."""

    parts: list[tuple[str, bool]]


class Preference(NamedTuple):
    chosen: Dialogue
    rejected: Dialogue


class Continuations(NamedTuple):
    """A preference between two texts that start alike. They go through no template."""

    start: str
    chosen: str
    rejected: str


Content = Dialogue | Segments | Preference | Continuations | str


class Form(NamedTuple):
    needs: str
    fits: Callable[[Fields], object]
    read: Callable[[Fields, list[str]], Content]


def read_record(record: Any, columns: Columns) -> tuple[Content, list[str]]:
    """What a record says, and the keys that were not used."""
    if not isinstance(record, Mapping):
        raise ValueError(f"a record should be a JSON object with {NEEDS}; got {type(record).__name__}")
    fields = Fields(record, columns)
    form = form_of(fields)
    if form is None:
        if fields.find_blank("text") and not fields.find(*NAMES):
            text = record.get(fields.spelled("text"))  # Corpora have empty lines, which are no mistake.
            return text if isinstance(text, str) else "", []
        for key, value in record.items():
            if is_blank(value) and form_of(Fields({**record, key: "-"}, columns)):
                raise _empty(repr(key))
        has = ", ".join(map(repr, record))[:200] or "nothing"
        raise ValueError(
            f"a record needs {NEEDS}; this one has {has}. Name the fields with `columns` {_NAMING}"
        )
    _refuse_what_cannot_be_honoured(fields)
    unused: list[str] = []
    content = form.read(fields, unused)
    if not columns and form.read not in (_conversation, _segments):
        _refuse_unknown(fields, content)
    return content, [*map(fields.spelled, fields.unread()), *fields.dropped, *unused]


def form_of(fields: Fields) -> Form | None:
    return next((form for form in FORMS if form.fits(fields)), None)


def wanted(columns: Columns) -> Wanted:
    return Wanted(columns, lambda record: form_of(Fields(record, columns)), NEEDS, _NAMING)


def _empty(shown: str, remedy: str = "") -> ValueError:
    return ValueError(f"{shown} is empty: fill it in, or delete the record{remedy}")


def _unclear(cause: str, how: str, use: str, *names: str) -> ValueError:
    without = shlex.quote(",".join(f"{name}=" for name in names))
    return ValueError(
        f"{cause}: {how} with `columns` {shlex.quote(use)}, or leave it out with `columns` {without}"
    )


def _refuse_what_cannot_be_honoured(fields: Fields) -> None:
    def refuse(name: str, why: str) -> None:
        raise ValueError(f"the record has {fields.shown(name)}, {why}; `columns` can leave it out")

    for name in MEDIA:
        if fields.structure(name):
            refuse(name, "but only text can be learned")
    for name in ("weight", "sample_weight", "loss_weight"):
        if fields.text(name).strip() not in ("", "1", "1.0"):
            refuse(name, "but records cannot be weighted")
    for name in ("label", "kto_tag") if fields.find("completion", "messages") else ():
        if (label := str(fields.peek(name)).strip().lower()) in ("false", "0", "0.0"):
            refuse(name, "which marks an answer to avoid: give chosen and rejected instead")
        if label == "true":
            fields.take(name)
    if not (fields.find("chosen") and fields.find("rejected")):
        for name in fields.find("chosen", "rejected"):
            refuse(name, "but not the other answer of the pair")


def _refuse_unknown(fields: Fields, content: Content) -> None:
    """Leaving out a column that the answer depends on would teach the model to make answers up."""
    dialogue = content.chosen if isinstance(content, Preference) else content
    messages = dialogue.messages if isinstance(dialogue, Dialogue) else []
    copies = fields.find("prompt", "completion")

    def is_harmless(name: str) -> bool:
        value = fields.peek(name)
        if re.fullmatch(r"(column|unnamed:)_\d+", name):  # pandas saves the row numbers without a name.
            return str(value).isdigit()
        if name == "text" and messages:  # as in Alpaca, where it is the whole record in a template
            return all(_repeats(value, message["content"]) for message in messages[-2:])
        if name in copies:
            return any(_repeats(value, message["content"]) for message in messages)
        if name == "source":
            return not any(map(fields.has, ("target", "translation", "summary")))
        if name == "title":  # as in SQuAD
            return fields.has("context")
        if _LABEL_ID.fullmatch(name):  # Beside it, `answers` would be the choices.
            return not isinstance(content, str) and not fields.has("answers")
        is_description = not isinstance(content, str) and _DESCRIPTIONS.fullmatch(name)
        return bool(_BOOKKEEPING.fullmatch(name) or is_description or name in fields.find("messages"))

    if unknown := [fields.spelled(name) for name in fields.unread() if not is_harmless(name)]:
        free = next((field for field in ("context", "input") if not fields.has(field)), "passage")
        keeps_text = fields.has("text") and "text" not in fields.unread()  # A context would displace it.
        how, use = "put it in the prompt", f"{free}={unknown[0]}" + ",passage=text" * keeps_text
        if isinstance(content, str):
            how, use = "learn it as the answer", f"prompt={fields.spelled('text')},completion={unknown[0]}"
        elif isinstance(content, Continuations):
            use = f"prompt={unknown[0]}"
        cause = f"the record has {', '.join(map(repr, unknown))}, which would not be used"
        raise _unclear(cause, how, use, *unknown)


def _repeats(value: Any, text: str | None) -> bool:
    """A set often keeps another program's rendering of the same record in further columns."""
    start = (text or "").strip().partition("\n")[0].strip()
    return bool(start) and start in (
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    )


def _conversation(fields: Fields, unused: list[str]) -> Dialogue:
    name = fields.find("messages")[0]
    messages = _turns(fields, name, unused)
    if (not messages or messages[-1]["role"] != "assistant") and fields.find("completion"):
        messages = _given(messages) + _answer(fields, fields.one("completion"), unused)
    _refuse_beside(fields, name, *_MATERIAL, "choices")
    return _dialogue(fields, messages, unused)


def _question_and_answer(fields: Fields, unused: list[str]) -> Dialogue:
    pairs = (("instruction", "output"), ("prompt", "completion"))
    asked, answered = next((pair for pair in pairs if fields.has(*pair)), (None, None))
    if fields.has("label", "label_text") and not fields.find("completion"):
        fields.take("label")  # It is the number of the class that the other names.
        answered = "label_text"
    answered = answered or fields.one("completion") or fields.one("label")
    question, choices = _question(fields, asked, unused), _choices(fields)
    if (choices or fields.find("choices")) and not fields.holds_messages(answered):
        picked = _picked(fields, answered or "", choices)
        dialogue = _dialogue(fields, [*_given(question), turn("assistant", picked)], unused)
        return dialogue._replace(choices=_written_like(picked.strip(), choices))
    return _dialogue(fields, _given(question) + _answer(fields, answered, unused), unused)


def _preference(fields: Fields, unused: list[str]) -> Preference | Continuations:
    names = [fields.one(side) for side in ("chosen", "rejected")]
    chosen, rejected = (_answer(fields, name, unused) for name in names)
    shared = min(shared_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
    is_whole = shared > 0 and chosen[0]["role"] != "assistant"
    if isinstance(fields.peek("input"), Mapping):  # OpenAI keeps the prompt and its tools in there.
        outer, fields = fields, Fields(fields.take("input"), {})
        _refuse_beside(outer, "input", "system", "tools", "history", "context")
        prompt = _turns(fields, "messages", unused)
    elif is_whole and not fields.holds_messages("prompt"):
        prompt = []  # Both sides start with it, and a `prompt` beside them repeats it as a string.
    elif fields.find("messages"):
        prompt = _turns(fields, fields.find("messages")[0], unused)
    elif _has_question(fields):
        prompt = _question(fields, None, unused)
    elif blank := fields.find_blank("prompt", "messages", *_MATERIAL):
        raise _empty(fields.shown(blank[0]))
    elif shared > 0:
        prompt = []
    else:
        return _continuations(fields, *names)
    if prompt and chosen[: len(prompt)] == prompt == rejected[: len(prompt)]:
        prompt = []
    start = _given(prompt + chosen[:shared])
    pair = Preference(*(_dialogue(fields, start + side[shared:], unused) for side in (chosen, rejected)))
    if not fields.find("chosen"):
        unused += map(fields.spelled, fields.unread())
    return pair


def _continuations(fields: Fields, *names: str | None) -> Continuations:
    """As in TRL, the prompt is the common start, without a space at its end."""
    chosen, rejected = ("" if fields.holds_messages(name) else fields.text(name) for name in names)
    start = chosen[: shared_length(chosen, rejected)].removesuffix(" ")
    if not start.strip():
        raise ValueError("the pair has no prompt: give one, or give both sides as whole conversations")
    _refuse_beside(fields, names[0] or "", "system", "tools", "history", "reasoning", "choices")
    return Continuations(start, chosen, rejected)


def _segments(fields: Fields, _: list[str]) -> Segments:
    given = fields.structure("segments")
    if not isinstance(given, list) or not all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) and part.get("label") in (0, 1)
        for part in given
    ):
        raise ValueError(
            "'segments' should be a list of objects with a text, and a label that is true or false"
        )
    return Segments([(part["text"], bool(part["label"])) for part in given])


def _text(fields: Fields, _: list[str]) -> str:
    _refuse_beside(fields, "text", "completion", "system", "tools", "history")
    # A file that mixes forms leaves both halves of a question empty.
    blank = fields.find_blank("completion", "label")
    if blank and not fields.find_blank("prompt", "input") and "text" not in fields.columns:
        raise _empty(fields.shown(blank[0]))
    return fields.text("text")


def _has_question(fields: Fields) -> bool:
    return bool(fields.find("prompt", *_MATERIAL) or (fields.has("text") and "text" not in fields.columns))


# The first form that fits a record is used.
FORMS = (
    Form("chosen and rejected", lambda f: f.find("chosen") and f.find("rejected"), _preference),
    Form("messages", lambda f: f.find("messages"), _conversation),
    Form("a prompt and a completion", lambda f: _has_question(f) and _has_answer(f), _question_and_answer),
    Form("segments", lambda f: f.has("segments"), _segments),
    Form("text", lambda f: f.has("text"), _text),
)
NEEDS = ", ".join(form.needs for form in FORMS[:-1]) + f", or {FORMS[-1].needs}"


def _has_answer(fields: Fields) -> bool:
    """A label does not stand in for a completion that was left empty."""
    return bool(fields.find("completion") or (fields.find("label") and not fields.find_blank("completion")))


def _refuse_beside(fields: Fields, name: str, *others: str) -> None:
    for other in fields.find(*others):
        raise ValueError(
            f"{fields.shown(other)} has no place beside {fields.shown(name)}: "
            "name the fields, or leave one out, with `columns`"
        )


def _question(fields: Fields, name: str | None, unused: list[str]) -> list[Message]:
    """An instruction, the question, what it is about, and the choices make one turn, in that order."""
    if name in (None, "instruction") and fields.has("instruction", "question"):
        names = ["instruction", "question"]
    else:
        names = list(filter(None, [name or fields.one("prompt")]))
    if names and fields.holds_messages(names[0]):
        _refuse_beside(fields, names[0], *_MATERIAL, "choices")
        return _turns(fields, names[0], unused)
    if not names and (blank := fields.find_blank("prompt")):
        raise _empty(fields.shown(blank[0]), f", or leave it out with `columns` {fields.spelled(blank[0])}=")
    if names == ["user"] and fields.find("text", "label") and not fields.has("assistant"):
        user = fields.spelled("user")
        use = f"prompt={user}" + ",passage=text" * fields.has("text")
        raise _unclear(f"{user!r} may be a user's name", "put it in the prompt", use, user)
    parts = [*map(fields.text, names), *(_material(fields, each) for each in fields.find(*_MATERIAL))]
    # The columns decide whether a text is what the question is about. Alpaca's, beside an `input`, is not.
    if not (fields.find(*_MATERIAL) or "prompt" in fields.columns or (names and fields.find_blank("input"))):
        parts.append(_text_of_question(fields, parts))
    if choices := _choices(fields):
        parts.append("\n".join(f"{label}. {choice}" for label, choice in choices.items()))
    else:
        parts.append(fields.text(fields.one("choices")))
    return [turn("user", "\n\n".join(filter(None, parts)))]


def _text_of_question(fields: Fields, asked: list[str]) -> str:
    # A file that mixes forms has an empty text beside each `prompt`.
    blank = fields.find_blank("passage") + ([] if fields.has("prompt") else fields.find_blank("text"))
    if blank and not fields.has("text"):
        name = fields.spelled(blank[0])
        raise _empty(repr(name), f", or make it optional with `columns` {shlex.quote(f'input={name}')}")
    text, name = fields.text("text"), fields.spelled("text")
    answers = (str(fields.peek(each)) for each in fields.find("completion", "label", "chosen"))
    if asked and _repeats(text, asked[0]) and any(_repeats(text, answer) for answer in answers):
        cause = f"{name!r} has the question and the answer, so it may be a passage or a copy of the record"
        raise _unclear(cause, "put it in the prompt", f"context={name}", name)
    return text


def _material(fields: Fields, name: str) -> str:
    """Passages are parted by empty lines. A schema may be any JSON."""
    value = fields.take(name)
    if name in fields.find("context", "passage") and isinstance(value, str) and STRINGS.fullmatch(value):
        value = fields.structure(name)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    if isinstance(value, list | Mapping) and name in fields.find("passage", "schema"):
        return json.dumps(check_json(value, fields.shown(name)), ensure_ascii=False)
    return fields.text(name)


def _choices(fields: Fields) -> dict[str, str]:
    """By their labels, which are letters unless the record has its own. Choices in one text give none."""
    name = fields.one("choices")
    given = fields.structure(name)
    if name is None:
        found = sorted((m[1] or m[2], m[0]) for key in fields.names() if (m := _CHOICE_COLUMN.fullmatch(key)))
        if len(found) < 2 or found[0][0] not in "a01":
            return {}
        return {label.upper(): fields.text(key) for label, key in found}
    if isinstance(given, str):
        return {}
    if isinstance(given, Mapping) and given.keys() == {"label", "text"}:  # as in ARC
        given = dict(zip(given["label"], given["text"], strict=True))
    elif isinstance(given, list) and all(
        isinstance(item, Mapping) and item.keys() == {"label", "text"} for item in given
    ):
        given = {item["label"]: item["text"] for item in given}
    elif isinstance(given, list) and len(given) <= len(string.ascii_uppercase):
        given = dict(zip(string.ascii_uppercase, given, strict=False))
    elif isinstance(given, list):
        given = dict(enumerate(given))
    if not isinstance(given, Mapping) or len(given) < 2:
        raise ValueError(f"{fields.shown(name)} should be a list of at least two choices")
    return {str(label): as_text(choice, f"each of {fields.shown(name)}") for label, choice in given.items()}


def _picked(fields: Fields, name: str, choices: dict[str, str]) -> str:
    """The answer as it is, unless it is a choice's index, counted from 0: then that choice."""
    listed = fields.one("choices")
    answer, texts, given = fields.text(name), list(choices.values()), fields.peek(listed)
    number, cause = _WHOLE_NUMBER.fullmatch(answer), f"{fields.shown(name)} is {answer}"
    if not listed and fields.has("a") and re.fullmatch(r"\s*[-+]?[\d.,]*\d\s*", answer):
        raise ValueError(
            f"{cause}, and the columns with letters for names may be choices or inputs: give the choice's "
            "letter instead, or put them in the prompt with `columns` input=a,context=b"
        )
    if number and not choices:
        raise ValueError(
            f"{cause}, but {fields.shown(listed or '')} is not a list: write it as JSON, or, if the number "
            f"is to be learned, use `columns` {shlex.quote('context=' + fields.spelled(listed or ''))}"
        )
    if not number or number[1] in choices:
        return answer
    if not listed and "".join(choices) not in string.digits + string.ascii_uppercase:
        raise ValueError(f"{cause}, but a choice is empty: fill it in, or give the answer as text")
    indexed = texts[int(number[1])] if 0 <= int(number[1]) < len(texts) else None
    # Among choices that are numbers, only JSON's types tell an index from a value.
    is_typed = isinstance(given, list | Mapping) and not any(isinstance(item, int | float) for item in given)
    if answer in texts and (isinstance(fields.peek(name), str) if is_typed else indexed in (None, answer)):
        return answer
    if indexed is None or (answer in texts and not is_typed):
        what = "both a choice and an index" if indexed else f"not an index from 0 to {len(texts) - 1}"
        raise ValueError(f"{cause}, which is {what}: give the choice's letter instead")
    return indexed


def _written_like(answer: str, choices: dict[str, str]) -> Choices | None:
    """None for an answer in its own words, which can only be compared with generated text."""
    for style in _CHOICE_STYLES:
        written = (style.format(label, text.strip(), label.lower()) for label, text in choices.items())
        if answer in (texts := list(dict.fromkeys(filter(None, written)))) and len(texts) > 1:
            return Choices(texts, texts.index(answer))
    return None


def _answer(fields: Fields, name: str | None, unused: list[str]) -> list[Message]:
    """Of several `answers` that are all right, as in SQuAD, the first."""
    name = name or ""
    spelled, shown = normal(fields.spelled(name)), fields.shown(name)
    answer = fields.structure(name) if spelled == "answers" else fields.take(name)
    if spelled == "answers" and isinstance(answer, Mapping):
        answer = answer.get("text", answer)
    elif fields.holds_messages(name):
        return _turns(fields, name, unused)
    if spelled in ("answer", "answers") and isinstance(answer, list):
        answer = next(iter(answer), "")
    if is_blank(answer):
        raise _empty(shown)
    return [turn("assistant", as_text(answer, shown))]


def _turns(fields: Fields, name: str, unused: list[str]) -> list[Message]:
    given = fields.structure(name) or []
    given = [given] if isinstance(given, Mapping) else given
    if not isinstance(given, list):
        raise ValueError(f"{fields.shown(name)} should be a list of messages, got {type(given).__name__}")
    where = "" if name in fields.find("messages") else f" of {fields.shown(name)}"
    return [read_turn(message, f"message {number}{where}", unused) for number, message in enumerate(given, 1)]


def _given(messages: list[Message]) -> list[Message]:
    """As part of a prompt, whose answers are not to be learned."""
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def _dialogue(fields: Fields, messages: list[Message], unused: list[str]) -> Dialogue:
    """The messages, with all that the record has beside them."""
    if not any(message["role"] == "assistant" for message in messages):
        raise ValueError("the conversation has no turn of the assistant's, so there is nothing to learn")
    first = int(messages[0]["role"] == "system")
    messages = messages[:first] + _history(fields, unused) + messages[first:]
    if system := fields.text(name := fields.one("system")):
        own = [message["content"] for message in messages if message["role"] == "system"]
        if own and system not in own:
            raise ValueError(f"{fields.shown(name or '')} differs from the conversation's own system message")
        messages = messages if own else [turn("system", system), *messages]
    if reasoning := fields.text(name := fields.one("reasoning")):
        if not is_learned(messages[-1]) or messages[-1].get("reasoning_content", reasoning) != reasoning:
            raise ValueError(f"{fields.shown(name or '')} does not belong to the last answer")
        messages[-1] = messages[-1] | {"reasoning_content": reasoning}
    tools = fields.structure(fields.one("tools"))
    if isinstance(tools, list):
        tools = [as_structure(tool, "a tool") for tool in tools]
    tools = [tools] if isinstance(tools, Mapping) else tools
    return Dialogue(messages, check_tools(tools) if tools else None, _variables(fields) or None)


def _history(fields: Fields, unused: list[str]) -> list[Message]:
    """Earlier rounds, as pairs or as messages. As in LLaMA-Factory, they are learned outside a DPO pair."""
    rounds = fields.structure("history") or []
    if not isinstance(rounds, list):
        raise ValueError("'history' should be a list of [question, answer] pairs, or of messages")
    messages = []
    for number, item in enumerate(rounds, 1):
        what = f"item {number} of 'history'"
        if isinstance(item, list | tuple) and len(item) == 2:
            messages += [turn("user", as_text(item[0], what)), turn("assistant", as_text(item[1], what))]
        else:
            messages.append(read_turn(item, what, unused))
    return _given(messages) if fields.find("chosen") and fields.find("rejected") else messages


def _variables(fields: Fields) -> dict[str, Any]:
    variables = fields.structure("chat_template_kwargs") or {}
    if not isinstance(variables, Mapping):
        raise ValueError("'chat_template_kwargs' should be an object")
    beside = {name: fields.structure(name) for name in ("documents", "enable_thinking")}
    if not isinstance(beside["enable_thinking"], bool | None):
        raise ValueError("'enable_thinking' should be true or false")
    given = {**variables, **{name: value for name, value in beside.items() if value is not None}}
    return check_json(given, "'chat_template_kwargs'")
