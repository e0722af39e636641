"""What llama.cpp and transformers let a template do, and a tokenizer in another process."""

import json
import pickle

import pytest

from tests.llm.text.tiny_tokenizers import KINDS, make_tokenizer
from tests.llm.tiny_models import CHATML, tokenizer_metadata

MESSAGES = [{"role": "user", "content": "Hello 猫"}]


def rendered(template):
    tokenizer = make_tokenizer(tokenizer_metadata, template)
    return tokenizer.decode(tokenizer.encode_chat(MESSAGES), special=True)


def test_a_template_may_be_just_the_name_chatml():
    assert rendered("chatml") == rendered(CHATML) != "chatml"


@pytest.mark.parametrize("escapes", [False, True])
def test_tojson_honours_ensure_ascii(escapes):
    template = f"{{{{ messages[0].content | tojson(ensure_ascii={escapes}) }}}}"
    assert rendered(template) == json.dumps("Hello 猫", ensure_ascii=escapes)


def test_strings_can_be_formatted():
    assert (
        rendered("{{ '{}: {text}'.format(messages[0].role, text=messages[0].content) }}") == "user: Hello 猫"
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_tokenizer_that_was_used_can_be_pickled(kind):
    tokenizer = make_tokenizer(kind)
    ids = tokenizer.encode_chat(MESSAGES)
    assert pickle.loads(pickle.dumps(tokenizer)).encode_chat(MESSAGES) == ids
