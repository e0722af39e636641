from pathlib import Path

import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.llm.refusals import refused
from tests.llm.text.samples import TEXTS, varied_text
from tests.llm.text.tiny_tokenizers import (
    CONTROL,
    KINDS,
    NORMAL,
    USER_DEFINED,
    gemma4_metadata,
    make_tokenizer,
    sentencepiece_metadata,
)
from tests.llm.tiny_models import tokenizer_metadata
from tljax.llm.files import ModelFile, read_gguf
from tljax.llm.text import Tokenizer
from tljax.llm.text.pretokenizers import PRE_TOKENIZERS, split_words

each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_llama_cpp_vectors(shared_cases, name):
    path = shared_cases / "vocab" / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer.from_file(read_gguf(path))
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = [int(number) for number in line.split()]
        assert tokenizer.encode(text, bos=False) == ids, text
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("gpt-2", "WE|'|RE| 20481| [|é|]!|\n|\n|猫"),
        ("smollm", "WE|'|RE| |2|0|4|8|1| [|é|]!|\n|\n|猫"),
        ("llama-bpe", "WE|'RE| |204|81| [|é|]!\n\n|猫"),
        ("qwen2", "WE|'RE| |2|0|4|8|1| [|é|]!\n\n|猫"),
        ("qwen2", "cafe|\u0301s"),
        ("qwen35", "cafe\u0301s"),
        ("gpt-4o", "camel|Case|HTTP| WE'RE| |204|81|:\n/"),
        ("tekken", "camel|Case|HTTP| WE|'RE| |2|0|:\n/"),
        ("tekken-num3", "x| |20|481"),
        ("deepseek-v3", "x|.py| |204|81|猫の|é"),
        ("gemma4", "WE'RE 20481|\n\n| 猫"),
    ],
)
def test_words(rule, words):
    assert split_words(words.replace("|", ""), PRE_TOKENIZERS[rule].patterns) == words.split("|")


def test_no_pre_tokenizer_loses_or_repeats_text():
    text = varied_text(1000)
    for name, pre in PRE_TOKENIZERS.items():
        assert "".join(split_words(text, pre.patterns)) == text, name


@pytest.mark.parametrize("kind", [*KINDS, gemma4_metadata])
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁")) | st.sampled_from(TEXTS))
def test_round_trip_whole_and_streamed(kind, text):
    tokenizer = make_tokenizer(kind)
    ids, stream = tokenizer.encode(text), tokenizer.stream()
    assert tokenizer.decode(ids) == text
    assert "".join(map(stream.push, ids)) == text
    assert stream.flush() == ""


@each_kind
def test_stream_holds_a_character_until_it_is_whole(kind):
    tokenizer = make_tokenizer(kind)
    ids, stream = tokenizer.encode("🦙")[-4:], tokenizer.stream()
    assert [stream.push(token) for token in ids] == ["", "", "", "🦙"]
    assert [stream.push(ids[0]), stream.push(ids[1]), stream.flush(), stream.flush()] == [
        "",
        "",
        "\ufffd",
        "",
    ]
    assert tokenizer.decode(jnp.array(ids[1:2] + ids)) == "\ufffd🦙"


def test_first_space_is_kept_when_a_text_continues():
    tokenizer = make_tokenizer(sentencepiece_metadata)
    (cat,) = tokenizer.encode("cat", bos=False)
    assert (tokenizer.stream().push(cat), tokenizer.stream(continues=True).push(cat)) == ("cat", " cat")
    unprefixed = make_tokenizer(sentencepiece_metadata, add_space_prefix=False)
    assert (unprefixed.encode(" cat", bos=False), unprefixed.decode([cat])) == ([cat], " cat")


@each_kind
def test_one_bos_at_most_and_only_where_asked(kind):
    adding, plain = make_tokenizer(kind, add_bos_token=True), make_tokenizer(kind, add_bos_token=False)
    bos, ids = adding.bos_id, plain.encode("Hello")
    assert bos not in ids
    assert adding.encode("Hello") == plain.encode("Hello", bos=True) == [bos, *ids]
    assert adding.encode("Hello", bos=False) == ids
    assert adding.encode(adding.decode([bos], special=True) + "Hello", special=True) == [bos, *ids]
    assert (adding.encode(""), plain.encode("")) == ([bos], [])


def test_bos_where_the_file_does_not_say():
    assert make_tokenizer(sentencepiece_metadata).encode("") == [1]
    for pre, adds in {
        "llama-bpe": True,
        "falcon3": True,
        "tekken": True,
        "dbrx": False,
        "gpt-4o": False,
    }.items():
        assert make_tokenizer(tokenizer_metadata, pre=pre, add_bos_token=None).adds_bos == adds, pre


def test_gemma4_adds_bos_whatever_the_file_says():
    assert make_tokenizer(gemma4_metadata, add_bos_token=False).encode("") == [1]


