"""A checkpoint's tokenizer, once in GGUF's form, against the libraries that made its files."""

import base64
import json

import gguf
import pytest
import tokenizers

from tests.llm.files.tiny_sentencepiece import train_sentencepiece
from tests.llm.refusals import refused
from tests.llm.text.samples import TEXTS, generated_texts
from tests.llm.tiny_checkpoints import (
    BYTE_LEVEL,
    added_token,
    change_json,
    tokenizer_json,
    write_checkpoint,
    write_json,
)
from tests.llm.tiny_models import CHATML, VOCAB_SIZE, tiny_vocabulary
from tljax.llm.files import ModelFile, open_model
from tljax.llm.files.pretrained.tokenizer import tokenizer_metadata
from tljax.llm.text import Tokenizer

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
QWEN35 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ADDS_BOS = {
    "type": "TemplateProcessing",
    "single": [
        {"SpecialToken": {"id": "<|endoftext|>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 0}}],
    "special_tokens": {"<|endoftext|>": {"id": "<|endoftext|>", "ids": [0], "tokens": ["<|endoftext|>"]}},
}
SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
AT_SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
MATCHES_ONLY = {"behavior": "Removed", "invert": True}


def in_turn(*steps):
    return {"type": "Sequence", "pretokenizers": list(steps)}


def split_by(pattern, **changes):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return in_turn(split | changes, BYTE_LEVEL | {"use_regex": False})


def byte_level(ignore_merges=False, marker="Ġword", **changes):
    """Every pair of the letters below merges, so that a misplaced split changes the ids."""
    described = tokenizer_json(**changes)
    model = described["model"] | {"ignore_merges": ignore_merges}
    letters = "'sSe12.(ĠĊĉÂÌ"
    pairs = [(a, b) for a in letters for b in letters if a + b not in model["vocab"]]
    model["merges"] += [f"{a} {b}" for a, b in pairs]
    for token in [a + b for a, b in pairs] + ["Ġworld", marker]:
        model["vocab"][token] = len(model["vocab"])
    return described | {"model": model}


def with_byte_fallback(**changes):
    tokens, merges = tiny_vocabulary()
    pieces = [token.replace("Ġ", "▁") for token in tokens if token.replace("Ġ", "").isascii()]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    model = {"type": "BPE", "byte_fallback": True, "vocab": {piece: i for i, piece in enumerate(pieces)}}
    model["merges"] = [merge.replace("Ġ", "▁").split(" ") for merge in merges]
    return tokenizer_json(model=model, decoder=None, **{"pre_tokenizer": None} | changes)


PIPELINES = {
    "gpt-2": byte_level(),
    "smollm": byte_level(pre_tokenizer=in_turn({"type": "Digits", "individual_digits": True}, BYTE_LEVEL)),
    "llama-bpe": byte_level(True, pre_tokenizer=split_by(LLAMA3), post_processor=ADDS_BOS),
    "smaug-bpe": byte_level(pre_tokenizer=split_by(LLAMA3)),
    "qwen2": byte_level(pre_tokenizer=split_by(LLAMA3.replace("{1,3}", "")), normalizer={"type": "NFC"}),
    "qwen35": byte_level(pre_tokenizer=split_by(QWEN35), normalizer={"type": "NFC"}),
    "tekken": byte_level(True, pre_tokenizer=split_by(TEKKEN), post_processor=ADDS_BOS),
    "gpt-4o": byte_level(pre_tokenizer=split_by(GPT4O, **MATCHES_ONLY)),
    "dbrx": byte_level(marker="<|endofprompt|>", pre_tokenizer=split_by(LLAMA3, **MATCHES_ONLY)),
    "gemma4": with_byte_fallback(normalizer=SPACES, pre_tokenizer=AT_SPACES, post_processor=ADDS_BOS),
    "default as Gemma 3": with_byte_fallback(normalizer=SPACES, pre_tokenizer=AT_SPACES),
    "default with a space": with_byte_fallback(
        normalizer={"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, SPACES]},
        post_processor=ADDS_BOS,
    ),
    "default without": with_byte_fallback(
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never", "split": False}
    ),
}


def open_tokenizer(folder, model_type="llama"):
    file = ModelFile(
        folder, tokenizer_metadata(folder, {"bos_token_id": 0, "model_type": model_type}, 600), {}
    )
    return Tokenizer.from_file(file), file.metadata


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", PIPELINES)
def test_ids_equal_the_tokenizers_package(tmp_path, name, saved_again):
    theirs = tokenizers.Tokenizer.from_str(json.dumps(PIPELINES[name]))
    write_json(tmp_path / "tokenizer.json", json.loads(theirs.to_str()) if saved_again else PIPELINES[name])
    theirs = theirs.compile() if hasattr(theirs, "compile") else theirs  # a step that 1.0 added
    ours, metadata = open_tokenizer(tmp_path, "gemma4_text" if name == "gemma4" else "llama")
    assert metadata.get("tokenizer.ggml.pre", metadata["tokenizer.ggml.model"]) == name.split()[0]
    for text in TEXTS + generated_texts(100):
        assert ours.encode(text) == list(theirs.encode(text).ids), text


@pytest.mark.parametrize(
    ("pipeline", "marker", "name"),
    [
        ("gpt-2", "<repo_name>", "smollm"),
        ("smollm", "<commit_before>", "refact"),
        ("llama-bpe", "<SPECIAL_999>", "pixtral"),
        ("llama-bpe", "<|begin_of_text|>", "llama-bpe"),
    ],
)
def test_known_vocabulary_gets_its_own_pre_tokenizer(tmp_path, pipeline, marker, name):
    write_json(
        tmp_path / "tokenizer.json", PIPELINES[pipeline] | {"added_tokens": [added_token(599, marker)]}
    )
    assert open_tokenizer(tmp_path)[1]["tokenizer.ggml.pre"] == name


def write_bos_settings(folder, post_processor, option):
    write_json(folder / "tokenizer.json", tokenizer_json(post_processor=post_processor))
    options = {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<|endoftext|>", "add_bos_token": option}
    write_json(folder / "tokenizer_config.json", options)


@pytest.mark.parametrize(
    ("post_processor", "option", "adds"),
    [(ADDS_BOS, False, True), (BYTE_LEVEL, True, False), (None, True, True), (None, False, False)],
)
def test_post_processor_outranks_add_bos_token(tmp_path, post_processor, option, adds):
    write_bos_settings(tmp_path, post_processor, option)
    assert open_tokenizer(tmp_path)[0].adds_bos == adds


@pytest.mark.reference
@pytest.mark.parametrize(("post_processor", "option"), [(ADDS_BOS, False), (BYTE_LEVEL, True)])
def test_bos_equals_transformers(tmp_path, post_processor, option):
    from transformers import AutoTokenizer

    write_bos_settings(tmp_path, post_processor, option)
    assert open_tokenizer(tmp_path)[0].encode("Hello") == AutoTokenizer.from_pretrained(tmp_path).encode(
        "Hello"
    )


def write_vocab_and_merges(folder, **options):
    model = PIPELINES["gpt-2"]["model"]
    write_json(folder / "vocab.json", model["vocab"])
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *model["merges"], ""]), encoding="utf-8")
    write_json(folder / "tokenizer_config.json", options)


@pytest.mark.reference
@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2TokenizerFast"])
def test_vocab_and_merges_equal_transformers(tmp_path, name):
    from transformers import AutoTokenizer

    write_vocab_and_merges(tmp_path, tokenizer_class=name)
    ours, theirs = open_tokenizer(tmp_path)[0], AutoTokenizer.from_pretrained(tmp_path)
    for text in TEXTS + generated_texts(100):
        assert ours.encode(text) == theirs.encode(text), text


@pytest.mark.reference
def test_qwen35_keeps_its_pattern_when_saved_as_qwen2(tmp_path):
    from transformers import AutoTokenizer

    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "Qwen2Tokenizer"})
    write_json(tmp_path / "tokenizer.json", PIPELINES["qwen2"])
    write_json(tmp_path / "config.json", {"model_type": "qwen3_5"})
    marked = "S\u0305s"
    expected = AutoTokenizer.from_pretrained(tmp_path).encode(marked)
    assert open_tokenizer(tmp_path, "qwen3_5")[0].encode(marked) == expected
    assert open_tokenizer(tmp_path, "qwen2")[0].encode(marked) != expected


