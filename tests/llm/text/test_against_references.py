"""Tokenizers against llama.cpp's test vectors and llama-tokenize, and a template against transformers."""

import json
import os
import re
import subprocess
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tests.llm.text.samples import TEXTS, generated_texts, varied_text
from tests.llm.text.tiny_tokenizers import BYTE, CONTROL, NORMAL, sentencepiece_metadata
from tests.llm.tiny_models import byte_letters, tiny_model, tokenizer_metadata
from tljax.llm.files import open_model, read_gguf, write_gguf
from tljax.llm.text import Tokenizer
from tljax.llm.text.pretokenizers import PRE_TOKENIZERS

pytestmark = pytest.mark.reference
TEXT = "|".join(TEXTS + generated_texts(1500)) + "<|im_start|> user<|im_end|>x</s> \x04"
VARIED_TEXT = "".join(TEXTS) + varied_text(6000) + " " * 1100
# For each pre-tokenizer, a checksum of what llama-tokenize gives for VARIED_TEXT.
STORED = Path(__file__).with_name("llama_tokenize_checksums.json")
WITH_VECTORS = (
    "command-r deepseek-coder deepseek-llm falcon gemma-4 gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 qwen35 "
    "refact starcoder"
)
# Those of llama.cpp that rewrite the text, strip spaces before <mask>, or are its guess for a missing name.
REFUSED = "default jina-v2-code jina-v2-de jina-v2-es mmbert nemotron-3.5-embed soprano whitespace"
# Pre-tokenizers and end tokens that conda-forge's build 9222 lacks, or treats otherwise than the source does.
NEWER_THAN_PACKAGED = (
    "afmoe cohere2moe deepseek-v3 domyn-edge domyn-small flint glm4 glm5 gpt-4o granite-embed-multi-311m "
    "granite-embed-multi-97m hunyuan-dense hy_v4 inkling2 joyai-llm k2-horizon kanana2 laguna llama4 mellum2 "
    "minicpm5 minimax-m2 pixtral spark2_5 talkie tekken tekken-num3 ufakzeka zonos3 "
    "<|eot|> <|ifm|im_end|> [e~["
)


def write_vocabulary(folder, metadata):
    kept = {key: value for key, value in metadata.items() if key.startswith(("tokenizer.", "general.name"))}
    settings = {key: value for key, value in tiny_model()[0].items() if not key.startswith("tokenizer.")}
    write_gguf(folder / "vocabulary.gguf", settings | kept, [])
    return Tokenizer.from_file(read_gguf(folder / "vocabulary.gguf"))


@pytest.fixture
def llama_tokenize(llama_cpp, tmp_path):
    """Gives the ids of a text and the end tokens, by the vocabulary last written to `tmp_path`."""
    command = [llama_cpp("llama-tokenize"), "-m", "vocabulary.gguf", "-f", "text", "--ids", "--no-escape"]
    # Older builds have no flag for this, and always list the end tokens.
    verbose = os.environ | {"LLAMA_ARG_LOG_VERBOSITY": "5"}

    def run(text, special=True):
        (tmp_path / "text").write_bytes(text.encode())
        flags = [] if special else ["--no-parse-special"]
        for _ in range(30):  # llama.cpp can exit before its log is out.
            done = subprocess.run(
                command + flags, cwd=tmp_path, env=verbose, capture_output=True, timeout=120
            )
            assert done.returncode == 0, done.stderr[-2000:]
            if b"max token length" in done.stderr:  # the line after the end tokens
                break
        return json.loads(done.stdout), set(map(int, re.findall(rb"EOG token += (\d+)", done.stderr)))

    return run


@pytest.fixture
def compare(llama_tokenize, tmp_path):
    """Asserts that a vocabulary gives llama-tokenize's ids and end tokens."""

    def check(metadata, text=TEXT, specials=(True, False)):
        tokenizer = write_vocabulary(tmp_path, metadata)
        for special in specials:
            assert (tokenizer.encode(text, special=special), tokenizer.stop_ids) == llama_tokenize(
                text, special
            )

    return check


@pytest.fixture
def too_new(llama_cpp, llama_cpp_source):
    """The names and texts that cannot be compared: none, if the programs were built from the source."""
    is_from_source = Path(llama_cpp("llama-tokenize")).resolve().is_relative_to(llama_cpp_source)
    return set() if is_from_source else set(NEWER_THAN_PACKAGED.split())


