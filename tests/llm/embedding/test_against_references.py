"""Embedding models against sentence-transformers, PEFT and llama.cpp."""

import subprocess
import sys
import unicodedata
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from tests.llm.architectures import test_references
from tests.llm.embedding.samples import STORED, TEXTS, noisy_adapter
from tests.llm.embedding.tiny_encoders import KINDS, write_folder
from tests.llm.text.samples import generated_texts
from tests.quant.reference import normal, relative_error
from tljax import llm
from tljax.llm.compress.mixes import MIXES, tensor_types
from tljax.llm.files import open_model, write_gguf

pytestmark = pytest.mark.reference
convert = test_references.convert

TRAINED = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
VARIED = [
    *TEXTS,
    "Crème brûlée à São Paulo, naïve Übergröße; İstanbul ΟΔΟΣ",
    "東京で会議があります。这是一个测试，好吗？",
    "Launch day 🚀🎉 went well 👍🏽 ❤️",
    "query: how much protein should a person eat? $5.99 (approx.) [MASK]",
    "The river rises in the hills and runs east to the sea. " * 12,
]


def sentence_transformer(source):
    import torch
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(source), device="cpu", model_kwargs={"dtype": torch.float32})


@pytest.fixture(scope="session")
def llama_embedding(llama_cpp):
    def embedded(path, texts, *options):
        """Its output can be cut short or garbled, so spare texts follow, and it may take several runs."""
        command = [llama_cpp("llama-embedding"), "-m", path, "-p", "\n".join(texts + ["a"] * 8), "-t", "1"]
        command += ["--embd-output-format", "raw", "--no-escape", "--no-warmup", "-c", "512", "-b", "512"]
        for _ in range(30):
            lines = subprocess.run([*command, *options], check=True, capture_output=True).stdout.splitlines()
            if len(lines) > len(texts) and len({len(line.split()) for line in lines[: len(texts)]}) == 1:
                return np.loadtxt(lines[: len(texts)])
        pytest.fail("llama-embedding never printed all the embeddings")

    return embedded


def least_cosine(ours, theirs):
    return (ours * theirs).sum(-1).min()


@pytest.fixture(scope="module", params=KINDS)
def tiny(request, tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("folder"), request.param)
    model, tokenizer = llm.load(folder)
    return SimpleNamespace(kind=request.param, folder=folder, model=model, tokenizer=tokenizer)


@pytest.mark.slow
def test_embeddings_and_a_gradient_equal_those_of_sentence_transformers(tiny, tmp_path):
    import torch

    theirs, weights = sentence_transformer(tiny.folder).eval(), normal(len(TEXTS), 64)
    inputs = theirs.preprocess(TEXTS)
    ids = np.where(inputs["attention_mask"], inputs["input_ids"], -1)
    np.testing.assert_array_equal(tiny.tokenizer.encode(TEXTS), ids)
    table = theirs[0].auto_model.get_input_embeddings().weight
    (expected := theirs(inputs)["sentence_embedding"]).mul(torch.tensor(weights)).sum().backward()
    np.testing.assert_allclose(llm.embed(tiny.model, tiny.tokenizer, TEXTS), expected.detach(), atol=1e-5)
    np.testing.assert_allclose(STORED[tiny.kind], expected.detach()[:, :3], atol=1e-4)

    def score(table):
        return (llm.pooled(tiny.model.with_weights({"token_embd.weight": table}), ids) * weights).sum()

    # PyTorch gives the padding token's row no gradient.
    assert relative_error(jax.jit(jax.grad(score))(table.detach().numpy())[1:], table.grad.numpy()[1:]) < 1e-4
    theirs.save_pretrained(str(tmp_path))  # in the newest layout
    np.testing.assert_allclose(llm.embed(*llm.load(tmp_path), TEXTS), expected.detach(), atol=1e-5)