def test_unsupported_vocab_and_merges(tmp_path):
    write_vocab_and_merges(tmp_path, tokenizer_class="CLIPTokenizer")
    with refused("tokenizer_class 'CLIPTokenizer' is none of"):
        open_tokenizer(tmp_path)
    write_vocab_and_merges(tmp_path, tokenizer_class="GPT2Tokenizer", add_prefix_space=True)
    with refused("add_prefix_space is not supported"):
        open_tokenizer(tmp_path)
    write_vocab_and_merges(tmp_path, tokenizer_class="GPT2Tokenizer")
    (tmp_path / "merges.txt").write_text("a b c")
    with refused("'a b c' is not a pair"):
        open_tokenizer(tmp_path)
    (tmp_path / "merges.txt").unlink()
    with pytest.raises(FileNotFoundError, match=r"merges\.txt"):
        open_tokenizer(tmp_path)


def test_special_tokens_and_padding(tmp_path):
    size = len(tiny_vocabulary()[0])
    added = [added_token(size, "<think>", False), added_token(size + 1, "<|stop|>", False)]
    added += [added_token(VOCAB_SIZE, "<pad>")]
    write_checkpoint(tmp_path, eos_token_id=50)
    change_json(tmp_path / "tokenizer_config.json", added_tokens_decoder={t["id"]: t for t in added})
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [0, size + 1]})
    file = open_model(tmp_path)
    assert file.metadata["tokenizer.ggml.tokens"][size : size + 3] == [
        "<think>",
        "<|stop|>",
        f"[PAD{size + 2}]",
    ]
    assert file.metadata["tokenizer.ggml.token_type"][size - 1 : size + 3].tolist() == [1, 4, 3, 5]
    tokenizer = Tokenizer.from_file(file)
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.stop_ids) == (0, 2, {0, 2, size + 1})