@pytest.mark.parametrize("name", WITH_VECTORS.split())
def test_llama_cpp_vectors(llama_cpp_source, name):
    path = llama_cpp_source / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer.from_file(read_gguf(path))
    separator = "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = [int(number) for number in line.split()]
        assert tokenizer.encode(text, bos=False) == ids, text
        assert tokenizer.decode(ids) == text


def test_every_name_in_llama_cpp_is_accounted_for(llama_cpp_source):
    source = (llama_cpp_source / "src" / "llama-vocab.cpp").read_text(encoding="utf-8")
    assert set(re.findall(r'tokenizer_pre == "(.+?)"', source)) == {*PRE_TOKENIZERS, *REFUSED.split()}


@cache
def revealing_vocabulary(byte_level):
    """Any two neighbours in the text merge, so a misplaced cut changes the ids.

    Any three make a token that no merge reaches, which shows whether whole words skip merging.
    """
    if byte_level:
        singles = byte_letters()
        text = "".join(singles[byte] for byte in VARIED_TEXT.encode())
    else:
        text = VARIED_TEXT.replace(" ", "▁")
        singles = sorted({letter for letter in text if text.count(letter) > 1})
    pairs, triples = (sorted({text[at : at + size] for at in range(len(text) - 2)}) for size in (2, 3))
    groups = {
        CONTROL: ["<|first|>", "<|last|>"],
        BYTE: [] if byte_level else [f"<0x{byte:02X}>" for byte in range(256)],
        NORMAL: singles + pairs + triples,
    }
    settings = {
        "model": "gpt2",
        "tokens": [token for group in groups.values() for token in group],
        "token_type": np.array([kind for kind, group in groups.items() for _ in group], np.int32),
        "merges": [" ".join(pair) for pair in pairs],
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in settings.items()}


def write_revealing_vocabulary(folder, name):
    metadata = revealing_vocabulary(PRE_TOKENIZERS[name].byte_level) | {"tokenizer.ggml.pre": name}
    return write_vocabulary(folder, metadata)


def checksum(ids, stop_ids):
    return zlib.crc32(json.dumps([ids, sorted(stop_ids)]).encode())


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_pre_tokenizer_gives_the_stored_ids(tmp_path, name):
    tokenizer = write_revealing_vocabulary(tmp_path, name)
    ids = tokenizer.encode(VARIED_TEXT, special=True)
    assert checksum(ids, tokenizer.stop_ids) == json.loads(STORED.read_text())[name]


def test_the_stored_ids_are_llama_tokenizes(llama_tokenize, too_new, tmp_path):
    checksums = json.loads(STORED.read_text())
    for name in (name for name in PRE_TOKENIZERS if name not in too_new):
        write_revealing_vocabulary(tmp_path, name)
        checksums[name] = checksum(*llama_tokenize(VARIED_TEXT))
    (tmp_path / STORED.name).write_text(json.dumps(checksums, indent=0) + "\n")
    assert checksums == json.loads(STORED.read_text()), f"llama-tokenize gives {tmp_path / STORED.name}"


def test_real_byte_level_vocabulary(compare, smollm_folder):
    compare(open_model(smollm_folder).metadata)


@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece(compare, adds_space):
    compare(sentencepiece_metadata() | {"tokenizer.ggml.add_space_prefix": adds_space})


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("llama-spm", ""),
        ("phi-3", "<|user|>\n Hi<|end|> \t\n<|endoftext|>\n<s> x<|assistant|>\u00a0"),
        ("gemma-4", '<|turn>user\n<b> </b><turn|>\n<|tool_call><|"|><|tool_response><|channel>' + "\n" * 40),
    ],
)
def test_real_vocabulary(compare, llama_cpp_source, name, ending):
    compare(read_gguf(llama_cpp_source / "models" / f"ggml-vocab-{name}.gguf").metadata, TEXT + ending)


def test_tokens_known_by_their_text(compare, too_new, llama_cpp_source):
    """Each text that llama.cpp's source looks for, marked as an ordinary token."""
    source = (llama_cpp_source / "src" / "llama-vocab.cpp").read_text(encoding="utf-8")
    texts = {text for text in re.findall(r't\.first == "(.+?)"', source) if "plamo" not in text}
    # llama.cpp makes gpt-oss's markers user-defined, so that a message could spell them.
    texts -= {"<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"}
    assert len(texts) > 50
    for text in sorted(texts - too_new - set(tokenizer_metadata()["tokenizer.ggml.tokens"])):
        metadata = tokenizer_metadata()
        metadata["tokenizer.ggml.tokens"][-1], metadata["tokenizer.ggml.token_type"][-1] = text, NORMAL
        compare(metadata, f"a{text}b", specials=[True])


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