@pytest.mark.slow
def test_the_converter_writes_the_same_model_and_llama_cpp_reads_ours(
    tiny, convert, llama_embedding, tmp_path
):
    expected = llm.embed(tiny.model, tiny.tokenizer, TEXTS)
    np.testing.assert_allclose(llm.embed(*llm.load(convert(tiny.folder)), TEXTS), expected, atol=1e-5)
    llm.quantize_file(tiny.folder, path := tmp_path / "model.gguf", "F32")
    assert least_cosine(expected, llama_embedding(path, TEXTS)) > 0.99999
    llm.lora.save(tmp_path / "adapter.gguf", adapter := noisy_adapter(tiny.model), tiny.model)
    tuned = llm.embed(tiny.model.with_adapter(adapter), tiny.tokenizer, TEXTS)
    assert least_cosine(tuned, llama_embedding(path, TEXTS, "--lora", tmp_path / "adapter.gguf")) > 0.99999
    assert least_cosine(tuned, expected) < 0.95


@pytest.mark.slow
def test_adapters_go_to_peft_and_back(tiny, tmp_path):
    import peft

    adapter, theirs = noisy_adapter(tiny.model), sentence_transformer(tiny.folder)
    llm.lora.save_peft(tmp_path / "ours", adapter, tiny.model)
    wrapped = peft.PeftModel.from_pretrained(theirs[0].auto_model, tmp_path / "ours")
    wrapped.save_pretrained(tmp_path / "theirs")
    for own in (adapter, llm.lora.load(tmp_path / "theirs", tiny.model)):
        ours = llm.embed(tiny.model.with_adapter(own), tiny.tokenizer, TEXTS)
        np.testing.assert_allclose(ours, theirs.encode(TEXTS), atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_mixes_are_those_of_llama_quantize(kind, llama_cpp, tmp_path):
    file = open_model(write_folder(tmp_path, kind, layers=1, width=256))
    write_gguf(tmp_path / "f32.gguf", file.metadata, file.tensors)
    for mix in ("Q4_K_M", "Q3_K_M", "Q8_0"):
        command = [llama_cpp("llama-quantize"), tmp_path / "f32.gguf", tmp_path / "q.gguf", mix, "1"]
        subprocess.run(command, check=True, capture_output=True)
        theirs = {name: tensor.type for name, tensor in open_model(tmp_path / "q.gguf").tensors.items()}
        assert tensor_types(MIXES[mix], file, llm.load(tmp_path / "q.gguf")[0].config) == theirs, mix


@pytest.mark.parametrize("name", TRAINED)
def test_trained_models_agree_with_both(name, llama_embedding, tmp_path):
    assert (
        least_cosine(llm.embed(*llm.load(name), VARIED), sentence_transformer(name).encode(VARIED)) > 0.99999
    )
    llm.quantize_file(name, path := tmp_path / "model.gguf", "Q8_0")
    theirs = llama_embedding(path, VARIED)
    for activations in ("f32", "int8"):
        assert least_cosine(llm.embed(*llm.load(path, activations), VARIED), theirs) > 0.999


def test_wordpiece_gives_the_ids_of_transformers():
    from transformers import AutoTokenizer

    ours, theirs = llm.Tokenizer.from_file(open_model(TRAINED[0])), AutoTokenizer.from_pretrained(TRAINED[0])
    # Their tables of Unicode are old, so these are the characters whose kind has not changed since 3.2.
    letters = [chr(code) for code in range(sys.maxunicode // 8)]
    letters = [
        c for c in letters if unicodedata.ucd_3_2_0.category(c) == unicodedata.category(c) not in ("Cs", "Cn")
    ]
    texts = [" ".join(f"a{c}b" for c in letters[at : at + 100]) for at in range(0, 20_000, 100)]
    texts += [
        *VARIED,
        *generated_texts(200),
        "한국어 문장입니다",
        "a" * 100,
        "a" * 101,
        "a▁the ▁ ##ing",
        *letters[20_000::50],
    ]
    assert [ours.encode(text, special=True) for text in texts] == theirs(texts)["input_ids"]
