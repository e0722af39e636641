import subprocess

import numpy as np
import pytest
from scipy import special, stats

from tests.llm.llama_reports import reported
from tests.llm.tiny_models import write_tiny_model
from tljax import llm
from tljax.cli import main

TEXT = " ".join(np.random.default_rng(0).choice(["the", "cat", "is", "Hello", "to", "sing", "42"], 600))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("comparison")
    write_tiny_model(folder / "exact.gguf")
    llm.quantize_file(folder / "exact.gguf", folder / "rounded.gguf", "Q4_0")
    (folder / "text.txt").write_text(TEXT)
    return [str(folder / name) for name in ("exact.gguf", "rounded.gguf", "text.txt")]


def test_the_figures_are_scipys_over_the_second_half_of_each_window(files):
    (reference, tokenizer), (model, _) = map(llm.load, files[:2])
    windows = np.reshape(tokenizer.encode(TEXT)[:450], (3, 150))
    p, q = (special.softmax(np.float64(own(windows))[:, 75:-1], -1) for own in (reference, model))
    kl = stats.entropy(p, q, axis=-1).ravel()
    expected = (
        kl.mean(),
        np.mean(p.argmax(-1) == q.argmax(-1)),
        stats.sem(kl),
        *np.percentile(kl, [50, 99, 100]),
        222,
    )
    assert llm.compare(reference, model, tokenizer, TEXT, 150, chunks=3) == pytest.approx(expected, rel=2e-3)
    assert llm.compare(model, model, tokenizer, TEXT, 150, chunks=1)[:2] == (0, 1)


def test_another_vocabulary_is_refused(files, tmp_path, capsys):
    other = tmp_path / "other.gguf"
    file = llm.files.open_model(files[0])
    tokens = file.metadata["tokenizer.ggml.tokens"]
    llm.files.write_gguf(
        other, file.metadata | {"tokenizer.ggml.tokens": [*tokens[:-1], "new"]}, file.tensors
    )
    assert main(["compare", files[0], str(other), "-f", files[2], "-c", "64"]) == 1
    assert "different vocabularies" in capsys.readouterr().err


@pytest.mark.reference
def test_the_command_prints_the_kl_of_llama_perplexity(files, llama_cpp, tmp_path, capsys):
    options = ["-f", files[2], "-c", "128", "--chunks", "6"]
    theirs = [llama_cpp("llama-perplexity"), *options, "--kl-divergence-base", tmp_path / "logits"]
    subprocess.run([*theirs, "-m", files[0]], check=True, capture_output=True)
    expected = reported([*theirs, "-m", files[1], "--kl-divergence"], "Mean +KLD:")
    assert main(["compare", *files[:2], *options]) == 0
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(expected, rel=0.05)
