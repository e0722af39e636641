"""A real vocabulary under each rule against llama-tokenize, and a real template against transformers."""

import json
import subprocess

import pytest

from tests.llm.text.samples import TEXTS, generated_texts
from tests.llm.text.tiny_tokenizers import sentencepiece_metadata
from tests.llm.tiny_models import tiny_model
from tljax.llm.files import open_model, read_gguf, write_gguf
from tljax.llm.text import Tokenizer

pytestmark = pytest.mark.reference
TEXT = "|".join(TEXTS + generated_texts(1500)) + "<|im_start|> user<|im_end|>x</s> \x04"


def assert_ids_equal_llama_tokenize(program, folder, metadata):
    vocabulary = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
    settings = {key: value for key, value in tiny_model()[0].items() if not key.startswith("tokenizer.")}
    write_gguf(folder / "vocabulary.gguf", settings | vocabulary, [])
    (folder / "text").write_bytes(TEXT.encode())
    tokenizer = Tokenizer.from_file(read_gguf(folder / "vocabulary.gguf"))
    command = [program, "-m", "vocabulary.gguf", "-f", "text", "--ids", "--no-escape", "--log-disable"]
    for special, flags in ((True, []), (False, ["--no-parse-special"])):
        printed = subprocess.run(command + flags, cwd=folder, capture_output=True, check=True, timeout=120)
        assert tokenizer.encode(TEXT, special=special) == json.loads(printed.stdout)


@pytest.mark.parametrize("rule", ["smollm", "gpt-2", "llama-bpe", "smaug-bpe", "qwen2"])
def test_byte_level_rules(llama_cpp, smollm_folder, tmp_path, rule):
    metadata = open_model(smollm_folder).metadata | {"tokenizer.ggml.pre": rule}
    del metadata["tokenizer.ggml.add_bos_token"]
    assert_ids_equal_llama_tokenize(llama_cpp("llama-tokenize"), tmp_path, metadata)


@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece(llama_cpp, tmp_path, adds_space):
    metadata = sentencepiece_metadata() | {"tokenizer.ggml.add_space_prefix": adds_space}
    assert_ids_equal_llama_tokenize(llama_cpp("llama-tokenize"), tmp_path, metadata)


def test_real_sentencepiece_vocabulary(llama_cpp, shared_cases, tmp_path):
    metadata = read_gguf(shared_cases / "vocab" / "ggml-vocab-llama-spm.gguf").metadata
    assert_ids_equal_llama_tokenize(llama_cpp("llama-tokenize"), tmp_path, metadata)


def test_smollm_chat_equals_transformers(smollm_folder):
    from transformers import AutoTokenizer

    ours, theirs = (
        Tokenizer.from_file(open_model(smollm_folder)),
        AutoTokenizer.from_pretrained(smollm_folder),
    )
    messages = [
        {"role": "user", "content": "Is a[i] < b?"},
        {"role": "assistant", "content": "Oui, très 猫."},
        {"role": "user", "content": "Why?\n"},
    ]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert ours.encode_chat(messages) == expected
    ids, mask = ours.encode_chat_with_mask(messages)
    assert (
        theirs.decode([token for token, kept in zip(ids, mask, strict=True) if kept])
        == "Oui, très 猫.<|im_end|>"
    )
