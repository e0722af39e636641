"""Each architecture, as small random models, against transformers and llama.cpp."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from tests.llm.architectures import originals
from tests.llm.architectures.seeded import STORED_PART, TOKENS, stored
from tests.llm.architectures.variants import VARIANTS
from tests.llm.llama_reports import reported
from tests.llm.lora.runs import train, write_lines
from tests.llm.text.samples import generated_texts
from tests.quant.reference import normal, relative_error
from tljax import llm
from tljax.llm.compress.mixes import MIXES, tensor_types
from tljax.llm.files import open_model, write_gguf
from tljax.llm.model.forward import targets_of

pytestmark = pytest.mark.reference

TOLERANCE, CONTEXT = 1e-3, 256
TEXT = "".join(generated_texts(60)) + "."


def skip_if_llama_cpp_is_older(llama_cpp, path, variant):
    """conda-forge's programs do not know these yet. Any other architecture that they refuse is a failure."""
    if variant.ours.config.architecture in ("qwen4exp",):
        done = subprocess.run([llama_cpp("llama-tokenize"), "-m", path, "-p", "a"], capture_output=True)
        if b"unknown model architecture" in done.stderr:
            pytest.skip(f"the programs in LLAMA_CPP_BIN are older than {variant.ours.config.architecture}")


@pytest.fixture(scope="session")
def convert(llama_cpp_source):
    command = [sys.executable, Path(__file__).with_name("converter.py"), llama_cpp_source]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, **pipes) as converter:

        def converted(folder):
            print(folder, file=converter.stdin, flush=True)
            assert converter.stdout.readline() == "converted\n"
            return folder / "converted.gguf"

        yield converted


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    theirs = originals.build(request.param, folder)
    return SimpleNamespace(name=request.param, theirs=theirs, folder=folder, ours=llm.load(folder)[0])


def test_logits_patterns_and_a_gradient_equal_transformers(variant):
    import torch

    weights, seen = normal(len(TOKENS), variant.ours.config.vocab_size), []
    embedding = variant.theirs.get_input_embeddings()
    with embedding.register_forward_hook(lambda _, __, x: seen.append(x.requires_grad_())):
        expected = originals.run(variant.theirs, TOKENS, output_attentions=True)
    (expected.logits[0] * torch.tensor(weights)).sum().backward()
    logits = expected.logits[0].detach().numpy()

    def score(x):
        ours = variant.ours.logits(variant.ours.hidden_states(x, tokens=TOKENS)[-1])
        return (ours * weights).sum(), ours

    gradient, whole = jax.jit(jax.grad(score, has_aux=True))(variant.ours.embed(TOKENS))
    np.testing.assert_allclose(whole, logits, atol=TOLERANCE, rtol=0)
    # Granite scales its embeddings after the module, and Gemma within it.
    scale = variant.ours.config.embedding_scale if variant.name.startswith("granite") else 1
    gradient = gradient.reshape(len(TOKENS), -1, variant.ours.config.width).sum(1)  # over copies in a stream
    assert relative_error(gradient * scale, seen[0].grad[0].numpy()) < TOLERANCE

    cache, pieces = variant.ours.init_cache(len(TOKENS)), []
    for piece in np.split(TOKENS, [74, 75, 76]):
        cached, cache = variant.ours.extend(piece, cache)
        pieces.append(cached)
    np.testing.assert_allclose(np.concatenate(pieces), logits, atol=TOLERANCE, rtol=0)

    patterns = jax.jit(lambda model: model.record(TOKENS, "blk.*.attn_pattern")[1])(variant.ours)
    theirs = [pattern[0].detach().numpy() for pattern in expected.attentions if pattern is not None]
    np.testing.assert_allclose([patterns[site] for site in sorted(patterns)], theirs, atol=1e-4)

    name, size = variant.name.split(", ")
    if size == "narrow":
        np.testing.assert_allclose(stored(name)["logits"], logits[STORED_PART], atol=1e-4)


def test_the_converter_writes_the_same_model_and_llama_quantize_the_same_mix(
    variant, convert, llama_cpp, tmp_path
):
    converted = llm.load(convert(variant.folder))[0]
    np.testing.assert_allclose(converted(TOKENS), variant.ours(TOKENS), atol=1e-4)
    path, file = tmp_path / "f32.gguf", open_model(variant.folder)
    write_gguf(path, file.metadata, file.tensors)
    skip_if_llama_cpp_is_older(llama_cpp, path, variant)
    for mix in ("Q4_K_M", "Q3_K_M", "Q2_K", "IQ4_XS", "Q4_K_S", "Q5_K_M"):
        subprocess.run(
            [llama_cpp("llama-quantize"), path, tmp_path / "q.gguf", mix, "1"],
            check=True,
            capture_output=True,
        )
        theirs = {name: tensor.type for name, tensor in open_model(tmp_path / "q.gguf").tensors.items()}
        assert tensor_types(MIXES[mix], file, variant.ours.config) == theirs, mix


@pytest.mark.slow
def test_a_quantized_file_and_its_adapter_give_llama_cpp_s_perplexity(variant, llama_cpp, tmp_path):
    path, adapter = tmp_path / "model.gguf", tmp_path / "adapter.gguf"
    llm.quantize_file(variant.folder, path, "Q4_K_M")
    skip_if_llama_cpp_is_older(llama_cpp, path, variant)
    (tmp_path / "text").write_bytes(TEXT.encode())
    model, tokenizer = llm.load(path)
    # Records of about one length need one program.
    pieces = np.reshape(tokenizer.encode(TEXT)[:1080], (-1, 90)).tolist()
    data = write_lines(tmp_path / "data.jsonl", [{"text": tokenizer.decode(piece)} for piece in pieces])
    options = {"rank": 4, "lr": 0.02, "steps": 6, "max_length": 128, "held_out": 0, "batch_size": 2}
    if variant.name.endswith("narrow"):  # every matrix of the layers, experts and routers too
        options["targets"] = tuple(name for name in targets_of(model) if name.startswith("blk."))
    train(path, data, adapter, defaults={}, **options)

    command = [
        llama_cpp("llama-perplexity"),
        "-m",
        path,
        "-f",
        tmp_path / "text",
        "-c",
        str(CONTEXT),
        "-t",
        "1",
    ]
    command += ["--no-escape", "--chunks", "8"]
    trained = llm.lora.load(adapter, model)
    plain, tuned = (
        llm.perplexity(model, tokenizer, TEXT, CONTEXT, chunks=8, adapter=each)
        for each in (jax.tree.map(np.zeros_like, trained), trained)
    )
    assert plain == pytest.approx(reported(command), rel=0.01)
    assert tuned == pytest.approx(reported([*command, "--lora", adapter]), rel=0.01)
    assert tuned < 0.8 * plain
