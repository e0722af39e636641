"""Against PyTorch with PEFT, and against llama.cpp."""

import random

import jax
import numpy as np
import pytest

from tests.llm.llama_reports import reported
from tests.llm.lora.in_pytorch import in_their_order, peft_model
from tests.llm.lora.runs import assert_trees_close, curve, random_adapter, train
from tests.llm.tiny_models import VOCAB_SIZE, write_tiny_model
from tljax import llm
from tljax.llm import LowRank, lora
from tljax.llm.lora.initialization import LINEAR_LAYERS

pytestmark = pytest.mark.reference


def generated_text(seed, sentences):
    choose = random.Random(seed).choice
    parts = (
        ("Zorblat", "Quenmir", "Vashtu"),
        ("frobs", "glims", "snarfs"),
        ("wug", "blicket", "dax", "toma"),
    )
    return " ".join("{} {} the {}.".format(*map(choose, parts)) for _ in range(sentences))


@pytest.mark.parametrize(
    ("architecture", "type", "seq", "remat"),
    [("llama", "Q4_K", 50, False), ("qwen2", "Q5_0", 50, True), ("qwen3", "Q8_0", 600, True)],
)
def test_loss_and_gradients_match_peft(tmp_path, architecture, type, seq, remat):
    import torch

    sizes = {"width": 256, "ffn_width": 256, "context_length": 1024}
    path = write_tiny_model(tmp_path / "model.gguf", architecture, type=type, tied=False, **sizes)
    model, draw = llm.load(path)[0], np.random.default_rng(0)
    adapter = random_adapter(model)
    tokens, mask = draw.integers(VOCAB_SIZE, size=(2, seq)), draw.random((2, seq)) < 0.7
    step = jax.jit(jax.value_and_grad(lora.loss), static_argnames="remat")
    loss, gradient = step(adapter, model, tokens, mask, remat=remat)

    peer, factors = peft_model(path, model.config, adapter)
    peer_loss = peer(torch.tensor(tokens), labels=torch.tensor(np.where(mask, tokens, -100))).loss
    peer_loss.backward()
    np.testing.assert_allclose(loss, peer_loss.item(), rtol=1e-5)
    ours = {name: LowRank(g.a, in_their_order(model.config, name, g.b)) for name, g in gradient.items()}
    assert_trees_close(
        ours, {name: LowRank(a.grad.numpy(), b.grad.numpy()) for name, (a, b) in factors.items()}, 1e-4
    )


def assert_llama_cpp_agrees(program, model_path, adapter_path, text_path):
    model, tokenizer = llm.load(model_path, activations="int8")
    base, adapted = (
        llm.perplexity(model, tokenizer, text_path.read_text(), 128, adapter=adapter, chunks=2)
        for adapter in (None, lora.load(adapter_path, model))
    )
    command = [
        program,
        "-m",
        model_path,
        "--lora",
        adapter_path,
        "-f",
        text_path,
        "-c",
        "128",
        "--chunks",
        "2",
    ]
    theirs = reported([*command, "-t", "1"])
    print(f"perplexity {base:.4f}, with the adapter {adapted:.4f}, in llama.cpp {theirs:.4f}")
    assert abs(adapted / base - 1) > 0.2
    assert adapted == pytest.approx(theirs, rel=0.01)


def test_llama_cpp_applies_every_kind_of_target(inputs, model, llama_cpp, tmp_path):
    adapter = random_adapter(model, scale=8.0) | {
        "output": random_adapter(model, rank=2, scale=14.0)["output"]
    }
    lora.save(tmp_path / "a.gguf", adapter, model)
    (tmp_path / "text.txt").write_text(generated_text(0, 40))
    assert_llama_cpp_agrees(
        llama_cpp("llama-perplexity"), inputs[0], tmp_path / "a.gguf", tmp_path / "text.txt"
    )


def test_smollm_learns_and_llama_cpp_gives_its_perplexity(smollm_folder, llama_cpp, tmp_path):
    model, output, text = tmp_path / "model.gguf", tmp_path / "a.gguf", tmp_path / "text.txt"
    llm.quantize_file(smollm_folder, model)
    text.write_text(generated_text(0, 200))
    options = {"rank": 8, "targets": LINEAR_LAYERS, "lr": 1e-3, "max_length": 128, "batch_size": 1}
    before, after = curve(train(model, text, output, **options), "held_out_loss")
    print(f"held-out loss {before:.4f}, then {after:.4f}")
    assert after < 0.8 * before
    text.write_text(generated_text(1, 60))
    assert_llama_cpp_agrees(llama_cpp("llama-perplexity"), model, output, text)
