"""One message of a record, from any of its spellings."""

import json
from collections.abc import Mapping
from typing import Any

from tljax.llm.data.fields import as_structure, as_text, is_absent
from tljax.llm.text.messages import REASONING_KEYS, ROLES, Message, check_calls

MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios")

_SPEAKERS = {
    **{role: role for role in ROLES},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
# LLaMA-Factory gives a call a turn of its own, with the call as JSON in its text.
_CALLERS = ("function_call", "tool_call")
_WEIGHTS = ("weight", "train", "training", "loss")
_PARTLY_LEARNED = ("train_detail", "training_detail")


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def read_turn(given: Any, what: str, unused: list[str]) -> Message:
    """With `role`, `content`, and only those other keys that say something. The rest go into `unused`."""
    if not isinstance(given, Mapping):
        raise ValueError(f"{what} should be an object with a role and a content")
    left = {str(key).lower(): value for key, value in given.items() if not is_absent(value)}
    for key in (*MEDIA, *_PARTLY_LEARNED):
        if left.get(key):
            raise ValueError(f"{what} has {key!r}, which is not supported")
    speaker, content = _pop(left, "role", "from"), _pop(left, "content", "value", "refusal", "text")
    calls = _calls(left, what)
    reasoning = _pop(left, *REASONING_KEYS)
    if not isinstance(speaker, str) or (content is None and not calls and not reasoning):
        raise ValueError(f"{what} should have a role and a content (or from and value)")
    if speaker.lower() in _CALLERS:
        speaker, content, calls = "assistant", None, _listed(as_structure(content, what))
    if (role := _SPEAKERS.get(speaker.strip().lower())) is None:
        raise ValueError(f"{what} has the role {speaker!r}; the roles are {', '.join(ROLES)}")
    if role in ("tool", "ipython") and _is_json_result(content):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        content, thought = _parts(content, what)
        reasoning = reasoning or thought

    message: Message = {
        "role": role,
        "content": "" if content is None else as_text(content, f"the content of {what}"),
    }
    if calls:
        message["tool_calls"] = check_calls(calls, what)
        if content is None:  # Templates tell it from an empty one.
            message["content"] = None
    if reasoning:
        message["reasoning_content"] = as_text(reasoning, f"the reasoning of {what}")
    for key in ("name", "tool_call_id"):
        if value := left.pop(key, None):
            message[key] = as_text(value, f"the {key} of {what}")
    if not _is_learned(left, role, what):
        message["weight"] = 0
    unused += (f"a message's {key}" for key, value in left.items() if value not in ("", []))
    return message


def _pop(left: dict[str, Any], *keys: str) -> Any:
    """The first of these that is filled in. One that says something else stays, to be listed as unused."""
    values = [left[key] for key in keys if key in left]
    chosen = next((value for value in values if value != ""), "" if values else None)
    for key in keys:
        if left.get(key) == chosen:
            left.pop(key, None)
    return chosen


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _calls(left: dict[str, Any], what: str) -> list[Any]:
    given = (as_structure(left.pop(key, None), what) for key in ("tool_calls", "function_call"))
    return [call for calls in given if calls for call in _listed(calls)]


def _is_json_result(content: Any) -> bool:
    if isinstance(content, list):
        return not content or not all(isinstance(part, Mapping) and "type" in part for part in content)
    return isinstance(content, Mapping)


def _parts(parts: list[Any], what: str) -> tuple[str, str]:
    """The text and the reasoning in a content that is a list."""
    texts: dict[str, list[str]] = {"text": [], "thinking": []}
    for given in parts:
        part = given if isinstance(given, Mapping) else {"text": given}
        kind = part.get("type") or "text"
        kind = {"input_text": "text", "output_text": "text", "reasoning": "thinking"}.get(
            str(kind), str(kind)
        )
        text = next((part[key] for key in (kind, "text", "value") if isinstance(part.get(key), str)), None)
        if kind not in texts or text is None:
            raise ValueError(f"{what} has a part of the type {kind!r}, which is not text")
        if weighted := [key for key in _WEIGHTS if part.get(key) not in (None, 1)]:
            raise ValueError(f"{what} has a part with {weighted[0]!r}; only whole turns can be left out")
        texts[kind].append(text)
    return "".join(texts["text"]), "".join(texts["thinking"])


def _is_learned(left: dict[str, Any], role: str, what: str) -> bool:
    """False only for a turn of the assistant's that is switched off."""
    weights = {key: left.pop(key) for key in _WEIGHTS if key in left}
    for key, weight in weights.items():
        if weight not in (0, 1):
            raise ValueError(f"{what} has {key!r} of {weight!r}; it should be 0 or 1")
        if weight and role != "assistant":
            raise ValueError(f"{what} has {key!r} set, but only the assistant's turns are learned")
    return role != "assistant" or all(weights.values())