@pytest.mark.parametrize("kind", [gemma4_metadata, sentencepiece_metadata])
def test_merging_stops_short_of_a_control_token(kind):
    tokenizer = make_tokenizer(kind)
    ids = tokenizer.encode("<s>", bos=False)
    assert tokenizer.bos_id not in ids
    assert tokenizer.decode(ids) == "<s>"


def test_token_that_spans_a_space():
    extra = {">▁": NORMAL, ">▁<": NORMAL}
    for kind in (gemma4_metadata, sentencepiece_metadata):
        tokenizer = make_tokenizer(kind, extra=extra, merges=["> ▁", ">▁ <"], add_space_prefix=False)
        assert len(tokenizer.encode("> <", bos=False)) == 1


@pytest.mark.parametrize(("name", "text"), [("Phi-3-mini", "<|im_end|>x<s> \nx"), ("Phi-4", None)])
def test_phi3_drops_white_space_after_a_special_token(name, text):
    settings = {"general.name": name, "tokenizer.ggml.add_space_prefix": False}
    tokenizer = Tokenizer.from_file(ModelFile(Path("tiny.gguf"), sentencepiece_metadata() | settings, {}))
    written = "<|im_end|> \nx<s> \nx"
    assert tokenizer.decode(tokenizer.encode(written, special=True, bos=False), special=True) == (
        text or written
    )


@each_kind
def test_control_tokens_only_on_request_and_user_defined_ones_always(kind):
    tokenizer = make_tokenizer(kind, extra={"<t>": USER_DEFINED, "<t>>": USER_DEFINED}, add_bos_token=False)
    end, short, long = tokenizer.encode("<|im_end|><t><t>>", special=True)
    assert long == short + 1
    plain = tokenizer.encode("<s><|im_end|><t>")
    assert plain[-1] == short
    assert not {end, tokenizer.bos_id} & set(plain)
    assert tokenizer.decode([end, short]) == "<t>"
    assert tokenizer.decode([end, short], special=True) == "<|im_end|><t>"


def test_stop_ids_come_from_keys_and_from_text():
    extra = {"<|eot_id|>": NORMAL, "<|eom_id|>": USER_DEFINED, "<done>": NORMAL, "<other>": NORMAL}
    assert make_tokenizer(tokenizer_metadata, extra=extra, eot_token_id=322).stop_ids == {0, 2, 320, 321, 322}
    assert make_tokenizer(sentencepiece_metadata).stop_ids == {2, 4}


@pytest.mark.parametrize(
    ("stops", "others", "settings"),
    [
        ("<|fim_pad|> <|repo_name|> <|file_sep|> <eos> [EOS] <|eot|> <|end|> </s>", "<|fim_prefix|>", {}),
        ("<done>", "<|fim_pad|>", {"fim_pad_token_id": 320}),
        ("<turn|> <|tool_response>", "</s>", {}),
        ("<|return|> <|call|>", "<|end|>", {}),
    ],
)
def test_end_tokens_of_each_family(stops, others, settings):
    extra = dict.fromkeys(f"{stops} {others}".split(), CONTROL)
    tokenizer = make_tokenizer(tokenizer_metadata, extra=extra, **settings)
    assert tokenizer.stop_ids == {0, 2, *range(320, 320 + len(stops.split()))}


def test_gemma4_shows_its_quotation_mark_and_html():
    extra = {'<|"|>': USER_DEFINED, "<|tool_response>": USER_DEFINED}
    tokenizer = make_tokenizer(gemma4_metadata, extra=extra, eos_token_id=4)
    assert tokenizer.decode(tokenizer.encode('<|"|><|tool_response>', special=True)) == '<|"|>'
    assert tokenizer.decode([2]) == "</s>"


@each_kind
def test_long_run_without_spaces(kind):
    tokenizer = make_tokenizer(kind, add_bos_token=False, add_space_prefix=False)
    assert tokenizer.encode("ing" * 20_000) == tokenizer.encode("ing") * 20_000


@pytest.mark.parametrize(
    ("message", "settings"),
    [
        ("pre-tokenizer 'soprano' is not supported", {"pre": "soprano"}),
        ("does not name its pre-tokenizer", {"pre": None}),
        ("tokenizer 't5' is not supported", {"model": "t5"}),
        ("merges is missing", {"merges": None}),
        ("lacks its tokens", {"tokens": None}),
        ("a number for each token", {"token_type": [1]}),
        ("asks for a BOS token", {"add_bos_token": True, "bos_token_id": 2**32 - 1}),
        ("normalizer.lowercase is not supported", {"normalizer.lowercase": True}),
        ("metaspace prefix", {"metaspace.prepend_scheme": "first"}),
    ],
)
def test_unsupported_tokenizer(message, settings):
    with refused(message):
        make_tokenizer(tokenizer_metadata, **settings)


def test_bad_arguments():
    tokenizer = make_tokenizer(tokenizer_metadata)
    with pytest.raises(TypeError, match="should be a string, got bytes"):
        tokenizer.encode(b"Hello")
    with refused("not valid Unicode at character 1"):
        tokenizer.encode("a\udcff")
    with refused("token id 320 is outside the vocabulary of 320"):
        tokenizer.decode([320])