def test_each_place_for_a_chat_template(tmp_path):
    def template():
        return open_model(tmp_path).metadata.get("tokenizer.chat_template")

    write_checkpoint(tmp_path)
    assert template() == CHATML
    choices = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    change_json(tmp_path / "tokenizer_config.json", chat_template=choices)
    assert template() == "listed"
    change_json(tmp_path / "tokenizer_config.json", chat_template=None)
    assert template() is None
    change_json(tmp_path / "tokenizer_config.json", chat_template="older")
    write_json(tmp_path / "chat_template.json", {"chat_template": "json"})
    assert template() == "json"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfown\r\nfile")
    assert template() == "own\nfile"


def test_named_templates_get_the_converter_s_keys(tmp_path):
    def templates(metadata):
        return {key: value for key, value in metadata.items() if key.startswith("tokenizer.chat_template")}

    choices = [{"name": name, "template": f"for {name}"} for name in ("tool-use", "default")]
    writer = gguf.GGUFWriter(None, "llama")
    writer.add_chat_template(choices)
    expected = {key: field.value for key, field in templates(writer.kv_data[0]).items()}
    change_json(write_checkpoint(tmp_path) / "tokenizer_config.json", chat_template=choices)
    assert len(expected) == 3 and templates(open_model(tmp_path).metadata) == expected

    change_json(tmp_path / "tokenizer_config.json", chat_template=None)
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("for tool-use")
    (tmp_path / "chat_template.jinja").write_text("for default")
    assert templates(open_model(tmp_path).metadata) == expected


def write_tekken(folder, pattern=TEKKEN):
    """Its last token lies past the size that it states, as in Mistral's files."""
    words = [b"th", b"he", b"the", b" t", b" the", b"in", b"ing", b" a", b"  ", b"\xc3\xa9", b"12", b"is"]
    ranked = [bytes([byte]) for byte in range(256)] + words
    vocab = [{"rank": i, "token_bytes": base64.b64encode(x).decode()} for i, x in enumerate(ranked)]
    control = [{"rank": i, "token_str": x} for i, x in enumerate(["<unk>", "<s>", "</s>", "[INST]", "<pad>"])]
    sizes = {"default_num_special_tokens": 30, "default_vocab_size": 29 + len(ranked)}
    described = {"config": {"pattern": pattern} | sizes, "vocab": vocab, "special_tokens": control}
    write_json(folder / "tekken.json", described)


def test_tekken_alone_is_a_tokenizer(tmp_path):
    write_tekken(tmp_path)
    for control in ({}, {"special_tokens": None}):
        change_json(tmp_path / "tekken.json", **control)
        tokenizer = open_tokenizer(tmp_path)[0]
        assert tokenizer.encode("[INST]is the", special=True) == [1, 3, 30 + ord("i"), 30 + ord("s"), 290]
        assert tokenizer.eos_id == 2
    write_tekken(tmp_path, r"\w+")
    with refused("the pattern .* is not supported"):
        open_tokenizer(tmp_path)


