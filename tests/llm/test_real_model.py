"""SmolLM2-135M beside transformers and llama.cpp."""

import pydoc_data.topics
import subprocess

import numpy as np
import pytest

from tests.llm.llama_reports import reported
from tljax import llm

pytestmark = pytest.mark.reference
TEXT = pydoc_data.topics.topics["compound"]


@pytest.fixture(scope="module")
def half_precision(smollm_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("smollm") / "f16.gguf"
    llm.quantize_file(smollm_folder, path, "F16")
    return path


def test_unquantized_logits_match_transformers(smollm_folder):
    import torch
    import transformers

    model, tokenizer = llm.load(smollm_folder)
    tokens = tokenizer.encode(TEXT)[:200]
    reference = transformers.AutoModelForCausalLM.from_pretrained(smollm_folder, dtype=torch.float32)
    with torch.no_grad():
        expected = reference(torch.tensor([tokens])).logits[0].numpy()
    np.testing.assert_allclose(model(tokens), expected, atol=1e-3)


@pytest.mark.parametrize("mix", ["Q2_K", "Q3_K_M", "Q4_0", "Q4_1", "Q4_K_M", "Q5_K_M", "IQ4_XS", "Q8_0"])
def test_llama_quantizes_files_give_llama_cpps_perplexity(half_precision, llama_cpp, tmp_path, mix):
    path, text = tmp_path / "model.gguf", tmp_path / "text.txt"
    text.write_text(TEXT, encoding="utf-8")
    subprocess.run([llama_cpp("llama-quantize"), half_precision, path, mix], check=True, capture_output=True)
    command = [
        llama_cpp("llama-perplexity"),
        "-m",
        path,
        "-f",
        text,
        "-c",
        "256",
        "--chunks",
        "6",
        "--no-escape",
    ]
    expected = reported(command)
    assert llm.perplexity(*llm.load(path, "int8"), TEXT, 256, chunks=6) == pytest.approx(expected, rel=0.01)


def test_a_story_is_the_same_alone_and_in_a_batch(half_precision, tmp_path):
    llm.quantize_file(half_precision, tmp_path / "model.gguf", "Q4_K_M")
    loaded, prompt = llm.load(tmp_path / "model.gguf", "int8"), "Tell me a story about a cat."
    alone = llm.generate(*loaded, prompt, temp=0, max_tokens=48)
    assert llm.generate(*loaded, [prompt] * 16, temp=0, max_tokens=48) == [alone] * 16
