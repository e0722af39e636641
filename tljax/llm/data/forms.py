"""The forms of a training record. Each field that carries meaning is honoured, or refused by name."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tljax.llm.data.fields import Columns, Fields, as_structure, as_text, is_absent
from tljax.llm.data.turns import MEDIA, read_turn, turn
from tljax.llm.text.messages import Message, check_json, check_tools, is_learned
from tljax.llm.text.template import shared_length


class Dialogue(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] | None = None


class Segments(NamedTuple):
    """Text that goes through no template, in parts that are learned or not."""

    parts: list[tuple[str, bool]]


class Preference(NamedTuple):
    chosen: Dialogue
    rejected: Dialogue


Content = Dialogue | Segments | Preference | str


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
        for key, value in record.items():
            if is_absent(value) and form_of(Fields({**record, key: "-"}, columns)):
                raise ValueError(f"{key!r} is empty: fill it in, or delete the record")
        has = ", ".join(map(repr, fields.unread()))[:200] or "nothing"
        raise ValueError(f"a record needs {NEEDS}; this one has {has}. Name the fields with `columns`")
    _refuse_what_cannot_be_honoured(fields)
    unused: list[str] = []
    content = form.read(fields, unused)
    return content, fields.unread() + unused


def form_of(fields: Fields) -> Form | None:
    return next((form for form in FORMS if form.fits(fields)), None)


def _refuse_what_cannot_be_honoured(fields: Fields) -> None:
    def refuse(name: str, why: str) -> None:
        raise ValueError(f"the record has {fields.shown(name)}, {why}; `columns` can leave it out")

    for name in MEDIA:
        if fields.structure(name):
            refuse(name, "but only text can be learned")
    for name in ("weight", "sample_weight", "loss_weight"):
        if not fields.is_empty(name) and fields.text(name).strip() not in ("1", "1.0"):
            refuse(name, "but records cannot be weighted")
    for name in ("label", "kto_tag"):
        if str(fields.peek(name)).lower() == "false" and not fields.has("text"):
            refuse(name, "which marks an answer to avoid: give chosen and rejected instead")
    if not (fields.find("chosen") and fields.find("rejected")):
        for name in fields.find("chosen") + fields.find("rejected"):
            if not fields.is_empty(name):
                refuse(name, "but not the other answer of the pair")


def _conversation(fields: Fields, unused: list[str]) -> Dialogue:
    name = fields.find("messages")[0]
    messages = _turns(fields, name, unused)
    if (not messages or messages[-1]["role"] != "assistant") and fields.find("completion"):
        messages = _given(messages) + _side(fields, fields.one("completion"), "assistant", unused)
    _refuse_beside(fields, name, "input", "context")
    return _dialogue(fields, messages, unused)


def _question_and_answer(fields: Fields, unused: list[str]) -> Dialogue:
    # A set often keeps another program's rendering of the same record in further columns.
    pairs = (("instruction", "output"), ("prompt", "completion"))
    asked, answered = next((pair for pair in pairs if fields.has(*pair)), (None, None))
    answer = _side(fields, answered or fields.one("completion"), "assistant", unused)
    return _dialogue(fields, _given(_question(fields, asked, unused)) + answer, unused)


def _preference(fields: Fields, unused: list[str]) -> Preference:
    names = [fields.one(side) for side in ("chosen", "rejected")]
    chosen, rejected = (_side(fields, name, "assistant", unused) for name in names)
    shared = min(shared_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
    if isinstance(fields.peek("input"), Mapping):  # OpenAI keeps the prompt and its tools in there.
        outer, fields = fields, Fields(fields.take("input"), {})
        _refuse_beside(outer, "input", "system", "tools", "history", "context")
        prompt = _turns(fields, "messages", unused)
    elif shared > 0 and not isinstance(fields.peek("prompt"), list):
        prompt = []  # Both sides start with it, and a `prompt` beside them repeats it as a string.
    elif fields.find("messages"):
        prompt = _turns(fields, fields.find("messages")[0], unused)
    elif _has_question(fields):
        prompt = _question(fields, None, unused)
    else:
        raise ValueError("the pair has no prompt: give one, or give both sides as whole conversations")
    if prompt and chosen[: len(prompt)] == prompt == rejected[: len(prompt)]:
        prompt = []
    start = _given(prompt + chosen[: max(shared, 0)])
    pair = Preference(
        *(_dialogue(fields, start + side[max(shared, 0) :], unused) for side in (chosen, rejected))
    )
    unused += fields.unread()
    return pair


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
    return fields.text("text")


def _has_question(fields: Fields) -> bool:
    return bool(fields.find("prompt") or fields.has("input") or fields.has("context"))


# The first form that fits a record is used.
FORMS = (
    Form("chosen and rejected", lambda f: f.find("chosen") and f.find("rejected"), _preference),
    Form("messages", lambda f: f.find("messages"), _conversation),
    Form(
        "a prompt and a completion", lambda f: _has_question(f) and f.find("completion"), _question_and_answer
    ),
    Form("segments", lambda f: f.has("segments"), _segments),
    Form("text", lambda f: f.has("text"), _text),
)
NEEDS = ", ".join(form.needs for form in FORMS[:-1]) + f", or {FORMS[-1].needs}"


def _refuse_beside(fields: Fields, name: str, *others: str) -> None:
    for other in (found for field in others for found in fields.find(field)):
        if not fields.is_empty(other):
            raise ValueError(
                f"{fields.shown(other)} has no place beside {fields.shown(name)}: "
                "name the fields, or leave one out, with `columns`"
            )


def _question(fields: Fields, name: str | None, unused: list[str]) -> list[Message]:
    """An instruction, the question, an input and a context make one turn, in that order."""
    names = [name] if name else fields.find("prompt")
    if name in (None, "instruction") and fields.has("instruction", "question"):
        names = ["instruction", "question"]
    elif len(names) > 1:
        names = [fields.one("prompt") or names[0]]
    if names and _holds_messages(fields, names[0]):
        _refuse_beside(fields, names[0], "input", "context")
        return _turns(fields, names[0], unused)
    parts = dict.fromkeys(map(fields.text, (*names, "input", "context")))
    return [turn("user", "\n\n".join(filter(None, parts)))]


def _holds_messages(fields: Fields, name: str) -> bool:
    value = fields.peek(name)
    return isinstance(value, list) or (isinstance(value, Mapping) and ("role" in value or "from" in value))


def _side(fields: Fields, name: str | None, role: str, unused: list[str]) -> list[Message]:
    if name is not None and _holds_messages(fields, name):
        return _turns(fields, name, unused)
    return [turn(role, fields.text(name))]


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
