"""Tokenizers for data tests, and examples as text."""

import itertools

from tests.llm.text.tiny_tokenizers import USER_DEFINED, make_tokenizer
from tests.llm.tiny_models import tokenizer_metadata
from tljax.llm import data

# Generated to show every field that a template can be given.
SHOWS_ALL = (
    "{% for tool in tools or [] %}tool {{ tool | tojson }};{% endfor %}"
    "{% for document in documents or [] %}document {{ document.text }};{% endfor %}"
    "{% if mood %}mood {{ mood }};{% endif %}"
    "{% for m in messages %}{{ m.role }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}"
    "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
TOKENIZER = make_tokenizer(tokenizer_metadata, SHOWS_ALL, {"<think>": USER_DEFINED, "</think>": USER_DEFINED})


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def runs(tokenizer, example):
    """(start, text) for each run of learned tokens."""
    for learned, run in itertools.groupby(range(len(example.mask)), example.mask.__getitem__):
        if learned:
            places = list(run)
            yield places[0], tokenizer.decode(example.tokens[places], special=True)


def shown(example, tokenizer=TOKENIZER):
    """The text, with what is learned between « and », and $ for the end of a turn."""
    parts = itertools.groupby(zip(*example, strict=True), lambda pair: pair[1])
    texts = ((learned, tokenizer.decode([token for token, _ in run], special=True)) for learned, run in parts)
    return "".join(f"«{text}»" if learned else text for learned, text in texts).replace("<|im_end|>", "$")


def read_shown(source, tokenizer=TOKENIZER, **options):
    return [shown(example, tokenizer) for example in data.read(source, tokenizer, **options)]
