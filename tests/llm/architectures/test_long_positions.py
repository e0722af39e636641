"""Each architecture and rope variant, as a small random model, against transformers and llama.cpp."""

import copy
import struct
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from tests.llm.llama_reports import reported
from tests.llm.text.samples import generated_texts
from tests.llm.tiny_checkpoints import write_tokenizer
from tests.llm.tiny_models import VOCAB_SIZE
from tljax import llm
from tljax.llm.files import open_model, write_gguf

pytestmark = pytest.mark.reference

LONG, CONTEXT = 2048, 512
TOLERANCE = 1e-3
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": LONG,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}


def rope(kind="default", base=10000.0, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": base, **settings}}


VARIANTS = {
    "llama 2": ("llama", rope() | {"num_key_value_heads": 4}),
    "llama, tied, with biases": (
        "llama",
        rope(base=1e5) | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama, linear scaling": ("llama", rope("linear", factor=4.0)),
    "llama 3.1": ("llama", rope("llama3", 5e5, **LLAMA3)),
    "mistral, own head size": ("mistral", rope(base=1e6) | {"head_dim": 32, "sliding_window": None}),
    "qwen2": ("qwen2", rope(base=1e6) | {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "qwen3": ("qwen3", rope(base=1e6) | {"head_dim": 32}),
    "qwen3, linear scaling": (
        "qwen3",
        rope("linear", factor=2.0) | {"head_dim": 8, "tie_word_embeddings": True},
    ),
}


def build(model_type, settings):
    """The same weights whatever the rope, and large enough that attention is far from uniform."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **copy.deepcopy(SIZES | settings))
    )
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.requires_grad_(False).named_parameters():
        spread = 1.25 / parameter.shape[1] ** 0.5 if parameter.ndim == 2 else 0.2
        parameter.normal_(float(name.endswith("norm.weight")), spread, generator=generator)
    return model.eval()


def logits_of(model, tokens):
    import torch

    return model(torch.tensor(tokens)[None]).logits[0].numpy()


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    model_type, settings = VARIANTS[request.param]
    theirs = build(model_type, settings)
    theirs.save_pretrained(folder, max_shard_size="200KB")
    write_tokenizer(folder)
    checkpoint = open_model(folder)
    write_gguf(folder / "model.gguf", checkpoint.metadata, checkpoint.tensors)
    return SimpleNamespace(model_type=model_type, settings=settings, theirs=theirs, folder=folder)


def test_logits_equal_transformers_at_long_positions(variant):
    tokens = np.random.default_rng(0).integers(VOCAB_SIZE, size=LONG)
    expected = logits_of(variant.theirs, tokens)
    for source in (variant.folder, variant.folder / "model.gguf"):
        model, _ = llm.load(source, activations="f32")
        np.testing.assert_allclose(model(tokens), expected, atol=TOLERANCE, rtol=0)

    # The comparison has power: losing the scaling, or a small error in the base, would show.
    own = variant.settings["rope_parameters"]
    wrong = rope(base=own["rope_theta"] * (1.01 if own["rope_type"] == "default" else 1))
    mistaken = logits_of(build(variant.model_type, variant.settings | wrong), tokens)
    assert np.abs(mistaken - expected)[-64:].max() > 100 * TOLERANCE


def read_first_chunk(path):
    """The tokens and scored log-probabilities that llama-perplexity saves, the latter in 16 bits."""
    data = path.read_bytes()
    context, vocab_size, chunks = struct.unpack_from("<3i", data, 8)
    tokens = np.frombuffer(data, "<i4", context, 20)
    row = np.dtype([("scale", "<f4"), ("lowest", "<f4"), ("steps", "<u2", vocab_size)])
    rows = np.frombuffer(data, row, context // 2 - 1, 20 + 4 * context * chunks)
    return tokens, rows["lowest"][:, None] + rows["scale"][:, None] * rows["steps"]


def test_gguf_gives_the_same_results_in_llama_cpp(variant, llama_cpp, tmp_path):
    text, path = "".join(generated_texts(60)) + ".", variant.folder / "model.gguf"
    (tmp_path / "text").write_bytes(text.encode())
    command = [llama_cpp("llama-perplexity"), "-m", path, "-f", "text", "-c", str(CONTEXT), "-t", "1"]
    command += ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-escape", "--save-all-logits", "logits"]
    theirs = reported(command, cwd=tmp_path)
    model, tokenizer = llm.load(path, activations="f32")

    tokens, expected = read_first_chunk(tmp_path / "logits")
    assert tokenizer.encode(text)[:CONTEXT] == tokens.tolist()
    ours = jax.nn.log_softmax(model(tokens))[CONTEXT // 2 : -1]
    np.testing.assert_allclose(ours, expected, atol=2 * TOLERANCE, rtol=0)
    assert llm.perplexity(model, tokenizer, text, context=CONTEXT) == pytest.approx(theirs, rel=1e-3)