@pytest.mark.reference
def test_tekken_gives_the_ids_of_transformers(tmp_path):
    from transformers.integrations.mistral.tokenizer import MistralConverter

    write_tekken(tmp_path)
    ours, theirs = open_tokenizer(tmp_path)[0], MistralConverter(str(tmp_path / "tekken.json")).converted()
    theirs = theirs.compile() if hasattr(theirs, "compile") else theirs
    for text in [*TEXTS, *generated_texts(100), "[INST] the thing<SPECIAL_9>"]:
        assert ours.encode(text, True, False) == list(theirs.encode(text, add_special_tokens=False).ids), text


def test_a_vocabulary_that_is_not_read_is_refused(tmp_path):
    (write_checkpoint(tmp_path) / "tokenizer.json").rename(tmp_path / "qwen.tiktoken")
    with refused("qwen.tiktoken is not supported"):
        open_model(tmp_path)


def test_checkpoint_without_a_tokenizer_opens_but_does_not_encode(tmp_path):
    (write_checkpoint(tmp_path) / "tokenizer.json").unlink()
    tokenizer = Tokenizer.from_file(open_model(tmp_path))
    with refused("has no tokenizer"):
        tokenizer.encode("Hello")
    write_json(tmp_path / "vocab.json", {})
    with refused("vocab.json but no tokenizer.json"):
        open_model(tmp_path)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("pre-tokenizer is none of", {"pre_tokenizer": split_by(r"\w+")}),
        ("pre-tokenizer is none of", {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}}),
        (
            "pre-tokenizer is none of",
            {"pre_tokenizer": BYTE_LEVEL, "piece_normalizer": {"type": "PrefixSpace"}},
        ),
        ("pre-tokenizer is none of", {"pre_tokenizer": split_by(LLAMA3)["pretokenizers"][0]}),
        ("pre-tokenizer is none of", {"pre_tokenizer": split_by(LLAMA3, behavior="Removed")}),
        ("normalizer 'Lowercase'", {"normalizer": {"type": "Lowercase"}}),
        ("only byte-level BPE, SentencePiece BPE and WordPiece", {"model": {"type": "Unigram"}}),
        ("'ByteLevel' is not supported", {"model": {"byte_fallback": True, "vocab": {}, "merges": []}}),
        ("has the id 999, but vocab_size is 320", {"model": {"vocab": {"a": 999}, "merges": []}}),
        ("malformed tokenizer files", {"model": {"vocab": [], "merges": []}}),
    ],
)
def test_unsupported_tokenizer(tmp_path, message, changes):
    change_json(write_checkpoint(tmp_path) / "tokenizer.json", **changes)
    with refused(message):
        open_model(tmp_path)


@pytest.mark.parametrize("options", [{}, {"add_dummy_prefix": False}, {"split_by_whitespace": False}])
def test_ids_equal_sentencepiece(tmp_path, options):
    theirs = train_sentencepiece(tmp_path, **options)
    ours, _ = open_tokenizer(tmp_path)
    for text in TEXTS + generated_texts(400):
        assert ours.encode(text, bos=False) == theirs.encode(text), text
        assert ours.decode(theirs.encode(text)) == text


@pytest.mark.parametrize("beside_tokenizer_json", [False, True])
def test_user_defined_pieces_are_ordinary_text(tmp_path, beside_tokenizer_json):
    theirs = train_sentencepiece(tmp_path, user_defined_symbols=["\n", "▁▁"])
    if beside_tokenizer_json:
        added = [added_token(theirs.piece_to_id(text), text, False) for text in ("\n", "▁▁")]
        write_json(tmp_path / "tokenizer.json", with_byte_fallback(added_tokens=added))
    ours, text = open_tokenizer(tmp_path)[0], "one\ntwo\n  three"
    assert ours.encode(text, bos=False) == theirs.encode(text)
    assert ours.decode(theirs.encode(text)) == text


def test_unsupported_sentencepiece(tmp_path):
    for message, options in {
        "unigram is not supported": {"model_type": "unigram"},
        "normalizes its text": {"normalization_rule_name": "nfkc"},
        "normalizes its": {"remove_extra_whitespaces": True},
    }.items():
        train_sentencepiece(tmp_path, **options)
        with refused(message):
            open_tokenizer(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes((tmp_path / "tokenizer.model").read_bytes()[:1001])
    with refused("truncated or is not a SentencePiece model"):
        open_tokenizer(tmp_path)
